"""The operands of a product, plain or quantized, as fields of a record."""

from typing import Any

import torch
from torch import Tensor

from turnout._quant.layout import Layout
from turnout.torch._arguments import check_tensor
from turnout.torch._operator import choose_route
from turnout.torch._record_operator import Options, Tensors
from turnout.torch._training import check_main_grad
from turnout.torch.quantized import GroupedQuantized, Quantized


def quantized_fields(
    name: str, operand: Quantized | GroupedQuantized, side: str = "row"
) -> tuple[Tensors, Options]:
    """One copy, as the descriptor that takes the place of the tensor `name`. No gradient reaches it."""
    tensors, options = operand._fields(f"quantized_{name}", side)
    if isinstance(operand, Quantized) and operand.transposed:
        options[f"quantized_{name}_transposed"] = True
    return {field: t.detach() if t.requires_grad else t for field, t in tensors.items()}, options


def operand_of(name: str, tensors: Tensors, options: Options) -> Any:
    """The reverse: the quantized operand `name` with its leading axes folded, or else the tensor or None."""
    prefix = f"quantized_{name}_"
    if f"{prefix}format" not in options:
        return tensors.get(name)
    layout = Layout.from_options(prefix[:-1], options)
    buffers = {field.removeprefix(prefix): t for field, t in tensors.items() if field.startswith(prefix)}
    if layout.splits is not None:
        return GroupedQuantized(layout, torch.bfloat16, buffers)
    return Quantized(layout, torch.bfloat16, buffers, f"{prefix}transposed" in options)


def put_weight(operation: str, name: str, w: Tensor | Quantized, tensors: Tensors, options: Options) -> None:
    """Adds a weight [G, in, out] to a record."""
    if isinstance(w, Tensor):
        tensors[name] = w
        return
    if not isinstance(w, Quantized):
        check_tensor(operation, name, w)
    put_quantized(operation, name, w, tensors, options)


def put_quantized(
    operation: str, name: str, w: Quantized, tensors: Tensors, options: Options, plain: Tensors | None = None
) -> None:
    """Buffers that any route can take go to `plain` instead, if that is given."""
    # A Quantized never changes, and a decoding step has few microseconds to spare.
    compiling = torch.compiler.is_compiling()
    known = {} if compiling else w.__dict__.setdefault("_as_weight", {})
    if name not in known:
        _check_weight(operation, name, w)
        buffers, fields = quantized_fields(name, w)
        known[name] = buffers, fields, not compiling and choose_route(operation, buffers.values()) == "direct"
    buffers, fields, are_plain = known[name]
    (plain if are_plain and plain is not None else tensors).update(buffers)
    options |= fields


def check_weight_main_grad(
    operation: str, name: str, main_grad: Tensor, label: str, w: Tensor | Quantized
) -> None:
    if isinstance(w, Quantized):
        raise ValueError(f"{operation}: a quantized {label} has no gradient, got a main_grad buffer for it")
    check_main_grad(operation, name, main_grad, w)


def _check_weight(operation: str, name: str, w: Quantized) -> None:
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
