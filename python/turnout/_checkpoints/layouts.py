"""How other libraries store a quantized matrix, and how a stack of such matrices becomes a `StoredWeight`.

Layouts are told apart by their tensors' names, types and shapes. Nothing is quantized again: at most a scale
is repeated over the smaller blocks that turnout multiplies in.
"""

import importlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from turnout._checkpoints.packing import Packing, Shape, StoredWeight, pieces
from turnout._checkpoints.safetensors import Entry
from turnout._quant.formats import FORMATS, ROW

FLOATS = ("float32", "bfloat16", "float16")
E8M0 = ("uint8", "float8_e8m0fnu")
_E4M3 = ("float8_e4m3fn", "uint8")
_TILE = 128


class Layout(NamedTuple):
    """The tensors of one matrix [out, in], by their last names."""

    format: str
    codes: str
    code_type: str
    scale_types: Sequence[str]
    global_scale: str | None = None
    global_role: str | None = None


LAYOUTS = (
    Layout("nvfp4", "weight_packed", "uint8", _E4M3, "weight_global_scale", "divisor"),  # compressed-tensors
    Layout("mxfp4", "weight_packed", "uint8", E8M0),  # compressed-tensors
    Layout("nvfp4", "weight", "uint8", _E4M3, "weight_scale_2", "multiplier"),  # ModelOpt
    Layout("mxfp4", "weight", "int8", E8M0),  # DeepSeek-V4
    Layout("fp8", "weight", "float8_e4m3fn", (*FLOATS, "float8_e8m0fnu")),
    Layout("mxfp8", "weight", "float8_e4m3fn", E8M0),
)
CODES = ("weight_packed", "qweight", "weight")
SCALES = ("weight_scale_inv", "weight_scale", "scale")
# These say nothing new of the weights, and activations stay unquantized.
UNUSED = ("weight_shape", "input_scale", "input_global_scale", "activation_scale")


def check(entry: Entry, dtypes: Sequence[str], *shapes: Sequence[int]) -> Entry:
    if entry.dtype not in dtypes or entry.shape not in map(tuple, shapes):
        wanted = " or ".join(dict.fromkeys(str(list(shape)) for shape in shapes))
        got = f"{entry.dtype} {list(entry.shape)}"
        raise ValueError(f"{entry.name} must be {' or '.join(dtypes)} of shape {wanted}, got {got}")
    return entry


def shape_of(entry: Entry, rank: int) -> Shape:
    if len(entry.shape) != rank:
        raise ValueError(f"{entry.name} must have {rank} axes, got shape {list(entry.shape)}")
    return entry.shape


def arrays_of(entry: Entry) -> Any:
    """PyTorch or NumPy, of which only functions that both have are called."""
    return importlib.import_module("torch" if entry.file.library == "pt" else "numpy")


def dtype_in(xp: Any, name: str) -> Any:
    """NumPy knows bfloat16 only by its name."""
    return getattr(xp, name, name)


class Matrices(NamedTuple):
    """The matrices of one weight: for each expert, one projection or a gate and an up."""

    tensors: Mapping[str, str]
    """The last names that any of them has, each with a tensor's whole name."""
    find: Callable[[str], list[list[Entry]]]
    """The tensor of that last name, by expert and projection."""
    first: Callable[[str], Entry]

    def codes(self) -> Entry:
        return self.first(self._codes_name())

    def size(self) -> Shape:
        """[out, in] of the first matrix."""
        rows, row_bytes = shape_of(self.codes(), 2)
        return rows, row_bytes * 8 // FORMATS[self._candidates()[0].format].bits

    def _codes_name(self) -> str:
        return next((name for name in CODES if name in self.tensors), "weight")

    def _candidates(self) -> list[Layout]:
        name, codes = self._codes_name(), self.codes()
        if found := [layout for layout in LAYOUTS if (layout.codes, layout.code_type) == (name, codes.dtype)]:
            return found
        raise ValueError(f"{codes.name} must hold FP8, MXFP8, MXFP4, NVFP4 or INT4 codes, got {codes.dtype}")

    def _choose(self, rows: int, cols: int) -> tuple[Layout, str]:
        """The layout that fits best, so that an error is about the tensor that is wrong, and its scale."""
        candidates = self._candidates()
        name = next((name for name in SCALES if name in self.tensors), SCALES[candidates[0].format != "fp8"])
        scale = self.first(name)

        def fit(layout: Layout) -> tuple[bool, ...]:
            has_shape = scale.shape in _scale_shapes(layout.format, rows, cols)
            return (
                layout.global_scale in self.tensors,
                has_shape and scale.dtype in layout.scale_types,
                has_shape,
            )

        return max(candidates, key=fit), name

    def checked(self, tensor: str, dtypes: Sequence[str], *shapes: Shape) -> list[list[Entry]]:
        first = check(self.first(tensor), dtypes, *shapes)
        alike = [(), (1,)] if first.shape in ((), (1,)) else [first.shape]
        return [[check(entry, [first.dtype], *alike) for entry in expert] for expert in self.find(tensor)]

    def refuse_all_but(self, known: Collection[str | None]) -> None:
        """Another tensor, such as a zero point of FP8's, would change the values."""
        if unknown := sorted(name for name in self.tensors if name not in known):
            raise ValueError(f"{self.tensors[unknown[0]]} is no part of a layout that turnout reads")

    def bias(self, rows: int) -> Any:
        """[experts, out] on the host, or None."""
        if "bias" not in self.tensors:
            return None
        entries = self.checked("bias", FLOATS, (rows,))
        return _stacked(entries, (rows,)).reshape(len(entries), -1)

    def weight(self, rows: int, cols: int) -> StoredWeight:
        """Checks that each matrix is [rows, cols], in one layout."""
        layout, scale_name = self._choose(rows, cols)
        self.refuse_all_but({layout.codes, scale_name, layout.global_scale, "bias", *UNUSED})
        scale_shapes = _scale_shapes(layout.format, rows, cols)
        entries = {"scale": self.checked(scale_name, layout.scale_types, *scale_shapes)}
        if layout.global_scale and layout.global_role:
            entries[layout.global_role] = self.checked(layout.global_scale, FLOATS, (1,), ())
        row_bytes = cols * FORMATS[layout.format].bits // 8
        entries["data"] = self.checked(layout.codes, [layout.code_type], (rows, row_bytes))
        grid, block = scale_shapes[entries["scale"][0][0].shape]
        return _joined(Packing(layout.format, block, layout.global_role), entries, grid, rows, cols)


def _scale_shapes(format: str, rows: int, cols: int) -> dict[Shape, tuple[Shape, Any]]:
    """The shapes that a matrix's scales may have, each with its two axes and the block that turnout uses."""
    if format != "fp8":
        block: Any = FORMATS[format].blocks[0]
        grid = (rows, pieces(cols, block[1]))
        return {grid: (grid, block)}
    by_row = {(rows, pieces(cols, _TILE)): (1, _TILE), (rows, 1): ROW}
    by_tile = [(1, 1), (pieces(rows, _TILE), pieces(cols, _TILE))]
    shapes: dict[Shape, tuple[Shape, Any]] = {grid: (grid, own) for grid, own in by_row.items()}
    shapes |= {grid: (grid, (_TILE, _TILE)) for grid in by_tile}
    return shapes | {(rows,): shapes[rows, 1], (1,): shapes[1, 1], (): shapes[1, 1]}


def _stacked(entries: list[list[Entry]], shape: Shape) -> Any:
    """A new array [experts, projections, *shape]."""
    each = [entry.read().reshape(shape) for expert in entries for entry in expert]
    return arrays_of(entries[0][0]).stack(each).reshape(len(entries), -1, *shape)


def _joined(
    packing: Packing, entries: dict[str, list[list[Entry]]], grid: Shape, rows: int, cols: int
) -> StoredWeight:
    """Gates and ups become one matrix, unless a block would span the gates' end and the ups' start."""
    count, projections = len(entries["data"]), len(entries["data"][0])
    block_rows = packing.block[0] if packing.block else 1
    parts = projections if rows % block_rows else 1
    own = packing.shapes(rows * projections // parts, cols, projections // parts)
    shapes = {name: (count, parts, *shape) for name, shape in own.items()}
    xp = arrays_of(entries["data"][0][0])

    def read(name: str) -> Any:
        if packing.dtype(name) == "uint8":
            return _stacked(entries[name], entries[name][0][0].shape).view(xp.uint8).reshape(shapes[name])
        values = xp.asarray(_stacked(entries[name], grid if name == "scale" else (1,)), dtype=xp.float32)
        if name != "scale" or packing.block == ROW:
            return values.reshape(shapes[name])
        blocks = (pieces(rows, block_rows), pieces(cols, _TILE))
        values = xp.broadcast_to(values, (count, projections, *blocks)).reshape(count, parts, -1, blocks[1])
        return xp.stack(list(values.mT if block_rows == 1 else values))

    return StoredWeight(packing, shapes, read)
