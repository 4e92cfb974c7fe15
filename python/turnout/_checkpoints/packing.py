"""The one form to which every checkpoint's quantized weight is brought, and in which turnout.hf saves it.

A weight is a few arrays with the axes [experts, parts, ...]. It has two parts if it must stay a (gate, up)
pair, and otherwise one. docs/transformers.md states the saved form: a change to what a name means needs a
new `VERSION`, beside a reader for the old one.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from turnout._quant.formats import FORMATS, ROW, Block

VERSION = 1
GLOBAL_ROLES = ("amax", "multiplier", "divisor")
HALVES = ("float16", "bfloat16")
Shape = tuple[int, ...]


def pieces(length: int, piece: int) -> int:
    return -(-length // piece)


class Packing(NamedTuple):
    """How a weight is quantized. Its arrays go by the names that `Quantized.from_parts` has for them."""

    format: str
    block: Block
    global_role: str | None = None
    scale_type: str | None = None
    """INT4's: "float16" or "bfloat16"."""
    has_zero_points: bool = False

    def names(self, weight: str) -> dict[str, str]:
        """What each array is called in a model's state. The scales' name says which others there must be."""
        block = "row" if self.block == ROW else "x".join(map(str, self.block or ["all"]))
        words = [self.format, block, self.scale_type, "asymmetric" if self.has_zero_points else None]
        names = {"data": weight, "scale": "_".join([weight, "scale", *filter(None, words)])}
        others = [self.global_role, "zero_point" if self.has_zero_points else None]
        return names | {array: f"{weight}_{array}" for array in others if array}

    def dtype(self, array: str) -> str:
        """The name of an array's type."""
        if array in GLOBAL_ROLES or (array == "scale" and FORMATS[self.format].scale_bytes == 4):
            return "float32"
        return self.scale_type if array == "scale" and self.scale_type else "uint8"

    def stored(self, array: str, shape: Shape) -> tuple[str, Shape]:
        """The type and shape of the integers that hold an array's bits in a model, where no cast alters them.

        16-bit scales are held as bytes, since collectives do not take int16.
        """
        dtype = self.dtype(array)
        if dtype in HALVES:
            return "uint8", (*shape[:-1], 2 * shape[-1])
        return "int32" if dtype == "float32" else dtype, shape

    def shapes(self, rows: int, cols: int, runs: int = 1) -> dict[str, Shape]:
        """Of one part's arrays. `runs` equal runs of its rows have a global scale each."""
        scale: Shape
        if self.block is None:
            scale = (1,)
        elif self.block[1] is None:
            scale = (rows, 1)
        elif self.dtype("scale") != "float32":
            scale = (rows, pieces(cols, self.block[1]))
        elif self.block[0] == 1:
            scale = (pieces(cols, self.block[1]), rows)
        else:
            scale = (pieces(rows, self.block[0]), pieces(cols, self.block[1]))
        shapes = {"data": (rows, cols * FORMATS[self.format].bits // 8), "scale": scale}
        shapes |= {"zero_point": scale} if self.has_zero_points else {}
        return shapes | ({self.global_role: (runs,)} if self.global_role else {})


PACKINGS = [
    Packing(name, block, role, scale_type, has_zero_points)
    for name, format in FORMATS.items()
    for block in format.blocks
    for role in (GLOBAL_ROLES if format.has_amax else [None])
    for scale_type in (HALVES if format.scale_bytes == 2 else [None])
    for has_zero_points in ([False, True] if format.may_have_zero_points else [False])
]


class StoredWeight(NamedTuple):
    """A weight whose tensors have been found and checked, and not yet read."""

    packing: Packing
    shapes: Mapping[str, Shape]
    read: Callable[[str], Any]
    """Gives one of the arrays, on the host."""

    @property
    def size(self) -> Shape:
        """[experts, out, in] of the values."""
        count, parts, rows, row_bytes = self.shapes["data"]
        return count, parts * rows, row_bytes * 8 // FORMATS[self.packing.format].bits
