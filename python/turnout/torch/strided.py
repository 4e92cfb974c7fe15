"""The C API's strided batched product, in BLAS's column-major terms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turnout._rules.batched import FORMATS
from turnout.torch._arguments import as_integer, check_tensor, check_tensors
from turnout.torch._batched_ops import batches_first, uses_native_mxfp8
from turnout.torch._operator import Library, Operator
from turnout.torch.quantized import Quantized

_NAME = "strided_batched_gemm"
_INTEGERS = (
    *("batch_count", "m", "n", "k", "ldc", "stride_c", "ldd", "stride_d"),
    *("lda", "stride_a", "transpose_a", "a_swizzled", "ldb", "stride_b", "transpose_b", "b_swizzled"),
)


def _strided_batched_gemm(
    library: Library,
    a: Tensor,
    a_scale: Tensor | None,
    a_format: str | None,
    b: Tensor,
    b_scale: Tensor | None,
    b_format: str | None,
    c: Tensor | None,
    d: Tensor,
    in_place: bool,
    alpha: float,
    beta: float,
    integers: Sequence[int],
) -> None:
    library.strided_batched_gemm(
        a=a,
        a_scale=a_scale,
        a_format=a_format,
        b=b,
        b_scale=b_scale,
        b_format=b_format,
        c=d if in_place else c,
        d=d,
        alpha=alpha,
        beta=beta,
        native_mxfp8=uses_native_mxfp8(d, a_scale is not None and b_scale is not None),
        **dict(zip(_INTEGERS, integers, strict=True)),
    )


_operator = Operator(_strided_batched_gemm, mutates=("d",))


def _copy_of(
    name: str, operand: Quantized, shape: tuple[int, int, int], steps: tuple[int, int], rowwise: bool
) -> tuple[Tensor, Tensor]:
    """The codes and scales of the copy whose blocks run along k. `shape` is the row-major one."""
    if operand.format not in FORMATS or operand.transposed:
        raise ValueError(f"{_NAME}: a quantized {name} must be MXFP8 with no .mT, got {operand!r}")
    copy = operand.row if rowwise else operand.col
    if copy is None:
        wanted = "row" if rowwise else "column"
        raise ValueError(
            f"{_NAME}: {name} must have a {wanted}-wise copy for its transpose_{name}, got {operand!r}"
        )
    if operand.batch_dim is None:
        codes, scale = batches_first(copy.data.unsqueeze(0), 0), copy.scale.unsqueeze(0)
    else:
        codes, scale = batches_first(copy.data, operand.batch_dim), copy.scale
    has_other_steps = any(shape[axis] > 1 and codes.stride(axis) != steps[axis] for axis in (0, 1))
    if codes.shape != shape or (has_other_steps and codes.numel() > 0):
        raise ValueError(
            f"{_NAME}: a quantized {name} must be read as it was quantized, {list(codes.shape)} at "
            f"stride_{name}={codes.stride(0)} and ld{name}={codes.stride(1)}, "
            f"got {list(shape)} at {steps[0]} and {steps[1]}"
        )
    return codes, scale


def _operand(
    name: str,
    operand: Tensor | Quantized,
    scale: Tensor | None,
    shape: tuple[int, int, int],
    steps: tuple[int, int],
    rowwise: bool,
) -> tuple[tuple[Tensor, Tensor | None, str | None], bool]:
    """The buffer, scales and format, and whether the scales are swizzled."""
    if isinstance(operand, Quantized):
        if scale is not None:
            raise ValueError(f"{_NAME}: {name}_scale must be None when {name} is a Quantized, got a tensor")
        return (*_copy_of(name, operand, shape, steps, rowwise), operand.format), operand.swizzled
    check_tensor(_NAME, name, operand)
    if scale is None:
        return (operand, None, None), False
    return (operand, scale, "mxfp8_e5m2" if operand.dtype == torch.float8_e5m2 else "mxfp8"), True


def strided_batched_gemm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    d: Tensor,
    *,
    batch_count: int,
    m: int,
    n: int,
    k: int,
    lda: int,
    stride_a: int,
    ldb: int,
    stride_b: int,
    ldd: int,
    stride_d: int,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Tensor | None = None,
    ldc: int | None = None,
    stride_c: int | None = None,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
) -> Tensor:
    """`D[i] = alpha * op(A[i]) @ op(B[i]) + beta * C[i]` for column-major matrices, written into `d`.

    op(A) is m by k and op(B) is k by n. A tensor is only a buffer, from its first element to its last, and
    element (row, col) of A[i] is number `i * stride_a + col * lda + row` of it. There is no gradient.

    Args:
        a, b: of one float type, or each bfloat16 or MXFP8. Of a `Quantized`, the copy with blocks along k is
            read: the row-wise one for a transposed A and for a B that is not.
        d: any float type. Only the elements of D are written, and no two may share an address.
        c: any float type, and needed unless `beta` is 0. It may be `d`, which then accumulates in place.
        ldc, stride_c: by default those of D. An `ldc` of 0 repeats one column, as a bias does.
        a_scale, b_scale: make a buffer of float8 codes (uint8 for E4M3) into MXFP8. They hold one batch
            after the other, each padded and swizzled by itself.

    Returns:
        `d`.
    """
    check_tensor(_NAME, "d", d)
    check_tensors(_NAME, optional=True, c=c, a_scale=a_scale, b_scale=b_scale)
    for name, number in (("alpha", alpha), ("beta", beta)):
        if not isinstance(number, (int, float, torch.SymFloat)):
            raise TypeError(f"{_NAME}: {name} must be a number, got {type(number).__name__}")
    for name, tensor in (("a", a), ("b", b), ("c", c), ("d", d)):
        if isinstance(tensor, Tensor) and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{_NAME}: {name} must not require a gradient (batched_gemm has one), got one that does"
            )
    a_shape = (batch_count, m, k) if transpose_a else (batch_count, k, m)
    b_shape = (batch_count, k, n) if transpose_b else (batch_count, n, k)
    left, a_swizzled = _operand("a", a, a_scale, a_shape, (stride_a, lda), bool(transpose_a))
    right, b_swizzled = _operand("b", b, b_scale, b_shape, (stride_b, ldb), not transpose_b)
    given = (
        *(batch_count, m, n, k, ldd if ldc is None else ldc, stride_d if stride_c is None else stride_c),
        *(ldd, stride_d, lda, stride_a, int(bool(transpose_a)), int(a_swizzled)),
        *(ldb, stride_b, int(bool(transpose_b)), int(b_swizzled)),
    )
    integers = [as_integer(_NAME, name, value) for name, value in zip(_INTEGERS, given, strict=True)]
    _operator(*left, *right, None if c is d else c, d, c is d, float(alpha), float(beta), integers)
    return d
