"""What modules share whose weights `quantized_model_init` may have quantized."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from turnout.te.pytorch._quantized_weight import QuantizedWeight, weight_format
from turnout.te.pytorch._stacking import is_lendable, joined_view, lendable
from turnout.te.pytorch.quantization import current_model_init


def new_weights(module: str, values: Tensor, *, per_group: bool) -> list[nn.Parameter]:
    """From [G, out, in]: a parameter for each group, which share allocations, or one for all."""
    initial = list(values) if per_group else [values]
    if (init := current_model_init()) is None:
        return [nn.Parameter(weight) for weight in initial]
    if values.is_meta:
        raise NotImplementedError(f"{module}: under quantized_model_init, device must not be 'meta'")
    weights = [
        nn.Parameter(w) for w in QuantizedWeight.of(values, weight_format(init.recipe), per_group=per_group)
    ]
    if init.preserve_high_precision_init_val:
        for weight, unquantized in zip(weights, initial, strict=True):
            vars(weight)["_initial_values"] = unquantized.to("cpu", copy=True)
    return weights


def check_conversion(module: str, weight: Tensor, convert: Callable[[Tensor], Tensor]) -> None:
    """For `Module._apply`."""
    if isinstance(weight, QuantizedWeight) and not isinstance(convert(weight.detach()), QuantizedWeight):
        raise NotImplementedError(f"{module}: quantized weights can change their device, and nothing else")


def decode_saved(state: dict[str, Any], prefix: str, module: nn.Module) -> None:
    """Checkpoints hold the values of quantized weights."""
    for name, weight in module._parameters.items():
        if isinstance(weight, QuantizedWeight):
            state[prefix + name] = weight.dequantize()


def _reallocate(parts: list[Any]) -> None:
    for part, values in zip(parts, lendable(torch.stack([part.detach() for part in parts])), strict=True):
        part.data = values


def share_allocations(parts: list[Any]) -> None:
    """Makes the groups' parameters of one kind views of one allocation."""
    if len(parts) > 1 and isinstance(parts[0], QuantizedWeight):
        for name, whole in QuantizedWeight.join(parts)._buffers.items():
            for part, buffer in zip(parts, whole, strict=True):
                setattr(part, name, buffer)
    elif len(parts) > 1 and type(parts[0]) is nn.Parameter and joined_view(parts) is None:
        _reallocate(parts)


def leave_lent_memory(parts: list[Any], convert: Callable[[Tensor], Tensor]) -> None:
    """Loaded memory has no hidden owner, so it is left to any state dict before `share_memory` frees it."""
    if len(parts) < 2 or type(parts[0]) is not nn.Parameter or not parts[0].is_cpu or parts[0].is_shared():
        return
    storage, whole = parts[0].untyped_storage(), joined_view(parts)
    if whole is not None and whole.nbytes == storage.nbytes() and not is_lendable(storage):
        probe = convert(whole.new_empty(1))
        if probe.is_cpu and probe.is_shared():
            _reallocate(parts)
