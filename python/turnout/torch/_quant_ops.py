"""The quantization calls as operators. Buffers go by the C descriptor's names: "row_data" and so on."""

import warnings
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from turnout import _C
from turnout._quant.layout import Buffer, Layout
from turnout._rules.options import blame_split_quantize
from turnout.torch._operator import Library
from turnout.torch._record_operator import Options, RecordOperator, Tensors

_ALIGNMENT = 256
_warned: set[tuple[object, ...]] = set()


def _dtype(buffer: Buffer, values: torch.dtype) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, buffer.dtype(str(values).removeprefix("torch.")))
    return dtype


def _bulk_places(layout: Layout, buffers: Mapping[str, Buffer]) -> tuple[list[int], int]:
    """Where each buffer starts in the one allocation of splits, after the offsets, and where all end."""
    starts, end = [], 8 * (layout.parts + 1)
    for buffer in buffers.values():
        starts.append((end + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT)
        end = starts[-1] + buffer.nbytes
    return starts, end


def carve(bulk: Tensor, layout: Layout, buffers: Mapping[str, Buffer]) -> dict[str, Tensor]:
    """The views of the one allocation of splits."""
    views = {"offsets": bulk[: 8 * (layout.parts + 1)].view(torch.int32).view(2, layout.parts + 1)}
    for (name, buffer), start in zip(buffers.items(), _bulk_places(layout, buffers)[0], strict=True):
        piece = bulk[start : start + buffer.nbytes]
        views[name] = (piece.view(torch.float32) if buffer.item_bytes == 4 else piece).view(buffer.shape)
    return views


def _warn_if_slow(x: Tensor, layout: Layout, columnwise: bool) -> None:
    reason = layout.slow_dimension(columnwise)
    if reason is None and x.stride(-1) != 1:
        reason = f"the last dimension has stride {x.stride(-1)}"
    steps = [stride for stride, length in zip(x.stride()[:-1], x.shape, strict=False) if length > 1]
    if reason is None and (x.data_ptr() % 16 or any(step * x.element_size() % 16 for step in steps)):
        reason = "its rows (dimension -2) do not start on multiples of 16 bytes"
    if reason is not None and (layout.shape, reason) not in _warned:
        _warned.add((layout.shape, reason))
        warnings.warn(
            f"turnout quantizes x of shape {list(layout.shape)} more slowly: {reason}", stacklevel=2
        )


def _quantize(
    library: Library,
    tensors: Tensors,
    options: Options,
    rowwise: bool,
    columnwise: bool,
    host_sizes: Sequence[int] | None,
) -> Tensors:
    """The `output_buffers`, or with sizes the one allocation, "bulk", that `carve` divides."""
    x = tensors["x"]
    layout = Layout.from_options("out", options, x.shape)
    options = dict(options)  # "zero_point" asks for a buffer, and is no field of the library's.
    buffers = layout.output_buffers(rowwise, columnwise, options.pop("zero_point", False))
    if layout.splits is None:
        results = out = {
            name: x.new_empty(buffer.shape, dtype=_dtype(buffer, x.dtype)) for name, buffer in buffers.items()
        }
    else:
        results = {"bulk": x.new_empty(_bulk_places(layout, buffers)[1], dtype=torch.uint8)}
        out = carve(results["bulk"], layout, buffers)
    values = layout.fold(x)
    try:
        library.quantize(tensors | {"x": values}, options, layout.arrays("out", out), host_sizes=host_sizes)
    except (TypeError, ValueError) as error:
        if layout.splits is not None:
            blame_split_quantize(error)
        raise
    if library is _C and x.is_cuda and x.numel() > 0:  # type: ignore[comparison-overlap]
        _warn_if_slow(values, layout, columnwise)
    return results


_BUFFERS = tuple(f"{side}_{name}" for side in ("row", "col") for name in ("data", "scale", "amax"))
quantize_op = RecordOperator(_quantize, (*_BUFFERS, "bulk", "row_zero_point"))


def _dequantize(
    library: Library, tensors: Tensors, options: Options, shape: Sequence[int], dtype: torch.dtype
) -> Tensors:
    out = next(iter(tensors.values())).new_empty(shape, dtype=dtype)
    library.dequantize(tensors, options, out=Layout.from_options("quantized", options, shape).fold(out))
    return {"out": out}


def _convert_scales(library: Library, tensors: Tensors, options: Options, shape: Sequence[int]) -> Tensors:
    scale = tensors["quantized_col_scale" if options["columnwise"] else "quantized_row_scale"]
    layout = Layout.from_options("quantized", options, shape)
    out = scale.new_empty(layout.buffers(options["columnwise"])["scale"].shape)
    library.convert_scales(tensors, options, out=out)
    return {"out": out}


dequantize_op = RecordOperator(_dequantize)
convert_scales_op = RecordOperator(_convert_scales)
