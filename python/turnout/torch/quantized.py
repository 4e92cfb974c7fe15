"""Quantized tensors: what `quantize` and `split_quantize` return."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from turnout._quant.base import Described, Splits
from turnout._quant.layout import Layout
from turnout._quant.state import (
    HEADER,
    Header,
    check_parts,
    layout_of_parts,
    read_saved_header,
    take_buffers,
    write_header,
)
from turnout.torch import _private
from turnout.torch._arguments import check_float_type
from turnout.torch._quant_ops import convert_scales_op, dequantize_op
from turnout.torch._record_operator import RecordOperator

_COPY_FIELDS = ("data", "scale", "amax", "multiplier", "divisor", "zero_point")
_BYTE_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu)


@dataclass(frozen=True, eq=False)
class QuantizedCopy:
    """The row-wise or column-wise copy of a quantized tensor. docs/formats.md has the shapes.

    Attributes:
        data: uint8 codes. Two 4-bit codes share a byte, the even element in its low half.
        scale: uint8 block scales, or FP8's float32 or INT4's 16-bit factors, which multiply a code's value.
        amax: NVFP4's float32 global amax, one per batch or split.
        multiplier, divisor: what an NVFP4 checkpoint has in place of `amax`.
        zero_point: INT4's uint8 zero points, shaped like `scale`. Without them every block's is 8.
    """

    data: Tensor
    scale: Tensor
    amax: Tensor | None = None
    multiplier: Tensor | None = None
    divisor: Tensor | None = None
    zero_point: Tensor | None = None


def _on_its_own(buffer: Tensor) -> Tensor:
    """Contiguous and no view of anything larger, as savers need."""
    if buffer.is_contiguous() and buffer.untyped_storage().nbytes() == buffer.nbytes:
        return buffer
    return buffer.clone(memory_format=torch.contiguous_format)


class _QuantizedBase(Described):
    """What whole and split tensors share. Neither changes after it is made, and neither has a gradient."""

    _buffers: dict[str, Tensor]

    def __init__(self, layout: Layout, dtype: torch.dtype, buffers: Mapping[str, Tensor]) -> None:
        self._layout = layout
        self._dtype = dtype
        self._buffers = dict(buffers)

    @property
    def row(self) -> QuantizedCopy | None:
        """The copy whose blocks run along the last axis of the values as they were quantized."""
        return QuantizedCopy(**buffers) if (buffers := self._side("row")) else None

    @property
    def col(self) -> QuantizedCopy | None:
        """The copy whose blocks run down their rows."""
        return QuantizedCopy(**buffers) if (buffers := self._side("col")) else None

    @property
    def shape(self) -> torch.Size:
        """Of the values."""
        return torch.Size(self._layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        """Of the values that were quantized, and the default of `dequantize`."""
        return self._dtype

    @property
    def device(self) -> torch.device:
        """Of all the buffers."""
        return self._buffers["row_data" if "row_data" in self._buffers else "col_data"].device

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        """The same bytes on `device`."""
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"to: device must be a device (dequantize gives another type), got {device!r}")
        moved = {name: buffer.to(device, non_blocking=non_blocking) for name, buffer in self._buffers.items()}
        return self._remade(self._layout, moved)

    def dequantize(self, dtype: torch.dtype | None = None, *, columnwise: bool | None = None) -> Tensor:
        """The values, of `shape`: decoded in float32 and rounded once to `dtype`.

        The row-wise copy is decoded, unless it is absent or `columnwise` is true, in which case a Hadamard
        transform is undone.
        """
        side = self._side_to_decode(columnwise)
        if not isinstance(dtype, (torch.dtype, type(None))):
            raise TypeError(f"dequantize: dtype must be a torch.dtype, got {dtype!r}")
        return self._on_copy(dequantize_op, side, self._dtype if dtype is None else dtype)

    def swizzle(self) -> Self:
        """The same codes with swizzled scales, each batch or split padded and swizzled by itself."""
        return self._with_scales(True)

    def unswizzle(self) -> Self:
        """The same codes with compact scales."""
        return self._with_scales(False)

    def state_dict(self, prefix: str = "") -> dict[str, Tensor]:
        """Plain tensors for any saver, safetensors included, whose names start with `prefix`."""
        state = self.__getstate__()
        state[HEADER] = torch.tensor(list(state[HEADER].encode()), dtype=torch.uint8, device="cpu")
        return {prefix + name: tensor for name, tensor in state.items()}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> Self:
        """The reverse of `state_dict`. An error names the tensor that is missing or does not fit."""
        restored = cls.__new__(cls)
        restored._restore(state, prefix)
        return restored

    def __getstate__(self) -> dict[str, Any]:
        dtype = str(self._dtype).removeprefix("torch.")
        header = Header(self._layout, dtype, self._extra() is True, tuple(self._buffers))
        return {HEADER: write_header(header)} | {name: _on_its_own(b) for name, b in self._buffers.items()}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        self._restore(state, "")

    def _restore(self, state: Mapping[str, Any], prefix: str) -> None:
        kind: Any = Quantized if isinstance(self, Quantized) else GroupedQuantized
        header = read_saved_header(state, prefix, kind.__name__)
        buffers = take_buffers(header, state, prefix)
        extra = header.transposed if kind is Quantized else None
        kind.__init__(self, header.layout, getattr(torch, header.dtype), buffers, extra)

    def _with_scales(self, swizzled: bool) -> Self:
        if swizzled == self.swizzled:
            return self
        buffers = dict(self._buffers)
        for side in self._sides():
            buffers[f"{side}_scale"] = self._on_copy(convert_scales_op, side, swizzle=swizzled)
        return self._remade(dataclasses.replace(self._layout, swizzled=swizzled), buffers)

    def _on_copy(self, op: RecordOperator, side: str, *rest: Any, **options: bool) -> Tensor:
        tensors, fields = self._fields("quantized", side)
        return op(tensors, fields | options | {"columnwise": side == "col"}, self._layout.shape, *rest)["out"]

    def _extra(self) -> Any:
        """The last argument of the constructor."""
        raise NotImplementedError

    def _remade(self, layout: Layout, buffers: Mapping[str, Tensor]) -> Self:
        kind: Any = type(self)
        remade: Self = kind(layout, self._dtype, buffers, self._extra())
        return remade

    def __repr__(self) -> str:
        return self._describe(self.shape, f"device='{self.device}'")


class Quantized(_QuantizedBase):
    """A quantized matrix, or a batch of them. `quantize` and `Quantized.from_parts` make one."""

    def __init__(
        self, layout: Layout, dtype: torch.dtype, buffers: Mapping[str, Tensor], transposed: bool = False
    ) -> None:
        super().__init__(layout, dtype, buffers)
        self._transposed = transposed

    @staticmethod
    def from_parts(
        format: str,
        data: Tensor,
        scale: Tensor,
        *,
        block: Sequence[int | None] | None = None,
        batch_dim: int | None = None,
        swizzled: bool = False,
        amax: Tensor | None = None,
        multiplier: Tensor | None = None,
        divisor: Tensor | None = None,
        zero_point: Tensor | None = None,
        dtype: torch.dtype = torch.bfloat16,
    ) -> "Quantized":
        """Wrap a row-wise copy that was quantized elsewhere, such as a checkpoint's. Nothing is copied.

        Args:
            data: [..., K] codes, or [..., K/2] for 4 bits; uint8 or the format's float8 type.
            scale: as `quantize` would give it. Compact scales may be unpadded and have any strides.
            amax, multiplier, divisor: NVFP4 takes one, which makes a block's scale `s` into
                `s * amax / 2688`, `s * multiplier` or `s / divisor`. float32 [batches], or [batches, n] for n
                equal runs of each batch's rows, such as the gate and up halves of a weight. Without
                `batch_dim` there is one batch.
            zero_point: INT4 may take these, uint8 from 0 to 16 in the shape of `scale`. A value is
                `(code - zero_point) * scale`, with 8 where they are left out.
            dtype: what `dequantize` gives by default.
        """
        given = dict(zip(_COPY_FIELDS, (data, scale, amax, multiplier, divisor, zero_point), strict=True))
        for name, buffer in given.items():
            if not isinstance(buffer, Tensor) and (buffer is not None or name in ("data", "scale")):
                raise TypeError(f"from_parts: {name} must be a tensor, got {type(buffer).__name__}")
        check_float_type("from_parts", "dtype", dtype)
        layout = layout_of_parts(format, data.shape, block, batch_dim, swizzled)
        buffers = {f"row_{name}": torch.atleast_1d(t.detach()) for name, t in given.items() if t is not None}
        if not torch.compiler.is_compiling():
            check_parts(layout, buffers)
        buffers = {name: t.view(torch.uint8) if t.dtype in _BYTE_FLOATS else t for name, t in buffers.items()}
        return Quantized(layout, dtype, buffers)

    @property
    def batch_dim(self) -> int | None:
        """The axis of the batches, 0 or -2, or None for one matrix."""
        return self._layout.batch_dim

    @property
    def transposed(self) -> bool:
        """Whether `.mT` has swapped the last two axes. It leaves `row` and `col` as they are."""
        return self._transposed

    @property
    def shape(self) -> torch.Size:
        """Of the values."""
        return torch.Size(self._layout.shape_seen(self._transposed))

    @property
    def mT(self) -> "Quantized":
        """The same bytes as the transposed matrices: [G, out, in] becomes a weight [G, in, out]."""
        self._layout.check_can_transpose()
        return Quantized(self._layout, self._dtype, self._buffers, not self._transposed)

    def dequantize(self, dtype: torch.dtype | None = None, *, columnwise: bool | None = None) -> Tensor:
        values = super().dequantize(dtype, columnwise=columnwise)
        return values.mT if self._transposed else values

    def _extra(self) -> bool:
        return self._transposed


class GroupedQuantized(_QuantizedBase, Splits[Quantized]):
    """The splits of a [rows, K] matrix, each quantized as if alone. `split_quantize` makes one.

    `row` and `col` are the bulk buffers of all splits, and `[i]` is split i as a `Quantized` of views.
    Where the sizes came as a tensor, indexing reads them from the device; `list(grouped)` does so just once.
    """

    def __init__(
        self,
        layout: Layout,
        dtype: torch.dtype,
        buffers: Mapping[str, Tensor],
        host_sizes: tuple[int, ...] | None = None,
    ) -> None:
        super().__init__(layout, dtype, buffers)
        self._host_sizes = host_sizes

    @property
    def offsets(self) -> Tensor:
        """int32 [2, splits + 1]: each split's first row and first band, then where the last one ends."""
        return self._buffers["offsets"]

    @property
    def group_sizes(self) -> Tensor:
        """int32 [splits], on the device."""
        return self.offsets[0].diff()

    def _part(self, layout: Layout, buffers: Mapping[str, Tensor]) -> Quantized:
        return Quantized(layout, self._dtype, buffers)

    def _extra(self) -> tuple[int, ...] | None:
        return self._host_sizes


def _register_as_pytree(kind: Any) -> None:
    def flatten(value: _QuantizedBase) -> tuple[list[Any], Any]:
        context = (tuple(value._buffers), value._layout, value._dtype, value._extra())
        return list(value._buffers.values()), context

    def unflatten(buffers: Any, context: Any) -> Any:
        names, layout, dtype, extra = context
        return kind(layout, dtype, dict(zip(names, buffers, strict=True)), extra)

    def flatten_with_keys(value: _QuantizedBase) -> tuple[list[Any], Any]:
        keyed = [(_private.pytree.MappingKey(name), buffer) for name, buffer in value._buffers.items()]
        return keyed, flatten(value)[1]

    _private.pytree.register_pytree_node(kind, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)


for _kind in (Quantized, GroupedQuantized):
    _kind.__module__ = "turnout.torch"  # Pickles name the class, and this is the name that stays.
    torch.serialization.add_safe_globals([_kind])
    _register_as_pytree(_kind)
