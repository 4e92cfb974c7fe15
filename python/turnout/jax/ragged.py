"""Gathers over a part of the rows that only the device knows."""

from collections.abc import Mapping
from typing import Any

from jax import Array

from turnout.jax._library import (
    Arrays,
    Scalar,
    as_array,
    as_arrays,
    differentiable,
    gradient_specs,
    known,
    run,
    spec,
    split_scalar,
)


def _gather(
    operation: str,
    operands: Arrays,
    rows: int,
    options: Mapping[str, Any],
    sparse_core: bool = False,
    **forward_options: Any,
) -> Array:
    out = spec((rows, *operands["x"].shape[1:]), operands["x"].dtype)

    def forward(operands: Arrays) -> Arrays:
        return run(operation, operands, {"out": out}, {**options, **forward_options}, sparse_core=sparse_core)

    def backward(operands: Arrays, _: Arrays, grads: Arrays) -> Arrays:
        saved = {name: a for name, a in operands.items() if name != "x" or "weights" in operands}
        wanted = gradient_specs(operands, "x", "weights")
        return run(f"{operation}_backward", saved | {"grad_out": grads["out"]}, wanted, options)

    return differentiable(operands, forward, backward)["out"]


def _operands(operation: str, x: Array, indices: Array, **optional: Array | None) -> Arrays:
    required = {"x": as_array(operation, "x", x), "indices": as_array(operation, "indices", indices)}
    return required | as_arrays(operation, **optional)


def ragged_gather(
    x: Array,
    indices: Array,
    start: Scalar | None = None,
    end: Scalar | None = None,
    *,
    weights: Array | None = None,
    zero_fill: bool = True,
    sparse_core: bool = False,
) -> Array:
    """`out[i] = weights[i] * x[indices[i]]` for `start <= i < end`, from [rows, d] and [n], as [n, d].

    `start` (by default 0) and `end` (n) are ints or traced scalars, and the work follows that range. The
    other rows are zero, or without `zero_fill` hold anything. Indices may repeat. Without `weights` the copy
    is exact, for real types of whole bytes.

    On a TPU the work follows the range only with `sparse_core`, which runs the copy on the SparseCore, and
    without `weights` and `zero_fill`. That kernel has never run on a TPU. Other platforms ignore the option.
    """
    operands = _operands("ragged_gather", x, indices, weights=weights)
    first, first_operand = split_scalar("start", start)
    last, last_operand = split_scalar("end", indices.size if end is None else end)
    operands |= first_operand | last_operand
    return _gather(
        "ragged_gather",
        operands,
        indices.size,
        first | last | {"has_end": 1},
        bool(sparse_core),
        skip_zero_fill=not zero_fill,
    )


def ragged_gather_reduce(
    x: Array, indices: Array, weights: Array | None, valid: Array | None, group_size: int
) -> Array:
    """Each group's sum of `weights[i] * x[indices[i]]` over its valid i, as [n / group_size, d].

    `x` is [rows, d], and the three vectors are [n]. None stands for weights of one, or for all being valid.
    Invalid entries and their rows may hold anything. The sum is float32, rounded once to the type of `x`.
    """
    operation = "ragged_gather_reduce"
    operands = _operands(operation, x, indices, weights=weights, valid=valid)
    group_size = known(operation, "group_size", group_size)
    return _gather(operation, operands, indices.size // max(group_size, 1), {"group_size": group_size})
