"""`transformer_engine.pytorch.distributed.checkpoint`."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from turnout.te._unsupported import require
from turnout.te.pytorch.quantization import captured_autocast
from turnout.torch import _private

__all__ = ["checkpoint"]

_PYTORCHS_OPTIONS = ("context_fn", "determinism_check", "debug", "preserve_rng_state")


@_private.disable_dynamo
def checkpoint(
    function: Callable[..., Any],
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Callable[[], Any] | None = None,
    tp_group: object = None,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    """`function(*args, **kwargs)`, which the backward pass runs again under the `autocast` that holds now.

    The states of `get_rng_state_tracker()` are replayed, as PyTorch's generators are. `context_fn`,
    `determinism_check`, `debug` and `preserve_rng_state` go to `torch.utils.checkpoint.checkpoint`.
    `tp_group` only serves `distribute_saved_activations`, which is refused.
    """
    require("checkpoint", "distribute_saved_activations", distribute_saved_activations, False)
    options = {name: kwargs.pop(name) for name in _PYTORCHS_OPTIONS if name in kwargs}
    autocast = captured_autocast()
    tracker = None if get_rng_state_tracker is None else get_rng_state_tracker()
    first_states: list[Any] = []

    def run(*inputs: Any) -> Any:
        with autocast():
            if tracker is None or not first_states:
                first_states.append(None if tracker is None else _copied(tracker.get_states()))
                return function(*inputs, **kwargs)
            latest = tracker.get_states()
            tracker.set_states(_copied(first_states[0]))
            try:
                return function(*inputs, **kwargs)
            finally:
                tracker.set_states(latest)

    return torch.utils.checkpoint.checkpoint(run, *args, use_reentrant=use_reentrant, **options)


def _copied(states: dict[str, Any]) -> dict[str, Any]:
    """A state is a tensor, which a tracker replaces, or a generator, which it advances."""
    return {name: s.clone_state() if isinstance(s, torch.Generator) else s for name, s in states.items()}
