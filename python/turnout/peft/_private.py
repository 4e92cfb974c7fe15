"""Every private name of PEFT that turnout uses. Each is looked up when it is used."""

import pkgutil
from collections.abc import Callable
from typing import Any

from turnout.hf._private import wrap_attribute

_WRAPPER, _TUNER = "peft.tuners.lora.layer:ParamWrapper", "peft.tuners.tuners_utils:BaseTuner"
WRAPPED = {
    "forward": (_WRAPPER, "forward"),
    "get_param": (_WRAPPER, "get_param"),
    "merge": (_WRAPPER, "merge"),
    "inject_parameters": (_TUNER, "_inject_parameters"),
    "before_merging": (_TUNER, "_check_merge_allowed"),
}
# Of a `ParamWrapper`: it takes its parameter for [experts, out, in], and not for [experts, in, out].
IS_OUT_IN = "_did_swap_in_out_features"


def wrap(name: str, wrapper: Callable[..., Any]) -> None:
    """PEFT's own extension point must be asked for in each `LoraConfig`, and is not saved with it."""
    wrap_attribute(*WRAPPED[name], wrapper)


def is_wrapper(module: Any) -> bool:
    return isinstance(module, pkgutil.resolve_name(_WRAPPER))
