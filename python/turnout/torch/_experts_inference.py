"""The expert MLP in plain eager inference. A decoding step has no time for the operator."""

from typing import Any

from torch import Tensor

from turnout._rules.options import check_token_shapes
from turnout.torch._operands import put_quantized, weight_operand
from turnout.torch._operator import Library, direct_allocator, direct_library, with_its_type
from turnout.torch.quantized import Quantized


def flatten_tokens(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_token_shapes("experts", x.shape, ids.shape, weights.shape)
    return x.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)


def _quantized_fields(name: str, w: Quantized) -> dict[str, Any] | None:
    """Its descriptor as the field `name`, if its buffers are plain. It never changes, so it keeps this."""
    key = f"_as_{name}"
    fields: dict[str, Any] | None = w.__dict__.get(key)
    if fields is None:
        operand = weight_operand("experts", "w_down" if name == "w_down" else "w_up", w)
        if direct_library(operand.data, operand.scale, operand.global_scale) is None:
            return None
        fields = {name: None}
        put_quantized(fields, name, operand)
        w.__dict__[key] = fields
    return fields


def call_directly(library: Library, x: Tensor, *fields: dict[str, Any]) -> Tensor:
    """For a `direct_library`. `fields` are those of turnout_experts_args, with x as [T, d]."""
    tokens, width = x.shape
    out = direct_allocator(x)((tokens, width), (width, 1), x.dtype)
    try:
        library.experts(*fields, out=out)
    except RuntimeError as error:
        raise with_its_type(error) from None
    return out


def try_directly(tensors: dict[str, Any], options: dict[str, Any]) -> Tensor | None:
    """The result from fields that are unchecked, and whose weights may be `Quantized`, if all are plain."""
    quantized = {
        name: tensors.pop(name) for name in ("w_up", "w_gate", "w_down") if type(tensors[name]) is Quantized
    }
    library = direct_library(*tensors.values())
    if library is None:
        return None
    descriptors: list[Any] = [_quantized_fields(name, w) for name, w in quantized.items()]
    if None in descriptors:
        return None
    x = tensors["x"]
    if x.dim() == 2:
        return call_directly(library, x, tensors, options, *descriptors)
    tensors["x"], tensors["ids"], tensors["weights"] = flatten_tokens(x, tensors["ids"], tensors["weights"])
    return call_directly(library, tensors["x"], tensors, options, *descriptors).view(x.shape)
