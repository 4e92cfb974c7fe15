"""Every name of MaxText that turnout uses, looked up when first used, and what differs between releases.

MaxText has no registry of expert kernels, so none of these is an interface that it promises to keep.
"""

import importlib.metadata
import pkgutil
import re
from typing import Any

NAMES = {
    "Intermediate": "flax.nnx:Intermediate",
    "RoutedMoE": "maxtext.layers.moe:RoutedMoE",
    "get_topk": "maxtext.layers.moe:RoutedMoE.get_topk",
    "load_balance_loss": "maxtext.layers.moe:RoutedMoE.load_balance_loss",
    "logical_to_mesh_axes": "maxtext.layers.moe:RoutedMoE._logical_to_mesh_axes",
    "megatron_seq_aux_loss": "maxtext.layers.moe:RoutedMoE.megatron_seq_aux_loss",
    "ragged_dot": "tokamax:ragged_dot",
    "ragged_buffer_factor": "maxtext.layers.moe:RoutedMoE.get_ragged_buffer_factor",
    "should_update_load_balance": "maxtext.layers.moe:RoutedMoE.should_update_load_balance",
    "uses_megatron_seq_aux_loss": "maxtext.layers.moe:uses_megatron_seq_aux_loss",
}
TRAINER = "maxtext.trainers.pre_train.train"
CHECKPOINT_NAMES = ("mlpwi_0", "moe_mlpwi_0")
_SINCE = {
    "a balance loss without the bias": (0, 2, 5),
    "an overflow flag": (0, 2, 5),
    "buffer factors by phase": (0, 2, 5),
    "counts under gradient accumulation": (0, 2, 5),
    "counts under pipelining": (0, 2, 7),
    "expert scales as an argument": (0, 2, 7),
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    return found


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", importlib.metadata.version("maxtext"))[:3]))


def check_release() -> None:
    if _release() < (0, 2, 4):
        raise ImportError(
            f"turnout.maxtext needs MaxText 0.2.4 or later, got {importlib.metadata.version('maxtext')}"
        )


def has(behaviour: str) -> bool:
    return _release() >= _SINCE[behaviour]
