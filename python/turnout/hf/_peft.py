"""Stops PEFT from putting an adapter on packed experts, where it would silently train and load less."""

import contextlib
from collections.abc import Callable
from typing import Any

from turnout.hf import _private


def refusal(weight: str) -> str:
    return (
        f"turnout.hf: PEFT cannot adapt {weight}, which is quantized and frozen. Leave the experts out of "
        "target_parameters and target_modules, or load the model with its experts dequantized"
    )


def _inject(
    original: Callable[..., Any], tuner: Any, peft_config: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    targets = tuple(f".{target}" for target in peft_config.target_parameters)
    for name, module in model.named_modules():
        for weight in getattr(module, "frozen_weights", ()):
            if f".{name}.{weight}".endswith(targets):
                raise NotImplementedError(refusal(f"{name}.{weight}"))
    return original(tuner, peft_config, model, *args, **kwargs)


def guard() -> None:
    """For when experts are packed: PEFT skips a target that is no parameter, with at most a warning."""
    with contextlib.suppress(ImportError):
        _private.wrap("inject_parameters", _inject)
