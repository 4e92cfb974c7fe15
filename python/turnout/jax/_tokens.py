"""Operations that treat each token alone, so that devices can share their work and `vmap` can join it.

Such a call keeps its operands' leading axes until it is lowered. Each device then runs the library on its own
block of tokens, and the results that have no token axes are added up over the devices.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec

from turnout.jax import _private
from turnout.jax._library import align, differentiable, given_options, run
from turnout.jax._partitioning import Block, split_automatically, split_explicitly
from turnout.jax._primitive import Arrays, Call, Spec, batch_in_a_loop, new_primitive, result_types

_BY_TOKEN = frozenset(
    f"{prefix}{name}"
    for prefix in ("", "grad_")
    for name in (
        *("logits", "mask", "given_ids", "chosen_logits", "dense_weights", "map", "bitmap", "probabilities"),
        *("x", "ids", "weights", "out", "preactivation", "preactivation_block"),
        *("lora_up_hidden", "lora_down_hidden"),
    )
)


@dataclass(frozen=True)
class Tokens:
    """Runs calls whose `fields` start with the same `axes` axes of tokens. Subclasses change the rules."""

    axes: int
    fields: frozenset[str] = _BY_TOKEN

    def run(
        self,
        operation: str,
        operands: Arrays,
        results: Mapping[str, Spec],
        options: Mapping[str, Any],
        transposed: Sequence[str] = (),
    ) -> Arrays:
        """As `_library.run`, but tensors have all their leading axes."""
        operands, given = self.align(operands), given_options(operation, options)
        call = TokenCall(
            operation, tuple(operands), tuple(results.items()), given, tuple(transposed), tokens=self
        )
        specs = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in operands.values())
        _check(call, specs, repr(given))
        return call.bind(operands)

    def align(self, arrays: Arrays) -> Arrays:
        """As `_library.align`, but the tokens stay split as they are in the first array that splits them."""
        split = self.explicit_sharding({name: jax.typeof(array) for name, array in arrays.items()})
        return align(arrays, dict.fromkeys(self.fields, split) if split else {})

    def explicit_sharding(self, types: Mapping[str, Any]) -> NamedSharding | None:
        for name, kind in types.items():
            if name in self.fields and any(leading := tuple(kind.sharding.spec)[: self.axes]):
                return NamedSharding(kind.sharding.mesh, PartitionSpec(*leading))
        return None

    def compute(self, call: Call, operands: Arrays, block: Block) -> Arrays:
        """One block's results, or its share of them. Here the tokens have one axis."""
        return run(call.operation, operands, dict(call.results), dict(call.options), call.transposed)

    def joined(self, call: "TokenCall", operands: Arrays) -> Arrays | None:
        """The results for `vmap`, whose axis is the first of the tokens'. None if it takes a loop."""
        return call.bind(operands) if all(name in self.fields for name, _ in call.results) else None

    def derivative(self, call: "TokenCall", primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        """The results and their tangents, from those tangents that are not zero."""
        raise NotImplementedError(
            f"turnout_{call.operation} has a first derivative in reverse mode, and no other"
        )

    def in_reverse_mode(
        self,
        call: "TokenCall",
        primals: Arrays,
        tangents: Arrays,
        backward: Callable[[Arrays, Arrays, Arrays], Arrays],
        forward_for_training: Callable[[Arrays], Arrays] | None = None,
    ) -> tuple[Arrays, Arrays]:
        """A `derivative` from the arguments of `differentiable`. Attached this late, they see the one call
        that `vmap` has made, and not a gradient of the weights for each of its elements."""

        def function(moving: Arrays) -> Arrays:
            return differentiable(primals | moving, call.bind, backward, forward_for_training, self.align)

        return jax.jvp(function, ({name: primals[name] for name in tangents},), (tangents,))  # type: ignore[no-any-return]


@dataclass(frozen=True, kw_only=True)
class TokenCall(Call):
    tokens: Tokens

    def bind(self, operands: Arrays) -> Arrays:
        aligned = self.tokens.align({name: operands[name] for name in self.operands})
        found = _primitive(self.operation).bind(*aligned.values(), call=self)
        return dict(zip(dict(self.results), found, strict=True))

    def token_shape(self, operands: Sequence[Any]) -> tuple[int, ...]:
        named = zip(self.operands, operands, strict=True)
        shapes = [tensor.shape for name, tensor in (*named, *self.results) if name in self.tokens.fields]
        return tuple(shapes[0][: self.tokens.axes]) if shapes else ()

    def on_block(self, block: Block, *operands: Array) -> list[Array]:
        """What one device does."""
        fields, axes = self.tokens.fields, self.tokens.axes

        def shaped(name: str, shape: tuple[int, ...], tokens: tuple[int, ...]) -> tuple[int, ...]:
            return (*tokens, *shape[axes:]) if name in fields else shape

        count = (math.prod(block.shape),)
        named = zip(self.operands, operands, strict=True)
        rows = {name: array.reshape(shaped(name, array.shape, count)) for name, array in named}
        wanted = tuple((name, Spec(shaped(name, s.shape, count), s.dtype)) for name, s in self.results)
        found = self.tokens.compute(replace(self, results=wanted), rows, block)
        return [
            found[name].reshape(shaped(name, s.shape, block.shape))
            if name in fields
            else block.total(found[name])
            for name, s in self.results
        ]


@functools.lru_cache(maxsize=1024)
def _check(call: TokenCall, operands: tuple[Any, ...], options: str) -> None:
    """Errors belong to the line that made the call. `options` tells equal values apart, such as 2 and 2.0."""
    jax.eval_shape(functools.partial(call.on_block, Block(call.token_shape(operands))), *operands)


def _result_types(*operands: Any, call: TokenCall) -> list[Any]:
    split = call.tokens.explicit_sharding(dict(zip(call.operands, operands, strict=True)))
    return [
        kind.update(sharding=split) if split and name in call.tokens.fields else kind
        for (name, _), kind in zip(call.results, result_types(*operands, call=call), strict=True)
    ]


def _batch(
    operands: Sequence[Array], axes: Sequence[int | None], *, call: TokenCall
) -> tuple[Any, list[int]]:
    """One call, if the elements differ in their tokens alone."""
    tokens, mapped = call.tokens, {n: a for n, a in zip(call.operands, axes, strict=True) if a is not None}
    if tokens.fields.issuperset(mapped):
        arrays = dict(zip(call.operands, operands, strict=True))
        size = next(arrays[name].shape[axis] for name, axis in mapped.items())
        for name in tokens.fields.intersection(arrays):
            array = arrays[name]
            arrays[name] = (
                jnp.moveaxis(array, mapped[name], 0) if name in mapped else jax.lax.broadcast(array, [size])
            )
        results = tuple((name, Spec((size, *s.shape), s.dtype)) for name, s in call.results)
        tokens = replace(tokens, axes=tokens.axes + 1)
        if (found := tokens.joined(replace(call, results=results, tokens=tokens), arrays)) is not None:
            return [found[name] for name, _ in results], [0] * len(results)
    return batch_in_a_loop(operands, axes, call=call)


def _derivative(primals: Sequence[Array], tangents: Sequence[Any], *, call: TokenCall) -> tuple[Any, Any]:
    given = {name: t for name, t in zip(call.operands, tangents, strict=True) if type(t) is not _private.Zero}
    moving = {name: tangent for name, tangent in given.items() if tangent.dtype != jax.dtypes.float0}
    found = call.tokens.derivative(call, dict(zip(call.operands, primals, strict=True)), moving)
    results, changes = ([each[name] for name, _ in call.results] for each in found)
    return results, changes


def _lower(context: Any, *values: Any, call: TokenCall) -> Any:
    types, fields = context.avals_in, call.tokens.fields
    shape = call.token_shape(types)
    flags = [name in fields for name in call.operands], [name in fields for name, _ in call.results]
    if split := call.tokens.explicit_sharding(dict(zip(call.operands, types, strict=True))):
        function = split_explicitly(call.on_block, shape, *flags, split)
    elif math.prod(shape) > 1 and _private.partitions_automatically(context):
        # The backward pass can read the pre-activations only in the blocks that wrote them.
        names = [*call.operands, *dict(call.results)]
        leader = names.index("preactivation") if "preactivation" in names else None
        function = split_automatically(call.on_block, shape, *flags, leader)
    else:
        function = functools.partial(call.on_block, Block(shape))
    return _private.lower_fun(function, multiple_results=True)(context, *values)


@functools.cache
def _primitive(operation: str) -> Primitive:
    new = new_primitive(f"turnout_{operation}_by_token", _result_types, _batch, _derivative)
    _private.register_lowering(new, _lower)
    _private.primitives_that_need_devices.add(new)
    return new
