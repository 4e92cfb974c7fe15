"""`route` in place of vLLM's kernel for a plain softmax top-k: the same experts, 1 to 2 µs sooner."""

import inspect
from typing import Any

import torch
from torch import Tensor

from turnout.torch import route
from turnout.vllm import _private

_MOST_EXPERTS = 4096  # Of `route`.


def replace_top_k(router: Any) -> None:
    """The router keeps the rest of its work, such as recording the ids and balancing the load."""
    if (
        type(router) is not _private.TopKRouter
        or router.scoring_func != "softmax"
        or router.global_num_experts > _MOST_EXPERTS
        # The kernel of later releases also drops the rows that pad a batch, which saves more.
        or "is_padding" in inspect.signature(_private.top_k).parameters
    ):
        return

    def choose(x: Tensor, logits: Tensor, id_type: torch.dtype | None, **inputs: Any) -> Any:
        if id_type not in (None, torch.int32):
            return _private.compute_routing(router, x, logits, id_type, **inputs)
        ids, weights, _ = route(
            logits, router.top_k, score="softmax_topk" if router.renormalize else "softmax"
        )
        return weights, ids

    setattr(router, _private.compute_routing.__name__, choose)
