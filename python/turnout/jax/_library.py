"""How `turnout.jax` calls the C API, and gives a call its gradient."""

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from turnout._rules.options import check_float_name
from turnout.jax import _private
from turnout.jax._primitive import Arrays as Arrays
from turnout.jax._primitive import Call, Spec, vary_alike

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


def _resharded(array: Array, wanted: NamedSharding | None) -> Array:
    now = jax.typeof(array).sharding
    if wanted is None and not any(now.spec):
        return array
    wanted = wanted or NamedSharding(now.mesh, PartitionSpec())
    if (*wanted.spec, *[None] * (array.ndim - len(wanted.spec))) == tuple(now.spec):
        return array
    return jax.sharding.reshard(array, wanted)  # type: ignore[no-any-return]


def align(arrays: Arrays, shardings: Mapping[str, NamedSharding] | None = None) -> Arrays:
    """The arrays, all varying over the same `shard_map` axes, and whole but for their explicit `shardings`.

    JAX differentiates these casts, and so sums the gradient of a weight that the shards share.
    """
    placed = [_resharded(array, (shardings or {}).get(name)) for name, array in arrays.items()]
    return dict(zip(arrays, vary_alike(placed), strict=True))


def known(operation: str, name: str, option: Any) -> Any:
    """An option as a Python value."""
    if isinstance(option, _private.Tracer):
        raise TypeError(f"{operation}: {name} must be known while JAX traces, got a traced value")
    return option.item() if getattr(option, "shape", None) == () else option


def given_options(operation: str, options: Mapping[str, Any]) -> tuple[tuple[str, Any], ...]:
    return tuple((name, known(operation, name, v)) for name, v in options.items() if v is not None)


def run(
    operation: str,
    operands: Arrays,
    results: Mapping[str, Spec],
    options: Mapping[str, Any],
    transposed: Sequence[str] = (),
    sparse_core: bool = False,
) -> Arrays:
    """Call an operation. Names are those of its struct's fields, and an option of None is left at zero."""
    operands, given = align(operands), given_options(operation, options)
    call = Call(operation, tuple(operands), tuple(results.items()), given, tuple(transposed), sparse_core)
    call.workspace_bytes(list(operands.values()), gpu=False)  # Errors belong to the line that made the call.
    return call.bind(operands)


def differentiable(
    operands: Arrays,
    forward: Callable[[Arrays], Arrays],
    backward: Callable[[Arrays, Arrays, Arrays], Arrays],
    forward_for_training: Callable[[Arrays], Arrays] | None = None,
    aligned: Callable[[Arrays], Arrays] = align,
) -> Arrays:
    """`forward(operands)`, whose gradients are `backward(operands, results, the results' gradients)`.

    That returns "grad_<name>" for each operand that has a gradient. With `forward_for_training`, the caller
    sees only its result "out", and `backward` only the others.
    """

    def forward_rule(operands: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
        results = (forward_for_training or forward)(operands)
        if forward_for_training is None:
            return results, (operands, results)
        return {"out": results.pop("out")}, (operands, results)

    def backward_rule(saved: tuple[Arrays, Arrays], grads: Arrays) -> tuple[dict[str, Array | None]]:
        only_integers = all(grad.dtype == jax.dtypes.float0 for grad in grads.values())
        found = {} if only_integers else backward(*saved, grads)
        return ({name: found.get(f"grad_{name}") for name in saved[0]},)

    function = jax.custom_vjp(forward)
    function.defvjp(forward_rule, backward_rule)
    return function(aligned(operands))
