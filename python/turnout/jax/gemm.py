"""Grouped matrix products."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from turnout._rules.options import check_float_name, recipe_fields
from turnout.jax._library import Scalar, as_array, as_arrays, spec, split_scalar
from turnout.jax._operands import (
    as_weight,
    output_width,
    precision_options,
    quantized_fields,
    seed_operands,
    weight_fields,
)
from turnout.jax._products import Groups
from turnout.jax._quantized_products import QuantizedProduct
from turnout.jax.quantized import GroupedQuantized, Quantized


def grouped_gemm(
    x: Array | GroupedQuantized,
    w: Array | Quantized,
    group_sizes: Array,
    *,
    bias: Array | None = None,
    group_offset: Scalar = 0,
    out_dtype: DTypeLike | None = None,
    transpose_w: bool = False,
    recipe: str | None = None,
    key: Array | None = None,
    precision: jax.lax.PrecisionLike = None,
) -> Array:
    """Each group of consecutive rows times its own weight: `out[r] = x[r] @ w[g] + bias[g]`, as [rows, out].

    Rows outside the G local groups are zero, and x is not read there. Forward mode and derivatives of any
    order work, except that with a recipe or a quantized weight there is only the first, in reverse mode.

    Args:
        x: [rows, in], bfloat16, float16 or float32; or a `GroupedQuantized`, which gets no gradient.
        w: [G, in, out], of x's type; or `quantize(w_out_in, format, batch_dim=0).mT`, which gets no gradient.
        group_sizes: [all groups], int32 or int64. Sizes may be 0 and need no padding.
        bias: [G, out], any float type, added before the result is rounded.
        group_offset: the group that `w[0]` belongs to; an int or a traced scalar.
        out_dtype: by default that of x, or of a plain `w` beside a quantized x.
        transpose_w: `w` is [G, out, in]. Nothing is copied.
        recipe: "mxfp8", "nvfp4", "fp8" or "fp8_block" quantizes the operands of all three passes.
        key: the PRNG key by which "nvfp4" rounds gradients. Its backward pass needs one, new at each step.
        precision: float32 products use TF32 on a GPU if this, or else `jax.default_matmul_precision`, asks
            for less than full precision. With neither set they are true float32.
    """
    operation = "grouped_gemm"
    w, transpose_w = as_weight(operation, "w", w), bool(transpose_w)
    x = x if isinstance(x, GroupedQuantized) else as_array(operation, "x", x)
    if isinstance(x, GroupedQuantized) and x.row is None:
        x = x.dequantize(w.dtype if isinstance(w, Array) else None)
    operands = as_arrays(operation, bias=bias) | seed_operands(operation, recipe, key)
    options, offset = split_scalar("group_offset", group_offset)
    groups = {"group_sizes": as_array(operation, "group_sizes", group_sizes)} | offset
    if out_dtype is None:
        out_dtype = w.dtype if isinstance(x, GroupedQuantized) and isinstance(w, Array) else x.dtype
    if recipe is None and isinstance(x, Array) and isinstance(w, Array):
        options |= precision_options(operation, precision, x.dtype)
        return Groups(groups, options, transpose_w).fprop(x, w, operands.get("bias"), out_dtype)

    x_operands, x_options = ({"x": x}, {}) if isinstance(x, Array) else quantized_fields(operation, "x", x)
    w_operands, w_options = weight_fields(operation, "w", w, transpose_w)
    operands |= x_operands | w_operands | groups
    options |= x_options | w_options | ({} if recipe is None else recipe_fields(operation, recipe))
    product = QuantizedProduct(
        options, transpose_w, spec((*x.shape[:1], output_width(w, transpose_w)), out_dtype)
    )
    return product(operands)


def _as_index(array: Array) -> Array:
    is_other_integer = jnp.issubdtype(array.dtype, jnp.integer) and array.dtype != jnp.int64
    return array.astype(jnp.int32) if is_other_integer else array


def ragged_dot(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Scalar | None = None,
    out_sharding: Any = None,
    *,
    reduction_order: None = None,
) -> Array:
    """`jax.lax.ragged_dot`: `lhs` [M, K] by `rhs` [G, K, N] in groups of `group_sizes` rows, as [M, N].

    Operands are promoted to one type, which is bfloat16, float16 or float32. Accumulators are
    float32, and `precision` is that of `grouped_gemm`. With `group_offset` (a scalar, or of shape [1]),
    `group_sizes` covers all groups and `rhs` holds G of them, from that one on. Rows of no such group are
    zero. The order of a sum cannot be chosen.
    """
    operation = "ragged_dot"
    if reduction_order is not None:
        raise ValueError(f"ragged_dot: reduction_order must be None, got {reduction_order!r}")
    lhs, rhs = as_array(operation, "lhs", lhs), as_array(operation, "rhs", rhs)
    sizes = _as_index(as_array(operation, "group_sizes", group_sizes))
    if group_offset is None and sizes.shape != rhs.shape[:1]:
        raise ValueError(
            f"ragged_dot: without group_offset, group_sizes must have shape {list(rhs.shape[:1])}, "
            f"got {list(sizes.shape)}"
        )
    dtype = jnp.result_type(lhs, rhs)
    check_float_name(operation, "the promoted type of lhs and rhs", dtype.name)
    if preferred_element_type is not None:
        check_float_name(operation, "preferred_element_type", jnp.dtype(preferred_element_type).name)
    offset = 0 if group_offset is None else group_offset
    out = grouped_gemm(
        lhs.astype(dtype),
        rhs.astype(dtype),
        sizes,
        group_offset=offset,
        out_dtype=preferred_element_type,
        precision=precision,
    )
    return out if out_sharding is None else jax.sharding.reshard(out, out_sharding)
