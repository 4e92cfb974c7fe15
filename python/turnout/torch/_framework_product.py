"""PyTorch's own grouped product, for the hosts, on a Blackwell card whose cuBLASLt turnout cannot use.

PyTorch has kernels for that card's tensor cores, and turnout's portable ones are far slower there.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout._cards import LEAST_MEAN_ROWS
from turnout.torch._cards import verdict_on
from turnout.torch._training import autocast, is_autocasting

_MOST_GROUPS = 1023  # PyTorch's limit.


@torch.compiler.assume_constant_result
def lacks_cublaslt(device: torch.device) -> bool:
    return verdict_on(device).lacks_grouped


def is_large(rows: int, experts: int) -> bool:
    return experts <= _MOST_GROUPS and rows >= LEAST_MEAN_ROWS * experts


def prefers_framework(x: Tensor, rows: int, w_up: object, w_down: object) -> bool:
    """For `rows` rows of the type of x, and weights [E, in, out] with no recipe."""
    if not (isinstance(w_up, Tensor) and isinstance(w_down, Tensor) and is_large(rows, w_down.shape[0])):
        return False
    dtype = torch.get_autocast_dtype(x.device.type) if is_autocasting(x) else x.dtype
    fits = all(
        w.shape[1] % 8 == w.shape[2] % 8 == 0 and (w.is_contiguous() or w.mT.is_contiguous())
        for w in (w_up, w_down)
    )
    return dtype == torch.bfloat16 and fits and lacks_cublaslt(x.device)


class _ZeroGradientWhereEmpty(torch.autograd.Function):
    """Some releases of CUTLASS, which PyTorch builds on, leave an empty group's unwritten on Blackwell."""

    @staticmethod
    def forward(ctx: Any, w: Tensor, sizes: Tensor) -> Tensor:
        ctx.save_for_backward(sizes)
        return w.view_as(w)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (sizes,) = ctx.saved_tensors
        return grad.where((sizes > 0)[:, None, None], 0), None


def framework_grouped_gemm(x: Tensor, w: Tensor, sizes: Tensor, *, bias: Tensor | None = None) -> Tensor:
    """As `grouped_gemm`. PyTorch writes neither results nor gradients for the rows after the last group."""
    ends = sizes.cumsum(0, dtype=torch.int32)
    groups = torch.searchsorted(
        ends, torch.arange(x.shape[0], dtype=torch.int32, device=x.device), right=True
    )
    inside = (groups < w.shape[0])[:, None]
    x, w = autocast(x).where(inside, 0), _ZeroGradientWhereEmpty.apply(autocast(w), sizes)
    y = F.grouped_mm(x, w, offs=ends)
    if bias is not None:  # Its gradient is summed in float32.
        y = (y + F.embedding(groups.clamp(max=w.shape[0] - 1), bias.float())).to(y.dtype)
    return y.where(inside, 0)
