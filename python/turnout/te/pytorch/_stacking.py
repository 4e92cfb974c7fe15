"""TransformerEngine has a tensor for each group, and the kernels take one for all of them."""

import weakref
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


def _on_storage(like: Tensor, storage: torch.UntypedStorage) -> Tensor:
    return like.new_empty(0).set_(storage, 0, like.shape, like.stride())


def lendable(new: Tensor) -> Tensor:
    """A new tensor that nothing else refers to, made ready for `in_own_storage`.

    `share_memory_`, which sending a tensor to a process calls too, frees the memory of a CPU storage under
    any slices of it. So the memory is left with a hidden owner, which lives as long as its slices do.
    """
    if type(new) is not Tensor or not new.is_cpu or not new.is_contiguous() or new.nbytes == 0:
        return new
    owner = new.untyped_storage()
    storage = owner[:]
    vars(storage)["_owner"] = weakref.ref(owner)
    return _on_storage(new, storage)


def _owner_of(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    owner = vars(storage).get("_owner", lambda: None)()
    return owner if owner is not None and owner.data_ptr() == storage.data_ptr() else storage


def is_lendable(storage: torch.UntypedStorage) -> bool:
    return _owner_of(storage) is not storage


def in_own_storage(part: Tensor) -> Tensor:
    """The same memory and version counter, in a storage that holds nothing else.

    safetensors and accelerate take tensors of one storage for tied weights, and save only the first. A copy
    would not do, since distributed checkpoints load into a state dict in place.
    """
    is_plain = type(part) is Tensor and part.is_contiguous() and not part.is_meta
    if not is_plain or not 0 < part.nbytes < part.untyped_storage().nbytes():
        return part
    start, alone = int(part.storage_offset()) * part.itemsize, part.detach()
    alone.data = _on_storage(part, _owner_of(part.untyped_storage())[start : start + part.nbytes])
    return alone


def stacked(parts: Sequence[Tensor], rank: int) -> Tensor:
    """All groups as one tensor of `rank` axes, copied only if need be. One part may hold them already."""
    if parts[0].ndim == rank:
        return parts[0].detach()
    view = joined_view(parts)
    return torch.stack([part.detach() for part in parts]) if view is None else view
