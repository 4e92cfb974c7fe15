"""Quantized operands on their way through an operator, which takes only tensors and plain values.

An operand's codes stand in its tensor's place. Its scheme, scales and NVFP4's global scale go beside them.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout._quant.layout import Layout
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
    if main_grad is not None:
        raise ValueError(f"{operation}: a quantized {name} has no gradient, got a main_grad buffer for it")
    if torch.compiler.is_compiling():
        return _checked_weight(operation, name, w)
    # A Quantized never changes, and a decoding step has few microseconds to spare.
    operand: Operand | None = w.__dict__.get("_operand")
    if operand is None:
        operand = w.__dict__["_operand"] = _checked_weight(operation, name, w)
    return operand


def _checked_weight(operation: str, name: str, w: Quantized) -> Operand:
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
    return row_copy(w)


def stored_width(code_bytes: int, scheme: str) -> int:
    """The values in a row of codes."""
    return 2 * code_bytes - int(scheme.endswith("odd")) if "fp4" in scheme else code_bytes


def _describe(
    name: str, scheme: str, shape: tuple[int, ...], splits: int | None, transposed: bool
) -> tuple[dict[str, Any], str, str, str]:
    """The fields that follow from a scheme and the shape of its codes, and the names of those for tensors."""
    layout_scheme, kind, _ = scheme.split(",")
    layout = Layout.from_scheme(layout_scheme, (*shape[:-1], stored_width(shape[-1], scheme)), splits)
    argument = f"quantized_{name}"
    fields = layout.descriptor(argument, {"transposed": transposed})
    given = {field: value for field, value in fields.items() if value is not False}
    return given, f"{argument}_row_data", f"{argument}_row_scale", f"{argument}_row_{kind}"


_describe_again = functools.lru_cache(maxsize=256)(_describe)


def put_quantized(
    fields: dict[str, Any],
    name: str,
    operand: Sequence[Any],
    *,
    offsets: Tensor | None = None,
    transposed: bool = True,
) -> None:
    """Replace `fields[name]` by a quantized `Operand`'s descriptor: a weight, or splits with `offsets`."""
    data, scheme, scale, global_scale = operand
    splits = None
    if offsets is not None:
        fields[f"quantized_{name}_offsets"] = offsets
        splits, transposed = offsets.shape[1] - 1, False
    describe = _describe_again if type(data) is Tensor else _describe  # A tracer's lengths cannot be keys.
    described, data_field, scale_field, global_field = describe(name, scheme, data.shape, splits, transposed)
    del fields[name]
    fields.update(described)
    fields[data_field], fields[scale_field], fields[global_field] = data, scale, global_scale


def dequantize_splits(operand: Operand, offsets: Tensor, dtype: torch.dtype) -> Tensor:
    data, scheme, scale, global_scale = operand
    layout_scheme, kind, _ = scheme.split(",")
    copy = (data, scale, *(global_scale if kind == known else None for known in _GLOBAL_KINDS))
    arguments: Any = (
        *copy,
        offsets,
        layout_scheme,
        (data.shape[0], stored_width(data.shape[1], scheme)),
        False,
        dtype,
    )
    return dequantize_op(*arguments)
