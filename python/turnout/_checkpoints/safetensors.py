"""Opens safetensors files through the `safetensors` package, whose errors it makes specific."""

import functools
import importlib
import json
import os
import re
from pathlib import Path
from typing import Any, Literal, NamedTuple

PathLike = str | os.PathLike[str]
Library = Literal["pt", "numpy"]

_LENGTH_BYTES = 8
_KINDS = {"F": "float", "BF": "bfloat", "I": "int", "U": "uint"}
_FLOAT8 = {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}


class Entry(NamedTuple):
    """A tensor that has not been read. `dtype` is the name that PyTorch and JAX both have for its type."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    file: "File"
    expert: int | None = None
    """Makes this one expert's share of the tensor. `shape` is then that of the share."""
    transposed: bool = False

    def read(self) -> Any:
        """A tensor or NumPy array on the host, which may be a view of the file."""
        share = self.file.read(self.name, self.expert)
        return share.mT if self.transposed else share


class File:
    def __init__(self, path: PathLike, library: Library) -> None:
        from safetensors import SafetensorError, safe_open

        self.path, self.library = Path(path), library
        try:
            self.handle = safe_open(path, library)
        except SafetensorError as error:
            raise ValueError(f"{path} {self._fault()} ({error})") from None

    def read(self, name: str, expert: int | None) -> Any:
        from safetensors import SafetensorError

        entry = self._entry(name)
        if self.library == "numpy" and entry.dtype in _FLOAT8.values():
            whole = self._bytes[slice(*self.byte_ranges[name])].view(entry.dtype).reshape(entry.shape)
            return whole if expert is None else whole[expert]
        try:
            if expert is None:
                return self.handle.get_tensor(name)
            return self.handle.get_slice(name)[expert : expert + 1][0, ...]
        except (AttributeError, SafetensorError):
            raise ValueError(f"{name} has the type {entry.dtype}, which turnout does not read") from None

    @functools.cached_property
    def _bytes(self) -> Any:
        """The package gives NumPy no 8-bit floats, so those are read from here."""
        return importlib.import_module("numpy").memmap(self.path, "uint8", "r")

    def entries(self) -> dict[str, Entry]:
        return {name: self._entry(name) for name in self.handle.offset_keys()}

    def _entry(self, name: str) -> Entry:
        stored = self.handle.get_slice(name)
        code = stored.get_dtype()
        dtype = _FLOAT8.get(code) or re.sub(r"^(B?F|I|U)(?=\d+$)", lambda kind: _KINDS[kind[0]], code)
        return Entry(name, dtype, tuple(stored.get_shape()), self)

    @functools.cached_property
    def byte_ranges(self) -> dict[str, list[int]]:
        with self.path.open("rb") as file:
            fields = json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))
            fields.pop("__metadata__", None)
            return {name: [file.tell() + at for at in own["data_offsets"]] for name, own in fields.items()}

    def _fault(self) -> str:
        with self.path.open("rb") as file:
            start, size = file.read(_LENGTH_BYTES + 1), self.path.stat().st_size
        if start.startswith(b"version "):
            return "is a Git LFS pointer, not the safetensors file that it stands for"
        if start[_LENGTH_BYTES:] not in (b"", b"{"):
            return f"is not a safetensors file: it starts with {start!r}"
        if size < _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little"):
            return f"is truncated: it ends at byte {size}, before the end of its list of tensors"
        try:
            cut = sorted((end - size, name) for name, (_, end) in self.byte_ranges.items() if end > size)
        except (LookupError, TypeError, ValueError):
            return "is damaged: its list of tensors cannot be read"
        return f"is truncated: it lacks {cut[0][0]} bytes of {cut[0][1]}" if cut else "is damaged"
