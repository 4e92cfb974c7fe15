"""One matrix product for each batch, whichever axis the batches lie on."""

import torch
from torch import Tensor

from turnout._rules import batched as rules
from turnout._rules.batched import Recipe
from turnout.torch import _batched_ops as ops
from turnout.torch._arguments import check_devices, check_tensor, check_tensors
from turnout.torch._batched_inference import try_directly
from turnout.torch._operator import with_shape
from turnout.torch._training import autocast, check_main_grad
from turnout.torch.gemm import equal_groups_gemm
from turnout.torch.quantized import Quantized


def _type_name(dtype: object) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


def _check(
    x: Tensor | Quantized,
    w: Tensor | Quantized,
    batch_dim: int,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    recipe: Recipe | None,
) -> None:
    rules.check_options("batched_gemm", batch_dim, recipe)
    if isinstance(x, Quantized):
        rules.check_quantized_x(x, batch_dim)
    if isinstance(w, Quantized):
        rules.check_quantized_w(w)
    rules.check_shapes(x.shape, w.shape, None if bias is None else bias.shape, batch_dim)
    x_type, w_type, bias_type = (_type_name(t.dtype) if isinstance(t, Tensor) else None for t in (x, w, bias))
    rules.check_types(x_type, w_type, recipe, bias=bias_type, out_dtype=_type_name(out_dtype))
    check_devices("batched_gemm", "x", x.device, w=w, bias=bias)


def _new_anchor(x: Tensor | Quantized, bias: Tensor | None) -> Tensor | None:
    """What autograd takes for a quantized weight, so that its backward pass runs if nothing else needs it."""
    if ops.needs_grad(x) or ops.needs_grad(bias) or not torch.is_grad_enabled():
        return None
    if torch.compiler.is_compiling():
        raise ValueError(
            "batched_gemm: under torch.compile, main_grad of a quantized w needs an x or a bias that "
            "requires a gradient, got neither; BatchedLinear has no such rule"
        )
    return torch.empty((0, 0, 0), device=x.device, requires_grad=True)


def anchored_batched_gemm(
    x: Tensor | Quantized,
    w: Tensor | Quantized,
    batch_dim: int,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    recipe: Recipe | None,
    main_grad: Tensor | None,
    anchor: Tensor | None,
) -> Tensor:
    """`batched_gemm`. An `anchor` stands for a quantized `w`, and without `main_grad` gets its gradient."""
    if (
        recipe is None
        and main_grad is None
        and (out := try_directly(x, w, batch_dim, bias, out_dtype)) is not None
    ):
        return out
    for name, operand in (("x", x), ("w", w)):
        if not isinstance(operand, Quantized):
            check_tensor("batched_gemm", name, operand)
    check_tensors("batched_gemm", optional=True, bias=bias)
    x = autocast(x) if isinstance(x, Tensor) else x
    w = autocast(w) if isinstance(w, Tensor) else w
    bias = autocast(bias)
    _check(x, w, batch_dim, bias, out_dtype, recipe)
    check_main_grad("batched_gemm", "main_grad", main_grad, w)

    dtype = out_dtype or (w if isinstance(w, Tensor) else x).dtype
    order = [0, 1, 2] if batch_dim == 0 else [1, 0, 2]
    rows = ops.batches_first(x, batch_dim) if isinstance(x, Tensor) else x
    if isinstance(w, Quantized) and w.format not in rules.FORMATS:
        if recipe is not None or main_grad is not None:
            raise ValueError(f"batched_gemm: w must be MXFP8 with a recipe or main_grad, got {w.format!r}")
        if isinstance(rows, Quantized):
            rows = ops.batches_first(rows.dequantize(torch.bfloat16), batch_dim)
        out = equal_groups_gemm(rows, w, bias, dtype)  # Only the grouped product has these formats.
    else:
        if isinstance(w, Quantized) and main_grad is not None and anchor is None:
            anchor = _new_anchor(x, bias)
        out = ops.product(rows, w, order, dtype, bias, recipe, main_grad, anchor)
    if batch_dim != 0:
        out = out.transpose(0, 1).contiguous()
    return out if batch_dim == 0 and len(x.shape) == 3 else with_shape(out, (*x.shape[:-1], w.shape[2]))


def batched_gemm(
    x: Tensor | Quantized,
    w: Tensor | Quantized,
    *,
    batch_dim: int = -2,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    recipe: Recipe | None = None,
    main_grad: Tensor | None = None,
) -> Tensor:
    """Multiply each batch by its own weight, `out[..., g, :] = x[..., g, :] @ w[g] + bias[g]`, with no copy.

    Args:
        x: [..., G, in] or [G, ..., in]; bfloat16, float16 or float32, or in MXFP8 with this `batch_dim`.
        w: [G, in, out], of x's type outside autocast. Pass a [G, out, in] parameter as `w.mT`, and a
            quantized one as `quantize(w, format, batch_dim=0).mT`. With no recipe, the partner of a
            quantized operand is bfloat16.
        batch_dim: -2 or 0, the axis of x that has the G batches.
        bias: [G, out], any float type, added before the result is rounded. Autocast casts it too.
        out_dtype: the result's type, by default that of the product's operands.
        recipe: "mxfp8" quantizes the operands of all three passes, and keeps only MXFP8 for backward.
        main_grad: a float32 buffer shaped like `w`, as for `grouped_gemm`. It is the only way in which a
            quantized weight gets a gradient.

    Returns:
        A contiguous [..., G, out] or [G, ..., out].
    """
    return anchored_batched_gemm(x, w, batch_dim, bias, out_dtype, recipe, main_grad, None)
