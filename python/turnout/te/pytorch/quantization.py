"""The contexts that select the precision of `turnout.te.pytorch`'s modules. Each thread has its own."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

import torch
from torch import nn

from turnout.te._unsupported import require
from turnout.te.common.recipe import Recipe, checked

__all__ = ["autocast", "fp8_autocast", "fp8_model_init", "quantized_model_init"]


class ModelInit(NamedTuple):
    """How a module that is being made is to hold its weights."""

    recipe: str
    preserve_high_precision_init_val: bool


class _State(threading.local):
    def __init__(self) -> None:
        self.recipe: str | None = None
        self.model_init: ModelInit | None = None


_state = _State()


@contextmanager
def _setting(name: str, value: object) -> Iterator[None]:
    outer = getattr(_state, name)
    setattr(_state, name, value)
    try:
        yield
    finally:
        setattr(_state, name, outer)


def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: object = None,
) -> AbstractContextManager[None]:
    """Modules that are called inside run both their passes by `recipe`, which is MXFP8 by default."""
    require("autocast", "calibrating", calibrating, False)
    require("autocast", "amax_reduction_group", amax_reduction_group, None)
    return _setting("recipe", checked("autocast", "recipe", recipe).name if enabled else None)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: object = None,
) -> AbstractContextManager[None]:
    """The older name of `autocast`."""
    require("fp8_autocast", "fp8_group", fp8_group, None)
    return autocast(enabled, calibrating, fp8_recipe)


def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> AbstractContextManager[None]:
    """Modules that are made inside hold their weights only as `recipe` quantizes them.

    With `preserve_high_precision_init_val`, a weight's `get_high_precision_init_val()` gives the values that
    it was quantized from, on the CPU, until its `clear_high_precision_init_val()`.
    """
    name = checked("quantized_model_init", "recipe", recipe).name
    return _setting("model_init", ModelInit(name, preserve_high_precision_init_val) if enabled else None)


fp8_model_init = quantized_model_init


def current_model_init() -> ModelInit | None:
    """For a module's constructor."""
    return _state.model_init


def recipe_for(module: nn.Module) -> str | None:
    """The `recipe=` for this call of a module's `forward`.

    Activation checkpointing repeats a call during the backward pass, where the context has ended. The
    repetition takes the recipe of the module's last call that was not one.
    """
    if torch.compiler.is_compiling():
        return _state.recipe
    if torch._C._current_graph_task_id() == -1 or _state.recipe is not None:
        vars(module)["_last_recipe"] = _state.recipe
    return vars(module).get("_last_recipe")
