"""The contexts that select the precision of `turnout.te.pytorch`'s modules. Each thread has its own."""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ContextDecorator, nullcontext
from typing import NamedTuple

import torch
from torch import nn

from turnout.te._unsupported import require
from turnout.te.common.recipe import Recipe, checked
from turnout.te.pytorch._recomputation import recall, remember
from turnout.torch import _private

__all__ = [
    "autocast",
    "fp8_autocast",
    "fp8_model_init",
    "get_default_recipe",
    "is_bf16_available",
    "is_fp8_available",
    "is_fp8_block_scaling_available",
    "is_mxfp8_available",
    "is_nvfp4_available",
    "quantized_model_init",
]


class ModelInit(NamedTuple):
    """How a module that is being made is to hold its weights."""

    recipe: Recipe
    preserve_high_precision_init_val: bool


_NO_PASS = -1


def _backward_pass() -> int:
    """The number of the one that this thread is running."""
    return _NO_PASS if torch.compiler.is_compiling() else _private.current_graph_task_id()


class _Choice(NamedTuple):
    recipe: Recipe | None
    backward_pass: int


class _State(threading.local):
    def __init__(self) -> None:
        self.choice = _Choice(None, _NO_PASS)
        self.model_init: ModelInit | None = None
        self.outer: list[object] = []


_state = _State()


class _Setting(ContextDecorator):
    """Keeps nothing between its entries, so it can be entered again, within itself or by several threads."""

    def __init__(self, name: str, value: Callable[[], object]) -> None:
        self._name, self._value = name, value

    def __enter__(self) -> None:
        _state.outer.append(getattr(_state, self._name))
        setattr(_state, self._name, self._value())

    def __exit__(self, *error: object) -> None:
        setattr(_state, self._name, _state.outer.pop())


def autocast(
    enabled: bool = True,
    calibrating: bool = False,
    recipe: Recipe | None = None,
    amax_reduction_group: object = None,
) -> AbstractContextManager[None]:
    """Modules that are called inside run both their passes by `recipe`, which is MXFP8 by default.

    `amax_reduction_group` has no effect. In TransformerEngine too, it serves `DelayedScaling` alone.
    """
    require("autocast", "calibrating", calibrating, False)
    return _using(checked("autocast", "recipe", recipe) if enabled else None)


def fp8_autocast(
    enabled: bool = True,
    calibrating: bool = False,
    fp8_recipe: Recipe | None = None,
    fp8_group: object = None,
) -> AbstractContextManager[None]:
    """The older name of `autocast`."""
    return autocast(enabled, calibrating, fp8_recipe, fp8_group)


def quantized_model_init(
    enabled: bool = True, recipe: Recipe | None = None, preserve_high_precision_init_val: bool = False
) -> AbstractContextManager[None]:
    """Modules that are made inside hold their weights only as `recipe` quantizes them.

    With `preserve_high_precision_init_val`, a weight's `get_high_precision_init_val()` gives the values that
    it was quantized from, on the CPU, until its `clear_high_precision_init_val()`.
    """
    init = ModelInit(checked("quantized_model_init", "recipe", recipe), preserve_high_precision_init_val)
    return _Setting("model_init", lambda: init if enabled else None)


fp8_model_init = quantized_model_init


def get_default_recipe() -> Recipe:
    """What `autocast` takes when it is given none."""
    return checked("get_default_recipe", "recipe", None)


def is_fp8_available(return_reason: bool = False) -> bool | tuple[bool, str]:
    """True, and with `return_reason` an empty reason: every format runs on each of turnout's devices."""
    return (True, "") if return_reason else True


is_bf16_available = is_fp8_block_scaling_available = is_fp8_available
is_mxfp8_available = is_nvfp4_available = is_fp8_available


def current_model_init() -> ModelInit | None:
    """For a module's constructor."""
    return _state.model_init


def _using(recipe: Recipe | None) -> AbstractContextManager[None]:
    return _Setting("choice", lambda: _Choice(recipe, _backward_pass()))


def captured_autocast() -> Callable[[], AbstractContextManager[None]]:
    """Enters the present choice again. Within another kind of recomputation there may be none to capture."""
    return functools.partial(_using, _state.choice.recipe) if _choice_holds() else nullcontext


def _choice_holds() -> bool:
    """A call in a backward pass is a recomputation. A context from before that pass says nothing about it."""
    return _backward_pass() in (_NO_PASS, _state.choice.backward_pass)


def recipe_for(module: nn.Module) -> Recipe | None:
    """The recipe for this call of a module's `forward`, which must not be compiled."""
    recipe = _state.choice.recipe
    if not _choice_holds():
        recipe = recall(module, recipe)
    remember(module, recipe)
    return recipe
