"""Shows PEFT packed experts as the plain ones that they stand for, so that an adapter fits both."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from turnout.hf._mxfp4 import PackedExperts
from turnout.hf._quantizer import FrozenExpertsQuantizer
from turnout.hf._weights import IMPLEMENTATION, asks_for_turnout, is_fp8, traits_of, weight_of
from turnout.peft import _private


def runs_on_turnout(module: Any) -> bool:
    if hasattr(module, "frozen_weights"):
        return True
    return traits_of(module) is not None and hasattr(module, "config") and asks_for_turnout(module.config)


def is_packed(module: Any, name: str) -> bool:
    return name in getattr(module, "frozen_weights", ()) or (runs_on_turnout(module) and is_fp8(module, name))


def _stand_in(module: Any, name: str) -> Tensor:
    """Has the shape, type and device of the plain parameter, and takes the memory of one element."""
    traits = traits_of(module)
    w: Any = weight_of(module, name, traits) if traits else module.packed_weight(name)
    parts = w if isinstance(w, tuple) else (w,)
    count, inputs, outputs = parts[0].shape
    dtype = getattr(module.config, "dtype", None)
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype  # `save_pretrained` leaves its name.
    zero = torch.zeros((), dtype=dtype, device=next(module.parameters()).device)
    in_out = zero.expand(count, inputs, len(parts) * outputs)
    return in_out if (traits or module).is_transposed else in_out.mT


def _get_param(original: Callable[..., Any], wrapper: Any) -> Any:
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    return _stand_in(module, name) if is_packed(module, name) else original(wrapper)


def _under_plain_names(module: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in nn.Module.named_parameters(module, *args, **kwargs):
        yield name.removesuffix("_blocks"), parameter


def _inject(
    original: Callable[..., Any], tuner: Any, peft_config: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    """PEFT looks for its targets among the parameters' names, and GPT-OSS's packed ones have others.

    An adapter's keys depend on the order in which it finds them, which is that of the plain module too.
    """
    modules = [module for module in model.modules() if isinstance(module, PackedExperts)]
    for module in modules:
        vars(module)["named_parameters"] = partial(_under_plain_names, module)
    try:
        return original(tuner, peft_config, model, *args, **kwargs)
    finally:
        for module in modules:
            del vars(module)["named_parameters"]


def _adapts_packed(module: Any) -> bool:
    return _private.is_wrapper(module) and is_packed(module.get_base_layer(), module.parameter_name)


def _refusal(wrapper: Any) -> NotImplementedError:
    return NotImplementedError(
        f"turnout.peft: an adapter cannot be merged into {wrapper.parameter_name} while that is quantized. "
        f"Load the model with experts_implementation={IMPLEMENTATION!r}, and merge the whole model"
    )


def _before_merging(original: Callable[..., Any], tuner: Any) -> None:
    """Quantizing the sum again would round most of what the adapter has learned away."""
    original(tuner)
    model = tuner.model
    if (wrapper := next(filter(_adapts_packed, model.modules()), None)) is None:
        return
    if not isinstance(getattr(model, "hf_quantizer", None), FrozenExpertsQuantizer):
        raise _refusal(wrapper)
    warnings.warn(f"turnout.peft: merging dequantizes the experts to {model.dtype}", stacklevel=2)
    weights = [
        f"{path}.{name}"
        for path, module in model.named_modules()
        for name in getattr(module, "frozen_weights", ())
    ]
    model.dequantize()
    for weight in weights:
        model.get_parameter(weight).requires_grad_(False)


def _merge(original: Callable[..., Any], wrapper: Any, *args: Any, **kwargs: Any) -> None:
    if _adapts_packed(wrapper):
        raise _refusal(wrapper)
    original(wrapper, *args, **kwargs)


def register() -> None:
    _private.wrap("get_param", _get_param)
    _private.wrap("inject_parameters", _inject)
    _private.wrap("before_merging", _before_merging)
    _private.wrap("merge", _merge)
