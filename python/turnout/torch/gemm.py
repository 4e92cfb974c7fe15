"""Grouped matrix products.

The product and its weight and bias gradients are each other's derivatives, so gradients of any order work,
except under a recipe.
"""

from typing import Any

import torch
from torch import Tensor

from turnout._options import check_recipe
from turnout.torch._arguments import check_tensors
from turnout.torch._operands import (
    Operand,
    dequantize_splits,
    draw_seed,
    put_quantized,
    row_copy,
    stored_width,
    weight_operand,
)
from turnout.torch._operator import Library, Operator, split_scalar
from turnout.torch._training import autocast, check_main_grad, is_autocasting
from turnout.torch.quantized import GroupedQuantized, Quantized


def _groups(sizes: Tensor, offset: int, offset_tensor: Tensor | None) -> dict[str, object]:
    return {"group_sizes": sizes, "group_offset": offset, "group_offset_tensor": offset_tensor}


@Operator
def _grouped_gemm(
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
def _grouped_gemm_weight_grad(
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
    if ctx.recipe is not None and torch.is_grad_enabled():
        raise RuntimeError(
            "grouped_gemm: a recipe has no second derivative, so create_graph must be False, got True"
        )
    needs_x, needs_w, needs_bias = ctx.needs_input_grad[:3]
    grad_x = grad_w = grad_bias = None
    if needs_x or needs_w:
        # Tensor cores need contiguous rows, and the gradient of a sum is one value, broadcast.
        operand = grad_out.to(ctx.dtype).contiguous()
    if needs_x:
        quantization: Any = (ctx.recipe, seed, not ctx.input_gradient, ctx.w_scheme, w_scale, w_global_scale)
        grad_x = _grouped_gemm(
            operand, w if ctx.w_scheme else w.mT, None, *groups, ctx.dtype, None, *quantization
        )
    if needs_w and ctx.x_scheme:
        x = dequantize_splits(Operand(x, ctx.x_scheme, x_scale, x_global_scale), x_offsets, w.dtype)
    if needs_w and ctx.main_grad is None:
        grad_w = _grouped_gemm_weight_grad(x, operand, w.detach(), *groups, ctx.recipe, seed)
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
    grad_x = _grouped_gemm(y, grad.mT, None, *groups, x.dtype, None) if ctx.needs_input_grad[0] else None
    grad_y = _grouped_gemm(x, grad, None, *groups, y.dtype, None) if ctx.needs_input_grad[1] else None
    return grad_x, grad_y, *[None] * (len(ctx.needs_input_grad) - 2)


def _setup_bias_grad(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.rows, ctx.dtype = inputs[0].shape[0], inputs[0].dtype
    _save(ctx, inputs)


def _bias_grad_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    groups, _ = _restore(ctx)
    # A product with no terms leaves each row its group's bias.
    x, w = grad.new_empty((ctx.rows, 0)), grad.new_empty((grad.shape[0], 0, grad.shape[1]))
    return _grouped_gemm(x, w, grad, *groups, ctx.dtype, None), None, None, None, None, None


_grouped_gemm.register_autograd(_setup_gemm, _gemm_backward)
_grouped_gemm_weight_grad.register_autograd(_setup_weight_grad, _weight_grad_backward)
_grouped_gemm_bias_grad.register_autograd(_setup_bias_grad, _bias_grad_backward)


def grouped_gemm(
    x: Tensor | GroupedQuantized,
    w: Tensor | Quantized,
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    group_offset: int | Tensor = 0,
    out_dtype: torch.dtype | None = None,
    recipe: str | None = None,
    main_grad: Tensor | None = None,
) -> Tensor:
    """Multiply each group of consecutive rows by its own weight: `out[r] = x[r] @ w[g] + bias[g]`.

    Args:
        x: [rows, in], bfloat16, float16 or float32; or a `GroupedQuantized`, whose splits are best the
            groups.
        w: [G, in, out], of x's type outside autocast. Pass a [G, out, in] parameter as `w.mT`. A
            `Quantized` one is `quantize(w_out_in, format, batch_dim=0).mT`, and has no gradient.
        group_sizes: [all groups], int32 or int64, on x's device. Sizes may be 0 and need no padding.
        bias: [G, out], any float type.
        group_offset: which of all the groups `w[0]` belongs to; an int or a device scalar.
        out_dtype: the result's type, by default that of the product's operands.
        recipe: "mxfp8", "nvfp4", "fp8" or "fp8_block" quantizes the operands of all three passes, unless they
            are quantized already. "nvfp4" draws a seed from PyTorch's generator.
        main_grad: a float32 buffer shaped like `w`. The backward pass adds the weight's gradient to it
            and gives autograd none. Under `torch.compile`, PyTorch raises if the buffer changes between a
            forward pass and its backward pass, so micro-batches cannot be interleaved there.

    Returns:
        [rows, out]. Rows outside the G local groups are zero, and x is not read there.
    """
    if recipe is not None or isinstance(x, GroupedQuantized) or isinstance(w, Quantized):
        return _quantized_grouped_gemm(x, w, group_sizes, bias, group_offset, out_dtype, recipe, main_grad)
    check_tensors("grouped_gemm", x=x, w=w, group_sizes=group_sizes)
    check_main_grad("grouped_gemm", "main_grad", main_grad, w)
    x, w = autocast(x), autocast(w)
    return _grouped_gemm(
        x, w, bias, group_sizes, *split_scalar(group_offset), out_dtype or x.dtype, main_grad
    )


def _quantized_grouped_gemm(
    x: Tensor | GroupedQuantized,
    w: Tensor | Quantized,
    sizes: Tensor,
    bias: Tensor | None,
    offset: int | Tensor,
    out_dtype: torch.dtype | None,
    recipe: str | None,
    main_grad: Tensor | None,
) -> Tensor:
    check_recipe("grouped_gemm", recipe)
    check_tensors("grouped_gemm", group_sizes=sizes)
    weight = weight_operand("grouped_gemm", "w", w, main_grad)
    check_main_grad("grouped_gemm", "main_grad", main_grad, weight.data)
    w_data = autocast(weight.data)
    offsets = None
    if isinstance(x, GroupedQuantized):
        dtype = x.dtype if weight.scheme else w_data.dtype
        if weight.scheme and is_autocasting(w_data):
            dtype = torch.get_autocast_dtype(w_data.device.type)
        rows, offsets = (
            (row_copy(x), x.offsets) if "row" in x._sides() else (Operand(x.dequantize(dtype)), None)
        )
    else:
        check_tensors("grouped_gemm", x=x)
        rows = Operand(autocast(x))
        dtype = rows.data.dtype
    product: Any = (rows.data, w_data, bias, sizes, *split_scalar(offset), out_dtype or dtype, main_grad)
    quantization: Any = (recipe, draw_seed(recipe, w_data.device), False, *weight[1:], *rows[1:], offsets)
    return _grouped_gemm(*product, *quantization)


def _group_sizes(offs: Tensor | None, groups: int | None) -> Tensor:
    if offs is None:
        raise ValueError("grouped_mm: offs is required when an operand has 2 axes, got none")
    if offs.dim() != 1 or (groups is not None and offs.shape[0] != groups):
        raise ValueError(f"grouped_mm: offs must hold one end for each group, got shape {list(offs.shape)}")
    if offs.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"grouped_mm: offs must be int32 or int64, got {offs.dtype}")
    return torch.diff(offs, prepend=offs.new_zeros(1))


def _with_contiguous_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()


def _equal_groups_mm(a: Tensor, b: Tensor, bias: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
    count, rows, _ = a.shape
    if b.shape[0] != count:
        raise ValueError(f"grouped_mm: mat_b must have the {count} groups of mat_a, got {b.shape[0]}")
    sizes = torch.full((count,), rows, device=a.device)
    out = grouped_gemm(_with_contiguous_rows(a.flatten(0, 1)), b, sizes, bias=bias, out_dtype=out_dtype)
    return out.view(count, rows, b.shape[2])


def _ragged_sum_mm(a: Tensor, b: Tensor, sizes: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    x, y = _with_contiguous_rows(autocast(a).mT), _with_contiguous_rows(autocast(b))
    like = x.new_empty((), dtype=out_dtype).expand(sizes.shape[0], a.shape[0], b.shape[1])
    return _grouped_gemm_weight_grad(x, y, like, sizes, 0, None)


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`torch.nn.functional.grouped_mm`, for any strides, alignment and group sizes.

    | mat_a     | mat_b     | offs divides | result    |
    |-----------|-----------|--------------|-----------|
    | [M, K]    | [G, K, N] | M            | [M, N]    |
    | [K, M]    | [M, N]    | M            | [G, K, N] |
    | [G, M, K] | [K, N]    | N            | [M, N]    |
    | [G, M, K] | [G, K, N] | (none)       | [G, M, N] |

    `offs` [G] holds each group's end. Whatever lies past the last one is zero in the result. Unlike PyTorch,
    this takes any float `out_dtype`, and a `bias` [G, N] where `mat_b` has 3 axes.
    """
    check_tensors("grouped_mm", mat_a=mat_a, mat_b=mat_b)
    check_tensors("grouped_mm", optional=True, offs=offs, bias=bias)
    shapes = mat_a.dim(), mat_b.dim()
    if not set(shapes) <= {2, 3} or mat_a.shape[-1] != mat_b.shape[-2]:
        raise ValueError(
            "grouped_mm: mat_a and mat_b must have 2 or 3 axes and one inner length, "
            f"got {list(mat_a.shape)} and {list(mat_b.shape)}"
        )
    if shapes == (3, 3):
        if offs is not None:
            raise ValueError("grouped_mm: offs must be None when both operands have 3 axes, got a tensor")
        return _equal_groups_mm(mat_a, mat_b, bias, out_dtype)
    if shapes == (2, 3):
        sizes = _group_sizes(offs, mat_b.shape[0])
        return grouped_gemm(_with_contiguous_rows(mat_a), mat_b, sizes, bias=bias, out_dtype=out_dtype)
    if bias is not None:
        raise ValueError("grouped_mm: bias must be None when mat_b has 2 axes, got a tensor")
    if shapes == (2, 2):
        return _ragged_sum_mm(mat_a, mat_b, _group_sizes(offs, None), out_dtype)
    sizes = _group_sizes(offs, mat_a.shape[0])
    return grouped_gemm(_with_contiguous_rows(mat_b.mT), mat_a.mT, sizes, out_dtype=out_dtype).mT.contiguous()
