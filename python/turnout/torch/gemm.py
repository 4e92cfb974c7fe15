"""Grouped matrix products."""

import torch
from torch import Tensor

from turnout._rules.options import recipe_fields
from turnout.torch import _gemm_ops as ops
from turnout.torch._arguments import check_devices, check_float_type, check_tensor, check_tensors
from turnout.torch._cached_fields import put_cached, take_cached
from turnout.torch._operands import check_weight_main_grad, put_weight, quantized_fields
from turnout.torch._operator import with_shape
from turnout.torch._recipes import seed_fields
from turnout.torch._record_operator import Options, Tensors
from turnout.torch._training import autocast, autocast_fields, is_autocasting
from turnout.torch._weight_cache import open_cache
from turnout.torch.quantized import GroupedQuantized, Quantized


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
    check_tensor("grouped_gemm", "group_sizes", group_sizes)
    tensors: Tensors = {}
    options: Options = {}
    put_weight("grouped_gemm", "w", w, tensors, options)
    if main_grad is not None:
        check_weight_main_grad("grouped_gemm", "main_grad", main_grad, "w", w)
    if not isinstance(x, GroupedQuantized):
        check_tensor("grouped_gemm", "x", x)
        tensors["x"] = x
    if recipe is not None:
        options |= recipe_fields("grouped_gemm", recipe)
    if (cache := open_cache()) is not None:
        put_cached(cache, ("w",), tensors, options)
    autocast_fields(tensors, ("x", "w"))
    dtype = (tensors["x"] if "x" in tensors else tensors.get("w", x)).dtype
    if cache is not None and "w" in tensors and tensors["w"].dtype != dtype:
        take_cached(tensors, "w")  # The library refuses such a weight, and must see it.
    if isinstance(x, GroupedQuantized):
        if "w" not in tensors and is_autocasting(x.offsets):
            dtype = torch.get_autocast_dtype(x.device.type)
        rows, described = (
            quantized_fields("x", x) if "row" in x._sides() else ({"x": x.dequantize(dtype)}, {})
        )
        tensors, options = tensors | rows, options | described
    tensors["group_sizes"] = group_sizes
    if bias is not None:
        check_tensor("grouped_gemm", "bias", bias)
        tensors["bias"] = bias
    if type(group_offset) is not int and isinstance(group_offset, Tensor):
        tensors["group_offset_tensor"] = group_offset
    else:
        options["group_offset"] = group_offset
    if recipe is not None:
        tensors |= seed_fields(options["recipe"], w.device)
    return ops.grouped_gemm(tensors, options, out_dtype or dtype, main_grad)["out"]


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


def equal_groups_gemm(
    x: Tensor, w: Tensor | Quantized, bias: Tensor | None, out_dtype: torch.dtype | None
) -> Tensor:
    """[G, rows, in] by [G, in, out], as a grouped product."""
    count, rows, _ = x.shape
    sizes = torch.full((count,), rows, device=x.device)
    out = grouped_gemm(_with_contiguous_rows(x.flatten(0, 1)), w, sizes, bias=bias, out_dtype=out_dtype)
    return with_shape(out, (count, rows, w.shape[2]))


def _check_mm_operands(
    a: Tensor, b: Tensor, offs: Tensor | None, bias: Tensor | None, out_dtype: torch.dtype | None
) -> None:
    """The library would refuse the same, but by the names of the product that it is asked for."""
    check_float_type("grouped_mm", "mat_a", a.dtype)
    if b.dtype != a.dtype:
        raise TypeError(f"grouped_mm: mat_b must have the type of mat_a, {a.dtype}, got {b.dtype}")
    if out_dtype is not None:
        check_float_type("grouped_mm", "out_dtype", out_dtype)
    check_devices("grouped_mm", "mat_a", a.device, mat_b=b, offs=offs, bias=bias)
    if bias is None:
        return
    if b.dim() == 2:
        raise ValueError("grouped_mm: bias must be None when mat_b has 2 axes, got a tensor")
    check_float_type("grouped_mm", "bias", bias.dtype)
    if bias.shape != (b.shape[0], b.shape[2]):
        raise ValueError(
            f"grouped_mm: bias must have shape [{b.shape[0]}, {b.shape[2]}], got {list(bias.shape)}"
        )


def _ragged_sum_mm(a: Tensor, b: Tensor, sizes: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    x, y = _with_contiguous_rows(a.mT), _with_contiguous_rows(b)
    like = x.new_empty((), dtype=out_dtype).expand(sizes.shape[0], a.shape[0], b.shape[1])
    return ops.grouped_gemm_weight_grad({"x": x, "grad_out": y, "group_sizes": sizes}, {}, like)["out"]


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
    mat_a, mat_b = autocast(mat_a), autocast(mat_b)
    _check_mm_operands(mat_a, mat_b, offs, bias, out_dtype)
    if shapes == (3, 3):
        if offs is not None:
            raise ValueError("grouped_mm: offs must be None when both operands have 3 axes, got a tensor")
        if mat_b.shape[0] != mat_a.shape[0]:
            raise ValueError(
                f"grouped_mm: mat_b must have the {mat_a.shape[0]} groups of mat_a, got {mat_b.shape[0]}"
            )
        return equal_groups_gemm(mat_a, mat_b, bias, out_dtype)
    if shapes == (2, 3):
        sizes = _group_sizes(offs, mat_b.shape[0])
        return grouped_gemm(_with_contiguous_rows(mat_a), mat_b, sizes, bias=bias, out_dtype=out_dtype)
    if shapes == (2, 2):
        return _ragged_sum_mm(mat_a, mat_b, _group_sizes(offs, None), out_dtype)
    sizes = _group_sizes(offs, mat_a.shape[0])
    out = grouped_gemm(_with_contiguous_rows(mat_b.mT), mat_a.mT, sizes, out_dtype=out_dtype).mT
    return with_shape(out.contiguous(), out.shape)
