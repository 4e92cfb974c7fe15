"""Puts turnout's modules into a layer spec."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.spec_utils import ModuleSpec

from turnout.megatron.experts import Experts
from turnout.megatron.router import Router

Spec = TypeVar("Spec")


def _moe_submodules(spec: Any) -> Iterator[Any]:
    if isinstance(spec, MoESubmodules):
        yield spec
        return
    parts: list[Any] = []
    if isinstance(spec, functools.partial):
        parts = [*spec.args, *spec.keywords.values()]
    elif isinstance(spec, list | tuple):
        parts = list(spec)
    elif isinstance(spec, dict):
        parts = list(spec.values())
    elif dataclasses.is_dataclass(spec) and not isinstance(spec, type):
        parts = list(vars(spec).values())
    for part in parts:
        yield from _moe_submodules(part)


def use_turnout(spec: Spec, *, router: bool = True, **options: Any) -> Spec:
    """Give every MoE layer in `spec` turnout's `Experts` and `Router`, in place, and return `spec`.

    Args:
        spec: that of a block, of a transformer layer or of an `MoELayer`, or its `MoESubmodules`.
        router: False keeps the spec's own router.
        options: the keywords `recipe` and `use_main_grad` of `Experts`.
    """
    if unknown := options.keys() - {"recipe", "use_main_grad"}:
        raise TypeError(
            f"use_turnout: the options are recipe and use_main_grad, got {', '.join(sorted(unknown))}"
        )
    found = list(_moe_submodules(spec))
    if not found:
        raise ValueError(f"use_turnout: spec must hold an MoE layer, got a {type(spec).__name__} with none")
    for submodules in found:
        submodules.experts = ModuleSpec(module=Experts, params=dict(options))
        if router:
            submodules.router = Router
    return spec
