"""TransformerEngine has a tensor for each group, and the kernels take one for all of them."""

from collections.abc import Sequence

import torch
from torch import Tensor


def joined_view(parts: Sequence[Tensor]) -> Tensor | None:
    """Equal tensors along a new first axis, if they lie one after the other in one storage."""
    first = parts[0]
    start, step = first.data_ptr(), first.nbytes
    end = first.storage_offset() * first.itemsize + len(parts) * step
    if end > first.untyped_storage().nbytes():
        return None
    for index, part in enumerate(parts):
        is_alike = part.is_contiguous() and part.dtype == first.dtype and part.shape == first.shape
        if not is_alike or part.data_ptr() != start + index * step:
            return None
    return first.detach().as_strided((len(parts), *first.shape), (first.numel(), *first.stride()))


def stacked(parts: Sequence[Tensor], rank: int) -> Tensor:
    """All groups as one tensor of `rank` axes, copied only if need be. One part may hold them already."""
    if parts[0].ndim == rank:
        return parts[0].detach()
    view = joined_view(parts)
    return torch.stack([part.detach() for part in parts]) if view is None else view
