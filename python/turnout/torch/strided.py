"""The C API's strided batched product, in BLAS's column-major terms."""

import torch
from torch import Tensor

from turnout._rules.batched import FORMATS
from turnout.torch._arguments import as_integer, check_tensor, check_tensors
from turnout.torch._batched_ops import batches_first, uses_native_mxfp8
from turnout.torch._operator import Library
from turnout.torch._record_operator import Options, RecordOperator, Tensors, given
from turnout.torch._training import precision_fields
from turnout.torch.quantized import Quantized, QuantizedCopy

_NAME = "strided_batched_gemm"


def _strided_batched_gemm(
    library: Library, tensors: Tensors, options: Options, d: Tensor, in_place: bool
) -> Tensors:
    native = uses_native_mxfp8(d, options["n"], "a_scale" in tensors and "b_scale" in tensors)
    options = options | precision_fields(tensors["a"].dtype)
    library.strided_batched_gemm(tensors, options, c=d if in_place else None, d=d, native_mxfp8=native)
    return {}


_operator = RecordOperator(_strided_batched_gemm, (), mutates=("d",))


def _batches_within(
    whole: QuantizedCopy, shape: tuple[int, int, int], steps: tuple[int, int], rowwise: bool
) -> tuple[Tensor, Tensor] | None:
    """The codes and compact scales of batches that lie within one quantized matrix and share no block."""
    (batches, rows, cols), width = shape, whole.data.shape[-1]
    if min(*shape, width) <= 0 or min(steps) < 0 or not whole.data.is_contiguous():
        return None
    # The next batch lies `down` rows and `across` columns on, and a batch's next row `pitch` rows on.
    down, across = divmod(steps[0], width)
    pitch, skew = divmod(steps[1], width) if rows > 1 else (1, 0)
    last_row = (batches - 1) * down + (rows - 1) * pitch
    is_inside = last_row * width < whole.data.numel() and (batches - 1) * across + cols <= width
    if skew or not is_inside or (across % 32 if rowwise else down % 32 or pitch != 1):
        return None
    outer, inner = whole.scale.stride()
    if rowwise:
        size, strides = (batches, rows, -(-cols // 32)), (down * outer + across // 32 * inner, pitch * outer)
    else:
        size, strides = (batches, -(-rows // 32), cols), (down // 32 * outer + across * inner, outer)
    return whole.data.as_strided(shape, (*steps, 1)), whole.scale.as_strided(size, (*strides, inner))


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
    if operand.batch_dim is None and shape[0] > 1:
        parts = _batches_within(copy, shape, steps, rowwise)
        if parts is not None:
            return parts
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
) -> tuple[Tensors, Options]:
    format, swizzled = None, scale is not None
    if isinstance(operand, Quantized):
        if scale is not None:
            raise ValueError(f"{_NAME}: {name}_scale must be None when {name} is a Quantized, got a tensor")
        if operand.swizzled and operand.batch_dim is None and shape[0] > 1:
            operand = operand.unswizzle()  # Its tiles span the batches.
        format, swizzled = operand.format, operand.swizzled
        operand, scale = _copy_of(name, operand, shape, steps, rowwise)
    check_tensor(_NAME, name, operand)
    if scale is None:
        return {name: operand}, {}
    format = format or ("mxfp8_e5m2" if operand.dtype == torch.float8_e5m2 else "mxfp8")
    return {name: operand, f"{name}_scale": scale}, {f"{name}_format": format, f"{name}_swizzled": swizzled}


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
    left, of_a = _operand("a", a, a_scale, a_shape, (stride_a, lda), bool(transpose_a))
    right, of_b = _operand("b", b, b_scale, b_shape, (stride_b, ldb), not transpose_b)
    sizes = {"batch_count": batch_count, "m": m, "n": n, "k": k, "lda": lda, "ldb": ldb, "ldd": ldd}
    sizes |= {"stride_a": stride_a, "stride_b": stride_b, "stride_d": stride_d}
    sizes |= {"ldc": ldd if ldc is None else ldc, "stride_c": stride_d if stride_c is None else stride_c}
    options = {name: as_integer(_NAME, name, size) for name, size in sizes.items()} | of_a | of_b
    options |= {"transpose_a": bool(transpose_a), "transpose_b": bool(transpose_b)}
    options |= {"alpha": float(alpha), "beta": float(beta)}
    _operator(left | right | given(c=None if c is d else c), options, d, c is d)
    return d
