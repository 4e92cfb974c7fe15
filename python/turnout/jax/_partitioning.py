"""Runs a function of a block of tokens on every device's block, for explicit and for automatic mesh axes."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.sharding import NamedSharding, PartitionSpec

from turnout.jax import _private


@dataclass(frozen=True)
class Block:
    """One device's tokens."""

    shape: tuple[int, ...]
    mesh_axes: tuple[str, ...] = ()
    """Those over which the tokens are split."""
    count: int = 1
    """Of blocks, which all have this shape."""
    is_automatic: bool = False
    """Whether the compiler chose the split. It may choose another for the next call on the same tokens."""

    def total(self, share: Array) -> Array:
        """The sum over all blocks."""
        return jax.lax.psum(share, self.mesh_axes) if self.mesh_axes else share  # type: ignore[no-any-return]


OnBlock = Callable[..., list[Array]]
"""From a `Block` and its operands to its results."""


def _names(entry: Any) -> tuple[str, ...]:
    """The mesh axes in one entry of a `PartitionSpec`."""
    return (entry,) if isinstance(entry, str) else tuple(entry or ())


def _block(shape: tuple[int, ...], mesh: Any, entries: Sequence[Any], is_automatic: bool) -> Block:
    counts = [math.prod(mesh.shape[name] for name in _names(entry)) for entry in entries]
    sizes = tuple(size // count for size, count in zip(shape, counts, strict=True))
    return Block(sizes, sum(map(_names, entries), ()), math.prod(counts), is_automatic)


def split_explicitly(
    function: OnBlock, shape: tuple[int, ...], operands: list[bool], results: list[bool], split: NamedSharding
) -> OnBlock:
    """`operands` and `results` say which start with the axes of `shape`. The others are whole."""
    return jax.shard_map(
        functools.partial(function, _block(shape, split.mesh, tuple(split.spec), False)),
        mesh=split.mesh,
        in_specs=tuple(split.spec if by_token else PartitionSpec() for by_token in operands),
        out_specs=[split.spec if by_token else PartitionSpec() for by_token in results],
        axis_names=set(split.mesh.explicit_axes),
        check_vma=False,
    )


def _even_entries(shape: tuple[int, ...], sharding: Any) -> list[tuple[str, ...]]:
    """The sharding of the leading axes, without the mesh axes that would leave blocks of unequal size."""
    entries = []
    for size, entry in zip(shape, (*getattr(sharding, "spec", ()), *[None] * len(shape)), strict=False):
        names = _names(entry)
        while size % math.prod(sharding.mesh.shape[name] for name in names):
            names = names[:-1]
        entries.append(names)
    return entries


def split_automatically(
    function: OnBlock, shape: tuple[int, ...], operands: list[bool], results: list[bool], leader: int | None
) -> OnBlock:
    """As `split_explicitly`, in the blocks of tensor `leader`, or else of the one that is split most."""
    flags = operands + results

    def partition(mesh: Any, given: Any, wanted: Any) -> tuple[Any, ...]:
        tensors = [*given, *(wanted or ())]
        places = [i for i in range(len(tensors)) if flags[i]]
        entries = max(
            (_even_entries(shape, tensors[i].sharding) for i in ([leader] if leader in places else places)),
            key=lambda entries: _block(shape, mesh, entries, True).count,
            default=[()] * len(shape),
        )
        shardings = [NamedSharding(mesh, PartitionSpec(*entries if flag else ())) for flag in flags]
        on_block = functools.partial(function, _block(shape, mesh, entries, True))
        return mesh, on_block, shardings[len(operands) :], tuple(shardings[: len(operands)])

    def rule(mesh: Any, given: Any, wanted: Any) -> str:
        """Tensors share the factors of their tokens, and no others."""
        tensors = [
            " ".join(
                f"t{axis}" if flag and axis < len(shape) else f"a{i}_{axis}" for axis in range(kind.rank)
            )
            for i, (flag, kind) in enumerate(zip(flags, [*given, *wanted], strict=True))
        ]
        return f"{', '.join(tensors[: len(operands)])} -> {', '.join(tensors[len(operands) :])}"

    split = _private.custom_partitioning(lambda *arrays: function(Block(shape), *arrays))
    split.def_partition(
        partition,
        infer_sharding_from_operands=lambda mesh, given, _: partition(mesh, given, None)[2],
        sharding_rule=rule,
    )
    return split  # type: ignore[no-any-return]
