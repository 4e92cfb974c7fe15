"""The functions of `transformer_engine.pytorch.permutation`, on turnout's `dispatch` and `combine`.

A `row_id_map` is int32, of the routing map's shape: the row of each of its entries, or -1. So a mask costs
integers for its T * E entries, and rows only for those that are set.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.torch import Plan, combine, dispatch, plan
from turnout.torch._arguments import as_integer, check_devices, check_tensor, check_tensors

__all__ = [
    "moe_permute",
    "moe_permute_and_pad_with_probs",
    "moe_permute_with_probs",
    "moe_sort_chunks_by_index",
    "moe_sort_chunks_by_index_with_probs",
    "moe_unpermute",
]


def _check_map_type(operation: str, map_type: str) -> None:
    if map_type not in ("mask", "index"):
        raise ValueError(f"{operation}: map_type must be 'mask' or 'index', got {map_type!r}")


def _check_map(operation: str, inp: Tensor, routing_map: Tensor) -> None:
    check_tensors(operation, inp=inp, routing_map=routing_map)
    check_devices(operation, "inp", inp.device, routing_map=routing_map)
    if inp.ndim != 2 or routing_map.ndim != 2 or len(inp) != len(routing_map):
        raise ValueError(
            f"{operation}: inp and routing_map must be matrices with a row for each token, "
            f"got {list(inp.shape)} and {list(routing_map.shape)}"
        )


def _check_shape(operation: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    check_tensor(operation, name, tensor)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{operation}: {name} must have shape {list(shape)}, got {list(tensor.shape)}")


def _plan_of(position: Tensor, rows: int) -> Plan:
    """Entries whose rows are past the end are dropped, and rows that no entry has are zero."""
    position = position.where(position < rows, -1)
    entries = torch.arange(position.numel(), dtype=torch.int32, device=position.device)
    # A dropped entry goes to a place of its own past the rows, so that no two writes meet.
    places = torch.where(position.flatten() >= 0, position.flatten(), entries + rows)
    order = entries.new_full((rows + position.numel(),), -1).scatter_(0, places.long(), entries)
    return Plan(order[:rows].clone(), position, order.new_empty(0))


def _rows_of_mask(mask: Tensor) -> Tensor:
    experts = torch.arange(mask.shape[1], dtype=torch.int32, device=mask.device)
    return plan(torch.where(mask.bool(), experts, -1), mask.shape[1]).position


def _rows_of_indices(ids: Tensor) -> Tensor:
    """A sort by comparison, since nothing says how many experts there are."""
    order = ids.flatten().long().where(ids.flatten() >= 0, torch.iinfo(torch.int64).max).argsort(stable=True)
    rows = torch.arange(ids.numel(), dtype=torch.int32, device=ids.device)
    return torch.empty_like(rows).scatter_(0, order, rows).view(ids.shape).where(ids >= 0, -1)


def _plan_of_mask(operation: str, mask: Tensor, num_out_tokens: int | None) -> Plan:
    rows = -1 if num_out_tokens is None else as_integer(operation, "num_out_tokens", num_out_tokens)
    return _plan_of(_rows_of_mask(mask), int(mask.count_nonzero()) if rows < 0 else rows)


def _padded(position: Tensor, pad_offsets: Tensor) -> Tensor:
    return torch.where(position >= 0, position + pad_offsets.int(), -1)


def _by_row(probs: Tensor, rows: Plan) -> Tensor:
    """The number of each row's entry, or 0."""
    return F.pad(probs.flatten(), (1, 0)).index_select(0, rows.order + 1)


def moe_permute(
    inp: Tensor,
    routing_map: Tensor,
    num_out_tokens: int | None = -1,
    max_token_num: int = -1,
    map_type: str = "mask",
) -> tuple[Tensor, Tensor]:
    """Copy each token of `inp` [T, d] to a row for each of its experts, by expert and then by token.

    Args:
        routing_map: a "mask" [T, E], nonzero where a token goes; or an "index" [T, k] of expert ids, of which
            a negative one is dropped.
        num_out_tokens: the result's rows. Fewer than there are drop the last, and more add rows of zeros. By
            default a mask's are counted, which waits for the device, and an index has T * k, as it has for 0.
        max_token_num: has no effect.

    Returns:
        The rows, and the `row_id_map` for `moe_unpermute`.
    """
    operation = "moe_permute"
    _check_map_type(operation, map_type)
    _check_map(operation, inp, routing_map)
    if map_type == "mask":
        rows = _plan_of_mask(operation, routing_map, num_out_tokens)
    else:
        if routing_map.is_floating_point() or routing_map.dtype == torch.bool:
            raise TypeError(f"{operation}: an index routing_map must hold integers, got {routing_map.dtype}")
        count = 0 if num_out_tokens is None else as_integer(operation, "num_out_tokens", num_out_tokens)
        rows = _plan_of(_rows_of_indices(routing_map), count if count > 0 else routing_map.numel())
    return dispatch(inp, rows), rows.position


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int | None = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask: the rows, each one's entry of `probs` [T, E], and the `row_id_map`."""
    operation = "moe_permute_with_probs"
    _check_map(operation, inp, routing_map)
    _check_shape(operation, "probs", probs, routing_map.shape)
    rows = _plan_of_mask(operation, routing_map, num_out_tokens)
    return dispatch(inp, rows), _by_row(probs, rows), rows.position


def moe_permute_and_pad_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, tokens_per_expert: Tensor, align_size: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`moe_permute_with_probs`, with rows of zeros that bring each expert's to a multiple of `align_size`.

    It also returns the `pad_offsets` for `moe_unpermute`, and each expert's rows with their padding. It waits
    for the device unless `tokens_per_expert` [E] is on the host.
    """
    operation = "moe_permute_and_pad_with_probs"
    _check_map(operation, inp, routing_map)
    _check_shape(operation, "probs", probs, routing_map.shape)
    _check_shape(operation, "tokens_per_expert", tokens_per_expert, routing_map.shape[1:])
    if as_integer(operation, "align_size", align_size) <= 0:
        raise ValueError(f"{operation}: align_size must be positive, got {align_size}")
    padding = -tokens_per_expert.long() % align_size
    sizes, pad_offsets = tokens_per_expert.long() + padding, (padding.cumsum(0) - padding).to(inp.device)
    position = _rows_of_mask(routing_map)
    rows = _plan_of(_padded(position, pad_offsets), int(sizes.sum()))
    return dispatch(inp, rows), _by_row(probs, rows), position, pad_offsets, sizes.to(inp.device)


def moe_unpermute(
    inp: Tensor,
    row_id_map: Tensor,
    merging_probs: Tensor | None = None,
    restore_shape: Sequence[int] | None = None,
    map_type: str = "mask",
    probs: Tensor | None = None,
    pad_offsets: Tensor | None = None,
) -> Tensor:
    """Sum each token's rows of `inp` into [T, d], in float32 and with one rounding.

    Args:
        merging_probs: weights of the routing map's shape. `probs` is its older name.
        restore_shape: the result's shape, by default [T, d].
    """
    operation = "moe_unpermute"
    _check_map_type(operation, map_type)
    check_tensors(operation, inp=inp, row_id_map=row_id_map)
    if inp.ndim != 2 or row_id_map.ndim != 2 or row_id_map.dtype != torch.int32:
        raise ValueError(
            f"{operation}: inp must be a matrix and row_id_map come from turnout's moe_permute, "
            f"got {list(inp.shape)} and {row_id_map.dtype} {list(row_id_map.shape)}"
        )
    if probs is not None and merging_probs is not None:
        raise ValueError(f"{operation}: probs is the older name of merging_probs, got both")
    weights = merging_probs if probs is None else probs
    if weights is not None:
        _check_shape(operation, "merging_probs", weights, row_id_map.shape)
    if pad_offsets is not None:
        _check_shape(operation, "pad_offsets", pad_offsets, row_id_map.shape[1:])
        row_id_map = _padded(row_id_map, pad_offsets)
    out = combine(inp, _plan_of(row_id_map, len(inp)), weights)
    if restore_shape is None or out.shape == tuple(restore_shape):
        return out
    if torch.Size(restore_shape).numel() != out.numel() or restore_shape[-1] != out.shape[1]:
        raise ValueError(f"{operation}: restore_shape must be {list(out.shape)}, got {list(restore_shape)}")
    return out.view(*restore_shape)


def _plan_of_chunks(operation: str, inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Plan:
    check_tensors(operation, inp=inp, split_sizes=split_sizes)
    _check_shape(operation, "split_sizes", split_sizes, [split_sizes.numel()])
    _check_shape(operation, "sorted_index", sorted_index, split_sizes.shape)
    if inp.ndim != 2:
        raise ValueError(f"{operation}: inp must be a matrix, got shape {list(inp.shape)}")
    if not torch.compiler.is_compiling():
        if split_sizes.is_cpu and ((split_sizes < 0).any() or split_sizes.sum() > len(inp)):
            raise ValueError(
                f"{operation}: split_sizes must count rows of inp's {len(inp)}, got {split_sizes.tolist()}"
            )
        if sorted_index.is_cpu and sorted(sorted_index.tolist()) != list(range(len(sorted_index))):
            raise ValueError(
                f"{operation}: sorted_index must name each chunk once, got {sorted_index.tolist()}"
            )
    sizes, index = (t.to(inp.device, non_blocking=True).long() for t in (split_sizes, sorted_index))
    ends = sizes.cumsum(0)
    shifts = torch.zeros_like(ends).scatter_(0, index, sizes[index].cumsum(0)) - ends
    rows = torch.arange(len(inp), device=inp.device)
    # Rows after the last chunk move past the end.
    shift = F.pad(shifts, (0, 1), value=len(inp))[torch.searchsorted(ends, rows, right=True)]
    return _plan_of((rows + shift).int()[:, None], len(inp))


def moe_sort_chunks_by_index(inp: Tensor, split_sizes: Tensor, sorted_index: Tensor) -> Tensor:
    """Split the rows of `inp` into chunks, and join those by `sorted_index`. Other rows are zero."""
    return dispatch(inp, _plan_of_chunks("moe_sort_chunks_by_index", inp, split_sizes, sorted_index))


def moe_sort_chunks_by_index_with_probs(
    inp: Tensor, probs: Tensor, split_sizes: Tensor, sorted_index: Tensor
) -> tuple[Tensor, Tensor]:
    """`moe_sort_chunks_by_index` of `inp`, and of `probs`, which has a number for each row."""
    operation = "moe_sort_chunks_by_index_with_probs"
    rows = _plan_of_chunks(operation, inp, split_sizes, sorted_index)
    _check_shape(operation, "probs", probs, inp.shape[:1])
    return dispatch(inp, rows), _by_row(probs, rows)
