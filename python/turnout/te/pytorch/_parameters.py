"""What modules share whose weights `quantized_model_init` may have quantized."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from turnout.te.pytorch._quantized_weight import QuantizedWeight, weight_format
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
