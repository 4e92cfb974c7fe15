"""Finds the recipe that a module had in the call that activation checkpointing is repeating.

The repetition runs in the backward pass, outside the contexts of the first run. So each call is filed under
what could repeat it, and is forgotten with that.
"""

import inspect
from dataclasses import dataclass, field
from types import FunctionType
from weakref import WeakKeyDictionary

import torch
from torch import nn
from torch.autograd.function import FunctionCtx

from turnout.te.common.recipe import Recipe
from turnout.torch import _private

Recipes = set[Recipe | None]


@dataclass
class _History:
    ever: Recipes = field(default_factory=set)
    by_node: WeakKeyDictionary[object, Recipes] = field(default_factory=WeakKeyDictionary)
    """Reentrant checkpointing makes both calls from one autograd node."""
    by_hook: WeakKeyDictionary[object, Recipes] = field(default_factory=WeakKeyDictionary)
    """The other kind has a hook for saved tensors, which lives until their backward pass is over."""


_histories: WeakKeyDictionary[nn.Module, _History] = WeakKeyDictionary()


def _unpack_hook() -> object:
    hooks = _private.saved_tensors_hooks(True)
    return None if hooks is None else hooks[1]


def _enclosing_nodes() -> list[FunctionCtx]:
    """The `ctx` of each `autograd.Function.forward` that is running. Those turn forward mode off."""
    if _private.forward_grad_enabled() or torch.is_inference_mode_enabled():
        return []
    nodes, frame = [], inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount and code.co_varnames[0] != "self":
            nodes.append(frame.f_locals.get(code.co_varnames[0]))
        frame = frame.f_back
    return [node for node in nodes if isinstance(node, FunctionCtx)]


def remember(module: nn.Module, recipe: Recipe | None) -> None:
    """Note a call that is being made."""
    history = _histories.get(module) or _histories.setdefault(module, _History())
    history.ever.add(recipe)
    for node in _enclosing_nodes():
        history.by_node.setdefault(node, set()).add(recipe)
    if isinstance(hook := _unpack_hook(), FunctionType):
        history.by_hook.setdefault(hook, set()).add(recipe)


def recall(module: nn.Module, default: Recipe | None) -> Recipe | None:
    """For a call in a backward pass. A module that was never called repeats nothing, and gets `default`."""
    if (history := _histories.get(module)) is None:
        return default
    found: Recipes = set()
    if isinstance(node := _private.current_autograd_node(), FunctionCtx):
        found.update(history.by_node.get(node, ()))
    if _unpack_hook() is not None:
        found.update(*history.by_hook.values())
    found = found or history.ever
    if len(found) > 1:
        raise RuntimeError(
            f"{type(module).__name__}: a recomputation needs the recipe of its first run, which could be "
            f"{' or '.join(sorted(map(repr, found)))}. Use turnout.te.pytorch.checkpoint, or enter autocast "
            "inside the checkpointed function"
        )
    return next(iter(found))
