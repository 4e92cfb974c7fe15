"""Quantized tensors in safetensors files."""

import os
from collections.abc import Mapping

import torch
from torch import Tensor

from turnout._checkpoints.quantized import flatten, unflatten
from turnout._checkpoints.safetensors import File
from turnout.torch.quantized import GroupedQuantized, Quantized

Saved = Quantized | GroupedQuantized | Tensor


def save_quantized(tensors: Mapping[str, Saved], path: str | os.PathLike[str]) -> None:
    """Write quantized and plain tensors, by name, to a safetensors file, as docs/checkpoints.md states."""
    from safetensors.torch import save_file

    flat = flatten(tensors, Tensor, (Quantized, GroupedQuantized))
    storages = set()
    for name, tensor in flat.items():
        # safetensors refuses tensors that share memory, as a weight and its `.mT` do.
        storage = tensor.untyped_storage().data_ptr()
        flat[name] = (tensor.clone() if storage in storages else tensor).contiguous()
        storages.add(storage)
    save_file(flat, path, metadata={"format": "pt"})


def load_quantized(
    path: str | os.PathLike[str], device: torch.device | str | int = "cpu"
) -> dict[str, Saved]:
    """What `save_quantized` wrote, on `device`. A truncated or incomplete file's error names the tensor."""
    entries = File(path, "pt").entries()
    try:
        loaded = unflatten({name: own.read() for name, own in entries.items()}, Quantized, GroupedQuantized)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
    return {name: value.to(device) for name, value in loaded.items()}
