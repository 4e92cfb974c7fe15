"""`vmap` of `plan`, `dispatch` and `combine` as one call, on the elements' rows laid end to end."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from turnout.jax._library import run, spec
from turnout.jax._primitive import Arrays, Call, batch_in_a_loop

_MOST_EXPERTS, _MOST_ROWS = 8192, 2**31 - 1  # Of one call.


def _stacked(operands: Sequence[Array], axes: Sequence[int | None], call: Call) -> tuple[int, Arrays]:
    size = next(array.shape[axis] for array, axis in zip(operands, axes, strict=True) if axis is not None)
    return size, {
        name: jax.lax.broadcast(array, [size]) if axis is None else jnp.moveaxis(array, axis, 0)
        for name, array, axis in zip(call.operands, operands, axes, strict=True)
    }


def _firsts(size: int, step: int, like: Array) -> Array:
    """Where each element starts, along the first axis of `like`."""
    return step * jnp.arange(size, dtype=like.dtype).reshape(size, *[1] * (like.ndim - 1))


def _plan(operands: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[Any, list[int]]:
    """Each element has experts of its own, and one more that takes its dropped slots."""
    size, arrays = _stacked(operands, axes, call)
    wanted = dict(call.results)
    (count,), (tokens, k) = wanted["group_sizes"].shape, wanted["position"].shape
    offset = dict(call.options).get("expert_offset") or 0
    if not 0 < size * (count + 1) <= _MOST_EXPERTS or max(size * tokens * k, abs(offset)) > _MOST_ROWS:
        return batch_in_a_loop(operands, axes, call=call)
    ids = (
        arrays["ids"]
        - offset
        - arrays.get("expert_offset_tensor", jnp.zeros(size, jnp.int32)).reshape(size, 1, 1)
    )
    kept = (ids >= 0) & (ids < count)
    ids = jnp.where(kept, ids, count) + _firsts(size, count + 1, ids)
    shapes = {
        "order": (size * tokens * k,),
        "position": (size * tokens, k),
        "group_sizes": (size * (count + 1),),
    }
    made = run(
        "plan", {"ids": ids.reshape(size * tokens, k)}, {n: spec(s, jnp.int32) for n, s in shapes.items()}, {}
    )
    order, position = made["order"].reshape(size, tokens * k), made["position"].reshape(size, tokens, k)
    found = {
        "order": order - _firsts(size, tokens * k, order),
        "position": jnp.where(kept, position - _firsts(size, tokens * k, position), -1),
        "group_sizes": made["group_sizes"].reshape(size, count + 1)[:, :count],
    }
    return [found[name] for name in wanted], [0] * len(wanted)


def _move(operands: Sequence[Array], axes: Sequence[int | None], *, call: Call) -> tuple[Any, list[int]]:
    size, arrays = _stacked(operands, axes, call)
    _, tokens, k = arrays["position"].shape
    rows = arrays["order" if "order" in arrays else "rows"].shape[1]
    if size * max(rows, tokens * k) > _MOST_ROWS:
        return batch_in_a_loop(operands, axes, call=call)
    for name, limit in (("position", rows), ("order", tokens * k)):
        if (index := arrays.get(name)) is not None:  # An index that was out of range stays so.
            moved = jnp.where(index < limit, index + _firsts(size, limit, index), size * limit)
            arrays[name] = jnp.where(index < 0, index, moved)
    joined = {name: array.reshape(size * array.shape[1], *array.shape[2:]) for name, array in arrays.items()}
    wanted = {name: spec((size * s.shape[0], *s.shape[1:]), s.dtype) for name, s in call.results}
    found = run(call.operation, joined, wanted, dict(call.options))
    return [found[name].reshape(size, *s.shape) for name, s in call.results], [0] * len(wanted)


JOINED_ROWS: dict[str, Callable[..., Any]] = {"plan": _plan} | dict.fromkeys(
    ("dispatch", "combine", "combine_backward"), _move
)
