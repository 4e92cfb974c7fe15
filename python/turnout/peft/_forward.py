"""Has PEFT's `ParamWrapper` pass its factors to the experts, where it would add their product to a weight.

The factors travel as a keyword of the call, through any further wrappers and the module's hooks.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor

from turnout.hf._forward import Lora
from turnout.hf._weights import traits_of
from turnout.peft import _packed, _private

_KEYWORDS = {"gate_up_proj": "lora_up", "up_proj": "lora_up", "down_proj": "lora_down"}


def _factors(wrapper: Any, adapter: str, is_transposed: bool) -> tuple[Tensor, Tensor]:
    """Views [experts, in, rank] and [experts, rank, out] of PEFT's parameters."""
    a = wrapper.lora_A[adapter].weight.unflatten(0, (wrapper.num_experts, -1))
    b = wrapper.lora_B[adapter].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    # PEFT does not know that Llama 4's weights are transposed, so there its B comes first.
    return (b, a) if getattr(wrapper, _private.IS_OUT_IN) == is_transposed else (a.mT, b.mT)


def _lora(wrapper: Any, adapters: Sequence[str], is_transposed: bool) -> Lora:
    """The sum of several adapters is one whose rank is the sum of theirs."""
    terms = [(*_factors(wrapper, name, is_transposed), wrapper.scaling[name]) for name in adapters]
    if len(terms) == 1 and not isinstance(terms[0][2], Tensor):  # Hot swapping makes tensors of the scales.
        return terms[0]
    return torch.cat([a * scale for a, _, scale in terms], 2), torch.cat([b for _, b, _ in terms], 1), 1.0


def _forward(original: Callable[..., Any], wrapper: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    module, keyword = wrapper.get_base_layer(), _KEYWORDS.get(wrapper.parameter_name)
    traits = traits_of(module)
    # Llama 4's experts are given their routing only if they are to run on turnout.
    is_ours = bool(args) if traits and traits.weight_inputs else _packed.runs_on_turnout(module)
    adapters = [name for name in wrapper.active_adapters if name in wrapper.lora_A]
    is_active = adapters and not (wrapper.disable_adapters or wrapper.merged)
    if not (keyword and is_ours and is_active) or kwargs.get("adapter_names") is not None:
        return original(wrapper, x, *args, **kwargs)
    # Only the experts interface is known to pass the keyword on, and a subclass may drop it.
    if traits and not hasattr(type(module).forward, "__wrapped__"):
        if _packed.is_packed(module, wrapper.parameter_name):
            raise NotImplementedError(
                f"turnout.peft: {type(module).__name__} overrides forward, so its packed "
                f"{wrapper.parameter_name} cannot be adapted"
            )
        return original(wrapper, x, *args, **kwargs)
    if isinstance(next(module.parameters()), DTensor) and not isinstance(module, FSDPModule):
        raise NotImplementedError(
            f"turnout.peft: PEFT cannot adapt {wrapper.parameter_name} under expert or tensor parallelism. "
            "Use DDP or FSDP2"
        )
    kwargs.pop("adapter_names", None)
    kwargs[keyword] = _lora(wrapper, adapters, (traits or module).is_transposed)
    return wrapper.base_layer(x, *args, **kwargs)


def register() -> None:
    _private.wrap("forward", _forward)
