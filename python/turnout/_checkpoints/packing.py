"""The one form to which every checkpoint's quantized weight is brought, and in which turnout.hf saves it.

A weight is a few arrays with the axes [experts, parts, ...]. It has two parts if it must stay a (gate, up)
pair, and otherwise one. docs/transformers.md states the saved form: a change to it needs a new `VERSION`,
beside a reader for the old one.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from turnout._quant.formats import FORMATS, Block

VERSION = 1
GLOBAL_ROLES = ("amax", "multiplier", "divisor")
Shape = tuple[int, ...]


def pieces(length: int, piece: int) -> int:
    return -(-length // piece)


class Packing(NamedTuple):
    """How a weight is quantized. Its arrays go by the names that `Quantized.from_parts` has for them."""

    format: str
    block: Block
    global_role: str | None = None

    def names(self, weight: str) -> dict[str, str]:
        """What each array is called in a model's state."""
        block = "x".join(map(str, self.block or ["all"]))
        names = {"data": weight, "scale": f"{weight}_scale_{self.format}_{block}"}
        return names | ({self.global_role: f"{weight}_{self.global_role}"} if self.global_role else {})

    def is_float(self, array: str) -> bool:
        """Whether an array holds float32. The others hold bytes."""
        return array in GLOBAL_ROLES or (array == "scale" and FORMATS[self.format].scale_bytes == 4)

    def shapes(self, rows: int, cols: int, runs: int = 1) -> dict[str, Shape]:
        """Of one part's arrays. `runs` equal runs of its rows have a global scale each."""
        scale: Shape
        if self.block is None:
            scale = (1,)
        elif not self.is_float("scale"):
            scale = (rows, pieces(cols, self.block[1]))
        elif self.block[0] == 1:
            scale = (pieces(cols, self.block[1]), rows)
        else:
            scale = (pieces(rows, self.block[0]), pieces(cols, self.block[1]))
        shapes = {"data": (rows, cols * FORMATS[self.format].bits // 8), "scale": scale}
        return shapes | ({self.global_role: (runs,)} if self.global_role else {})


PACKINGS = [
    Packing(name, block, role)
    for name, format in FORMATS.items()
    for block in format.blocks
    for role in (GLOBAL_ROLES if format.has_amax else [None])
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
