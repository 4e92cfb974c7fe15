"""The grouped product as operators.

The product and its weight and bias gradients are each other's derivatives, so gradients of any order work,
except under a recipe.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.torch._operands import (
    Operand,
    dequantize_splits,
    put_quantized,
    stored_width,
)
from turnout.torch._operator import Library, Operator
from turnout.torch._training import refuse_create_graph


def _groups(sizes: Tensor, offset: int, offset_tensor: Tensor | None) -> dict[str, object]:
    return {"group_sizes": sizes, "group_offset": offset, "group_offset_tensor": offset_tensor}


@Operator
def grouped_gemm(
    library: Library,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    sizes: Tensor,
    offset: int,
    offset_tensor: Tensor | None,
    out_dtype: torch.dtype,
    main_grad: Tensor | None,
    recipe: str | None = None,
    seed: Tensor | None = None,
    input_gradient: bool = False,
    w_scheme: str = "",
    w_scale: Tensor | None = None,
    w_global_scale: Tensor | None = None,
    x_scheme: str = "",
    x_scale: Tensor | None = None,
    x_global_scale: Tensor | None = None,
    x_offsets: Tensor | None = None,
) -> Tensor:
    """An operand with a scheme is quantized. For the input gradient, a weight's codes come as they are."""
    fields = {"x": x, "w": w, **_groups(sizes, offset, offset_tensor)}
    width: tuple[int, ...] = w.shape[-1:]
    if recipe is not None or w_scheme:
        fields |= {"recipe": recipe, "seed_tensor": seed, "input_gradient": input_gradient}
    if w_scheme:
        put_quantized(
            fields, "w", Operand(w, w_scheme, w_scale, w_global_scale), transposed=not input_gradient
        )
        width = (stored_width(w.shape[2], w_scheme) if input_gradient else w.shape[1],)
    if x_scheme:
        put_quantized(fields, "x", Operand(x, x_scheme, x_scale, x_global_scale), offsets=x_offsets)
    out = x.new_empty((*x.shape[:1], *width), dtype=out_dtype)
    library.grouped_gemm(bias=bias, out=out, **fields)
    return out


@Operator
def grouped_gemm_weight_grad(
    library: Library,
    x: Tensor,
    grad_out: Tensor,
    like: Tensor,
    sizes: Tensor,
    offset: int,
    offset_tensor: Tensor | None,
    recipe: str | None = None,
    seed: Tensor | None = None,
) -> Tensor:
    grad_w = torch.empty_like(like)
    groups = _groups(sizes, offset, offset_tensor)
    library.grouped_gemm_weight_grad(
        x=x, grad_out=grad_out, grad_w=grad_w, recipe=recipe, seed_tensor=seed, **groups
    )
    return grad_w


@Operator
def _grouped_gemm_bias_grad(
    library: Library,
    grad_out: Tensor,
    count: int,
    dtype: torch.dtype,
    sizes: Tensor,
    offset: int,
    offset_tensor: Tensor | None,
) -> Tensor:
    grad_bias = grad_out.new_empty((count, grad_out.shape[1]), dtype=dtype)
    groups = _groups(sizes, offset, offset_tensor)
    library.grouped_gemm_weight_grad(grad_out=grad_out, grad_bias=grad_bias, **groups)
    return grad_bias


def _grouped_gemm_add_weight_grad(
    library: Library,
    x: Tensor,
    grad_out: Tensor,
    main_grad: Tensor,
    sizes: Tensor,
    offset: int,
    offset_tensor: Tensor | None,
    recipe: str | None = None,
    seed: Tensor | None = None,
) -> None:
    groups = _groups(sizes, offset, offset_tensor)
    library.grouped_gemm_weight_grad(
        x=x, grad_out=grad_out, grad_w=main_grad, accumulate=1, recipe=recipe, seed_tensor=seed, **groups
    )


_add_weight_grad = Operator(_grouped_gemm_add_weight_grad, mutates=("main_grad",))


def _save(ctx: Any, inputs: tuple[Any, ...], *operands: Tensor | None) -> None:
    """Saves `operands` and the groups, which every operator has as its arguments 3 to 5."""
    sizes, ctx.offset, offset_tensor = inputs[3:6]
    ctx.save_for_backward(sizes, offset_tensor, *operands)


def _restore(ctx: Any) -> tuple[tuple[Tensor, int, Tensor | None], list[Tensor]]:
    sizes, offset_tensor, *operands = ctx.saved_tensors
    return (sizes, ctx.offset, offset_tensor), operands


_NOTHING_QUANTIZED = (None, None, False, "", None, None, "", None, None, None)


def _setup_gemm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, bias = inputs[:3]
    # Not saved with the rest: other micro-batches add to the buffer before this one's backward pass.
    ctx.main_grad = inputs[7]
    ctx.bias_dtype = None if bias is None else bias.dtype
    quantization: Any = (*inputs[8:], *_NOTHING_QUANTIZED[len(inputs) - 8 :])
    ctx.recipe, seed, ctx.input_gradient, ctx.w_scheme, *w_scales = quantization[:6]
    ctx.x_scheme, *x_scales = quantization[6:]
    ctx.dtype = w.dtype if ctx.x_scheme else x.dtype
    rows = (x, *x_scales) if ctx.needs_input_grad[1] else (None,) * 4
    _save(ctx, inputs, w, seed, *w_scales, *rows)


def _gemm_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    groups, (w, seed, w_scale, w_global_scale, x, x_scale, x_global_scale, x_offsets) = _restore(ctx)
    if ctx.recipe is not None:
        refuse_create_graph("grouped_gemm with a recipe")
    needs_x, needs_w, needs_bias = ctx.needs_input_grad[:3]
    grad_x = grad_w = grad_bias = None
    if needs_x or needs_w:
        # Tensor cores need contiguous rows, and the gradient of a sum is one value, broadcast.
        operand = grad_out.to(ctx.dtype).contiguous()
    if needs_x:
        quantization: Any = (ctx.recipe, seed, not ctx.input_gradient, ctx.w_scheme, w_scale, w_global_scale)
        grad_x = grouped_gemm(
            operand, w if ctx.w_scheme else w.mT, None, *groups, ctx.dtype, None, *quantization
        )
    if needs_w and ctx.x_scheme:
        x = dequantize_splits(Operand(x, ctx.x_scheme, x_scale, x_global_scale), x_offsets, w.dtype)
    if needs_w and ctx.main_grad is None:
        grad_w = grouped_gemm_weight_grad(x, operand, w.detach(), *groups, ctx.recipe, seed)
    elif needs_w:
        _add_weight_grad(x.detach(), operand.detach(), ctx.main_grad, *groups, ctx.recipe, seed)
    if needs_bias:
        grad_bias = _grouped_gemm_bias_grad(grad_out, w.shape[0], ctx.bias_dtype, *groups)
    return grad_x, grad_w, grad_bias, *[None] * (len(ctx.needs_input_grad) - 3)


def _setup_weight_grad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _save(ctx, inputs, *inputs[:2])


def _weight_grad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    groups, (x, y) = _restore(ctx)
    grad = grad.to(x.dtype)
    if 1 not in grad.stride()[1:]:
        grad = grad.contiguous()
    grad_x = grouped_gemm(y, grad.mT, None, *groups, x.dtype, None) if ctx.needs_input_grad[0] else None
    grad_y = grouped_gemm(x, grad, None, *groups, y.dtype, None) if ctx.needs_input_grad[1] else None
    return grad_x, grad_y, *[None] * (len(ctx.needs_input_grad) - 2)


def _setup_bias_grad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.rows, ctx.dtype = inputs[0].shape[0], inputs[0].dtype
    _save(ctx, inputs)


def _bias_grad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    groups, _ = _restore(ctx)
    # A product with no terms leaves each row its group's bias.
    x, w = grad.new_empty((ctx.rows, 0)), grad.new_empty((grad.shape[0], 0, grad.shape[1]))
    return grouped_gemm(x, w, grad, *groups, ctx.dtype, None), None, None, None, None, None


grouped_gemm.register_autograd(_setup_gemm, _gemm_backward)
grouped_gemm_weight_grad.register_autograd(_setup_weight_grad, _weight_grad_backward)
_grouped_gemm_bias_grad.register_autograd(_setup_bias_grad, _bias_grad_backward)
