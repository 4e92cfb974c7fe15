"""The collectives of `torch.distributed` along the first axis, with gradients."""

from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

# The rows that go to, or come from, each rank. None stands for equal parts.
Splits = list[int] | None

# PyTorch 2.13 renamed two collectives, and warns about their old names.
_RENAMED = hasattr(dist, "all_gather_single")


def _unaliased(result: Tensor) -> Tensor:
    """Traced by PyTorch 2.11, a function whose result was written in place gets a gradient of zeros."""
    return result.clone() if torch.compiler.is_compiling() else result


def _gather_would_crash(part: Tensor, group: "dist.ProcessGroup") -> bool:
    """A compiled gather is a coalesced one, and for those gloo reads GPU memory as if it were the host's."""
    return torch.compiler.is_compiling() and part.is_cuda and group._get_backend_name() == "gloo"


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        ranks = dist.get_world_size(group)
        whole = part.new_empty((ranks * part.shape[0], *part.shape[1:]))
        if _gather_would_crash(part, group):
            dist.all_to_all_single(whole, torch.cat([part] * ranks), group=group)
        else:
            gather = getattr(dist, "all_gather_single" if _RENAMED else "all_gather_into_tensor")
            gather(whole, part.contiguous(), group=group)
        return _unaliased(whole)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return reduce_scatter(grad, ctx.group), None


class _ReduceScatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        part = whole.new_empty((whole.shape[0] // dist.get_world_size(group), *whole.shape[1:]))
        scatter = getattr(dist, "reduce_scatter_single" if _RENAMED else "reduce_scatter_tensor")
        scatter(part, whole.contiguous(), group=group)
        return _unaliased(part)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return all_gather(grad, ctx.group), None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: "dist.ProcessGroup", sent: Splits, received: Splits) -> Tensor:
        ctx.group, ctx.sent, ctx.received = group, sent, received
        arrived = rows.new_empty((rows.shape[0] if received is None else sum(received), *rows.shape[1:]))
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return _unaliased(arrived)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return all_to_all(grad, ctx.group, ctx.received, ctx.sent), None, None, None


class _MeanGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: "dist.ProcessGroup", summed: bool) -> Tensor:
        ctx.group, ctx.summed = group, summed
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad = grad / dist.get_world_size(ctx.group)
        if not ctx.summed:
            dist.all_reduce(grad := grad.contiguous(), group=ctx.group)
        return grad, None, None


def with_mean_gradient(tensor: Tensor, group: "dist.ProcessGroup", *, summed: bool) -> Tensor:
    """`tensor`, whose gradient becomes the mean over the ranks. With `summed` it arrives as their sum."""
    return cast(Tensor, _MeanGradient.apply(tensor, group, summed))


def all_gather(part: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """Every rank's `part`, one after another."""
    return cast(Tensor, _AllGather.apply(part, group))


def reduce_scatter(whole: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """This rank's part of the sum of every rank's `whole`."""
    return cast(Tensor, _ReduceScatter.apply(whole, group))


def all_to_all(
    rows: Tensor, group: "dist.ProcessGroup", sent: Splits = None, received: Splits = None
) -> Tensor:
    """The rows that each rank has for this one, in the order of the ranks."""
    return cast(Tensor, _AllToAll.apply(rows, group, sent, received))
