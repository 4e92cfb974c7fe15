"""What a quantized tensor is in every framework: a layout, and buffers named like "row_data"."""

import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from turnout._quant.formats import Block
from turnout._quant.layout import Hadamard, Layout, Split, split_offsets

Part = TypeVar("Part")


class Described:
    """The properties that follow from the layout."""

    _layout: Layout
    _buffers: dict[str, Any]

    @property
    def format(self) -> str:
        """The name that `quantize` takes."""
        return self._layout.format

    @property
    def block(self) -> Block:
        """What shares a scale. None is FP8's one scale per matrix, and (1, None) its one per row."""
        return self._layout.block

    @property
    def swizzled(self) -> bool:
        """Whether the scales lie in the tiles that Blackwell's GEMMs read."""
        return self._layout.swizzled

    @property
    def rht(self) -> Hadamard:
        """Whether the column-wise copy holds the random Hadamard transform, or an "unsigned" one."""
        return self._layout.rht

    def _sides(self) -> list[str]:
        return [side for side in ("row", "col") if f"{side}_data" in self._buffers]

    def _side(self, side: str) -> dict[str, Any]:
        """One copy's buffers, as "data" and so on."""
        prefix = f"{side}_"
        return {name.removeprefix(prefix): b for name, b in self._buffers.items() if name.startswith(prefix)}

    def _fields(self, argument: str, side: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """One copy as the arrays and options of a `turnout_quantized` argument."""
        buffers = {name: b for name, b in self._buffers.items() if name.startswith((side, "offsets"))}
        return self._layout.arrays(argument, buffers), self._layout.options(argument)

    def _side_to_decode(self, columnwise: bool | None) -> str:
        side = self._sides()[0] if columnwise is None else "col" if columnwise else "row"
        if side not in self._sides():
            raise ValueError(f"dequantize: there is no {'column' if columnwise else 'row'}-wise copy")
        return side

    def _describe(self, shape: Sequence[int], *more: str) -> str:
        splits = [] if self._layout.splits is None else [f"splits={self._layout.splits}"]
        fields = [repr(self.format), f"shape={list(shape)}", *splits, f"block={self.block}"]
        fields += [f"copies={'+'.join(self._sides())}", f"swizzled={self.swizzled}", f"rht={self.rht}", *more]
        return f"{type(self).__name__}({', '.join(fields)})"


class Splits(Described, Generic[Part]):
    """A sequence of splits. Sizes that the host does not know are read from the buffer "offsets"."""

    _host_sizes: tuple[int, ...] | None
    _host_offsets: tuple[list[int], list[int]] | None = None

    def _part(self, layout: Layout, buffers: Mapping[str, Any]) -> Part:
        raise NotImplementedError

    def __len__(self) -> int:
        return self._layout.parts

    def __getitem__(self, index: int) -> Part:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"there are {len(self)} splits, got index {index}")
        number = operator.index(index) % len(self)
        return self._view_of(self._splits(number, number + 1)[0])

    def __iter__(self) -> Iterator[Part]:
        return iter([self._view_of(split) for split in self._splits(0, len(self))])

    def _splits(self, begin: int, end: int) -> list[Split]:
        """Reads only their own offsets, and afresh from the device, where a replayed graph changes them."""
        if self._host_sizes is None:
            rows, bands = self._buffers["offsets"][:, begin : end + 1].tolist()
        else:
            if self._host_offsets is None:
                self._host_offsets = split_offsets(self._host_sizes)
            rows, bands = (starts[begin : end + 1] for starts in self._host_offsets)
        return [Split(begin + i, rows[i], rows[i + 1] - rows[i], bands[i]) for i in range(end - begin)]

    def _view_of(self, split: Split) -> Part:
        buffers = {}
        for side in self._sides():
            views = self._layout.view_of_split(side == "col", self._side(side), split)
            buffers.update({f"{side}_{name}": view for name, view in views.items()})
        return self._part(self._layout.alone(split.rows), buffers)
