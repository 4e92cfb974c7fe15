"""How `turnout.jax` calls the C API, and gives a call its gradient."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from turnout._rules.options import check_float_name
from turnout.jax import _private
from turnout.jax._primitive import Call, Spec, primitive

Arrays = dict[str, Array]
Scalar = int | Array


def spec(shape: Sequence[int], dtype: DTypeLike) -> Spec:
    return Spec(tuple(map(operator.index, shape)), np.dtype(dtype))


def like(array: Any) -> Spec:
    return spec(array.shape, array.dtype)


def gradient_specs(operands: Arrays, *names: str) -> dict[str, Spec]:
    """The results "grad_<name>", for those of `names` that are among the operands."""
    return {f"grad_{name}": like(operands[name]) for name in names if name in operands}


def as_array(operation: str, name: str, value: object) -> Array:
    if not isinstance(value, Array | np.ndarray | np.generic):
        raise TypeError(f"{operation}: {name} must be an array, got {type(value).__name__}")
    return jnp.asarray(value)


def as_arrays(operation: str, **values: object) -> Arrays:
    """Optional arguments: those that are not None."""
    return {name: as_array(operation, name, value) for name, value in values.items() if value is not None}


def float_type(operation: str, dtype: DTypeLike) -> np.dtype[Any]:
    """The argument `dtype`, which must be one that products take."""
    found = np.dtype(dtype)
    check_float_name(operation, "dtype", found.name)
    return found


def split_scalar(name: str, value: Scalar | None) -> tuple[dict[str, Any], Arrays]:
    """An int as the option `name`, or a device scalar as the operand that the C API adds to it."""
    if isinstance(value, Array | np.ndarray):
        return {}, {f"{name}_tensor": jnp.asarray(value)}
    return {name: value}, {}


def _whole(array: Array) -> Array:
    is_sharded = any(axes is not None for axes in jax.typeof(array).sharding.spec)
    return jax.sharding.reshard(array, PartitionSpec()) if is_sharded else array


def align(arrays: Arrays) -> Arrays:
    """The arrays, whole on each device and all varying over the same `shard_map` axes.

    JAX differentiates these casts, and so sums the gradient of a weight that the shards share.
    """
    varying = {name: jax.typeof(array).manual_axis_type.varying for name, array in arrays.items()}
    every_axis = frozenset().union(*varying.values())

    def aligned(array: Array, missing: frozenset[Any]) -> Array:
        return jax.lax.pcast(array, tuple(sorted(missing, key=str)), to="varying") if missing else array

    return {name: aligned(_whole(array), every_axis - varying[name]) for name, array in arrays.items()}


def known(operation: str, name: str, option: Any) -> Any:
    """An option as a Python value."""
    if isinstance(option, _private.Tracer):
        raise TypeError(f"{operation}: {name} must be known while JAX traces, got a traced value")
    return option.item() if getattr(option, "shape", None) == () else option


def run(
    operation: str,
    operands: Arrays,
    results: Mapping[str, Spec],
    options: Mapping[str, Any],
    transposed: Sequence[str] = (),
) -> Arrays:
    """Call an operation. Names are those of its struct's fields, and an option of None is left at zero."""
    operands = align(operands)
    given = [(name, known(operation, name, v)) for name, v in options.items() if v is not None]
    call = Call(operation, tuple(operands), tuple(results.items()), tuple(given), tuple(transposed))
    call.workspace_bytes(list(operands.values()), gpu=False)  # Errors belong to the line that made the call.
    return dict(zip(results, primitive(operation).bind(*operands.values(), call=call), strict=True))


def differentiable(
    operands: Arrays,
    forward: Callable[[Arrays], Arrays],
    backward: Callable[[Arrays, Arrays, Arrays], Arrays],
    forward_for_training: Callable[[Arrays], Arrays] | None = None,
) -> Arrays:
    """`forward(operands)`, whose gradients are `backward(operands, results, the results' gradients)`.

    That returns "grad_<name>" for each operand that has a gradient. Only `backward` sees the further results
    of `forward_for_training`.
    """

    def forward_rule(operands: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
        results = (forward_for_training or forward)(operands)
        public = {"out": results["out"]} if forward_for_training else results
        return public, (operands, results)

    def backward_rule(saved: tuple[Arrays, Arrays], grads: Arrays) -> tuple[dict[str, Array | None]]:
        only_integers = all(grad.dtype == jax.dtypes.float0 for grad in grads.values())
        found = {} if only_integers else backward(*saved, grads)
        return ({name: found.get(f"grad_{name}") for name in saved[0]},)

    function = jax.custom_vjp(forward)
    function.defvjp(forward_rule, backward_rule)
    return function(align(operands))
