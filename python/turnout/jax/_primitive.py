"""Each operation of the C API as a JAX primitive: its checks, result types, batching and lowering."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import JaxprEqn, Primitive
from jax.sharding import PartitionSpec

from turnout import _C
from turnout.jax import _private
from turnout.jax._cards import passed_paths
from turnout.jax._plain import PLAIN_OPERATIONS

Arrays = dict[str, Array]

_TARGET = "turnout"
jax.ffi.register_ffi_target(_TARGET, _C.xla_handler(False), platform="cpu")
jax.ffi.register_ffi_target(_TARGET, _C.xla_handler(True), platform="CUDA")

_DLPACK_CODES = {
    **{f"int{bits}": 0 for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 1 for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 2 for bits in (16, 32, 64)},
    "bfloat16": 4,
    "bool": 6,
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
    "float8_e8m0fnu": 14,
}

# For the operations that have rules of their own. Their modules fill these in.
BATCHING_RULES: dict[str, Callable[..., Any]] = {}
JVP_RULES: dict[str, Callable[..., Any]] = {}
TRANSPOSE_RULES: dict[str, Callable[..., Any]] = {}
BUFFER_RULES: dict[str, Callable[["Call", Sequence[Any], bool], "Buffers"]] = {}
# No gradient flows back through these.
_CONSTANT_OPERATIONS = ("plan", "update_bias", "quantize", "dequantize", "convert_scales")

# Operands that are read for one result alone. They go with it, so that they need not be kept for the
# backward pass.
_READ_ONLY_FOR = {
    ("combine_backward", "rows"): "grad_weights",
    ("ragged_gather_backward", "x"): "grad_weights",
    ("ragged_gather_reduce_backward", "x"): "grad_weights",
}


@dataclass(frozen=True)
class Spec:
    """A result's shape and element type."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@dataclass(frozen=True)
class Buffers:
    """What only the library's custom call knows of: further scratch, and operands that results overwrite."""

    scratch: Mapping[str, Spec] = field(default_factory=dict)
    overwrites: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Call:
    """All of a call but the operands' values. Names are those of the fields of the operation's struct."""

    operation: str
    operands: tuple[str, ...]
    results: tuple[tuple[str, Spec], ...]
    options: tuple[tuple[str, Any], ...]
    transposed: tuple[str, ...] = ()
    """The tensors that the library sees with their last two axes swapped."""
    sparse_core: bool = False
    """Whether a TPU runs it there."""

    def bind(self, operands: Arrays) -> Arrays:
        found = primitive(self.operation).bind(*vary_alike(list(operands.values())), call=self)
        return dict(zip(dict(self.results), found, strict=True))

    @property
    def is_quantized(self) -> bool:
        """Whether there is a recipe or a quantized operand."""
        return any(name.startswith(("recipe", "quantized_")) for name, _ in self.options)

    def workspace_bytes(self, operands: Sequence[Any], gpu: bool) -> int:
        """Also raises whatever the library has against these shapes, types and options."""
        tensors = (*zip(self.operands, operands, strict=True), *self.results)
        specs = {name: self._tensor_spec(name, tensor, gpu) for name, tensor in tensors}
        operation: _C.Operation = getattr(_C, self.operation)
        return operation.workspace_bytes(**specs, **dict(self.options))

    def _tensor_spec(self, name: str, tensor: Any, gpu: bool) -> _C.TensorSpec:
        shape, dtype = tensor.shape, tensor.dtype
        if dtype.name not in _DLPACK_CODES:
            raise TypeError(f"turnout_{self.operation}: {name} has an unsupported element type: {dtype}")
        if name in self.transposed:
            shape = (*shape[:-2], *reversed(shape[-2:]))
        return _C.TensorSpec(shape, _DLPACK_CODES[dtype.name], 8 * dtype.itemsize, gpu)


def _varying(array: Any) -> frozenset[Any]:
    return jax.typeof(array).manual_axis_type.varying  # type: ignore[no-any-return]


def vary_alike(arrays: Sequence[Array]) -> list[Array]:
    """The arrays, all varying over every `shard_map` axis that one of them does."""
    every_axis = frozenset().union(*map(_varying, arrays))
    missing = [tuple(sorted(every_axis - _varying(array), key=str)) for array in arrays]
    return [
        jax.lax.pcast(a, axes, to="varying") if axes else a for a, axes in zip(arrays, missing, strict=True)
    ]


def result_types(*operands: Any, call: Call) -> list[Any]:
    """Results are whole on each device, and vary over the same `shard_map` axes as the operands."""
    like = max(operands, key=lambda kind: (len(kind.manual_axis_type.varying), not kind.sharding.mesh.empty))
    return [
        like.update(
            shape=spec.shape,
            dtype=spec.dtype,
            weak_type=False,
            sharding=like.sharding.update(spec=PartitionSpec(*[None] * len(spec.shape))),
        )
        for _, spec in call.results
    ]


@functools.partial(jax.jit, static_argnames="call")
def _compiled(*operands: Array, call: Call) -> Any:
    return list(call.bind(dict(zip(call.operands, operands, strict=True))).values())


def _evaluate(*operands: Array, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


def batch_in_a_loop(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: Call
) -> tuple[Any, list[int]]:
    """One call for each element of the batch."""
    mapped = {i: jnp.moveaxis(operands[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}

    def one(slices: Mapping[int, Array]) -> Any:
        return list(
            call.bind({name: slices.get(i, operands[i]) for i, name in enumerate(call.operands)}).values()
        )

    return jax.lax.map(one, mapped), [0] * len(call.results)


def _no_derivative(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, list[Any]]:
    """The other operations get their gradients from `differentiable`, or from a rule of their own."""
    if call.operation not in _CONSTANT_OPERATIONS:
        raise NotImplementedError(
            f"turnout_{call.operation} has a first derivative in reverse mode, and no other"
        )
    results = primitive(call.operation).bind(*primals, call=call)
    return results, [_private.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def _drop_unused(used: list[bool], *others: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Gradients and pre-activations that nobody reads are not computed."""
    equation: JaxprEqn = others[-1]  # Newer releases of JAX pass the live inputs before it.
    if not any(used):
        return [False] * len(equation.invars), None
    call: Call = equation.params["call"]
    unused = {
        name
        for (name, _), is_used in zip(call.results, used, strict=True)
        if not is_used and name.startswith(("grad_", "fused_grad_", "preactivation", "lora_"))
    }
    read = [_READ_ONLY_FOR.get((call.operation, name)) not in unused for name in call.operands]
    written = [name not in unused for name, _ in call.results]

    def kept(items: Sequence[Any], flags: list[bool]) -> list[Any]:
        return [item for item, flag in zip(items, flags, strict=True) if flag]

    call = replace(
        call, operands=tuple(kept(call.operands, read)), results=tuple(kept(call.results, written))
    )
    return read, equation.replace(
        invars=kept(equation.invars, read), outvars=kept(equation.outvars, written), params={"call": call}
    )


def _attribute(option: Any) -> Any:
    if isinstance(option, str):
        return option
    if isinstance(option, tuple):
        return np.array(option, dtype=np.int64)
    return np.float64(option) if isinstance(option, float) else np.int64(option)


def _lower_to_library(context: Any, *operands: Any, call: Call, gpu: bool) -> Any:
    """The custom call that bindings/xla/handlers.h describes."""

    def fields(names: Sequence[str]) -> str:
        return " ".join(f"{name}.mT" if name in call.transposed else name for name in names)

    rule = BUFFER_RULES.get(call.operation)
    buffers = rule(call, context.avals_in, gpu) if rule else Buffers()
    wanted = len(call.results)
    call = replace(call, results=(*call.results, *buffers.scratch.items()))
    results = [name for name, _ in call.results]
    attributes: dict[str, Any] = {
        "operation": call.operation,
        "operands": fields(call.operands),
        "results": fields(results),
        "options": {name: _attribute(option) for name, option in call.options},
    }
    if gpu:
        passed_paths()
    else:
        attributes["cpu_shares"] = np.int64(context.avals_in[0].sharding.mesh.size or 1)
    workspace = Spec((call.workspace_bytes(context.avals_in, gpu),), np.dtype(np.uint8))
    scratch = [_private.ShapedArray(s.shape, s.dtype) for s in (*buffers.scratch.values(), workspace)]
    aliases = {call.operands.index(old): results.index(new) for old, new in buffers.overwrites.items()}
    lower = jax.ffi.ffi_lowering(_TARGET, operand_output_aliases=aliases)
    return list(lower(context.replace(avals_out=[*context.avals_out, *scratch]), *operands, **attributes))[
        :wanted
    ]


def _in_plain_xla(*operands: Array, call: Call, on_tpu: bool = False) -> list[Array]:
    if call.operation not in PLAIN_OPERATIONS or call.is_quantized:
        what = "with a recipe or a quantized operand " if call.operation in PLAIN_OPERATIONS else ""
        raise NotImplementedError(f"turnout_{call.operation} {what}runs only on CPUs and NVIDIA GPUs")

    def seen(name: str, array: Array) -> Array:
        return array.mT if name in call.transposed else array

    fields = {name: seen(name, array) for name, array in zip(call.operands, operands, strict=True)}
    options = dict(call.options) | {"sparse_core": call.sparse_core and on_tpu}
    results = PLAIN_OPERATIONS[call.operation](options | fields, dict(call.results))
    return [seen(name, results[name]).astype(spec.dtype) for name, spec in call.results]


def new_primitive(name: str, types: Any, batching_rule: Any, jvp_rule: Any) -> Primitive:
    """Its one parameter is `call`. Its operands all vary over the same `shard_map` axes."""
    new = Primitive(name)
    new.multiple_results = True
    new.def_impl(_evaluate)
    new.def_abstract_eval(types)
    _private.batching_rules[new] = batching_rule
    _private.jvp_rules[new] = jvp_rule
    _private.dce_rules[new] = _drop_unused
    return new


@functools.cache
def primitive(operation: str) -> Primitive:
    rules = BATCHING_RULES.get(operation, batch_in_a_loop), JVP_RULES.get(operation, _no_derivative)
    new = new_primitive(f"turnout_{operation}", result_types, *rules)
    if operation in TRANSPOSE_RULES:
        _private.transpose_rules[new] = TRANSPOSE_RULES[operation]
    for platform, gpu in (("cpu", False), ("cuda", True)):
        _private.register_lowering(new, functools.partial(_lower_to_library, gpu=gpu), platform=platform)
    for other in ("tpu", None):
        plain = functools.partial(_in_plain_xla, on_tpu=other == "tpu")
        _private.register_lowering(new, _private.lower_fun(plain, multiple_results=True), platform=other)
    return new
