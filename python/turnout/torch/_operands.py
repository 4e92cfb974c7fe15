"""Quantized operands and recipes on their way through an operator, which takes only tensors and plain values.

An operand's codes stand in its tensor's place. Its scheme, scales and NVFP4's global scale go beside them.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout._quantized_layout import Layout
from turnout.torch._arguments import check_tensor
from turnout.torch._quant_ops import dequantize_op
from turnout.torch.quantized import GroupedQuantized, Quantized

_GLOBAL_KINDS = ("amax", "multiplier", "divisor")


class Operand(NamedTuple):
    """A plain tensor has an empty scheme."""

    data: Any
    scheme: str = ""
    scale: Tensor | None = None
    global_scale: Tensor | None = None


def draw_seed(recipe: str | None, device: torch.device) -> Tensor | None:
    """Drawn without gradients too, so that activation checkpointing uses the generator alike in both runs."""
    return torch.randint(2**62, (1,), device=device) if recipe == "nvfp4" else None


def row_copy(quantized: Quantized | GroupedQuantized) -> Operand:
    layout, buffers = quantized._layout, quantized._buffers
    kind = "amax" if "row_amax" in buffers else "multiplier" if "row_multiplier" in buffers else "divisor"
    parity = "odd" if layout.cols % 2 else "even"
    scheme = f"{layout.scheme},{kind},{parity}"
    return Operand(buffers["row_data"], scheme, buffers["row_scale"], buffers.get(f"row_{kind}"))


def weight_operand(operation: str, name: str, w: Tensor | Quantized, main_grad: object = None) -> Operand:
    if not isinstance(w, Quantized):
        check_tensor(operation, name, w)
        return Operand(w)
    if w.batch_dim != 0 or len(w._layout.shape) != 3:
        raise ValueError(
            f"{operation}: {name} must be quantized from three axes with batch_dim=0, "
            f"got shape {list(w.shape)} with batch_dim={w.batch_dim}"
        )
    if not w.transposed or "row_data" not in w._buffers:
        raise ValueError(
            f"{operation}: {name} must have row-wise blocks along `in`, as `quantize(w_out_in, format, "
            f"batch_dim=0).mT` has, got {'only a column-wise copy' if w.transposed else 'blocks along `out`'}"
        )
    if main_grad is not None:
        raise ValueError(f"{operation}: a quantized {name} has no gradient, got a main_grad buffer for it")
    return row_copy(w)


class _Scheme(NamedTuple):
    """What a scheme says, as the fields of one argument."""

    constants: dict[str, Any]
    names: tuple[str, ...]
    codes_per_byte: int
    spare_codes: int


@functools.cache
def _read_scheme(name: str, scheme: str) -> _Scheme:
    layout_scheme, kind, parity = scheme.split(",")
    argument = f"quantized_{name}"
    # Operands are batches, or splits, whose scheme is that of a whole tensor.
    layout = Layout.from_scheme(layout_scheme, (0, 0, 0), None if layout_scheme.endswith("batches") else 0)
    constants = {field: value for field, value in layout.descriptor(argument, {}).items() if value}
    names = ("num_parts", "rows", "cols", "row_data", "row_scale", f"row_{kind}")
    packs = layout.format.endswith("fp4")
    return _Scheme(
        constants, tuple(f"{argument}_{n}" for n in names), 1 + packs, int(packs and parity == "odd")
    )


def _width(scheme: _Scheme, data: Tensor) -> int:
    return data.shape[-1] * scheme.codes_per_byte - scheme.spare_codes


def stored_width(data: Tensor, scheme: str) -> int:
    """The values in a row of a weight's codes."""
    return _width(_read_scheme("w", scheme), data)


def put_quantized(
    fields: dict[str, Any],
    name: str,
    operand: Operand,
    *,
    offsets: Tensor | None = None,
    transposed: bool = True,
) -> None:
    """Replace `fields[name]` by the descriptor of a quantized operand: a weight, or splits with `offsets`."""
    data, scheme, scale, global_scale = operand
    known = _read_scheme(name, scheme)
    if offsets is None:
        parts, rows, _ = data.shape
        fields[f"quantized_{name}_transposed"] = transposed
    else:
        parts, rows = offsets.shape[1] - 1, data.shape[0]
        fields[f"quantized_{name}_offsets"] = offsets
    del fields[name]
    fields.update(known.constants)
    fields.update(
        zip(known.names, (parts, rows, _width(known, data), data, scale, global_scale), strict=True)
    )


def dequantize_splits(operand: Operand, offsets: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    layout_scheme, kind, _ = operand.scheme.split(",")
    global_scales: Any = [operand.global_scale if kind == known else None for known in _GLOBAL_KINDS]
    arguments: Any = (operand.scale, *global_scales, offsets, layout_scheme, (operand.data.shape[0], width))
    return dequantize_op(operand.data, *arguments, False, dtype)
