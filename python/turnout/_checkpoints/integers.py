"""Matrices of integers packed into int32 words, as compressed-tensors, GPTQ and AWQ store them.

A value is (code - zero point) * scale, where a group of consecutive inputs shares the last two. Each reader
below gives its format's tensors with the axes [out, in] and [out, groups].
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from turnout._checkpoints.layouts import FLOATS, UNUSED, Matrices, arrays_of, check, dtype_in, shape_of
from turnout._checkpoints.packing import Packing, Shape, StoredWeight, pieces
from turnout._checkpoints.safetensors import Entry

_WORD = ["int32"]
_BLOCK_LENGTHS = (128, 64, 32)
Tensors = Mapping[str, Entry]
"""One matrix's, by their last names."""


def _bytes(xp: Any, words: Any) -> Any:
    return words.reshape(-1).view(xp.uint8).reshape(words.shape[0], -1)


def _fields(xp: Any, words: Any, bits: int) -> Any:
    """The numbers in a matrix of words, as uint8, from each word's lowest bits to its highest."""
    own = _bytes(xp, words)
    numbers = [own >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return xp.stack(numbers, -1).reshape(words.shape[0], -1)


class IntegerMatrices:
    """What the three formats share. Like `Matrices`, it has a `size` and makes a `weight`."""

    CODES: ClassVar[str]
    SCALES: ClassVar[str]
    ZERO_POINTS: ClassVar[str]
    GROUP_OF_INPUT: ClassVar[str]
    bits: int
    rows: int
    cols: int
    groups: int
    stated_lengths: list[Any]

    def __init__(self, matrices: Matrices) -> None:
        self._matrices, self._xp = matrices, arrays_of(matrices.codes())

    def _wanted(self, rows: int, cols: int) -> dict[str, tuple[list[str], Shape]]:
        """The types and the shape of the tensors that must be there."""
        raise NotImplementedError

    def _codes(self, own: Tensors) -> Any:
        """uint8 [out, in], perhaps with padding."""
        raise NotImplementedError

    def _nibbles(self, own: Tensors) -> Any:
        """The same with two codes to a byte."""
        raise NotImplementedError

    def _scales(self, own: Tensors) -> Any:
        return own[self.SCALES].read().mT

    def _zero_points(self, own: Tensors) -> Any:
        """uint8, perhaps with padding."""
        raise NotImplementedError

    def size(self) -> Shape:
        """[out, in] of the first matrix."""
        return self.rows, self.cols

    def weight(self, rows: int, cols: int) -> StoredWeight:
        """Checks that each matrix is INT4 [rows, cols]. Reads the zero points, to see if they are needed."""
        first, xp = self._matrices.first, self._xp
        if self.bits != 4 or cols % 2:
            raise ValueError(
                f"{first(self.CODES).name} must have an even number of 4-bit codes in a row, got {self.cols} "
                f"of {self.bits} bits"
            )
        experts, length = self._checked(rows, cols), self._group_length()
        each = [own for expert in experts for own in expert]
        fitting = [block for block in _BLOCK_LENGTHS if length % block == 0 or self.groups == 1]
        if not fitting:
            raise ValueError(f"{first(self.SCALES).name} must have groups of a multiple of 32, got {length}")
        for own in each:
            if bool((self._group_of_input(own, length) != xp.arange(cols) // length).any()):
                raise ValueError(
                    f"{own[self.GROUP_OF_INPUT].name} reorders the inputs, as desc_act and actorder='group' "
                    "do, and packed experts need groups of consecutive inputs"
                )
        is_centered = self.ZERO_POINTS not in each[0] or all(
            bool((self._zero_points(own)[:rows] == 8).all()) for own in each
        )
        scale_type = "bfloat16" if first(self.SCALES).dtype == "bfloat16" else "float16"
        packing = Packing("int4", (1, fitting[0]), None, scale_type, not is_centered)
        own_shapes = packing.shapes(rows * len(experts[0]), cols)
        shapes = {name: (len(experts), 1, *shape) for name, shape in own_shapes.items()}
        group_of_block = xp.arange(0, cols, fitting[0]) // length

        def array(name: str, own: Tensors) -> Any:
            if name == "data":
                return self._nibbles(own)[:, : cols // 2]
            if name == "zero_point":
                return self._zero_points(own)[:rows, group_of_block]
            return xp.asarray(self._scales(own), dtype=dtype_in(xp, scale_type))[:, group_of_block]

        return StoredWeight(
            packing, shapes, lambda name: xp.stack([array(name, own) for own in each]).reshape(shapes[name])
        )

    def values(self) -> Callable[[], Any]:
        """Checks the first matrix, and gives what reads it as float32. It may have any groups and order."""
        own = self._checked(self.rows, self.cols)[0][0]
        return functools.partial(self._dequantize, own, self._group_of_input(own, self._group_length()))

    def _dequantize(self, own: Tensors, group: Any) -> Any:
        xp = self._xp
        zero_points = 2 ** (self.bits - 1)
        if self.ZERO_POINTS in own:
            zero_points = self._zero_points(own)[: self.rows, group]
        codes = xp.asarray(self._codes(own)[:, : self.cols], dtype=xp.float32)
        return (codes - zero_points) * xp.asarray(self._scales(own), dtype=xp.float32)[:, group]

    def _checked(self, rows: int, cols: int) -> list[list[Tensors]]:
        """By expert and projection."""
        matrices, wanted = self._matrices, self._wanted(rows, cols)
        if self.bits not in (2, 4, 8):
            raise ValueError(f"{matrices.codes().name} must have codes of 2, 4 or 8 bits, got {self.bits}")
        if self.GROUP_OF_INPUT in matrices.tensors:
            wanted[self.GROUP_OF_INPUT] = ["int32", "int64"], (cols,)
        matrices.refuse_all_but({*wanted, "bias", *UNUSED})
        found = {name: matrices.checked(name, types, shape) for name, (types, shape) in wanted.items()}
        return [
            [{name: entries[e][p] for name, entries in found.items()} for p in range(len(expert))]
            for e, expert in enumerate(found[self.CODES])
        ]

    def _group_length(self) -> int:
        """The last group may be short, so the shapes alone can allow several. The configuration decides."""
        stated = [length for length in self.stated_lengths if type(length) is int and length > 0]
        powers = [2**power for power in range(30)]
        for length in (*stated, *powers, self.cols // max(self.groups, 1) or 1):
            if pieces(self.cols, length) == self.groups:
                return length
        scales = self._matrices.first(self.SCALES)
        raise ValueError(
            f"{scales.name} must divide {self.cols} inputs into groups, got {list(scales.shape)}"
        )

    def _group_of_input(self, own: Tensors, length: int) -> Any:
        if (entry := own.get(self.GROUP_OF_INPUT)) is not None:
            groups = entry.read()
            if bool(((groups >= 0) & (groups < self.groups)).all()):
                return groups
            if not bool((groups == -1).all()):  # That is compressed-tensors' word for no order.
                raise ValueError(f"{entry.name} must hold numbers from 0 to {self.groups - 1}")
        return self._xp.arange(self.cols) // length


class _CompressedTensors(IntegerMatrices):
    """Codes are packed along `in`, and zero points along `out`."""

    CODES, SCALES, ZERO_POINTS, GROUP_OF_INPUT = (
        f"weight_{name}" for name in ("packed", "scale", "zero_point", "g_idx")
    )

    def __init__(self, matrices: Matrices, quantization: Mapping[str, Any]) -> None:
        super().__init__(matrices)
        groups = quantization.get("config_groups")
        schemes = [
            group.get("weights")
            for group in _dictionaries(groups.values() if isinstance(groups, dict) else ())
        ]
        schemes = [scheme for scheme in _dictionaries(schemes) if scheme.get("type", "int") == "int"]
        self.stated_lengths = [scheme.get("group_size") for scheme in schemes]
        self.rows, words = shape_of(matrices.codes(), 2)
        self.groups = shape_of(matrices.first(self.SCALES), 2)[1]
        stated_bits = [bits for scheme in schemes if (bits := scheme.get("num_bits")) in range(1, 9)]
        if "weight_shape" in matrices.tensors:
            self.cols = int(check(matrices.first("weight_shape"), ["int64", "int32"], (2,)).read()[1])
            self.bits = 32 * words // max(self.cols, 1)
        else:
            self.bits = 4 if 4 in stated_bits or not stated_bits else stated_bits[0]
            self.cols = 32 * words // self.bits
        is_asymmetric = bool(schemes) and all(scheme.get("symmetric") is False for scheme in schemes)
        self._has_zero_points = is_asymmetric or self.ZERO_POINTS in matrices.tensors

    def _wanted(self, rows: int, cols: int) -> dict[str, tuple[list[str], Shape]]:
        wanted: dict[str, tuple[list[str], Shape]] = {
            self.CODES: (_WORD, (rows, pieces(cols * self.bits, 32))),
            self.SCALES: ([*FLOATS], (rows, self.groups)),
        }
        if self._has_zero_points:
            is_signed = self._matrices.first(self.ZERO_POINTS).dtype == "int8"  # As earlier releases wrote.
            packed = _WORD, (pieces(rows * self.bits, 32), self.groups)
            wanted[self.ZERO_POINTS] = (["int8"], (rows, self.groups)) if is_signed else packed
        return wanted

    def _codes(self, own: Tensors) -> Any:
        return _fields(self._xp, own[self.CODES].read(), self.bits)

    def _nibbles(self, own: Tensors) -> Any:
        return _bytes(self._xp, own[self.CODES].read())

    def _scales(self, own: Tensors) -> Any:
        return own[self.SCALES].read()

    def _zero_points(self, own: Tensors) -> Any:
        entry = own[self.ZERO_POINTS]
        if entry.dtype == "int8":
            return entry.read().view(self._xp.uint8) + 2 ** (self.bits - 1)
        return _fields(self._xp, entry.read().mT, self.bits).mT


class _GptqOrAwq(IntegerMatrices):
    """Every tensor has `out` as its last axis, along which the zero points are packed."""

    CODES, SCALES, ZERO_POINTS, GROUP_OF_INPUT = "qweight", "scales", "qzeros", "g_idx"

    def __init__(self, matrices: Matrices, quantization: Mapping[str, Any]) -> None:
        super().__init__(matrices)
        self.stated_lengths = [quantization.get("group_size")]
        self.groups, self.rows = shape_of(matrices.first(self.SCALES), 2)
        self.bits = 32 * shape_of(matrices.first(self.ZERO_POINTS), 2)[1] // max(self.rows, 1)

    def _wanted(self, rows: int, cols: int) -> dict[str, tuple[list[str], Shape]]:
        zero_points = self.groups, pieces(rows * self.bits, 32)
        return {self.SCALES: ([*FLOATS], (self.groups, rows)), self.ZERO_POINTS: (_WORD, zero_points)}


class _Gptq(_GptqOrAwq):
    """Codes are packed along `in`."""

    def __init__(self, matrices: Matrices, quantization: Mapping[str, Any], version: int) -> None:
        super().__init__(matrices, quantization)
        self.cols, self._version = 32 * shape_of(matrices.codes(), 2)[0] // max(self.bits, 1), version

    def _wanted(self, rows: int, cols: int) -> dict[str, tuple[list[str], Shape]]:
        return super()._wanted(rows, cols) | {self.CODES: (_WORD, (pieces(cols * self.bits, 32), rows))}

    def _codes(self, own: Tensors) -> Any:
        return _fields(self._xp, own[self.CODES].read().mT, self.bits)

    def _nibbles(self, own: Tensors) -> Any:
        return _bytes(self._xp, own[self.CODES].read().mT)

    def _zero_points(self, own: Tensors) -> Any:
        words = own[self.ZERO_POINTS].read()
        if self._version == 1:  # It takes 1 from each zero point, a word at a time, so that a 0 borrows.
            words = words + (2**32 - 1) // (2**self.bits - 1)
        return _fields(self._xp, words, self.bits).mT


class _Awq(_GptqOrAwq):
    """Codes are packed along `out`. A word holds its four even outputs, and then its four odd ones."""

    def __init__(self, matrices: Matrices, quantization: Mapping[str, Any]) -> None:
        super().__init__(matrices, quantization)
        self.cols = shape_of(matrices.codes(), 2)[0]

    def _wanted(self, rows: int, cols: int) -> dict[str, tuple[list[str], Shape]]:
        if self.bits != 4:
            raise ValueError(f"{self._matrices.codes().name} must have 4-bit codes, got {self.bits} bits")
        return super()._wanted(rows, cols) | {self.CODES: (_WORD, (cols, pieces(rows, 8)))}

    def _in_order(self, entry: Entry) -> Any:
        numbers = _fields(self._xp, entry.read(), 4)
        return numbers.reshape(-1, 2, 4).mT.reshape(numbers.shape).mT

    def _codes(self, own: Tensors) -> Any:
        return self._in_order(own[self.CODES])

    def _nibbles(self, own: Tensors) -> Any:
        codes = _bytes(self._xp, own[self.CODES].read())
        even, odd = codes[0::2], codes[1::2]
        rows = self._xp.stack([(even & 15 | odd << 4).mT, (even >> 4 | odd & 0xF0).mT], 1)
        return rows.reshape(-1, 2, 4, len(even)).swapaxes(1, 2).reshape(-1, len(even))

    def _zero_points(self, own: Tensors) -> Any:
        return self._in_order(own[self.ZERO_POINTS])


def _dictionaries(values: Any) -> list[Any]:
    return [value for value in values if isinstance(value, dict)]


def find_integers(matrices: Matrices, quantization: Mapping[str, Any]) -> IntegerMatrices | None:
    """None unless the codes are in one of these formats. `quantization` is the checkpoint's configuration."""
    codes = matrices.codes()
    if codes.dtype != "int32" or not {"weight_packed", "qweight"} & set(matrices.tensors):
        return None
    if "weight_packed" in matrices.tensors:
        return _CompressedTensors(matrices, quantization)
    method = str(quantization.get("quant_method")).lower()
    form = next(
        (quantization[key] for key in ("checkpoint_format", "format", "version") if quantization.get(key)),
        None,
    )
    if method == "gptq" and form in (None, "gptq", "gptq_v2"):
        return _Gptq(matrices, quantization, 2 if form == "gptq_v2" else 1)
    if method == "awq" and str(form or "gemm").lower() == "gemm":
        return _Awq(matrices, quantization)
    raise ValueError(
        f"{codes.name} can be read only if config.json gives its quant_method as 'gptq', in the format "
        "'gptq' or 'gptq_v2', or as 'awq', in the version 'gemm'"
    )
