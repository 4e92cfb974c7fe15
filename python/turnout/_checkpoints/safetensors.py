"""Reads safetensors files with no framework, and says what is wrong with one by tensor."""

import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

PathLike = str | os.PathLike[str]

_LENGTH_BYTES = 8
_LONGEST_INDEX = 100_000_000  # The format's own limit.
# The name that PyTorch and JAX both have for a type, and its bytes.
_TYPES = {
    "BOOL": ("bool", 1),
    "BF16": ("bfloat16", 2),
    "C64": ("complex64", 8),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}


class Entry(NamedTuple):
    """Where a tensor lies. `begin` and `end` count bytes from the start of the file."""

    name: str
    path: Path
    dtype: str
    shape: tuple[int, ...]
    begin: int
    end: int


class Stored(NamedTuple):
    """A contiguous tensor in host memory."""

    dtype: str
    shape: tuple[int, ...]
    data: bytearray


def _entry(name: str, path: Path, fields: dict[str, Any], data_start: int) -> Entry:
    shape, (begin, end) = tuple(fields["shape"]), fields["data_offsets"]
    dtype, size = _TYPES.get(fields["dtype"], (fields["dtype"], None))
    are_counts = all(type(number) is int and number >= 0 for number in (*shape, begin, end))
    if not are_counts or (size and end - begin != size * math.prod(shape)):
        raise ValueError(f"{name} is {dtype} {list(shape)} in bytes {begin} to {end}")
    return Entry(name, path, dtype, shape, data_start + begin, data_start + end)


def list_tensors(path: PathLike) -> dict[str, Entry]:
    """Raises a ValueError unless the file is safetensors and holds all the bytes of every tensor."""
    size = Path(path).stat().st_size
    with open(path, "rb") as file:
        start = file.read(_LENGTH_BYTES + 1)
        length = int.from_bytes(start[:_LENGTH_BYTES], "little")
        if start.startswith(b"version "):
            raise ValueError(f"{path} is a Git LFS pointer, not the safetensors file that it stands for")
        if len(start) > _LENGTH_BYTES and (length > _LONGEST_INDEX or not start.endswith(b"{")):
            raise ValueError(f"{path} is not a safetensors file: it starts with {start!r}")
        if size <= _LENGTH_BYTES or size < _LENGTH_BYTES + length:
            raise ValueError(
                f"{path} is truncated: it ends at byte {size}, before the end of its list of tensors"
            )
        file.seek(_LENGTH_BYTES)
        text = file.read(length)
    try:
        entries = {
            name: _entry(name, Path(path), fields, _LENGTH_BYTES + length)
            for name, fields in json.loads(text).items()
            if name != "__metadata__"
        }
    except (LookupError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: its list of tensors cannot be read ({error!r})") from None
    if cut := sorted((entry.end, name) for name, entry in entries.items() if entry.end > size):
        later = f", and {len(cut) - 1} more tensors after it" if len(cut) > 1 else ""
        raise ValueError(f"{path} is truncated: it lacks {cut[0][0] - size} bytes of {cut[0][1]}{later}")
    return entries


def read_joined(entries: Sequence[Entry], shape: Sequence[int]) -> Stored:
    """Tensors of one type, one after the other, as one of `shape`. Each byte is copied once."""
    if entries[0].dtype not in dict(_TYPES.values()):
        raise ValueError(f"{entries[0].name} has the type {entries[0].dtype}, which turnout does not read")
    data = bytearray(sum(entry.end - entry.begin for entry in entries))
    rest = memoryview(data)
    for entry in entries:
        length = entry.end - entry.begin
        with entry.path.open("rb") as file:
            file.seek(entry.begin)
            if file.readinto(rest[:length]) != length:
                raise ValueError(f"{entry.path} is truncated: it ends inside {entry.name}")
        rest = rest[length:]
    return Stored(entries[0].dtype, tuple(shape), data)
