"""The batched product as operators, on [G, rows, cols] views of any strides.

Unquantized products are each other's derivatives, so their gradients of any order work.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout._rules.batched import (
    CODING_OF_SCHEME,
    Coding,
    Placement,
    copy_along,
    folded_shape,
    mxfp8_layout,
    product_fields,
    switches,
)
from turnout.torch._operator import Library, Operator
from turnout.torch._training import refuse_create_graph
from turnout.torch.quant import quantize
from turnout.torch.quantized import Quantized


class Factor(NamedTuple):
    """Values, or one MXFP8 copy of them, in the three arguments that operators take."""

    data: Tensor
    scale: Tensor | None = None
    scheme: str = Coding().scheme

    @property
    def coding(self) -> Coding:
        return CODING_OF_SCHEME[self.scheme]

    @property
    def mT(self) -> "Factor":
        return Factor(self.data, self.scale, self.coding.mT.scheme)


def batches_first(values: Tensor, batch_dim: int) -> Tensor:
    """[G, ..., F] or [..., G, F] as [G, rows, F]: a view, wherever its rows are evenly spaced."""
    if values.ndim != 3:
        values = values.reshape(folded_shape(values.shape, batch_dim))
    return values if batch_dim == 0 else values.transpose(0, 1)


def factor_of(operand: Tensor | Quantized, axis: int) -> Factor:
    """For a product that sums over the axis -1 or -2 of `operand`'s matrices."""
    if isinstance(operand, Tensor):
        return Factor(operand.detach())
    copy, coding = copy_along(operand, axis)
    return Factor(batches_first(copy.data, operand.batch_dim or 0), copy.scale, coding.scheme)


def _has_rows(matrices: Tensor) -> bool:
    """Whether rows are contiguous and apart."""
    _, rows, cols = matrices.shape
    return (cols <= 1 or matrices.stride(2) == 1) and (rows <= 1 or matrices.stride(1) >= cols)


def _readable(matrices: Tensor) -> Tensor:
    """BLAS needs contiguous rows or columns, and the gradient of a sum is one value, broadcast."""
    return matrices if _has_rows(matrices) or _has_rows(matrices.mT) else matrices.contiguous()


def to_mxfp8(values: Tensor, along_last: bool, along_rows: bool) -> Quantized:
    """The wanted copies of [G, rows, cols], from one read of it in its own stride order."""
    values = _readable(values.detach())
    if _has_rows(values):
        return quantize(values, "mxfp8", rowwise=along_last, columnwise=along_rows, batch_dim=0)
    return quantize(values.mT, "mxfp8", rowwise=along_rows, columnwise=along_last, batch_dim=0).mT


def uses_native_mxfp8(data: Tensor, *scales: Tensor | None) -> bool:
    return switches.native_mxfp8 and data.is_cuda and all(scale is not None for scale in scales)


def _as_stored(factor: Factor, swizzled: bool) -> tuple[Tensor, Tensor | None, Coding]:
    data, scale, coding = factor.data, factor.scale, factor.coding
    if not _has_rows(data):
        data, coding = (
            (data.mT, coding.mT) if scale is None and _has_rows(data.mT) else (data.contiguous(), coding)
        )
    if swizzled and scale is not None and coding.format is not None and not coding.swizzled:
        side = "col" if coding.columnwise else "row"
        layout = mxfp8_layout(coding.format, 0, data.shape)
        alone = Quantized(layout, torch.bfloat16, {f"{side}_data": data, f"{side}_scale": scale}).swizzle()
        scale, coding = copy_along(alone, -1)[0].scale, coding._replace(swizzled=True)
    return data, scale, coding


def _placement(stored: Tensor) -> Placement:
    batches, rows, cols = stored.shape
    return Placement(batches, rows, cols, stored.stride(0), stored.stride(1))


def _multiply(
    library: Library, left: Factor, right: Factor, out: Tensor, bias: Tensor | None = None, add: bool = False
) -> None:
    """out = left @ right + bias, or out += left @ right."""
    if out.numel() == 0:
        return
    if not _has_rows(out):
        if bias is None and _has_rows(out.mT):
            return _multiply(library, right.mT, left.mT, out.mT, None, add)
        packed = out.contiguous()
        _multiply(library, left, right, packed, bias, add)
        out.copy_(packed)
        return
    native = uses_native_mxfp8(out, left.scale, right.scale)
    b, b_scale, b_coding = _as_stored(left, native)
    a, a_scale, a_coding = _as_stored(right, native)
    fields = product_fields(_placement(b), b_coding, _placement(a), a_coding, _placement(out))
    if add:
        fields.update(c=out, ldc=fields["ldd"], stride_c=fields["stride_d"], beta=1.0)
    elif bias is not None:
        bias = bias if bias.stride(1) == 1 else bias.contiguous()
        fields.update(c=bias, ldc=0, stride_c=bias.stride(0), beta=1.0)
    library.strided_batched_gemm(
        a=a, b=b, d=out, a_scale=a_scale, b_scale=b_scale, native_mxfp8=native, **fields
    )


def _new_product(
    library: Library,
    left: Factor,
    right: Factor,
    bias: Tensor | None,
    order: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    batches, *left_shape = left.data.shape
    rows, cols = left.coding.shape_of(*left_shape)[0], right.coding.shape_of(*right.data.shape[1:])[1]
    out = torch.empty_permuted((batches, rows, cols), list(order), dtype=dtype, device=left.data.device)
    _multiply(library, left, right, out, bias)
    return out


def _order_of(matrices: Tensor) -> list[int]:
    """Its axes from the outermost in memory to the innermost. One that is not stepped along goes first."""
    order: list[int] = []
    for axis, stride in enumerate(matrices.stride()):
        outer = [
            other for other in order if matrices.stride(other) == 0 or matrices.stride(other) >= stride > 0
        ]
        order.insert(len(outer), axis)
    return order


@Operator
def batched_gemm(
    library: Library,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    order: Sequence[int],
    dtype: torch.dtype,
    main_grad: Tensor | None,
) -> Tensor:
    """The result's axes lie in memory in the `order` given."""
    return _new_product(library, Factor(x), Factor(w), bias, order, dtype)


@Operator
def _batched_gemm_of_factors(
    library: Library,
    left: Tensor,
    left_scale: Tensor | None,
    left_scheme: str,
    right: Tensor,
    right_scale: Tensor | None,
    right_scheme: str,
    order: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    factors = Factor(left, left_scale, left_scheme), Factor(right, right_scale, right_scheme)
    return _new_product(library, *factors, None, order, dtype)


def _batched_gemm_add(
    library: Library,
    left: Tensor,
    left_scale: Tensor | None,
    left_scheme: str,
    right: Tensor,
    right_scale: Tensor | None,
    right_scheme: str,
    out: Tensor,
) -> None:
    factors = Factor(left, left_scale, left_scheme), Factor(right, right_scale, right_scheme)
    _multiply(library, *factors, out, add=True)


_add_product: Operator[..., None] = Operator(_batched_gemm_add, mutates=("out",))


@Operator
def quantized_batched_gemm(
    library: Library,
    x: Tensor | None,
    w: Tensor | None,
    bias: Tensor | None,
    order: Sequence[int],
    dtype: torch.dtype,
    main_grad: Tensor | None,
    quantizes_grad: bool,
    left: Tensor,
    left_scale: Tensor | None,
    left_scheme: str,
    right: Tensor,
    right_scale: Tensor | None,
    right_scheme: str,
    kept_x: Tensor | None,
    kept_x_scale: Tensor | None,
    kept_x_scheme: str,
    kept_w: Tensor | None,
    kept_w_scale: Tensor | None,
    kept_w_scheme: str,
) -> Tensor:
    """`left` by `right`. `x` and `w` only receive gradients, which come from the two kept factors."""
    factors = Factor(left, left_scale, left_scheme), Factor(right, right_scale, right_scheme)
    return _new_product(library, *factors, bias, order, dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...]) -> None:
    """What gradients look like, from the arguments that both differentiable operators begin with."""
    ctx.x_order, ctx.w_order = (None if t is None else _order_of(t) for t in inputs[:2])
    ctx.x_dtype, ctx.w_dtype, ctx.bias_dtype = (None if t is None else t.dtype for t in inputs[:3])
    # Not saved with the rest: other micro-batches add to the buffer before this one's backward pass.
    ctx.main_grad = inputs[5]


def _bias_grad(ctx: Any, grad_out: Tensor) -> Tensor | None:
    return grad_out.sum(1, dtype=torch.float32).to(ctx.bias_dtype) if ctx.needs_input_grad[2] else None


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember(ctx, inputs)
    needs_x, needs_w = ctx.needs_input_grad[:2]
    ctx.save_for_backward(inputs[0] if needs_w else None, inputs[1] if needs_x else None)


def _backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    x, w = ctx.saved_tensors
    grad_x = grad_w = None
    if x is not None or w is not None:
        operand = _readable(grad_out.to(ctx.x_dtype))
    if w is not None:
        grad_x = batched_gemm(operand, w.mT, None, ctx.x_order, ctx.x_dtype, None)
    if x is not None and ctx.main_grad is None:
        grad_w = batched_gemm(x.mT, operand, None, ctx.w_order, ctx.w_dtype, None)
    elif x is not None:
        _add_product(*Factor(x.detach()).mT, *Factor(operand.detach()), ctx.main_grad)
    return grad_x, grad_w, _bias_grad(ctx, grad_out), None, None, None


def _setup_quantized(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _remember(ctx, inputs)
    ctx.quantizes_grad = inputs[6]
    x, x_scale, ctx.x_scheme, w, w_scale, ctx.w_scheme = inputs[-6:]
    ctx.save_for_backward(x, x_scale, w, w_scale)


def _backward_quantized(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    refuse_create_graph("batched_gemm with a recipe or a quantized operand")
    x, x_scale, w, w_scale = ctx.saved_tensors
    grad_x = grad_w = None
    operand: Tensor | Quantized
    if x is not None or w is not None:
        if ctx.quantizes_grad:
            operand = to_mxfp8(grad_out, w is not None, x is not None)
        else:
            operand = _readable(grad_out.to(torch.bfloat16))
    if w is not None:
        grad_x = _batched_gemm_of_factors(
            *factor_of(operand, -1), *Factor(w, w_scale, ctx.w_scheme).mT, ctx.x_order, ctx.x_dtype
        )
    if x is not None:
        factors = (*Factor(x, x_scale, ctx.x_scheme).mT, *factor_of(operand, -2))
        if ctx.main_grad is None:
            grad_w = _batched_gemm_of_factors(*factors, ctx.w_order, ctx.w_dtype)
        else:
            _add_product(*factors, ctx.main_grad)
    return grad_x, grad_w, _bias_grad(ctx, grad_out), *[None] * 16


batched_gemm.register_autograd(_setup, _backward)
quantized_batched_gemm.register_autograd(_setup_quantized, _backward_quantized)
