"""One matrix product for each batch, whichever axis the batches lie on."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from turnout._rules import batched as rules
from turnout._rules.batched import Coding, Placement, Recipe
from turnout.jax._cards import passed_paths
from turnout.jax._library import Arrays, as_array, as_arrays, differentiable, like, run, spec
from turnout.jax._operands import precision_options
from turnout.jax._partitioning import Block
from turnout.jax._primitive import Call
from turnout.jax._tokens import TokenCall, Tokens
from turnout.jax.gemm import grouped_gemm
from turnout.jax.quant import quantize
from turnout.jax.quantized import Quantized


@dataclass(frozen=True)
class _View:
    """How an array of three axes, or its `Quantized`, stands for one matrix for each batch."""

    batch_dim: int = 0
    transposed: bool = False

    @property
    def mT(self) -> "_View":
        return replace(self, transposed=not self.transposed)

    def placement(self, shape: tuple[int, ...]) -> Placement:
        first, second, cols = rules.folded_shape(shape, self.batch_dim)
        if self.batch_dim == 0:
            return Placement.dense(first, second, cols, False)
        return Placement.dense(second, first, cols, True)


_Factor = tuple[Array | Quantized, _View]


def _is_native(left: _Factor, right: _Factor) -> bool:
    x, view = left
    if not (isinstance(x, Quantized) and isinstance(right[0], Quantized) and jax.default_backend() == "gpu"):
        return False
    stored = view.placement(x.shape)
    return rules.is_native_mxfp8(stored.cols if view.transposed else stored.rows, passed_paths)


def _as_stored(name: str, factor: _Factor, axis: int, native: bool) -> tuple[Arrays, Placement, Coding]:
    """For a sum over the axis -1 or -2 of the factor's matrices."""
    operand, view = factor
    if not isinstance(operand, Quantized):
        return {name: operand}, view.placement(operand.shape), Coding(view.transposed)
    copy, coding = rules.copy_along(
        operand.swizzle() if native else operand, -3 - axis if view.transposed else axis
    )
    arrays = {name: jnp.asarray(copy.data), f"{name}_scale": jnp.asarray(copy.scale)}
    return arrays, view.placement(copy.data.shape), coding.mT if view.transposed else coding


def _multiply(
    left: _Factor, right: _Factor, view: _View, dtype: DTypeLike, bias: Array | None = None, **tf32: bool
) -> Array:
    """left @ right + bias, stored as `view` says."""
    if view.transposed:
        return _multiply((right[0], right[1].mT), (left[0], left[1].mT), view.mT, dtype, None, **tf32)
    native = _is_native(left, right)
    b, b_placement, b_coding = _as_stored("b", left, -1, native)
    a, a_placement, a_coding = _as_stored("a", right, -2, native)
    batches = a_placement.batches
    rows = b_coding.shape_of(b_placement.rows, b_placement.cols)[0]
    cols = a_coding.shape_of(a_placement.rows, a_placement.cols)[1]
    shape = (batches, rows, cols) if view.batch_dim == 0 else (rows, batches, cols)
    options = rules.product_fields(b_placement, b_coding, a_placement, a_coding, view.placement(shape))
    options |= {"native_mxfp8": native} | tf32
    if bias is not None:
        a, options = a | {"c": bias}, options | {"ldc": 0, "stride_c": cols, "beta": 1.0}
    return run("strided_batched_gemm", a | b, {"d": spec(shape, dtype)}, options)["d"]


def _bias_grad(operands: Arrays, grad_out: Array, view: _View) -> Arrays:
    if "bias" not in operands:
        return {}
    total = grad_out.sum(1 if view.batch_dim == 0 else 0, dtype=jnp.float32)
    return {"grad_bias": total.astype(operands["bias"].dtype)}


def _product(
    arrays: Arrays, x_view: _View, w_view: _View, view: _View, dtype: DTypeLike, **tf32: bool
) -> Array:
    """Of unquantized "x" and "w". Its gradients are products of the same kind, and so have their own."""

    def forward(operands: Arrays) -> Arrays:
        return {
            "out": _multiply(
                (operands["x"], x_view), (operands["w"], w_view), view, dtype, operands.get("bias"), **tf32
            )
        }

    def backward(operands: Arrays, results: Arrays, grads: Arrays) -> Arrays:
        x, w = operands["x"], operands["w"]
        grad_out = grads["out"].astype(x.dtype)
        return _bias_grad(operands, grads["out"], view) | {
            "grad_x": _product({"x": grad_out, "w": w}, view, w_view.mT, x_view, x.dtype, **tf32),
            "grad_w": _product({"x": x, "w": grad_out}, x_view.mT, view, w_view, w.dtype, **tf32),
        }

    def forward_for_training(operands: Arrays) -> Arrays:
        return {"out": _product(operands, x_view, w_view, view, dtype, **tf32)}

    return differentiable(arrays, forward, backward, forward_for_training)["out"]


class _TokensFirst(Tokens):
    """Unquantized products of x [..., G, in]. The gradients of each are products of the two kinds here."""

    def product(self, operands: Arrays, transpose_w: bool, dtype: DTypeLike, **tf32: bool) -> Array:
        out = spec((*operands["x"].shape[:-1], operands["w"].shape[1 if transpose_w else 2]), dtype)
        return self.run("batched_gemm", operands, {"out": out}, tf32, ["w"] * transpose_w)["out"]

    def compute(self, call: Call, operands: Arrays, block: Block) -> Arrays:
        ((name, result),), view, w_view = call.results, _View(-2), _View(0, bool(call.transposed))
        if name == "grad_w":
            left, right, out = (operands["x"], view.mT), (operands["grad_out"], view), w_view
        else:
            left, right, out = (operands["x"], view), (operands["w"], w_view), view
        return {name: _multiply(left, right, out, result.dtype, operands.get("bias"), **dict(call.options))}

    def backward(self, call: TokenCall, operands: Arrays, grads: Arrays) -> Arrays:
        x, transpose_w, tf32 = operands["x"], bool(call.transposed), dict(call.options)
        w = operands["w"] if "w" in operands else grads["grad_w"]
        y = operands["grad_out"] if "grad_out" in operands else grads["out"].astype(x.dtype)
        found = {"grad_x": self.product({"x": y, "w": w}, not transpose_w, x.dtype, **tf32)}
        if "grad_out" in operands:
            return found | {"grad_grad_out": self.product({"x": x, "w": w}, transpose_w, y.dtype, **tf32)}
        if "bias" in operands:
            total = grads["out"].sum(tuple(range(self.axes)), dtype=jnp.float32)
            found["grad_bias"] = total.astype(operands["bias"].dtype)
        factors = {"x": x, "grad_out": y}
        return found | self.run("batched_gemm_wgrad", factors, {"grad_w": like(w)}, tf32, call.transposed)

    def derivative(self, call: TokenCall, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        def backward(operands: Arrays, _: Arrays, grads: Arrays) -> Arrays:
            return self.backward(call, operands, grads)

        return self.in_reverse_mode(call, primals, tangents, backward)


def _buffers(name: str, quantized: Quantized) -> Arrays:
    return {f"{name}_{key}": jnp.asarray(buffer) for key, buffer in quantized._buffers.items()}


def _to_mxfp8(values: Array, view: _View, along_last: bool, along_rows: bool) -> Quantized:
    """The copies whose blocks run along those axes of the matrices that `view` sees."""
    rowwise, columnwise = (along_rows, along_last) if view.transposed else (along_last, along_rows)
    return quantize(values, "mxfp8", rowwise=rowwise, columnwise=columnwise, batch_dim=view.batch_dim)


def _quantized_product(
    given: Mapping[str, Array | Quantized],
    views: Mapping[str, _View],
    bias: Arrays,
    dtype: DTypeLike,
    recipe: Recipe | None,
) -> Array:
    """Of "x" and "w", of which one is quantized or is to be. Buffers travel as "x_row_data" and so on."""
    view, arrays, layouts = views["x"], dict(bias), {}
    for name, operand in given.items():
        if isinstance(operand, Quantized):
            arrays |= _buffers(name, operand)
            layouts[name] = operand._layout, operand.transposed
        else:
            arrays[name] = operand
            layouts[name] = rules.mxfp8_layout("mxfp8", views[name].batch_dim, operand.shape), False

    def factor(name: str, found: Arrays) -> _Factor:
        buffers = {key.removeprefix(f"{name}_"): b for key, b in found.items() if key.startswith(f"{name}_")}
        layout, transposed = layouts[name]
        return Quantized(layout, jnp.bfloat16, buffers, transposed) if buffers else found[name], views[name]

    def product(operands: Arrays, training: bool) -> Arrays:
        copies: Arrays = {}
        if recipe is not None and "x" in operands:
            copies |= _buffers("x", _to_mxfp8(operands["x"], view, True, training and "w" in operands))
        if recipe is not None and "w" in operands:
            copies |= _buffers("w", _to_mxfp8(operands["w"], views["w"], training and "x" in operands, True))
        left, right = factor("x", operands | copies), factor("w", operands | copies)
        return {"out": _multiply(left, right, view, dtype, operands.get("bias"))} | (
            copies if training else {}
        )

    def backward(operands: Arrays, results: Arrays, grads: Arrays) -> Arrays:
        (x, _), (w, w_view) = factor("x", operands | results), factor("w", operands | results)
        found = _bias_grad(operands, grads["out"], view)
        grad_out: Array | Quantized
        if recipe is not None and ("x" in operands or "w" in operands):
            grad_out = _to_mxfp8(grads["out"], view, "x" in operands, "w" in operands)
        else:
            grad_out = grads["out"].astype(jnp.bfloat16)
        if "x" in operands:
            found["grad_x"] = _multiply((grad_out, view), (w, w_view.mT), view, operands["x"].dtype)
        if "w" in operands:
            found["grad_w"] = _multiply((x, view.mT), (grad_out, view), w_view, operands["w"].dtype)
        return found

    return differentiable(arrays, lambda a: product(a, False), backward, lambda a: product(a, True))["out"]


def _forward_copy(quantized: Quantized, axis: int) -> Quantized:
    """Without a recipe the gradients are exact, so they come from the copy that the product read."""
    side = "col" if rules.copy_along(quantized, axis)[1].columnwise else "row"
    buffers = {name: buffer for name, buffer in quantized._buffers.items() if name.startswith(side)}
    return Quantized(quantized._layout, quantized.dtype, buffers, quantized.transposed)


def _in_equal_groups(x: Array, w: Quantized, view: _View, **options: Any) -> Array:
    """For a weight in a format that only the grouped product has."""
    rows = x if view.batch_dim == 0 else x.swapaxes(0, 1)
    batches, length, width = rows.shape
    sizes = jnp.full(batches, length, jnp.int32)
    out = grouped_gemm(rows.reshape(batches * length, width), w, sizes, **options)
    out = out.reshape(batches, length, w.shape[2])
    return out if view.batch_dim == 0 else out.swapaxes(0, 1)


def batched_gemm(
    x: Array | Quantized,
    w: Array | Quantized,
    *,
    batch_dim: int = -2,
    bias: Array | None = None,
    out_dtype: DTypeLike | None = None,
    recipe: Recipe | None = None,
    transpose_w: bool = False,
    precision: jax.lax.PrecisionLike = None,
) -> Array:
    """Each batch times its own weight, `out[..., g, :] = x[..., g, :] @ w[g] + bias[g]`, with no copy.

    The result is [..., G, out] or [G, ..., out]. Derivatives are in reverse mode: of any order, or of the
    first where anything is quantized.

    Args:
        x: [..., G, in] or [G, ..., in]; bfloat16, float16 or float32, or in MXFP8 with this `batch_dim`.
        w: [G, in, out], of x's type, or `quantize(w_out_in, format, batch_dim=0).mT`. With no recipe, the
            partner of a quantized operand is bfloat16.
        batch_dim: -2 or 0, the axis of x that has the G batches.
        bias: [G, out], any float type, added before the result is rounded.
        out_dtype: by default that of the product's operands.
        recipe: "mxfp8" quantizes the operands of all three passes, and keeps only MXFP8 for backward.
        transpose_w: `w` is [G, out, in]. Nothing is copied.
        precision: whether float32 products may use TF32, as for `grouped_gemm`.
    """
    operation = "batched_gemm"
    rules.check_options(operation, batch_dim, recipe)
    if isinstance(x, Quantized):
        rules.check_quantized_x(x, batch_dim)
    else:
        x = as_array(operation, "x", x)
    if isinstance(w, Quantized):
        w, transpose_w = w.mT if transpose_w else w, False
        rules.check_quantized_w(w)
    else:
        w = as_array(operation, "w", w)
    biases = as_arrays(operation, bias=bias)
    w_shape = (*w.shape[:-2], *reversed(w.shape[-2:])) if transpose_w else w.shape
    rules.check_shapes(x.shape, w_shape, biases["bias"].shape if biases else None, batch_dim)
    dtype = np.dtype((x if isinstance(w, Quantized) else w).dtype if out_dtype is None else out_dtype)
    x_type, w_type = (None if isinstance(operand, Quantized) else operand.dtype.name for operand in (x, w))
    rules.check_types(
        x_type, w_type, recipe, bias=biases["bias"].dtype.name if biases else None, out_dtype=dtype.name
    )

    shape, folded = (*x.shape[:-1], w_shape[2]), rules.folded_shape(x.shape, batch_dim)
    view, w_view = _View(batch_dim), _View(0, bool(transpose_w))
    if isinstance(w, Quantized) and w.format not in rules.FORMATS:
        if recipe is not None:
            raise ValueError(f"batched_gemm: w must be MXFP8 with a recipe, got {w.format!r}")
        rows = x.dequantize(jnp.bfloat16) if isinstance(x, Quantized) else x
        return _in_equal_groups(rows.reshape(folded), w, view, **biases, out_dtype=dtype).reshape(shape)
    if recipe is None and isinstance(x, Array) and isinstance(w, Array):
        tf32 = precision_options(operation, precision, x.dtype)
        if batch_dim == -2:
            return _TokensFirst(x.ndim - 2).product(
                {"x": x, "w": w} | biases, bool(transpose_w), dtype, **tf32
            )
        return _product({"x": x.reshape(folded), "w": w} | biases, view, w_view, view, dtype, **tf32).reshape(
            shape
        )
    x = x if isinstance(x, Quantized) else x.reshape(folded)
    if recipe is None:
        x = _forward_copy(x, -1) if isinstance(x, Quantized) else x
        w = _forward_copy(w, -2) if isinstance(w, Quantized) else w
    return _quantized_product({"x": x, "w": w}, {"x": view, "w": w_view}, biases, dtype, recipe).reshape(
        shape
    )
