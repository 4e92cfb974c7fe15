"""TransformerEngine's grouped products. Group sizes stay on the device, and a bias is fused."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.typing import DTypeLike

from turnout._rules.options import recipe_fields
from turnout.jax import gemm
from turnout.jax._library import as_array, spec
from turnout.jax._operands import check_seeded, precision_options, seed_operands
from turnout.jax._products import Groups
from turnout.te.jax.quantize import as_quantizer_set

__all__ = ["grouped_dense", "grouped_gemm"]

ContractingDims = tuple[Sequence[int], Sequence[int]]


def _contracted_axes(contracting_dims: ContractingDims, lhs: Array, rhs: Array) -> tuple[int, int]:
    left, right = map(tuple, contracting_dims)
    if lhs.ndim != 2 or rhs.ndim not in (2, 3):
        raise ValueError(
            f"grouped_gemm: lhs must have 2 axes and rhs 2 or 3, got {list(lhs.shape)} and {list(rhs.shape)}"
        )
    if left not in ((0,), (1,)) or right not in ((rhs.ndim - 2,), (rhs.ndim - 1,)):
        raise ValueError(
            "grouped_gemm: contracting_dims must name one of the last two axes of each operand, "
            f"got {contracting_dims}"
        )
    return left[0], right[0]


def grouped_gemm(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    contracting_dims: ContractingDims = ((1,), (2,)),
    bias: Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Array | None = None,
    quantizer_set: Any = None,
    use_async_d2h_group_sizes: bool = False,
) -> Array:
    """A differentiable grouped product. `use_async_d2h_group_sizes` has no effect.

    | lhs    | rhs       | contracting_dims | result    | bias and group_offset |
    |--------|-----------|------------------|-----------|-----------------------|
    | [M, K] | [G, N, K] | ((1,), (2,))     | [M, N]    | [G, N], and a scalar  |
    | [M, K] | [G, K, N] | ((1,), (1,))     | [M, N]    | [G, N], and a scalar  |
    | [M, K] | [M, N]    | ((0,), (0,))     | [G, K, N] | refused               |

    A matrix may also come transposed, with its other axis contracted, at the cost of a copy. With
    quantizers, the last mode takes `rhs` for a gradient and has no derivative.
    """
    operation = "grouped_gemm"
    lhs, rhs = as_array(operation, "lhs", lhs), as_array(operation, "rhs", rhs)
    left, right = _contracted_axes(contracting_dims, lhs, rhs)
    sizes = as_array(operation, "group_sizes", group_sizes)
    quantizers = as_quantizer_set(operation, quantizer_set, len(rhs) if rhs.ndim == 3 else sizes.size)
    if rhs.ndim == 3:
        return gemm.grouped_gemm(
            lhs if left == 1 else lhs.T,
            rhs,
            group_sizes,
            bias=bias,
            group_offset=0 if group_offset is None else group_offset,
            out_dtype=preferred_element_type,
            transpose_w=right == 2,
            recipe=quantizers.recipe,
            key=quantizers.key,
            precision=precision,
        )
    for name, value in (("bias", bias), ("group_offset", group_offset)):
        if value is not None:
            raise ValueError(
                f"grouped_gemm: {name} must be None in weight-gradient mode (rhs of 2 axes), got one"
            )
    x, y = (lhs if left == 0 else lhs.T), (rhs if right == 0 else rhs.T)
    dtype = x.dtype if preferred_element_type is None else preferred_element_type
    operands = {"group_sizes": sizes} | seed_operands(operation, quantizers.recipe, quantizers.key)
    check_seeded(operation, quantizers.recipe, operands)
    options = (
        recipe_fields(operation, quantizers.recipe)
        if quantizers.recipe
        else precision_options(operation, precision, x.dtype)
    )
    groups = Groups(operands, options, False)
    return groups.wgrad(x, y, spec((sizes.size, x.shape[1], y.shape[1]), dtype))


def grouped_dense(
    x: Array,
    kernel: Array,
    group_sizes: Array,
    contracting_dims: ContractingDims = ((1,), (1,)),
    bias: Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: Array | None = None,
    quantizer_set: Any = None,
    kernel_fsdp_info: tuple[str | None, int] = (None, -1),
) -> Array:
    """`x[r] @ kernel[g] + bias[g]` for the rows of each group g, from [M, K], [G, K, N] and [G, N]."""
    if kernel_fsdp_info[0] is not None:
        raise NotImplementedError(
            f"grouped_dense: kernel_fsdp_info must name no axis, got {kernel_fsdp_info}"
        )
    if as_array("grouped_dense", "kernel", kernel).ndim != 3:
        raise ValueError(f"grouped_dense: kernel must have 3 axes, got {list(kernel.shape)}")
    return grouped_gemm(
        x,
        kernel,
        group_sizes,
        contracting_dims,
        bias,
        precision,
        preferred_element_type,
        group_offset,
        quantizer_set,
    )
