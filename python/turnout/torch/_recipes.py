"""What Python must know of the recipes, whose products the library forms."""

import torch
from torch import Tensor

from turnout._quant.formats import WEIGHTS
from turnout.torch._record_operator import given
from turnout.torch.quant import quantize
from turnout.torch.quantized import Quantized


def quantize_weight(values: Tensor, recipe: str) -> Quantized:
    """[G, out, in] as the recipe quantizes a weight. The input gradient reads the column-wise copy.

    Codes saturate, so a group that is not finite gets NaN in its float32 scales. MXFP8 needs no help.
    """
    quantized = quantize(values, **WEIGHTS[recipe], columnwise=True, batch_dim=0)
    scales = [buffer for buffer in quantized._buffers.values() if buffer.dtype == torch.float32]
    if scales and values.numel():
        zero_or_nan = 0 * torch.linalg.vector_norm(values.detach(), torch.inf, dim=(1, 2))
        for scale in scales:
            scale.view(len(values), -1).add_(zero_or_nan[:, None])
    return quantized


def draw_seed(recipe: str | None, device: torch.device) -> Tensor | None:
    """Drawn without gradients too, so that activation checkpointing uses the generator alike in both runs."""
    return torch.randint(2**62, (1,), device=device) if recipe == "nvfp4" else None


def seed_fields(recipe: str, device: torch.device) -> dict[str, Tensor]:
    return given(seed_tensor=draw_seed(recipe, device))
