"""Expert parallelism inside `jax.shard_map`: each shard has its own tokens and one run of the experts."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from turnout._rules.options import Mode, check_parallel_options, sender_capacity, shard_capacity
from turnout.jax._library import align, known
from turnout.jax._operands import Weight, as_key, as_weight
from turnout.jax._routing import flat
from turnout.jax.dispatch import Plan, combine, dispatch, plan
from turnout.jax.experts import experts, token_arrays


class _Tokens(NamedTuple):
    x: Array
    ids: Array
    weights: Array

    def as_rows(self, routes: Plan) -> "_Tokens":
        """Each row of the plan as a token of its own, with one choice. An empty row has id -1."""
        by_slot = routes._replace(position=routes.position.reshape(-1, 1))
        ids = dispatch(self.ids.reshape(-1, 1) + 1, by_slot) - 1
        weights = dispatch(self.weights.reshape(-1, 1).astype(jnp.float32), by_slot)
        return _Tokens(dispatch(self.x, routes), ids, weights)


class _Shard(NamedTuple):
    """This shard's experts. `run(x, ids, weights)` takes global ids."""

    axis: Hashable
    shards: int
    local_experts: int
    offset: Array
    run: Callable[[Array, Array, Array], Array]

    def exchange(self, rows: Any) -> Any:
        """Send the p-th of the equal parts of the rows to shard p."""
        return jax.lax.all_to_all(rows, self.axis, 0, 0, tiled=True)


def _overflow(sizes: Array, capacity: int) -> Array:
    return jnp.maximum(sizes - capacity, 0).sum(dtype=jnp.int32)


def _ring(shard: _Shard, own: _Tokens, capacity: int | None) -> tuple[Array, Array]:
    tokens = jax.lax.all_gather(own, shard.axis, tiled=True)
    if capacity is None or capacity >= tokens.ids.size:
        partial, dropped = shard.run(*tokens), jnp.zeros((), jnp.int32)
    else:
        order, position, sizes = plan(tokens.ids, shard.local_experts, expert_offset=shard.offset)
        routes = Plan(order[:capacity], jnp.where(position < capacity, position, -1), sizes)
        partial, dropped = (
            combine(shard.run(*tokens.as_rows(routes)), routes),
            _overflow(sizes.sum(), capacity),
        )
    return jax.lax.psum_scatter(partial, shard.axis, tiled=True), dropped


def _padded(routes: Plan, counts: Array, split: int) -> Plan:
    """The plan with `split` rows for each shard: the first of its `counts` rows, then empty ones."""
    ends = jnp.cumsum(counts)
    begins = ends - counts
    rows = begins[:, None] + jnp.arange(split, dtype=jnp.int32)
    order = jnp.where(rows < ends[:, None], routes.order[rows], -1)
    receiver = (routes.position[..., None] >= ends).sum(-1, dtype=jnp.int32)
    place = routes.position - begins[receiver]
    position = jnp.where((routes.position >= 0) & (place < split), receiver * split + place, -1)
    return Plan(order.ravel(), position, routes.group_sizes)


def _all_to_all(shard: _Shard, own: _Tokens, capacity: int | None) -> tuple[Array, Array]:
    routes = plan(own.ids, shard.shards * shard.local_experts)
    counts = routes.group_sizes.reshape(shard.shards, shard.local_experts).sum(1, dtype=jnp.int32)
    # Shapes are static, so with no capacity every split has room for all of a sender's slots.
    split = own.ids.size if capacity is None else sender_capacity(capacity, shard.shards, own.ids.size)
    routes = _padded(routes, counts, split)
    results = shard.run(*shard.exchange(own.as_rows(routes)))
    return combine(shard.exchange(results), routes), _overflow(counts, split)


def _axis_size(group: Hashable, mode: str) -> int:
    problem = (
        f"expert_parallel: mode {mode!r} needs the name of an axis of an enclosing shard_map as group, "
        f"got {group!r}"
    )
    if group is None:
        raise ValueError(problem)
    try:
        return jax.lax.axis_size(group)
    except NameError:
        raise ValueError(problem) from None


def expert_parallel(
    x: Array,
    ids: Array,
    weights: Array,
    w_up: Weight | tuple[Weight, Weight],
    w_down: Weight,
    *,
    group: Hashable,
    mode: Mode = "ring",
    capacity_factor: float | None = None,
    **experts_options: Any,
) -> tuple[Array, Array]:
    """`experts` with the experts spread over a mesh axis. Call it inside `jax.shard_map`.

    Args:
        x: [..., d], this shard's T tokens.
        ids: [..., k], their global expert ids. Shard p owns the p-th run of L experts.
        weights: [..., k], their routing weights.
        w_up: this shard's [L, d, 2n], in any form that `experts` takes.
        w_down: this shard's [L, n, d].
        group: the name of the mesh axis, or a tuple of names.
        mode: "ring" is an all-gather of the tokens and a reduce-scatter of the sums. "all_to_all" sends
            each slot's row to its expert's shard and back, in equal padded splits.
        capacity_factor: f gives a shard ceil(f * T * k) rows. Without it, "all_to_all" pads every split to
            T * k rows. docs/expert-parallelism.md has the rule by which overflow is dropped.
        **experts_options: as for `experts`, with this shard's biases. Shards may share a `key`: each
            draws its own bits from it.

    Returns:
        y, with the shape of x, and an int32 scalar: the slots that this shard dropped for lack of capacity.
    """
    return over_shards(experts, x, ids, weights, w_up, w_down, group, mode, capacity_factor, experts_options)


def over_shards(
    local: Callable[..., Array],
    x: Array,
    ids: Array,
    weights: Array,
    w_up: Weight | tuple[Weight, Weight],
    w_down: Weight,
    group: Hashable,
    mode: Mode,
    capacity_factor: float | None,
    experts_options: dict[str, Any],
) -> tuple[Array, Array]:
    """`expert_parallel`, in which each shard calls `local` as it would `experts`."""
    operation = "expert_parallel"
    capacity_factor = known(operation, "capacity_factor", capacity_factor)
    check_parallel_options(operation, mode, capacity_factor)
    for name in ("expert_offset", "expert_map", "total_experts"):
        if name in experts_options:
            raise ValueError(f"expert_parallel: {name} must be left out, since the shard sets it")
    own = _Tokens(*map(flat, token_arrays(operation, x, ids, weights).values()))
    if not jnp.issubdtype(own.weights.dtype, jnp.floating):
        raise TypeError(f"expert_parallel: weights must have a float type, got {own.weights.dtype}")
    shards, local_experts = _axis_size(group, mode), as_weight(operation, "w_down", w_down).shape[0]
    offset = jax.lax.axis_index(group) * local_experts
    if (key := experts_options.get("key")) is not None:
        experts_options["key"] = jax.random.fold_in(as_key(operation, key), jax.lax.axis_index(group))

    def run(x: Array, ids: Array, weights: Array) -> Array:
        # With even routing a shard keeps as many slots as its own tokens have, whatever else the call holds.
        total = max(local_experts * ids.size // max(own.ids.size, 1), local_experts) or None
        return local(
            x, ids, weights, w_up, w_down, expert_offset=offset, total_experts=total, **experts_options
        )

    shard = _Shard(group, shards, local_experts, offset, run)
    # XLA refuses to all-gather an empty array, and with no slots the modes do not differ.
    exchange = _ring if mode == "ring" and own.ids.size > 0 else _all_to_all
    y, dropped = exchange(shard, own, shard_capacity(capacity_factor, own.ids.size))
    # The count belongs to this shard even where it is a constant.
    return y.reshape(x.shape), align({"dropped": dropped, "offset": offset})["dropped"]
