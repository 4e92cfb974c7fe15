"""The layers that are measured, their routing and data, and the check of a result."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from turnout._quant.formats import FORMATS
from turnout.torch import Quantized, quantize

COPY_BYTES_PER_SECOND = 3.0e12  # A device copy on the H100, which sets the byte floors.
DENSE_FLOPS = 750e12  # The best that cuBLAS sustains there on 16-bit types.

# The options of `quantize` for each format that experts are served in.
PACKED_FORMATS: dict[str, dict[str, Any]] = {
    "block FP8": {"format": "fp8", "block": (128, 128)},
    "MXFP8": {"format": "mxfp8"},
    "MXFP4": {"format": "mxfp4"},
    "NVFP4": {"format": "nvfp4"},
    "INT4": {"format": "int4", "block": (1, 32)},
    "INT4, 128, zero points": {"format": "int4", "block": (1, 128), "zero_point": True},
    "row FP8": {"format": "fp8", "block": (1, None)},
}


@dataclass(frozen=True)
class Layer:
    name: str
    tokens: int
    hidden: int
    width: int
    experts: int
    top_k: int

    @property
    def slots(self) -> int:
        return self.tokens * self.top_k

    @property
    def forward_flops(self) -> int:
        """Of the useful products alone. With the backward pass there are three times as many."""
        return 6 * self.slots * self.hidden * self.width

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The `in` and `out` of the two products."""
        return {"up": (self.hidden, 2 * self.width), "down": (self.width, self.hidden)}

    def shrunk(self) -> "Layer":
        """A layer of the same name that a CPU runs at once."""
        return replace(self, tokens=32, hidden=32, width=16, experts=16, top_k=2)


LAYERS = {
    layer.name: layer
    for layer in [
        Layer("fine-7b", 24576, 1536, 256, 128, 8),
        Layer("qwen3-30b", 16384, 2048, 768, 128, 8),
        Layer("olmoe", 16384, 2048, 1024, 64, 8),
        Layer("gpt-oss-20b", 16384, 2880, 2880, 32, 4),
        Layer("deepseek-shard", 8192, 7168, 2048, 32, 8),
        Layer("mixtral", 8192, 4096, 14336, 8, 2),
    ]
}


def router_logits(tokens: int, experts: int, device: torch.device) -> Tensor:
    """float32 [tokens, experts]: N(0, 1) plus one N(0, 0.25²) offset for each expert."""
    return torch.randn(tokens, experts, device=device) + 0.25 * torch.randn(experts, device=device)


def routing(layer: Layer, device: torch.device) -> tuple[Tensor, Tensor]:
    """int64 ids and float32 weights [tokens, top_k]. The busiest expert gets 1.4 to 2.8 times the mean."""
    chosen, ids = router_logits(layer.tokens, layer.experts, device).topk(layer.top_k)
    return ids, chosen.softmax(-1)


def group_sizes(ids: Tensor, experts: int) -> Tensor:
    """int32 [experts]: the slots of each."""
    return torch.bincount(ids.flatten(), minlength=experts).int()


def normal(
    *shape: int, device: torch.device, std: float = 1.0, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    return torch.empty(shape, device=device, dtype=dtype).normal_(std=std)


def expert_weights(layer: Layer, device: torch.device) -> tuple[Tensor, Tensor]:
    """bfloat16 w_up [E, d, 2n] and w_down [E, n, d], stored [E, out, in] as PyTorch's parameters are."""
    w_up = normal(layer.experts, 2 * layer.width, layer.hidden, device=device, std=layer.hidden**-0.5)
    w_down = normal(layer.experts, layer.hidden, layer.width, device=device, std=layer.width**-0.5)
    return w_up.mT, w_down.mT


def quantized_weight(w: Tensor, **options: Any) -> Quantized:
    """[E, in, out], with blocks along `in`."""
    return quantize(w.mT, batch_dim=0, **options).mT


def weight_bytes(packed: str | None, dtype: torch.dtype = torch.bfloat16) -> float:
    """Of one element in one of the packed formats, not counting scales, or else of `dtype`."""
    return dtype.itemsize if packed is None else FORMATS[PACKED_FORMATS[packed]["format"]].bits / 8


def byte_floor(num_bytes: float) -> float:
    """The seconds that an H100 needs to read or write this much."""
    return num_bytes / COPY_BYTES_PER_SECOND


class WrongResultError(Exception):
    """Something that was to be timed disagrees with its reference."""


def verify(what: str, got: Tensor, want: Tensor, tolerance: float = 0.02) -> None:
    """Integers must be equal, and floats within `tolerance` of `want`'s norm."""
    if got.shape != want.shape:
        raise WrongResultError(f"{what}: shape {tuple(got.shape)}, expected {tuple(want.shape)}")
    if want.is_floating_point():
        norms = [torch.linalg.vector_norm(t.detach(), dtype=torch.float32) for t in (got - want, want)]
        error = float(norms[0] / norms[1].clamp(min=1e-30))
        if math.isnan(error) or error > tolerance:
            raise WrongResultError(f"{what}: relative error {error:.3g}, above {tolerance}")
    elif wrong := int((got != want).sum()):
        raise WrongResultError(f"{what}: {wrong} of {want.numel()} values differ")
