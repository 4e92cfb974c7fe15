"""The buffers of a quantized tensor, for every framework. `include/turnout/quant.h` has the same shapes.

Lengths may be a tracer's symbols, so they only go through arithmetic and comparisons.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from turnout._quant.formats import FORMATS, ROW, Block, is_for_weights

Shape = tuple[int, ...]
Hadamard = bool | Literal["unsigned"]

TILE_SIDE = 128
RUN_LENGTH = 16
_WHOLE_ROW = -1
_ARRANGEMENTS = {"whole": None, "batches": 0, "interleaved": -2, "splits": None}


class Buffer(NamedTuple):
    shape: Shape
    item_bytes: int = 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.item_bytes

    def dtype(self, values: str) -> str:
        """The name of its type, from that of the values that are quantized."""
        return {1: "uint8", 2: "float16" if values == "float16" else "bfloat16", 4: "float32"}[
            self.item_bytes
        ]


def _pieces(length: int, piece: int) -> int:
    return (length + piece - 1) // piece


def _padded(length: int, piece: int) -> int:
    return _pieces(length, piece) * piece


def choose_block(operation: str, format: str, block: Sequence[int | None] | None) -> Block:
    """The block that `format` uses when asked for `block`."""
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(
            f"{operation}: format must be one of {', '.join(map(repr, FORMATS))}, got {format!r}"
        )
    if block is None:
        return FORMATS[format].blocks[0]
    for known in FORMATS[format].blocks:
        if isinstance(block, (tuple, list)) and tuple(block) == known:
            return known
    choices = " or ".join(map(str, FORMATS[format].blocks))
    raise ValueError(f"{operation}: block must be {choices} for {format}, got {block!r}")


def choose_hadamard(rht: object) -> Hadamard:
    return "unsigned" if rht == "unsigned" else bool(rht)


def check_copies(operation: str, rowwise: bool, columnwise: bool) -> None:
    if not (rowwise or columnwise):
        raise ValueError(f"{operation}: rowwise or columnwise must be true, got neither")


def check_format(operation: str, layout: "Layout", columnwise: bool, zero_point: bool = False) -> None:
    if zero_point and not FORMATS[layout.format].may_have_zero_points:
        raise ValueError(f"{operation}: zero_point needs int4, got {layout.format}")
    if is_for_weights(layout.format, layout.block) and (columnwise or layout.splits is not None):
        lacks = "column-wise copy" if columnwise else "splits"
        raise ValueError(
            f"{operation}: {layout.format} with block {layout.block} is for weights, and has no {lacks}"
        )


def check_rank(operation: str, argument: str, shape: Shape, batch_dim: int | None) -> None:
    if batch_dim not in (None, 0, -2) or isinstance(batch_dim, (bool, float)):
        raise ValueError(f"{operation}: batch_dim must be None, 0 or -2, got {batch_dim!r}")
    if len(shape) < (1 if batch_dim is None else 2):
        wanted = "an axis" if batch_dim is None else "a batch axis and another"
        raise ValueError(f"{operation}: {argument} must have {wanted}, got shape {list(shape)}")


@dataclass(frozen=True)
class Layout:
    """All of a quantized tensor but its bytes. `shape` is that of the values before any `.mT`."""

    format: str
    block: Block
    swizzled: bool
    rht: Hadamard
    batch_dim: int | None
    shape: Shape
    splits: int | None = None

    @property
    def parts(self) -> int:
        """How many matrices are quantized as if alone."""
        if self.splits is not None:
            return self.splits
        return 1 if self.batch_dim is None else self.shape[self.batch_dim]

    @property
    def rows(self) -> int:
        if self.batch_dim is None:
            return math.prod(self.shape[:-1])
        return math.prod(self.shape[1:-1] if self.batch_dim == 0 else self.shape[:-2])

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def bands(self) -> int:
        """Each split starts a new band of 128 rows, and this many are enough for any sizes."""
        return (self.rows + (TILE_SIDE - 1) * max(1, min(self.parts, self.rows))) // TILE_SIDE

    @property
    def can_transpose(self) -> bool:
        """Whether the last two axes are those of each part."""
        return self.splits is None and (self.batch_dim, len(self.shape)) in ((None, 2), (0, 3))

    def check_can_transpose(self) -> None:
        if not self.can_transpose:
            raise ValueError(
                "mT needs a matrix, or three axes with batch_dim=0, "
                f"got shape {list(self.shape)} with batch_dim={self.batch_dim}"
            )

    def shape_seen(self, transposed: bool) -> Shape:
        return (*self.shape[:-2], self.shape[-1], self.shape[-2]) if transposed else self.shape

    def code_bytes(self, elements: int) -> int:
        return _pieces(elements, 2) if FORMATS[self.format].bits == 4 else elements

    def transposes(self, columnwise: bool) -> bool:
        """Whether that copy's codes are stored as the transpose of the values."""
        return columnwise and FORMATS[self.format].transposes

    def alone(self, rows: int) -> "Layout":
        """The layout of one split or batch of that many rows."""
        return replace(self, shape=(rows, self.cols), batch_dim=None, splits=None)

    def buffers(self, columnwise: bool) -> dict[str, Buffer]:
        """One copy's "data", "scale" and, for NVFP4, "amax"."""
        rows = self.rows if self.splits is None else TILE_SIDE
        data: Shape = (*self.shape[:-1], self.code_bytes(self.cols))
        if self.transposes(columnwise):
            data = self._per_part((self.cols, self.code_bytes(_padded(rows, RUN_LENGTH if self.rht else 1))))
        if self.block is None:
            scale: Shape = (1,) if self.batch_dim is None and self.splits is None else (self.parts, 1)
        else:
            scale = self._per_part(self._scale_shape(self.block, rows, columnwise))
        buffers = {"data": Buffer(data), "scale": Buffer(scale, FORMATS[self.format].scale_bytes)}
        if FORMATS[self.format].has_amax:
            buffers["amax"] = Buffer((self.parts,), 4)
        return buffers

    def output_buffers(self, rowwise: bool, columnwise: bool, zero_point: bool = False) -> dict[str, Buffer]:
        """Those of the wanted copies, as "row_data" and so on."""
        buffers = {}
        for side, wanted in (("row", rowwise), ("col", columnwise)):
            if wanted:
                buffers.update({f"{side}_{name}": b for name, b in self.buffers(side == "col").items()})
        if zero_point:
            buffers["row_zero_point"] = Buffer(buffers["row_scale"].shape)
        return buffers

    def _scale_shape(self, block: tuple[int, int | None], rows: int, columnwise: bool) -> Shape:
        lines, length = (self.cols, rows) if columnwise else (rows, self.cols)
        blocks = _pieces(length, block[1]) if block[1] else 1
        if is_for_weights(self.format, block):
            return lines, blocks
        if FORMATS[self.format].scale_bytes == 1:
            shape = (_padded(lines, 128), _padded(blocks, 4))
            return shape[::-1] if columnwise and not self.transposes(True) else shape
        return (blocks, _padded(lines, 4)) if block[0] == 1 else (_pieces(lines, 128), _padded(blocks, 4))

    def _per_part(self, shape: Shape) -> Shape:
        if self.splits is not None:
            return (self.bands, math.prod(shape))
        return shape if self.batch_dim is None else (self.parts, *shape)

    def folded_shape(self, width: int) -> Shape:
        """The shape in which the C API takes values, or codes that are laid out like them."""
        if self.batch_dim is None:
            return (self.rows, width)
        return (self.parts, self.rows, width) if self.batch_dim == 0 else (self.rows, self.parts, width)

    def fold(self, array: Any) -> Any:
        if array.ndim == (2 if self.batch_dim is None else 3):
            return array
        return array.reshape(self.folded_shape(array.shape[-1]))

    def options(self, argument: str) -> dict[str, Any]:
        """The fields of a `turnout_quantized` argument that are no buffers, less the flags that are off."""
        arrangement = (
            "whole" if self.batch_dim is None else "batches" if self.batch_dim == 0 else "interleaved"
        )
        block_rows, block_cols = self.block or (0, 0)
        fields = {
            "format": self.format,
            "arrangement": arrangement if self.splits is None else "splits",
            "block_rows": block_rows,
            "block_cols": _WHOLE_ROW if block_cols is None else block_cols,
            "swizzled": self.swizzled,
            "hadamard": bool(self.rht),
            "unsigned_hadamard": self.rht == "unsigned",
            "num_parts": 0 if self.batch_dim is None and self.splits is None else self.parts,
            "rows": self.rows,
            "cols": self.cols,
        }
        return {f"{argument}_{name}": value for name, value in fields.items() if value is not False}

    @staticmethod
    def from_options(
        argument: str, options: Mapping[str, Any], shape: Sequence[int] | None = None
    ) -> "Layout":
        """The reverse of `options`. Without a `shape`, the values have the folded one."""

        def field(name: str) -> Any:
            return options.get(f"{argument}_{name}", False)

        format, arrangement, parts = field("format"), field("arrangement"), field("num_parts")
        asked = (field("block_rows"), field("block_cols")) if field("block_cols") else None
        batch_dim = _ARRANGEMENTS[arrangement]
        if shape is None:
            shape = [field("rows"), field("cols")]
            if batch_dim is not None:
                shape.insert(0 if batch_dim == 0 else 1, parts)
        splits = parts if arrangement == "splits" else None
        block = choose_block(argument, format, ROW if field("block_cols") == _WHOLE_ROW else asked)
        rht: Hadamard = "unsigned" if field("unsigned_hadamard") else field("hadamard")
        return Layout(format, block, field("swizzled"), rht, batch_dim, tuple(shape), splits)

    def arrays(self, argument: str, buffers: Mapping[str, Any]) -> dict[str, Any]:
        """The argument's other fields, from buffers that are named like them: "row_data" and so on."""
        codes = self.codes_like_values()
        return {f"{argument}_{name}": self.fold(b) if name in codes else b for name, b in buffers.items()}

    def descriptor(self, argument: str, buffers: Mapping[str, Any]) -> dict[str, Any]:
        return self.options(argument) | self.arrays(argument, buffers)

    def codes_like_values(self) -> tuple[str, ...]:
        return ("row_data",) if self.transposes(True) else ("row_data", "col_data")

    def view_of_split(self, columnwise: bool, bulk: Mapping[str, Any], split: "Split") -> dict[str, Any]:
        """One split's buffers, as views of the `bulk` ones of a copy."""
        own = self.alone(split.rows).buffers(columnwise)
        bands = slice(split.first_band, split.first_band + _pieces(split.rows, TILE_SIDE))
        if self.transposes(columnwise):
            pitch = self.code_bytes(_padded(split.rows, TILE_SIDE))
            views = {"data": bulk["data"][bands].reshape(self.cols, pitch)[:, : own["data"].shape[1]]}
        else:
            views = {"data": bulk["data"][split.first_row : split.first_row + split.rows]}
        if self.block is None:
            views["scale"] = bulk["scale"][split.number]
        else:
            shape = own["scale"].shape
            views["scale"] = bulk["scale"][bands].reshape(-1)[: math.prod(shape)].reshape(shape)
        if "amax" in own:
            views["amax"] = bulk["amax"][split.number : split.number + 1]
        return views

    def slow_dimension(self, columnwise: bool) -> str | None:
        """The dimension, if any, that keeps a GPU from moving these values and codes in whole vectors."""
        if self.cols % RUN_LENGTH:
            return f"the width, {self.cols}, is not a multiple of {RUN_LENGTH}"
        if self.transposes(columnwise) and self.splits is None and not self.rht and self.rows % RUN_LENGTH:
            return f"the column-wise copy's row count, {self.rows}, is not a multiple of {RUN_LENGTH}"
        return None


class Split(NamedTuple):
    number: int
    first_row: int
    rows: int
    first_band: int


def split_offsets(sizes: Sequence[int]) -> tuple[list[int], list[int]]:
    """What the buffer "offsets" holds: the first row and the first band of each split, and their ends."""
    rows, bands = [0], [0]
    for size in sizes:
        rows.append(rows[-1] + size)
        bands.append(bands[-1] + _pieces(size, TILE_SIDE))
    return rows, bands
