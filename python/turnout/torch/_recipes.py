"""What Python must know of the recipes, whose products are in src/gemm/quantized/recipe.cpp."""

from typing import Any

import torch
from torch import Tensor

from turnout.torch.quant import quantize
from turnout.torch.quantized import Quantized

_WEIGHT_OPTIONS: dict[str, dict[str, Any]] = {
    "mxfp8": {"format": "mxfp8"},
    "nvfp4": {"format": "nvfp4", "block": (16, 16)},
    "fp8": {"format": "fp8"},
    "fp8_block": {"format": "fp8", "block": (128, 128), "pow2": True},
}


def quantize_weight(values: Tensor, recipe: str) -> Quantized:
    """[G, out, in] as the recipe quantizes a weight. The input gradient reads the column-wise copy.

    Codes saturate, so a group that is not finite gets NaN in its float32 scales. MXFP8 needs no help.
    """
    quantized = quantize(values, **_WEIGHT_OPTIONS[recipe], columnwise=True, batch_dim=0)
    scales = [buffer for buffer in quantized._buffers.values() if buffer.dtype == torch.float32]
    if scales and values.numel():
        zero_or_nan = 0 * torch.linalg.vector_norm(values.detach(), torch.inf, dim=(1, 2))
        for scale in scales:
            scale.view(len(values), -1).add_(zero_or_nan[:, None])
    return quantized


def draw_seed(recipe: str | None, device: torch.device) -> Tensor | None:
    """Drawn without gradients too, so that activation checkpointing uses the generator alike in both runs."""
    return torch.randint(2**62, (1,), device=device) if recipe == "nvfp4" else None
