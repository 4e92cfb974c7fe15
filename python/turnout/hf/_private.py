"""Every private name of transformers that turnout uses. Each is looked up when it is used."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

NAMES = {
    "quantizers": "transformers.quantizers.auto:AUTO_QUANTIZER_MAPPING",
    "should_convert_module": "transformers.quantizers.quantizers_utils:should_convert_module",
    "fp8_functions": "transformers.integrations.finegrained_fp8:ALL_FP8_EXPERTS_FUNCTIONS",
    "rename_source_key": "transformers.core_model_loading:rename_source_key",
    "WeightConverter": "transformers.core_model_loading:WeightConverter",
}
_LLAMA4 = "transformers.models.llama4.modeling_llama4:Llama4"
# The functions that `wrap` takes.
WRAPPED = {
    "choose_quantizer": ("transformers.modeling_utils", "get_hf_quantizer"),
    "load_state": ("transformers.modeling_utils", "convert_and_load_state_dict_in_model"),
    "llama4_block": (f"{_LLAMA4}TextMoe", "forward"),
    "llama4_experts": (f"{_LLAMA4}TextExperts", "forward"),
    "llama4_switch": (f"{_LLAMA4}PreTrainedModel", "set_experts_implementation"),
}
IMPLEMENTATION = "_experts_implementation"  # Of a configuration.
INITIALIZED = "_is_hf_initialized"  # Of a parameter: it is not to be given random values.
CONVERSIONS = "_weight_conversions"  # Of a model: what `save_pretrained` undoes.
GATE, POST_NORM = "_apply_gate", "_apply_post_expert_norm"  # Methods of an experts module.


def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    wrap_attribute(*WRAPPED[name], wrapper)


@functools.cache
def wrap_attribute(path: str, attribute: str, wrapper: Callable[..., Any]) -> None:
    """Has a function call `wrapper(original, ...)` instead, where its host offers no extension point."""
    owner = pkgutil.resolve_name(path)
    original = getattr(owner, attribute)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, attribute, wrapped)


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return pkgutil.resolve_name(NAMES[name])
