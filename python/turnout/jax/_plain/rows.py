"""Gathers, and the sort of the slots by expert."""

import jax
import jax.numpy as jnp
from jax import Array

from turnout.jax._plain.fields import Fields, Results, only, scalar


class _Entries:
    """The entries of a gather that are `chosen` and name a row that exists."""

    def __init__(self, fields: Fields, chosen: Array, num_rows: int) -> None:
        indices = fields["indices"]
        self.live = chosen & (indices >= 0) & (indices < num_rows)
        self.indices = jnp.where(self.live, indices, 0)
        self.weights = fields.get("weights")

    def take(self, x: Array) -> Array:
        if x.shape[0] == 0:
            return jnp.zeros((self.indices.size, x.shape[1]), x.dtype)
        return only(x[self.indices], self.live)

    def weigh(self, rows: Array) -> Array:
        rows = rows.astype(jnp.float32)
        return only(
            rows if self.weights is None else rows * self.weights.astype(jnp.float32)[:, None], self.live
        )


def _in_range(fields: Fields) -> Array:
    places = jnp.arange(fields["indices"].size)
    return (places >= scalar(fields, "start")) & (places < scalar(fields, "end"))


def _is_valid(fields: Fields) -> Array:
    return jnp.broadcast_to(fields.get("valid", True), fields["indices"].shape).astype(bool)


def ragged_gather(fields: Fields, wanted: Fields) -> Results:
    entries = _Entries(fields, _in_range(fields), fields["x"].shape[0])
    if fields.get("sparse_core") and fields["x"].size and entries.indices.size:
        from turnout.jax._sparse_core import gather  # It imports Pallas.

        rows = gather(fields["x"], entries.indices, scalar(fields, "start"), scalar(fields, "end"))
        rows = rows if fields.get("skip_zero_fill") else only(rows, entries.live)
    else:
        rows = entries.take(fields["x"])
    return {"out": entries.weigh(rows) if "weights" in fields else rows}


def ragged_gather_reduce(fields: Fields, wanted: Fields) -> Results:
    entries = _Entries(fields, _is_valid(fields), fields["x"].shape[0])
    groups, width = wanted["out"].shape
    rows = entries.weigh(entries.take(fields["x"]))
    return {"out": rows.reshape(groups, fields["group_size"], width).sum(1)}


def _gather_gradients(fields: Fields, wanted: Fields, chosen: Array, grad_rows: Array) -> Results:
    num_rows = (wanted["grad_x"] if "grad_x" in wanted else fields["x"]).shape[0]
    entries = _Entries(fields, chosen, num_rows)
    results = {"grad_x": jax.ops.segment_sum(entries.weigh(grad_rows), entries.indices, num_rows)}
    if "grad_weights" in wanted:
        products = grad_rows.astype(jnp.float32) * entries.take(fields["x"]).astype(jnp.float32)
        results["grad_weights"] = only(products, entries.live).sum(1)
    return results


def ragged_gather_backward(fields: Fields, wanted: Fields) -> Results:
    return _gather_gradients(fields, wanted, _in_range(fields), fields["grad_out"])


def ragged_gather_reduce_backward(fields: Fields, wanted: Fields) -> Results:
    grad_rows = jnp.repeat(fields["grad_out"], fields["group_size"], axis=0)
    return _gather_gradients(fields, wanted, _is_valid(fields), grad_rows)


def plan(fields: Fields, wanted: Fields) -> Results:
    ids, (count,) = fields["ids"], wanted["group_sizes"].shape
    local = (ids - scalar(fields, "expert_offset")).ravel()
    kept = (local >= 0) & (local < count)
    experts, order = jax.lax.sort_key_val(
        jnp.where(kept, local, count), jnp.arange(ids.size, dtype=jnp.int32)
    )
    position = jnp.where(kept, jnp.argsort(order), -1).reshape(ids.shape)
    ends = jnp.searchsorted(experts, jnp.arange(count + 1)) if ids.size else jnp.zeros(count + 1, jnp.int32)
    return {"order": order, "position": position, "group_sizes": jnp.diff(ends)}


def take(x: Array, indices: Array) -> Array:
    """The rows of x, with zeros for an index out of range."""
    return _Entries({"indices": indices}, jnp.array(True), len(x)).take(x)


def slots_of_rows(fields: Fields) -> Array:
    """Each row's slot, or -1 if it has none or a dropped one."""
    order, position = fields["order"], fields["position"]
    return jnp.where(take(position.reshape(-1, 1) + 1, order)[:, 0] > 0, order, -1)


def dispatch(fields: Fields, wanted: Fields) -> Results:
    return {"out": take(fields["x"], slots_of_rows(fields) // max(fields["position"].shape[1], 1))}


def combine(fields: Fields, wanted: Fields) -> Results:
    position, rows = fields["position"], fields["rows"]
    weights = {"weights": fields["weights"].ravel()} if "weights" in fields else {}
    entries = _Entries({"indices": position.ravel()} | weights, jnp.array(True), len(rows))
    return {"out": entries.weigh(entries.take(rows)).reshape(*position.shape, rows.shape[1]).sum(1)}


def combine_backward(fields: Fields, wanted: Fields) -> Results:
    position = fields["position"]
    grad_rows = dispatch({**fields, "x": fields["grad_out"]}, {})["out"].astype(jnp.float32)
    results = {"grad_rows": grad_rows}
    if "weights" in fields:
        weights = take(fields["weights"].reshape(-1, 1), slots_of_rows(fields))
        results["grad_rows"] = grad_rows * weights.astype(jnp.float32)
    if "grad_weights" in wanted:
        dots = (grad_rows * fields["rows"].astype(jnp.float32)).sum(1, keepdims=True)
        results["grad_weights"] = take(dots, position.ravel()).reshape(position.shape)
    return results
