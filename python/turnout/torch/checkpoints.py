"""Quantized experts from other libraries' checkpoints."""

import os
from typing import Any

import torch

from turnout._checkpoints.experts import Framework, read_experts
from turnout.torch._arguments import check_float_type
from turnout.torch.quantized import Quantized


def load_experts(
    path: str | os.PathLike[str],
    layer: int | str,
    *,
    experts: range | None = None,
    dtype: torch.dtype = torch.bfloat16,
    device: torch.device | str | int = "cpu",
) -> dict[str, Any]:
    """One layer's quantized experts as keywords: `experts(x, ids, weights, **load_experts(path, 0))`.

    It reads FP8, MXFP8, MXFP4, NVFP4 and INT4 in the layouts that docs/checkpoints.md lists, and quantizes
    nothing again. An error names the tensor that is missing, cut off or misshapen.

    Args:
        path: a safetensors file, an index of shards, or a model's folder.
        layer: its number, or the name of its experts, such as "model.layers.3.mlp.experts".
        experts: load only this run of them. The result then has their "expert_offset".
        dtype: of the activations, which the biases are converted to.

    Returns:
        "w_up" [E, d, 2n] and "w_down" [E, n, d] as `Quantized`, and "b_up" [E, 2n] and "b_down" [E, d] if
        there are biases. FP8 in 128x128 blocks gives a (gate, up) pair where 128 does not divide n. GPT-OSS's
        layout also sets its activation's options. For the others "defaults" carries
        what `config.json` says of the activation, unless that is plain SwiGLU.
    """
    check_float_type("load_experts", "dtype", dtype)
    framework = Framework(
        "pt", lambda host, to: host.to(device, to).contiguous(), Quantized.from_parts, dtype
    )
    return read_experts(path, layer, experts, framework)
