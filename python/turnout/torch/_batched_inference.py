"""The batched product of plain tensors in eager inference, where a short one waits for the host.

The library takes a tensor as a mere buffer, so no view is made, and what follows from shapes is remembered.
"""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from turnout._rules.batched import (
    Coding,
    Placement,
    check_options,
    check_shapes,
    folded_shape,
    product_fields,
)
from turnout.torch import _private
from turnout.torch._arguments import FLOAT_TYPES
from turnout.torch._operator import Library, allocator, choose_route, run
from turnout.torch._training import precision_fields

Shape = tuple[int, ...]


@functools.lru_cache(maxsize=1024)
def _describe(
    batch_dim: int, x: Shape, w: Shape, w_strides: Shape, bias: Shape | None
) -> tuple[dict[str, Any], Shape, Shape] | None:
    """The fields, and the result's shape and strides. None leaves an unusual case to the operator."""
    check_options("batched_gemm", batch_dim, None)
    check_shapes(x, w, bias, batch_dim)
    batches, inputs, outputs = w
    if 0 in x or min(inputs, outputs) <= 1:
        return None
    if w_strides[2] == 1 and w_strides[1] >= outputs:
        right, coding = Placement(batches, inputs, outputs, *w_strides[:2]), Coding()
    elif w_strides[1] == 1 and w_strides[2] >= inputs:
        right, coding = Placement(batches, outputs, inputs, *w_strides[::2]), Coding(transposed=True)
    else:
        return None
    rows = folded_shape(x, batch_dim)[1 if batch_dim == 0 else 0]
    left, out = (Placement.dense(batches, rows, cols, batch_dim != 0) for cols in (inputs, outputs))
    fields = product_fields(left, Coding(), right, coding, out)
    if bias is not None:
        fields |= {"stride_c": outputs, "beta": 1.0}
    shape = (*x[:-1], outputs)
    return fields, shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _multiply(
    library: Library, x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype, described: Any
) -> Tensor:
    fields, shape, strides = described
    out = allocator(library, x)(shape, strides, dtype)
    library.strided_batched_gemm(fields, precision_fields(x.dtype), a=w, b=x, c=bias, d=out)
    return out


def try_directly(x: Any, w: Any, batch_dim: int, bias: Any, out_dtype: torch.dtype | None) -> Tensor | None:
    """The result, or None for a call that is not plain or not valid."""
    if not (isinstance(x, Tensor) and isinstance(w, Tensor) and type(batch_dim) is int):
        return None
    if choose_route("batched_gemm", (x, w, bias)) != "direct" or _private.any_autocast_enabled():
        return None
    dtype = out_dtype or x.dtype
    if not (
        x.dtype == w.dtype in FLOAT_TYPES
        and dtype in FLOAT_TYPES
        and x.device == w.device
        and x.is_contiguous()
    ):
        return None
    if bias is not None and not (
        isinstance(bias, Tensor)
        and bias.dtype in FLOAT_TYPES
        and bias.device == x.device
        and bias.is_contiguous()
    ):
        return None
    described = _describe(batch_dim, x.shape, w.shape, w.stride(), None if bias is None else bias.shape)
    return None if described is None else run(_multiply, (x, w, bias, dtype, described))
