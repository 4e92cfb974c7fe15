"""The tensors and configuration of a checkpoint: one safetensors file, or a folder of shards."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from turnout._checkpoints.safetensors import Entry, File, Library, PathLike

_INDEX = "model.safetensors.index.json"
_SHARD = re.compile(r"-\d+-of-(\d+)\.safetensors$")


def _read_object(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())  # As bytes, JSON's encoding and byte order mark are detected.
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(found, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(found).__name__}")
    return found


def _read_index(path: Path) -> dict[str, Path]:
    shards = _read_object(path).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{path} is not an index: it has no 'weight_map' from tensors to files")
    for name, shard in shards.items():
        if not isinstance(shard, str) or Path(shard).is_absolute() or ".." in Path(shard).parts:
            raise ValueError(f"{path} must give a file in its own folder for {name}, got {shard!r}")
    return {name: path.parent / shard for name, shard in shards.items()}


def _files_in(folder: Path) -> list[Path]:
    """One index, or else safetensors files. The names that transformers writes come first."""
    for pattern in ("model.safetensors", _INDEX, "*.safetensors"):
        if found := sorted(path for path in folder.glob(pattern) if not path.name.startswith(".")):
            return found
    raise FileNotFoundError(f"{folder} has no safetensors files")


class Checkpoint:
    """Opens a shard only when one of its tensors is asked for, so the others need not be there."""

    def __init__(self, path: PathLike, library: Library, files: Sequence[PathLike] | None = None) -> None:
        """`files`, if given, are all the shards of the model at `path`."""
        self.path = Path(path)
        self._list_tensors = functools.cache(lambda file: File(file, library).entries())
        found = [*map(Path, files)] if files else _files_in(self.path) if self.path.is_dir() else [self.path]
        is_index = found[0].suffix.lower() == ".json"
        self.shard_of = _read_index(found[0]) if is_index else self._scan(found)
        self.is_whole_model = is_index or self.path.is_dir()
        numbered = _SHARD.search(found[0].name)
        self.lacks_shards = bool(numbered and int(numbered[1]) > len(found))
        self.config_path = found[0].with_name("config.json")
        config = _read_object(self.config_path) if self.config_path.exists() else {}
        text_config = config.get("text_config")
        self.config = config | text_config if isinstance(text_config, dict) else config
        quantization = config.get("quantization_config") or self.config.get("quantization_config")
        self.quantization: dict[str, Any] = quantization if isinstance(quantization, dict) else {}

    def listed(self) -> list[str]:
        """The whole model's tensors, if this is a lone shard and an index beside it says which they are."""
        index = self.path.with_name(_INDEX) if self.path.is_file() else None
        shard_of = _read_index(index) if index and index.is_file() else {}
        return list(shard_of) if self.path in shard_of.values() else []

    def _scan(self, files: list[Path]) -> dict[str, Path]:
        shard_of: dict[str, Path] = {}
        for file in files:
            for name in self._list_tensors(file):
                if shard_of.setdefault(name, file) != file:
                    raise ValueError(f"{name} is in both {shard_of[name]} and {file}, and there is no index")
        return shard_of

    def __contains__(self, name: str) -> bool:
        return name in self.shard_of

    def __getitem__(self, name: str) -> Entry:
        if name not in self:
            raise ValueError(f"{name} is missing from {self.path}")
        shard = self.shard_of[name]
        if not shard.is_file():
            raise FileNotFoundError(f"{name} is missing: its shard {shard} does not exist")
        if name not in self._list_tensors(shard):
            raise ValueError(f"{name} is missing from {shard}, though the index puts it there")
        return self._list_tensors(shard)[name]
