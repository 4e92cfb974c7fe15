"""Expert parallelism on `torch.distributed`: each rank has its own tokens and one run of the experts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from turnout._rules.options import (
    Mode,
    check_parallel_options,
    check_token_shapes,
    environment_flag,
    sender_capacity,
    shard_capacity,
)
from turnout.torch._collectives import Splits, all_gather, all_to_all, reduce_scatter
from turnout.torch._operator import with_shape
from turnout.torch._training import autocast
from turnout.torch.dispatch import Plan, combine, dispatch, plan
from turnout.torch.experts import experts
from turnout.torch.quantized import Quantized

_CHECKS_VALUES = environment_flag("TURNOUT_CHECK")


@dataclass
class _Shard:
    """This rank's experts. `compute(x, ids, weights, **options)` runs them."""

    group: "dist.ProcessGroup"
    rank: int
    ranks: int
    local_experts: int
    compute: Callable[..., Tensor]

    @property
    def offset(self) -> int:
        return self.rank * self.local_experts

    @property
    def all_experts(self) -> int:
        return self.ranks * self.local_experts

    def run(self, x: Tensor, routing: Tensor, total_experts: int | None = None) -> Tensor:
        """`total_experts` is for slots of the whole layer. Rows that were picked for this rank need none."""
        ids, weights = _ids_of(routing), routing[..., 1]
        return self.compute(x, ids, weights, expert_offset=self.offset, total_experts=total_experts)


def _pack_routing(ids: Tensor, weights: Tensor, num_experts: int) -> Tensor:
    """float32 [T, k, 2], so that one message carries both. Ids count from 1, so zeros are a dropped slot."""
    return torch.stack(((ids.clamp(-1, num_experts) + 1).float(), weights.float()), dim=-1)


def _ids_of(routing: Tensor) -> Tensor:
    return routing.detach()[..., 0].int() - 1


def _dispatch_with_routing(x: Tensor, routing: Tensor, routes: Plan) -> tuple[Tensor, Tensor]:
    """Each row as a token of its own, with one choice: [rows, d] and [rows, 1, 2]."""
    by_slot = Plan(routes.order, routes.position.view(-1, 1), routes.group_sizes)
    return dispatch(x, routes), dispatch(routing.view(-1, 2), by_slot).unsqueeze(1)


def _overflow(sizes: Tensor, capacity: int) -> Tensor:
    return (sizes - capacity).clamp(min=0).sum(dtype=torch.int32)


def _ring(shard: _Shard, x: Tensor, routing: Tensor, capacity: int | None) -> tuple[Tensor, Tensor]:
    x, routing = all_gather(x, shard.group), all_gather(routing, shard.group)
    if capacity is None or capacity >= routing.shape[0] * routing.shape[1]:
        partial = shard.run(x, routing, shard.all_experts)
        return reduce_scatter(partial, shard.group), x.new_zeros((), dtype=torch.int32)
    order, position, sizes = plan(_ids_of(routing), shard.local_experts, expert_offset=shard.offset)
    routes = Plan(order[:capacity], position.where(position < capacity, -1), sizes)
    partial = combine(shard.run(*_dispatch_with_routing(x, routing, routes)), routes)
    return reduce_scatter(partial, shard.group), _overflow(sizes.sum(), capacity)


def _padded(routes: Plan, counts: Tensor, split: int) -> Plan:
    """The plan with `split` rows for each rank: the first of its `counts` rows, then empty ones."""
    ends = counts.cumsum(0)
    begins = ends - counts
    rows = begins[:, None] + torch.arange(split, device=counts.device)
    order = routes.order[rows.clamp(max=routes.order.shape[0] - 1)].where(rows < ends[:, None], -1)
    rank = torch.bucketize(routes.position, ends, right=True)
    place = routes.position - begins[rank]
    position = (rank * split + place).where((routes.position >= 0) & (place < split), -1)
    return Plan(order.flatten(), position, routes.group_sizes)


def _all_to_all(shard: _Shard, x: Tensor, routing: Tensor, capacity: int | None) -> tuple[Tensor, Tensor]:
    routes = plan(_ids_of(routing), shard.all_experts)
    counts = routes.group_sizes.view(shard.ranks, shard.local_experts).sum(1)
    sent: Splits = None
    received: Splits = None
    if capacity is None:
        sent, received = torch.stack((counts, all_to_all(counts, shard.group))).tolist()
        routes = Plan(routes.order[: sum(sent or ())], routes.position, routes.group_sizes)
        dropped = x.new_zeros((), dtype=torch.int32)
    else:
        split = sender_capacity(capacity, shard.ranks, routes.order.shape[0])
        routes, dropped = _padded(routes, counts, split), _overflow(counts, split)
    x, routing = [
        all_to_all(rows, shard.group, sent, received) for rows in _dispatch_with_routing(x, routing, routes)
    ]
    return combine(all_to_all(shard.run(x, routing), shard.group, received, sent), routes), dropped


def _check_tokens(x: Tensor, ids: Tensor, weights: Tensor) -> None:
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"expert_parallel: ids must be int32 or int64, got {ids.dtype}")
    if not weights.is_floating_point():
        raise TypeError(f"expert_parallel: weights must have a float type, got {weights.dtype}")
    check_token_shapes("expert_parallel", x.shape, ids.shape, weights.shape)


def _check_ranks_agree(shard: _Shard, device: torch.device, sizes: dict[str, int]) -> None:
    if torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return
    table = all_gather(torch.tensor([list(sizes.values())], device=device), shard.group)
    for name, values in zip(sizes, table.T.tolist(), strict=True):
        if len(set(values)) > 1:
            raise ValueError(f"expert_parallel: every rank must have the same {name}, got {values}")


def expert_parallel(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w_up: Tensor | Quantized | tuple[Tensor, Tensor] | tuple[Quantized, Quantized],
    w_down: Tensor | Quantized,
    *,
    group: "dist.ProcessGroup",
    mode: Mode = "ring",
    capacity_factor: float | None = None,
    **experts_options: Any,
) -> tuple[Tensor, Tensor]:
    """`experts` with the experts spread over the P ranks of `group`. Rank p owns the p-th run of L experts.

    Every rank makes the same calls in both passes, with the same T (pad with id -1), except that T is free in
    "all_to_all" mode with no `capacity_factor`. That case alone waits for the device.

    Args:
        x: [T, d], this rank's tokens. T may be several axes.
        ids: [T, k], their global expert ids.
        weights: [T, k], their routing weights.
        w_up: this rank's [L, d, 2n], in any form that `experts` takes.
        w_down: this rank's [L, n, d].
        group: the process group, such as `torch.distributed.group.WORLD`.
        mode: "ring" gathers all tokens on every rank and scatters the sums. "all_to_all" sends each slot's
            row to its expert's rank and back.
        capacity_factor: f gives a rank ceil(f * T * k) rows, which "all_to_all" shares equally among the
            senders. Overflow drops the highest experts first, and their latest tokens first.
        **experts_options: as for `experts`, `recipe` included, with this rank's biases.

    Returns:
        y [T, d], and an int32 device scalar: the slots that this rank dropped for lack of capacity.
    """
    check_parallel_options("expert_parallel", mode, capacity_factor)
    if group is None:
        raise ValueError(f"expert_parallel: mode {mode!r} needs a process group as group, got None")
    for name in ("expert_offset", "expert_map", "total_experts"):
        if name in experts_options:
            raise ValueError(f"expert_parallel: {name} must be left out, since the rank sets it")
    if "out" in experts_options:
        raise ValueError("expert_parallel: out must be left out, since the result comes from other ranks")
    _check_tokens(x, ids, weights)

    def compute(x: Tensor, ids: Tensor, weights: Tensor, **shard_options: Any) -> Tensor:
        return experts(x, ids, weights, w_up, w_down, **shard_options, **experts_options)

    shard = _Shard(group, dist.get_rank(group), dist.get_world_size(group), w_down.shape[0], compute)
    tokens = autocast(x.flatten(0, -2))  # Before the rows travel, rather than after.
    routing = _pack_routing(ids, weights, shard.all_experts).flatten(0, -3)
    count, k = routing.shape[:2]
    if _CHECKS_VALUES:
        sizes = {"number of experts": shard.local_experts, "d": x.shape[-1]}
        if mode == "ring" or capacity_factor is not None:
            sizes |= {"T": count, "k": k}
        _check_ranks_agree(shard, x.device, sizes)

    capacity = shard_capacity(capacity_factor, count * k)
    y, dropped = (_ring if mode == "ring" else _all_to_all)(shard, tokens, routing, capacity)
    return with_shape(y, (*x.shape[:-1], y.shape[-1])), dropped
