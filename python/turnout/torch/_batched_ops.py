"""The batched product as operators, on [G, rows, cols] views of any strides.

Unquantized products are each other's derivatives, so their gradients of any order work.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from turnout._rules.batched import (
    Coding,
    Placement,
    folded_shape,
    is_native_mxfp8,
    product_fields,
    side_along,
    switches,
)
from turnout.torch import _private
from turnout.torch._cards import verdict_on
from turnout.torch._operands import operand_of, quantized_fields
from turnout.torch._operator import Library, choose_route, run
from turnout.torch._record_operator import Options, RecordOperator, Tensors, given
from turnout.torch._training import precision_fields, refuse_create_graph
from turnout.torch.quant import quantize
from turnout.torch.quantized import Quantized

Factor = Tensor | Quantized


def batches_first(values: Tensor, batch_dim: int) -> Tensor:
    """[G, ..., F] or [..., G, F] as [G, rows, F]: a view, wherever its rows are evenly spaced."""
    if values.ndim != 3:
        values = values.reshape(folded_shape(values.shape, batch_dim))
    return values if batch_dim == 0 else values.transpose(0, 1)


def _transposed(factor: Factor) -> Factor:
    """Unlike `mT`, this takes a quantized operand whose batches are interleaved."""
    if isinstance(factor, Tensor):
        return factor.mT
    return Quantized(factor._layout, factor.dtype, factor._buffers, not factor.transposed)


def _put(name: str, factor: Factor, axis: int, tensors: Tensors, options: Options) -> None:
    """Adds the factor of a product that sums over the axis -1 or -2 of its matrices to a record."""
    if isinstance(factor, Tensor):
        tensors[name] = factor
        return
    buffers, described = quantized_fields(name, factor, side_along(factor, axis))
    tensors.update(buffers)
    options.update(described)


def _has_rows(matrices: Tensor) -> bool:
    """Whether rows are contiguous and apart."""
    (_, rows, cols), (_, row_stride, col_stride) = matrices.shape, matrices.stride()
    return (cols <= 1 or col_stride == 1) and (rows <= 1 or row_stride >= cols)


def _readable(matrices: Tensor) -> Tensor:
    """BLAS needs contiguous rows or columns, and the gradient of a sum is one value, broadcast."""
    return matrices if _has_rows(matrices) or _has_rows(matrices.mT) else matrices.contiguous()


def _to_mxfp8(values: Tensor, along_last: bool, along_rows: bool) -> Quantized:
    """The wanted copies of [G, rows, cols], from one read of it in its own stride order."""
    values = _readable(values.detach())
    if _has_rows(values):
        return quantize(values, "mxfp8", rowwise=along_last, columnwise=along_rows, batch_dim=0)
    return quantize(values.mT, "mxfp8", rowwise=along_rows, columnwise=along_last, batch_dim=0).mT


def uses_native_mxfp8(data: Tensor, rows: int, both_quantized: bool) -> bool:
    return both_quantized and data.is_cuda and is_native_mxfp8(rows, lambda: verdict_on(data.device).passed)


def _as_stored(factor: Factor, axis: int, swizzled: bool) -> tuple[Tensor, Tensor | None, Coding]:
    """For a product that sums over the axis -1 or -2 of its matrices."""
    if isinstance(factor, Tensor):
        if _has_rows(factor):
            return factor, None, Coding()
        turned = factor.mT
        return (turned, None, Coding(True)) if _has_rows(turned) else (factor.contiguous(), None, Coding())
    factor, side = factor.swizzle() if swizzled else factor, side_along(factor, axis)
    data = batches_first(factor._buffers[f"{side}_data"], factor.batch_dim or 0)
    coding = Coding(factor.transposed, factor.format, factor.swizzled, side == "col")
    return data if _has_rows(data) else data.contiguous(), factor._buffers[f"{side}_scale"], coding


def _placement(stored: Tensor) -> Placement:
    (batches, rows, cols), (batch_stride, row_stride, _) = stored.shape, stored.stride()
    return Placement(batches, rows, cols, batch_stride, row_stride)


def _multiply(
    library: Library, left: Factor, right: Factor, out: Tensor, bias: Tensor | None = None, add: bool = False
) -> None:
    """out = left @ right + bias, or out += left @ right."""
    if out.numel() == 0:
        return
    if not _has_rows(out):
        if bias is None and _has_rows(out.mT):
            return _multiply(library, _transposed(right), _transposed(left), out.mT, None, add)
        packed = out.contiguous()
        _multiply(library, left, right, packed, bias, add)
        out.copy_(packed)
        return
    native = uses_native_mxfp8(
        out, out.shape[1], isinstance(left, Quantized) and isinstance(right, Quantized)
    )
    b, b_scale, b_coding = _as_stored(left, -1, native)
    a, a_scale, a_coding = _as_stored(right, -2, native)
    fields = product_fields(_placement(b), b_coding, _placement(a), a_coding, _placement(out))
    if add:
        fields.update(c=out, ldc=fields["ldd"], stride_c=fields["stride_d"], beta=1.0)
    elif bias is not None:
        bias = bias if bias.stride(1) == 1 else bias.contiguous()
        fields.update(c=bias, ldc=0, stride_c=bias.stride(0), beta=1.0)
    fields |= precision_fields(a.dtype)
    library.strided_batched_gemm(
        fields, a=a, b=b, d=out, a_scale=a_scale, b_scale=b_scale, native_mxfp8=native
    )


def _order_of(matrices: Tensor) -> list[int]:
    """Its axes from the outermost in memory to the innermost. One that is not stepped along goes first."""
    order: list[int] = []
    strides = matrices.stride()
    for axis, stride in enumerate(strides):
        outer = [other for other in order if strides[other] == 0 or strides[other] >= stride > 0]
        order.insert(len(outer), axis)
    return order


def _new_product(
    library: Library,
    x: Factor,
    w: Factor,
    bias: Tensor | None,
    shape: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
) -> Tensor:
    out = torch.empty_permuted(shape, list(order), dtype=dtype, device=x.device)
    _multiply(library, x, w, out, bias)
    return out


@RecordOperator
def _batched_gemm(
    library: Library,
    tensors: Tensors,
    options: Options,
    shape: Sequence[int],
    order: Sequence[int],
    dtype: torch.dtype,
    main_grad: Tensor | None,
) -> Tensors:
    """Beside its quantized form, "x" or "w" only receives a gradient. "kept_x" and "kept_w" are passed on."""
    x, w = operand_of("x", tensors, options), operand_of("w", tensors, options)
    return {"out": _new_product(library, x, w, tensors.get("bias"), shape, order, dtype)}


def _batched_gemm_add(library: Library, tensors: Tensors, options: Options, out: Tensor) -> Tensors:
    _multiply(library, operand_of("x", tensors, options), operand_of("w", tensors, options), out, add=True)
    return {}


_add_product = RecordOperator(_batched_gemm_add, (), mutates=("out",))


def needs_grad(operand: Factor | None) -> bool:
    return isinstance(operand, Tensor) and operand.requires_grad and torch.is_grad_enabled()


def _shape_of(factor: Factor) -> tuple[int, ...]:
    if isinstance(factor, Tensor):
        return factor.shape
    layout = factor._layout
    return layout.parts, *((layout.cols, layout.rows) if factor.transposed else (layout.rows, layout.cols))


def _tensors_of(factor: Factor) -> Iterable[Tensor]:
    return (factor,) if isinstance(factor, Tensor) else factor._buffers.values()


def product(
    x: Factor,
    w: Factor,
    order: Sequence[int],
    dtype: torch.dtype,
    bias: Tensor | None = None,
    recipe: str | None = None,
    main_grad: Tensor | None = None,
    anchor: Tensor | None = None,
) -> Tensor:
    """[G, rows, out], whose axes lie in memory in the `order` given. `anchor` stands for a quantized `w`."""
    tensors = given(
        x=x if isinstance(x, Tensor) else None, w=w if isinstance(w, Tensor) else anchor, bias=bias
    )
    needs_x = needs_grad(x)
    needs_w = (
        needs_grad(tensors["w"]) if "w" in tensors else main_grad is not None and torch.is_grad_enabled()
    )
    options = {"needs_w": needs_w, "recipe": recipe}
    shape = (*_shape_of(x)[:2], _shape_of(w)[2])
    # Without a recipe the gradients are exact, so they come from the copies that the product reads.
    if recipe is not None:
        x = _to_mxfp8(x, True, needs_w) if isinstance(x, Tensor) else x
        w = _to_mxfp8(w, needs_x, True) if isinstance(w, Tensor) else w
        if needs_w:
            _put("kept_x", x, -2, tensors, options)
        if needs_x:
            _put("kept_w", w, -1, tensors, options)
    # A plain eager call needs no record, unless that saves swizzling a copy which the product does not read.
    if not (needs_x or needs_w or switches.native_mxfp8):
        held = (*_tensors_of(x), *_tensors_of(w), bias, main_grad, anchor)
        if choose_route("batched_gemm", held) == "direct":
            return run(_new_product, (x, w, bias, shape, order, dtype))
    _put("x", x, -1, tensors, options)
    _put("w", w, -2, tensors, options)
    return _batched_gemm(tensors, options, shape, order, dtype, main_grad)["out"]


def _keep(ctx: Any, tensors: Tensors, results: Tensors, *rest: Any) -> Tensors:
    # Not saved with the rest: other micro-batches add to the buffer before this one's backward pass.
    ctx.main_grad = rest[-1]
    ctx.like = {name: (_order_of(tensors[name]), tensors[name].dtype) for name in ctx.needed}
    ctx.dtype = tensors["x"].dtype if "x" in tensors else None
    ctx.prefix = "" if ctx.options["recipe"] is None else "kept_"
    kept: Tensors = {}
    for name, is_needed in (("x", ctx.options["needs_w"]), ("w", "x" in ctx.needed)):
        if is_needed:
            prefix = f"quantized_{ctx.prefix}{name}_"
            kept |= {field: t for field, t in tensors.items() if field.startswith(prefix)} or {
                name: tensors[name]
            }
    return kept


def _backward(ctx: Any, saved: Tensors, wanted: set[str], grad_out: Tensor) -> Tensors:
    is_quantized = "quantized_x_format" in ctx.options or "quantized_w_format" in ctx.options
    if is_quantized:
        refuse_create_graph("batched_gemm with a recipe or a quantized operand")
    needs_x, needs_w = "x" in wanted, "w" in wanted
    if "w" not in ctx.inputs and ctx.options["needs_w"]:
        # Nothing can ask for this weight, so a pass for chosen inputs leaves it to one that is still to come.
        needs_w = torch.compiler.is_compiling() or _private.is_whole_backward() or not _private.keeps_graph()
    grads = {}
    operand: Factor
    if ctx.options["recipe"] is not None and (needs_x or needs_w):
        operand = _to_mxfp8(grad_out, needs_x, needs_w)
    elif needs_x or needs_w:
        operand = _readable(grad_out.to(torch.bfloat16 if is_quantized else ctx.dtype))
    if needs_x:
        grads["x"] = product(
            operand, _transposed(operand_of(f"{ctx.prefix}w", saved, ctx.options)), *ctx.like["x"]
        )
    if needs_w:
        x = _transposed(operand_of(f"{ctx.prefix}x", saved, ctx.options))
        if ctx.main_grad is None:
            grads["w"] = product(x, operand, *ctx.like["w"])
        else:
            record: tuple[Tensors, Options] = {}, {}
            with torch.no_grad():
                _put("x", x, -1, *record)
                _put("w", operand, -2, *record)
                _add_product(*record, ctx.main_grad)
    if "bias" in wanted:
        grads["bias"] = grad_out.sum(1, dtype=torch.float32).to(ctx.like["bias"][1])
    return grads


_batched_gemm.register_autograd(_keep, _backward)
