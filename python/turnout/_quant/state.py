"""Quantized tensors that come from outside, for every framework: the saved header, and checks of buffers.

docs/checkpoints.md states the format. Every release opens what an earlier one saved, so a change to the
header's meaning or to a buffer's layout needs a new version, beside a reader for the old one.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from turnout import _C
from turnout._quant.formats import FORMATS, Block, is_for_weights
from turnout._quant.layout import Layout, check_rank, choose_block
from turnout._rules.options import FLOAT_NAMES

VERSION = 2
HEADER = "turnout_header"
_BUFFERS = re.compile(r"offsets|(row|col)_(data|scale|amax)|row_(multiplier|divisor|zero_point)")

# DLPack's code and bits.
_TYPES = {
    "uint8": (1, 8),
    "int32": (0, 32),
    "float32": (2, 32),
    "float16": (2, 16),
    "bfloat16": (4, 16),
    "float8_e4m3fn": (10, 8),
    "float8_e5m2": (12, 8),
    "float8_e8m0fnu": (14, 8),
}


class _Spec:
    """What `Layout.descriptor` needs of an array, without its data."""

    def __init__(self, shape: tuple[int, ...], dtype: str) -> None:
        self.shape, self.ndim, self.dtype = shape, len(shape), dtype

    def reshape(self, shape: tuple[int, ...]) -> "_Spec":
        return _Spec(shape, self.dtype)


def check_buffers(layout: Layout, buffers: Mapping[str, Any], label: Callable[[str], str]) -> None:
    """Raise what the library would on first using `buffers`, with each buffer named by `label`."""
    specs = {}
    for name, buffer in buffers.items():
        spec = specs[name] = _Spec(tuple(buffer.shape), str(buffer.dtype).removeprefix("torch."))
        if spec.dtype not in _TYPES:
            raise TypeError(f"{label(name)} must be one of {', '.join(_TYPES)}, got {spec.dtype}")
        wanted = (*layout.shape[:-1], layout.code_bytes(layout.cols))
        if name in layout.codes_like_values() and spec.shape != wanted:
            raise ValueError(f"{label(name)} must have shape {list(wanted)}, got {list(spec.shape)}")
    fields = layout.descriptor("quantized", specs)
    fields["out"] = _Spec(layout.folded_shape(layout.cols), "float32")
    for name, value in fields.items():
        if isinstance(value, _Spec):
            fields[name] = _C.TensorSpec(value.shape, *_TYPES[value.dtype], False)
    try:
        _C.dequantize.workspace_bytes(columnwise="row_data" not in buffers, **fields)
    except (TypeError, ValueError) as error:
        reason = str(error).removeprefix("turnout_dequantize: ").removeprefix("quantized: ")
        named = re.match(r"((?:row|col)_\w+|offsets)(.*)", reason)
        raise type(error)(label(named[1]) + named[2] if named else f"{label('format')}: {reason}") from None


def layout_of_parts(
    format: str,
    codes: Sequence[int],
    block: Sequence[int | None] | None,
    batch_dim: int | None,
    swizzled: bool,
) -> Layout:
    """For `from_parts`, from the shape of the row-wise codes."""
    chosen = choose_block("from_parts", format, block)
    check_rank("from_parts", "data", tuple(codes), batch_dim)
    shape = (*codes[:-1], codes[-1] * 8 // FORMATS[format].bits)
    return Layout(format, chosen, bool(swizzled), False, batch_dim, shape)


def check_parts(layout: Layout, buffers: Mapping[str, Any]) -> None:
    check_buffers(layout, buffers, lambda name: f"from_parts: {name.removeprefix('row_')}")


class Header(NamedTuple):
    layout: Layout
    dtype: str
    transposed: bool
    buffers: tuple[str, ...]


def version_for(format: str, block: Block) -> int:
    """The first version that has the format, so that every release that knows it can read what is saved."""
    return 2 if is_for_weights(format, block) else 1


def write_header(header: Header) -> str:
    layout = header.layout
    fields = {
        "version": version_for(layout.format, layout.block),
        "format": layout.format,
        "block": layout.block,
        "swizzled": layout.swizzled,
        "rht": layout.rht,
        "batch_dim": layout.batch_dim,
        "shape": layout.shape,
        "splits": layout.splits,
        "dtype": header.dtype,
        "transposed": header.transposed,
        "buffers": header.buffers,
    }
    return json.dumps(fields)


def read_header(text: str | bytes, name: str) -> Header:
    """Parse what `write_header` wrote. Errors call it `name`."""
    try:
        fields = json.loads(text)
        version = fields["version"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{name} is damaged: it is not a JSON object with a version ({error!r})") from None
    if version not in range(1, VERSION + 1):
        raise ValueError(f"{name} has format version {version!r}, and this turnout reads up to {VERSION}")

    def field(key: str, is_valid: Callable[[Any], object]) -> Any:
        if key not in fields or not is_valid(fields[key]):
            raise ValueError(f"{name} is damaged: its {key!r} is {fields.get(key, 'missing')}")
        return fields[key]

    def is_length(value: Any) -> bool:
        return type(value) is int and 0 <= value <= 2**30

    def is_flag(value: Any) -> bool:
        return isinstance(value, bool)

    format = field("format", bool)
    block = choose_block(name, format, field("block", lambda _: True))
    shape = tuple(field("shape", lambda value: isinstance(value, list) and all(map(is_length, value))))
    batch_dim = field("batch_dim", lambda value: value is None or type(value) is int)
    check_rank(name, "shape", shape, batch_dim)
    is_matrix = len(shape) == 2 and batch_dim is None
    splits = field("splits", lambda value: value is None or (is_length(value) and is_matrix))
    layout = Layout(
        format,
        block,
        field("swizzled", is_flag),
        field("rht", lambda value: is_flag(value) or value == "unsigned"),
        batch_dim,
        shape,
        splits,
    )
    names = field("buffers", lambda v: isinstance(v, list) and all(_BUFFERS.fullmatch(str(n)) for n in v))
    return Header(
        layout,
        field("dtype", lambda value: value in FLOAT_NAMES),
        field("transposed", lambda value: value is False or (value is True and layout.can_transpose)),
        tuple(names),
    )


def read_saved_header(state: Mapping[str, Any], prefix: str, kind: str | None = None) -> Header:
    """The header in `state`, as text or a uint8 vector. `kind` names the class that it must be of."""
    name = prefix + HEADER
    if name not in state:
        raise ValueError(f"{name} is missing, so the quantized tensor cannot be read")
    stored = state[name]
    if hasattr(stored, "shape"):
        if not str(stored.dtype).endswith("uint8") or stored.ndim != 1:
            raise ValueError(f"{name} must be a uint8 vector, got {stored.dtype} {list(stored.shape)}")
        stored = bytes(stored.tolist())
    header = read_header(stored, name)
    found = "Quantized" if header.layout.splits is None else "GroupedQuantized"
    if kind not in (None, found):
        raise ValueError(f"{name} is that of a {found}, not a {kind}")
    return header


def take_buffers(header: Header, state: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The buffers that `header` lists, checked, from `state`, where their names start with `prefix`."""
    for name in header.buffers:
        if prefix + name not in state:
            raise ValueError(f"{prefix}{name} is missing, though {prefix}{HEADER} lists it")
    buffers = {name: state[prefix + name] for name in header.buffers}
    check_buffers(header.layout, buffers, lambda name: prefix + name)
    return buffers
