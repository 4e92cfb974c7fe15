"""The grouped product as operators.

The product and its weight and bias gradients are each other's derivatives, so gradients of any order work,
except under a recipe.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.torch._cached_fields import Borrowed, take_cached
from turnout.torch._operands import operand_of
from turnout.torch._operator import Library
from turnout.torch._record_operator import Options, RecordOperator, Tensors
from turnout.torch._training import precision_fields, refuse_create_graph


@RecordOperator
def grouped_gemm(
    library: Library, tensors: Tensors, options: Options, dtype: torch.dtype, main_grad: Tensor | None
) -> Tensors:
    x = tensors["x" if "x" in tensors else "quantized_x_row_data"]
    side = "rows" if options.get("quantized_w_transposed") else "cols"
    width = tensors["w"].shape[-1:] if "w" in tensors else (options[f"quantized_w_{side}"],)
    out = x.new_empty((*x.shape[:1], *width), dtype=dtype)
    if "w" in tensors and "quantized_w_row_data" in tensors:  # The weight is here for its gradient alone.
        tensors = {name: tensor for name, tensor in tensors.items() if name != "w"}
    library.grouped_gemm(tensors, options, precision_fields(x.dtype), out=out)
    return {"out": out}


@RecordOperator
def grouped_gemm_weight_grad(library: Library, tensors: Tensors, options: Options, like: Tensor) -> Tensors:
    out = torch.empty_like(like)
    library.grouped_gemm_weight_grad(tensors, options, precision_fields(tensors["x"].dtype), grad_w=out)
    return {"out": out}


@RecordOperator
def _grouped_gemm_bias_grad(
    library: Library, tensors: Tensors, options: Options, count: int, dtype: torch.dtype
) -> Tensors:
    out = tensors["grad_out"].new_empty((count, tensors["grad_out"].shape[1]), dtype=dtype)
    library.grouped_gemm_weight_grad(tensors, options, grad_bias=out)
    return {"out": out}


def _grouped_gemm_add_weight_grad(
    library: Library, tensors: Tensors, options: Options, main_grad: Tensor
) -> Tensors:
    precision = precision_fields(tensors["x"].dtype)
    library.grouped_gemm_weight_grad(tensors, options, precision, grad_w=main_grad, accumulate=True)
    return {}


_add_weight_grad = RecordOperator(_grouped_gemm_add_weight_grad, (), mutates=("main_grad",))


def _only(fields: dict[str, Any], *prefixes: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name.startswith(prefixes)}


def _keep_gemm(
    ctx: Any, tensors: Tensors, results: Tensors, dtype: torch.dtype, main_grad: Tensor | None
) -> Tensors:
    # Not saved with the rest: other micro-batches add to the buffer before this one's backward pass.
    ctx.main_grad = main_grad
    ctx.bias_dtype = tensors["bias"].dtype if "bias" in tensors else None
    ctx.dtype = tensors.get("x", tensors.get("w", results["out"])).dtype
    rows = ("x", "quantized_x") if "w" in ctx.needed else ()
    kept = _only(tensors, "group", "seed", "w", "quantized_w", *rows)
    ctx.cached = Borrowed(take_cached(kept, "w"))
    return kept


def _gemm_backward(ctx: Any, saved: Tensors, wanted: set[str], grad_out: Tensor) -> Tensors:
    if "recipe" in ctx.options:
        refuse_create_graph("grouped_gemm with a recipe")
    shared, options = _only(saved, "group", "seed"), _only(ctx.options, "group", "recipe")
    grads = {}
    if wanted - {"bias"}:
        # Tensor cores need contiguous rows, and the gradient of a sum is one value, broadcast.
        operand = grad_out.to(ctx.dtype).contiguous()
    if "x" in wanted:
        w = {"w": saved["w"].mT} if "w" in saved else _only(saved, "quantized_w")
        w |= ctx.cached.fields()
        dgrad = options | _only(ctx.options, "quantized_w")
        if "quantized_w_row_data" in w:
            dgrad["quantized_w_transposed"] = not dgrad["quantized_w_transposed"]
        if "w" not in saved or "recipe" in options:
            dgrad["input_gradient"] = not ctx.options.get("input_gradient")
        grads["x"] = grouped_gemm({"x": operand, **w, **shared}, dgrad, ctx.dtype, None)["out"]
    if "w" in wanted:
        x = saved["x"] if "x" in saved else operand_of("x", saved, ctx.options).dequantize(ctx.dtype)
        if ctx.main_grad is None:
            wgrad = {"x": x, "grad_out": operand, **shared}
            grads["w"] = grouped_gemm_weight_grad(wgrad, options, saved["w"].detach())["out"]
        else:
            _add_weight_grad(
                {"x": x.detach(), "grad_out": operand.detach(), **shared}, options, ctx.main_grad
            )
    if "bias" in wanted:
        count = saved["w" if "w" in saved else "quantized_w_row_data"].shape[0]
        tensors = {"grad_out": grad_out, **_only(saved, "group")}
        grads["bias"] = _grouped_gemm_bias_grad(tensors, _only(options, "group"), count, ctx.bias_dtype)[
            "out"
        ]
    return grads


def _product(ctx: Any, saved: Tensors, dtype: torch.dtype, **operands: Tensor) -> Tensor:
    return grouped_gemm(operands | _only(saved, "group"), ctx.options, dtype, None)["out"]


def _weight_grad_backward(ctx: Any, saved: Tensors, wanted: set[str], grad: Tensor) -> Tensors:
    x, y = saved["x"], saved["grad_out"]
    grad = grad.to(x.dtype)
    if 1 not in grad.stride()[1:]:
        grad = grad.contiguous()
    factors = {"x": (y, grad.mT), "grad_out": (x, grad)}
    return {
        name: _product(ctx, saved, x.dtype, x=a, w=b) for name, (a, b) in factors.items() if name in wanted
    }


def _keep_groups(ctx: Any, tensors: Tensors, *_: object) -> Tensors:
    ctx.rows, ctx.dtype = tensors["grad_out"].shape[0], tensors["grad_out"].dtype
    return _only(tensors, "group")


def _bias_grad_backward(ctx: Any, saved: Tensors, wanted: set[str], grad: Tensor) -> Tensors:
    # A product with no terms leaves each row its group's bias.
    x, w = grad.new_empty((ctx.rows, 0)), grad.new_empty((grad.shape[0], 0, grad.shape[1]))
    return {"grad_out": _product(ctx, saved, ctx.dtype, x=x, w=w, bias=grad)}


grouped_gemm.register_autograd(_keep_gemm, _gemm_backward)
grouped_gemm_weight_grad.register_autograd(lambda ctx, tensors, *_: tensors, _weight_grad_backward)
_grouped_gemm_bias_grad.register_autograd(_keep_groups, _bias_grad_backward)
