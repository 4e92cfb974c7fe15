"""The quantization calls as operators. Buffers go by the C descriptor's names: "row_data" and so on."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from turnout import _C
from turnout._quant.layout import Buffer, Layout
from turnout._rules.options import blame_split_quantize
from turnout.torch._operator import Library, Operator

_ALIGNMENT = 256
_warned: set[tuple[object, ...]] = set()


def _dtype(buffer: Buffer) -> torch.dtype:
    return torch.float32 if buffer.is_float32 else torch.uint8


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
        views[name] = (piece.view(torch.float32) if buffer.is_float32 else piece).view(buffer.shape)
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
    x: Tensor,
    scheme: str,
    rowwise: bool,
    columnwise: bool,
    scale_rule: str,
    pow2: bool,
    seed: int | None,
    seed_tensor: Tensor | None,
    sizes: Tensor | None,
    host_sizes: Sequence[int] | None,
) -> list[Tensor]:
    """The `output_buffers`, or with sizes the one allocation that `carve` divides."""
    splits = len(host_sizes) if host_sizes is not None else None if sizes is None else sizes.shape[0]
    layout = Layout.from_scheme(scheme, x.shape, splits)
    buffers = layout.output_buffers(rowwise, columnwise)
    if splits is None:
        out = {name: x.new_empty(buffer.shape, dtype=_dtype(buffer)) for name, buffer in buffers.items()}
        results = list(out.values())
    else:
        results = [x.new_empty(_bulk_places(layout, buffers)[1], dtype=torch.uint8)]
        out = carve(results[0], layout, buffers)
    values = layout.fold(x)
    try:
        library.quantize(
            x=values,
            sizes=sizes,
            host_sizes=host_sizes,
            scale_rule=scale_rule,
            pow2=pow2,
            stochastic=seed is not None,
            seed=seed,
            seed_tensor=seed_tensor,
            **layout.descriptor("out", out),
        )
    except (TypeError, ValueError) as error:
        if splits is not None:
            blame_split_quantize(error)
        raise
    if library is _C and x.is_cuda and x.numel() > 0:  # type: ignore[comparison-overlap]
        _warn_if_slow(values, layout, columnwise)
    return results


def _one_copy(
    scheme: str, shape: Sequence[int], columnwise: bool, offsets: Tensor | None, **copy: Tensor | None
) -> tuple[Layout, dict[str, Any]]:
    """The layout, and the fields that hand one copy to the library."""
    layout = Layout.from_scheme(scheme, shape, None if offsets is None else offsets.shape[1] - 1)
    side = "col" if columnwise else "row"
    buffers = {f"{side}_{name}": buffer for name, buffer in copy.items() if buffer is not None}
    return layout, layout.descriptor("quantized", {"offsets": offsets, **buffers})


def _dequantize(
    library: Library,
    data: Tensor,
    scale: Tensor,
    amax: Tensor | None,
    multiplier: Tensor | None,
    divisor: Tensor | None,
    offsets: Tensor | None,
    scheme: str,
    shape: Sequence[int],
    columnwise: bool,
    dtype: torch.dtype,
) -> Tensor:
    copy = {"data": data, "scale": scale, "amax": amax, "multiplier": multiplier, "divisor": divisor}
    layout, fields = _one_copy(scheme, shape, columnwise, offsets, **copy)
    out = data.new_empty(shape, dtype=dtype)
    library.dequantize(columnwise=columnwise, out=layout.fold(out), **fields)
    return out


def _convert_scales(
    library: Library,
    data: Tensor,
    scale: Tensor,
    amax: Tensor | None,
    multiplier: Tensor | None,
    divisor: Tensor | None,
    offsets: Tensor | None,
    scheme: str,
    shape: Sequence[int],
    columnwise: bool,
    swizzle: bool,
) -> Tensor:
    copy = {"data": data, "scale": scale, "amax": amax, "multiplier": multiplier, "divisor": divisor}
    layout, fields = _one_copy(scheme, shape, columnwise, offsets, **copy)
    out = scale.new_empty(layout.buffers(columnwise)["scale"].shape)
    library.convert_scales(columnwise=columnwise, swizzle=swizzle, out=out, **fields)
    return out


quantize_op = Operator(_quantize)
dequantize_op = Operator(_dequantize)
convert_scales_op = Operator(_convert_scales)
