"""The setting with which a trainer's experts give the bits of those that `turnout.vllm` serves."""

import os
from typing import Any

from torch import Tensor


def as_served(**weights: Any) -> dict[str, Any]:
    """The arguments of `experts` that `VLLM_BATCH_INVARIANT=1` adds or replaces."""
    if os.environ.get("VLLM_BATCH_INVARIANT") != "1":
        return {}
    # The CPU sums in an order that follows the strides, and in vLLM the `in` axis is the contiguous one.
    on_cpu = {name: w for name, w in weights.items() if isinstance(w, Tensor) and w.is_cpu}
    return {"batch_invariant": True} | {name: w.mT.contiguous().mT for name, w in on_cpu.items()}
