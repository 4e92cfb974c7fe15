"""Named quantized and plain tensors as the flat entries of one file, for every framework."""

from collections.abc import Mapping
from typing import Any

from turnout._quant.state import HEADER, read_saved_header

# Endings that only a quantized tensor's entries have, and one of which it always has.
_MARKS = (HEADER, "row_data", "col_data")


def _prefix_marked_by(name: str) -> str | None:
    ending = name.rpartition(".")[2]
    return name.removesuffix(ending) if ending in _MARKS else None


def flatten(tensors: Mapping[str, Any], plain: Any, quantized: Any) -> dict[str, Any]:
    """`plain` and `quantized` are a framework's classes."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"save_quantized: tensors must map names to tensors, got {type(tensors).__name__}")
    flat = {}
    for name, value in tensors.items():
        if isinstance(value, quantized):
            entries = value.state_dict(f"{name}.")
        elif not isinstance(value, plain):
            raise TypeError(f"save_quantized: {name} must be a tensor, got {type(value).__name__}")
        elif _prefix_marked_by(name) is not None:
            raise ValueError(
                f"save_quantized: a plain tensor's name must not end like a buffer's, got {name}"
            )
        else:
            entries = {name: value}
        for key, tensor in entries.items():
            if key in flat:
                raise ValueError(f"save_quantized: two tensors would both be saved as {key}")
            flat[key] = tensor
    return flat


def unflatten(flat: Mapping[str, Any], whole: Any, grouped: Any) -> dict[str, Any]:
    """The reverse of `flatten`, with a framework's `Quantized` and `GroupedQuantized`."""
    quantized, plain = {}, dict(flat)
    for prefix in sorted({found for name in flat if (found := _prefix_marked_by(name)) is not None}):
        header = read_saved_header(plain, prefix)
        kind = whole if header.layout.splits is None else grouped
        quantized[prefix.removesuffix(".")] = kind.from_state_dict(plain, prefix)
        for name in {HEADER, *header.buffers}:
            del plain[prefix + name]
    return quantized | plain
