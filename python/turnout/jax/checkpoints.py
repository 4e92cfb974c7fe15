"""Safetensors files: quantized experts from other libraries' checkpoints, and turnout's own saved format."""

import functools
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from turnout._checkpoints.defaults import Defaults
from turnout._checkpoints.experts import Framework, read_experts
from turnout._checkpoints.quantized import flatten, unflatten
from turnout._checkpoints.safetensors import File
from turnout.jax._library import float_type
from turnout.jax.quantized import GroupedQuantized, Quantized

Saved = Quantized | GroupedQuantized | Array
jax.tree_util.register_static(Defaults)


def _array(values: Any, dtype: DTypeLike | None, device: Any) -> Array:
    array: Array = jax.device_put(values if dtype is None else values.astype(dtype, copy=False), device)
    return array


def load_experts(
    path: str | os.PathLike[str],
    layer: int | str,
    *,
    experts: range | None = None,
    dtype: DTypeLike = jnp.bfloat16,
    device: Any = None,
) -> dict[str, Any]:
    """One layer's quantized experts as keywords: `experts(x, ids, weights, **load_experts(path, 0))`.

    It reads FP8, MXFP8, MXFP4, NVFP4 and INT4 in the layouts that docs/checkpoints.md lists, and quantizes
    nothing again. An error names the tensor that is missing, cut off or misshapen.

    Args:
        path: a safetensors file, an index of shards, or a model's folder.
        layer: its number, or the name of its experts, such as "model.layers.3.mlp.experts".
        experts: load only this run of them. The result then has their "expert_offset".
        dtype: of the activations, which the biases are converted to.
        device: a device, or a sharding of the first axis, which in every array is that of the experts.

    Returns:
        "w_up" [E, d, 2n] and "w_down" [E, n, d] as `Quantized`, and "b_up" [E, 2n] and "b_down" [E, d] if
        there are biases. FP8 in 128x128 blocks gives a (gate, up) pair where 128 does not divide n. GPT-OSS's
        layout also sets its activation's options, which are static under `jit`. For the others "defaults"
        carries what `config.json` says of the activation, unless that is plain SwiGLU.
    """
    dtype = float_type("load_experts", dtype)
    array = functools.partial(_array, device=device)
    return read_experts(path, layer, experts, Framework("numpy", array, Quantized.from_parts, dtype))


def save_quantized(tensors: Mapping[str, Saved], path: str | os.PathLike[str]) -> None:
    """Write quantized and plain arrays, by name, as `turnout.torch` does."""
    from safetensors.numpy import save_file

    flat = flatten(tensors, (Array, np.ndarray), (Quantized, GroupedQuantized))
    save_file({name: np.asarray(array, order="C") for name, array in flat.items()}, path)


def load_quantized(path: str | os.PathLike[str], device: Any = None) -> dict[str, Saved]:
    """What either framework's `save_quantized` wrote. A damaged file's error names the tensor."""
    entries = File(path, "numpy").entries()
    try:
        flat = {name: _array(np.array(entry.read()), None, device) for name, entry in entries.items()}
        return unflatten(flat, Quantized, GroupedQuantized)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from None
