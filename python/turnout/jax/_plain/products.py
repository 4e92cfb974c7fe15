"""The grouped products, as `jax.lax.ragged_dot`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from turnout.jax._plain.fields import Fields, Results, only, scalar

_SUM_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


class LocalGroups:
    """The local groups, with their rows moved to the front, where `jax.lax.ragged_dot` expects them."""

    def __init__(self, fields: Fields, count: int, num_rows: int) -> None:
        def add_up_to_last_row(a: Array, b: Array) -> Array:
            return a + jnp.minimum(b, num_rows - a)

        sizes = jnp.clip(fields["group_sizes"], 0, num_rows).astype(jnp.int32)
        begins = jax.lax.associative_scan(add_up_to_last_row, jnp.pad(sizes, (1, 0)))
        bounds = begins[jnp.clip(scalar(fields, "group_offset") + jnp.arange(count + 1), 0, sizes.size)]
        self.first_row, self.sizes = bounds[0], jnp.diff(bounds)
        self.group_of_row = jnp.searchsorted(bounds[1:] - bounds[0], jnp.arange(num_rows), side="right")
        self.live = self.group_of_row < count

    def to_front(self, rows: Array) -> Array:
        return only(jnp.roll(rows, -self.first_row, axis=0), self.live)

    def to_place(self, rows: Array) -> Array:
        return jnp.roll(only(rows, self.live), self.first_row, axis=0)


def _precision(fields: Fields) -> dict[str, Any]:
    float32 = jax.lax.Precision.HIGH if fields.get("allow_tf32") else jax.lax.Precision.HIGHEST
    return {
        "precision": float32 if fields["x"].dtype == jnp.float32 else jax.lax.Precision.DEFAULT,
        "preferred_element_type": jnp.float32,
    }


def grouped_gemm(fields: Fields, wanted: Fields) -> Results:
    x, w = fields["x"], fields["w"]
    out = jnp.zeros(wanted["out"].shape, jnp.float32)
    if out.size == 0 or w.shape[0] == 0:
        return {"out": out}
    groups = LocalGroups(fields, w.shape[0], x.shape[0])
    if x.size > 0:
        out = jax.lax.ragged_dot(groups.to_front(x), w, groups.sizes, **_precision(fields))
    if "bias" in fields:
        out += fields["bias"].astype(jnp.float32)[groups.group_of_row]
    return {"out": groups.to_place(out)}


def grouped_gemm_weight_grad(fields: Fields, wanted: Fields) -> Results:
    (name, result), y = *wanted.items(), fields["grad_out"]
    count = result.shape[0]
    groups = LocalGroups(fields, count, y.shape[0])
    y = groups.to_front(y)
    if name == "grad_bias":
        return {name: jax.ops.segment_sum(y.astype(jnp.float32), groups.group_of_row, count)}
    x = groups.to_front(fields["x"])
    if 0 in (count, x.size, y.size):
        return {name: jnp.zeros((count, x.shape[1], y.shape[1]))}
    return {name: jax.lax.ragged_dot_general(x, y, groups.sizes, _SUM_OVER_ROWS, **_precision(fields))}
