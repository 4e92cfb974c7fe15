"""What every framework's `batched_gemm` shares: its rules, and row-major batches as the C API's fields.

Lengths may be a tracer's symbols, so they only go through arithmetic and comparisons.
"""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from turnout._cards import BATCHED_MXFP8
from turnout._quant.layout import Layout, choose_block
from turnout._rules.options import check_float_name, environment_flag

Recipe = Literal["mxfp8"]
FORMATS = ("mxfp8", "mxfp8_e5m2")


@dataclass
class _Switches:
    native_mxfp8: bool | None  # None: for many rows, on a card that has passed its trial.


_VARIABLE = "TURNOUT_NATIVE_MXFP8"
switches = _Switches(environment_flag(_VARIABLE) if os.environ.get(_VARIABLE) else None)
_MOST_DECODING_ROWS = 128  # Up to here the library leaves a weight packed.


def is_native_mxfp8(rows: int, passed_paths: Callable[[], int]) -> bool:
    """For a product of two MXFP8 operands on a GPU."""
    if switches.native_mxfp8 is not None:
        return switches.native_mxfp8
    return passed_paths() & BATCHED_MXFP8 != 0 and rows > _MOST_DECODING_ROWS


class Placement(NamedTuple):
    """Matrices with contiguous rows, as they lie in a buffer."""

    batches: int
    rows: int
    cols: int
    batch_stride: int
    row_stride: int

    @staticmethod
    def dense(batches: int, rows: int, cols: int, interleaved: bool) -> "Placement":
        strides = (cols, batches * cols) if interleaved else (rows * cols, cols)
        return Placement(batches, rows, cols, *strides)


class Coding(NamedTuple):
    """How stored matrices stand for a factor."""

    transposed: bool = False
    format: str | None = None
    swizzled: bool = False
    columnwise: bool = False

    @property
    def mT(self) -> "Coding":
        return Coding(not self.transposed, self.format, self.swizzled, self.columnwise)

    def shape_of(self, rows: int, cols: int) -> tuple[int, int]:
        """Of the factor, from that of the stored matrices."""
        return (cols, rows) if self.transposed else (rows, cols)


def product_fields(
    left: Placement, left_coding: Coding, right: Placement, right_coding: Coding, out: Placement
) -> dict[str, Any]:
    """The options for out = left @ right. BLAS is column-major, so `left` is its b and `right` its a."""
    fields: dict[str, Any] = {
        "batch_count": out.batches,
        "m": out.cols,
        "n": out.rows,
        "k": left_coding.shape_of(left.rows, left.cols)[1],
        "alpha": 1.0,
        "transpose_a": right_coding.transposed,
        "transpose_b": left_coding.transposed,
    }
    for ld, stride, placement in (
        ("lda", "stride_a", right),
        ("ldb", "stride_b", left),
        ("ldd", "stride_d", out),
    ):
        # Frameworks report any stride for an axis that is never stepped along.
        fields[ld] = placement.row_stride if placement.rows > 1 else placement.cols
        fields[stride] = placement.batch_stride
    for name, coding in (("a", right_coding), ("b", left_coding)):
        if coding.format is not None:
            sums_down_rows = coding.transposed == (name == "b")
            fields[f"{name}_format"] = coding.format
            fields[f"{name}_swizzled"] = coding.swizzled
            fields[f"{name}_blocks_across"] = coding.columnwise != sums_down_rows
    return fields


def mxfp8_layout(format: str, batch_dim: int, shape: Sequence[int]) -> Layout:
    """With compact scales."""
    return Layout(format, choose_block("batched_gemm", format, None), False, False, batch_dim, tuple(shape))


def side_along(quantized: Any, axis: int) -> str:
    """The copy of a `Quantized` whose blocks run along its axis -1 or -2, or else its only one."""
    wanted, other = ("col", "row") if (axis == -2) != quantized.transposed else ("row", "col")
    return wanted if f"{wanted}_data" in quantized._buffers else other


def copy_along(quantized: Any, axis: int) -> tuple[Any, Coding]:
    side = side_along(quantized, axis)
    coding = Coding(quantized.transposed, quantized.format, quantized.swizzled, side == "col")
    return getattr(quantized, side), coding


def check_options(operation: str, batch_dim: object, recipe: object) -> None:
    if batch_dim not in (0, -2) or isinstance(batch_dim, (bool, float)):
        raise ValueError(f"{operation}: batch_dim must be 0 or -2, got {batch_dim!r}")
    if recipe is not None and recipe != "mxfp8":
        raise ValueError(f"{operation}: recipe must be None or 'mxfp8' for a batched product, got {recipe!r}")


def check_shapes(x: Sequence[int], w: Sequence[int], bias: Sequence[int] | None, batch_dim: int) -> None:
    if len(w) != 3:
        raise ValueError(f"batched_gemm: w must have shape [G, in, out], got {list(w)}")
    if len(x) < 2 or x[batch_dim] != w[0] or x[-1] != w[1]:
        wanted = f"[{w[0]}, ..., {w[1]}]" if batch_dim == 0 else f"[..., {w[0]}, {w[1]}]"
        raise ValueError(
            f"batched_gemm: x must have shape {wanted} with batch_dim={batch_dim}, got {list(x)}"
        )
    if bias is not None and tuple(bias) != (w[0], w[2]):
        raise ValueError(f"batched_gemm: bias must have shape [{w[0]}, {w[2]}], got {list(bias)}")


def check_types(x: str | None, w: str | None, recipe: str | None, **others: str | None) -> None:
    """The arguments are names of types. That of a quantized operand, or one that is left out, is None."""
    for name, dtype in {"x": x, "w": w, **others}.items():
        if dtype is not None:
            check_float_name("batched_gemm", name, dtype)
    if x is not None and w is not None:
        if x != w:
            raise TypeError(f"batched_gemm: w must have the type of x, {x}, got {w}")
    elif recipe is None and (x or w or "bfloat16") != "bfloat16":
        raise TypeError(
            f"batched_gemm: {'x' if x else 'w'} must be bfloat16 beside a quantized operand and with no "
            f"recipe, got {x or w}"
        )


def check_quantized_x(x: Any, batch_dim: int) -> None:
    if x.format not in FORMATS or x.batch_dim != batch_dim or x.transposed or "row" not in x._sides():
        raise ValueError(
            "batched_gemm: a quantized x must have the row-wise copy of quantize(x, 'mxfp8', "
            f"batch_dim={batch_dim}), got {x!r} with batch_dim={x.batch_dim}"
        )


def check_quantized_w(w: Any) -> None:
    if w.batch_dim != 0 or ("row" if w.transposed else "col") not in w._sides():
        raise ValueError(
            "batched_gemm: a quantized w must have blocks along `in`, as quantize(w_out_in, format, "
            f"batch_dim=0).mT has, got {w!r} with batch_dim={w.batch_dim}"
        )


def folded_shape(shape: Sequence[int], batch_dim: int) -> tuple[int, int, int]:
    """With the axes that are neither the batches nor the last as one."""
    if batch_dim == 0:
        return shape[0], math.prod(shape[1:-1]), shape[-1]
    return math.prod(shape[:-2]), shape[-2], shape[-1]
