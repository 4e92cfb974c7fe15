"""Quantized arrays: what `quantize` and `split_quantize` return. Both are pytrees, and have no gradient."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from turnout._quant.base import Described, Splits
from turnout._quant.layout import Layout, Split
from turnout._quant.state import (
    HEADER,
    Header,
    check_parts,
    layout_of_parts,
    read_saved_header,
    take_buffers,
    write_header,
)
from turnout.jax._library import Arrays, as_array, as_arrays, float_type, run, spec
from turnout.jax._primitive import Spec


class _CopyFields(NamedTuple):
    data: Array
    scale: Array
    amax: Array | None = None


class QuantizedCopy(_CopyFields):
    """The row-wise or column-wise copy, which unpacks as `data, scale, amax`. docs/formats.md has the shapes.

    Attributes:
        data: uint8 codes.
        scale: uint8 block scales, or FP8's float32 or INT4's 16-bit factors.
        amax: NVFP4's float32 global amax, one per batch or split.
        multiplier, divisor: what an NVFP4 checkpoint has in place of `amax`.
        zero_point: INT4's uint8 zero points, shaped like `scale`. Without them every block's is 8.
    """

    multiplier: Array | None = None
    divisor: Array | None = None
    zero_point: Array | None = None


def _copy_from(buffers: Arrays) -> QuantizedCopy | None:
    if not buffers:
        return None
    found = QuantizedCopy(buffers["data"], buffers["scale"], buffers.get("amax"))
    found.multiplier, found.divisor = buffers.get("multiplier"), buffers.get("divisor")
    found.zero_point = buffers.get("zero_point")
    return found


class _QuantizedBase(Described):
    """JAX rebuilds a pytree around other arrays: `vmap` and `scan` stack them, and `shard_map` divides or
    joins their first axis. So the leading axes and the number of batches are read from the buffers."""

    def __init__(self, layout: Layout, dtype: DTypeLike, buffers: Mapping[str, Array]) -> None:
        self._made_with, self._dtype, self._buffers = layout, np.dtype(dtype), dict(buffers)

    def _codes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape that the first copy's codes have, and the shape that they were made with."""
        side = self._sides()[0]
        made = self._made_with.buffers(side == "col")["data"].shape
        return getattr(self._buffers[f"{side}_data"], "shape", made), made

    @property
    def _layout(self) -> Layout:  # type: ignore[override]
        layout, (codes, made) = self._made_with, self._codes()
        if layout.batch_dim != 0 or len(codes) < len(made):
            return layout
        return dataclasses.replace(layout, shape=(codes[-len(made)], *layout.shape[1:]))

    @property
    def _stack(self) -> tuple[int, ...]:
        """The axes that `vmap` or `scan` has put before every buffer's own."""
        codes, made = self._codes()
        return codes[: -len(made)]

    def _each(self, operation: str, function: Callable[[Self], Any]) -> Any:
        """`function` of each element along the first axis of the stack."""
        if any(buffer.shape[:1] != self._stack[:1] for buffer in self._buffers.values()):
            shapes = {name: list(buffer.shape) for name, buffer in self._buffers.items()}
            raise ValueError(f"{operation}: vmap's axis must be the first of every buffer, got {shapes}")
        return jax.vmap(function)(self)

    def _check_single(self, operation: str, name: str) -> None:
        if self._stack:
            raise ValueError(
                f"{operation}: {name} must be one quantized array, got a stack of {list(self._stack)}: "
                "use vmap or scan over it, or quantize with batch_dim=0"
            )

    @property
    def row(self) -> QuantizedCopy | None:
        """The copy with blocks along the last axis of the values as they were quantized."""
        return _copy_from(self._side("row"))

    @property
    def col(self) -> QuantizedCopy | None:
        """The copy with blocks down their rows."""
        return _copy_from(self._side("col"))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return (*self._stack, *self._layout.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        """Of the values that were quantized."""
        return self._dtype

    def dequantize(self, dtype: DTypeLike | None = None, *, columnwise: bool | None = None) -> Array:
        """The values, of `shape` and by default of `dtype`, from the row-wise copy if there is one."""
        if self._stack:
            values: Array = self._each(
                "dequantize", lambda one: _QuantizedBase.dequantize(one, dtype, columnwise=columnwise)
            )
            return values
        layout = self._layout
        out = spec(layout.folded_shape(layout.cols), self._dtype if dtype is None else dtype)
        return self._on_copy("dequantize", self._side_to_decode(columnwise), out).reshape(layout.shape)

    def swizzle(self) -> Self:
        """The same codes with swizzled scales."""
        return self._with_scales(True)

    def unswizzle(self) -> Self:
        """The same codes with compact scales."""
        return self._with_scales(False)

    def state_dict(self, prefix: str = "") -> Arrays:
        """Plain arrays for any saver, whose names start with `prefix`. They are those of `turnout.torch`."""
        self._check_single("state_dict", "self")
        transposed = isinstance(self, Quantized) and self.transposed
        header = write_header(Header(self._layout, self._dtype.name, transposed, tuple(self._buffers)))
        state = {HEADER: jnp.frombuffer(header.encode(), jnp.uint8)} | self._buffers
        return {prefix + name: array for name, array in state.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Array], prefix: str = "") -> Self:
        """The reverse of `state_dict`. An error names the array that is missing or does not fit."""
        kind: Any = Quantized if issubclass(cls, Quantized) else GroupedQuantized
        header = read_saved_header(state, prefix, kind.__name__)
        buffers = as_arrays("from_state_dict", **take_buffers(header, state, prefix))
        extra = header.transposed if kind is Quantized else None
        restored: Self = kind(header.layout, jnp.dtype(header.dtype), buffers, extra)
        return restored

    def _with_scales(self, swizzled: bool) -> Self:
        if swizzled == self.swizzled:
            return self
        if self._stack:
            stacked: Self = self._each("swizzle", lambda one: one._with_scales(swizzled))
            return stacked
        changed = copy.copy(self)
        changed._made_with = dataclasses.replace(self._layout, swizzled=swizzled)
        changed._buffers = self._buffers | {
            f"{side}_scale": self._on_copy(
                "convert_scales",
                side,
                spec(self._layout.buffers(side == "col")["scale"].shape, jnp.uint8),
                swizzle=swizzled,
            )
            for side in self._sides()
        }
        return changed

    def _on_copy(self, operation: str, side: str, out: Spec, **options: bool) -> Array:
        operands, fields = self._fields("quantized", side)
        return run(operation, operands, {"out": out}, fields | options | {"columnwise": side == "col"})["out"]

    def __repr__(self) -> str:
        return self._describe(self.shape)

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Array]], Any]:
        names = tuple(sorted(self._buffers))
        static = tuple(
            sorted(item for item in vars(self).items() if item[0] not in ("_buffers", "_host_offsets"))
        )
        return [(jax.tree_util.DictKey(name), self._buffers[name]) for name in names], (names, static)

    @classmethod
    def tree_unflatten(cls, context: Any, buffers: Any) -> Self:
        names, static = context
        restored = cls.__new__(cls)
        vars(restored).update(static, _buffers=dict(zip(names, buffers, strict=True)))
        return restored


@jax.tree_util.register_pytree_with_keys_class
class Quantized(_QuantizedBase):
    """A quantized matrix, or a batch of them."""

    def __init__(
        self, layout: Layout, dtype: DTypeLike, buffers: Mapping[str, Array], transposed: bool = False
    ) -> None:
        super().__init__(layout, dtype, buffers)
        self._transposed = transposed

    @staticmethod
    def from_parts(
        format: str,
        data: Array,
        scale: Array,
        *,
        block: Sequence[int | None] | None = None,
        batch_dim: int | None = None,
        swizzled: bool = False,
        amax: Array | None = None,
        multiplier: Array | None = None,
        divisor: Array | None = None,
        zero_point: Array | None = None,
        dtype: DTypeLike = jnp.bfloat16,
    ) -> "Quantized":
        """Wrap a row-wise copy that was quantized elsewhere, such as a checkpoint's.

        Args:
            data: [..., K] codes, or [..., K/2] for 4 bits; uint8 or the format's float8 type.
            scale: as `quantize` would give it. Compact scales may be unpadded.
            amax, multiplier, divisor: NVFP4 takes one, which makes a block's scale `s` into
                `s * amax / 2688`, `s * multiplier` or `s / divisor`. float32 [batches], or [batches, n] for n
                equal runs of each batch's rows, such as the gate and up halves of a weight.
            zero_point: INT4 may take these, uint8 from 0 to 16 in the shape of `scale`. A value is
                `(code - zero_point) * scale`, with 8 where they are left out.
            dtype: what `dequantize` gives by default.
        """
        operation = "from_parts"
        parts = {"data": as_array(operation, "data", data), "scale": as_array(operation, "scale", scale)}
        parts |= as_arrays(
            operation, amax=amax, multiplier=multiplier, divisor=divisor, zero_point=zero_point
        )
        layout = layout_of_parts(format, data.shape, block, batch_dim, swizzled)
        buffers = {f"row_{name}": jnp.atleast_1d(part) for name, part in parts.items()}
        check_parts(layout, buffers)
        buffers = {name: b.view(jnp.uint8) if b.dtype.itemsize == 1 else b for name, b in buffers.items()}
        return Quantized(layout, float_type(operation, dtype), buffers)

    @property
    def batch_dim(self) -> int | None:
        """The axis of the batches, 0 or -2, or None for one matrix."""
        return self._layout.batch_dim

    @property
    def transposed(self) -> bool:
        """Whether `.mT` has swapped the last two axes."""
        return self._transposed

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the values."""
        return (*self._stack, *self._layout.shape_seen(self._transposed))

    @property
    def mT(self) -> "Quantized":
        """The transposed matrices, with the same `row` and `col`."""
        self._layout.check_can_transpose()
        return Quantized(self._layout, self._dtype, self._buffers, not self._transposed)

    def dequantize(self, dtype: DTypeLike | None = None, *, columnwise: bool | None = None) -> Array:
        values = super().dequantize(dtype, columnwise=columnwise)
        return values.mT if self._transposed else values


@jax.tree_util.register_pytree_with_keys_class
class GroupedQuantized(_QuantizedBase, Splits[Quantized]):
    """The splits of a [rows, K] matrix, each quantized as if alone. `[i]` is split i.

    If the sizes came as an array, indexing reads them from the device, and so does not work under `jit`.
    """

    def __init__(
        self, layout: Layout, dtype: DTypeLike, buffers: Arrays, host_sizes: tuple[int, ...] | None
    ) -> None:
        super().__init__(layout, dtype, buffers)
        self._host_sizes = host_sizes

    @property
    def offsets(self) -> Array:
        """int32 [2, splits + 1]: each split's first row and first band of 128 rows, and the ends."""
        return jnp.asarray(self._buffers["offsets"])

    @property
    def group_sizes(self) -> Array:
        """int32 [splits]."""
        return jnp.diff(self.offsets[..., 0, :])

    def _splits(self, begin: int, end: int) -> list[Split]:
        self._check_single("indexing", "a GroupedQuantized")
        return super()._splits(begin, end)

    def _part(self, layout: Layout, buffers: Mapping[str, Array]) -> Quantized:
        return Quantized(layout, self._dtype, buffers)
