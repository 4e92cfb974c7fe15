"""Every private name of transformers that turnout uses. Each is looked up when it is used."""

import pkgutil
from typing import Any

NAMES = {
    "quantizers": "transformers.quantizers.auto:AUTO_QUANTIZER_MAPPING",
    "should_convert_module": "transformers.quantizers.quantizers_utils:should_convert_module",
}
IMPLEMENTATION = "_experts_implementation"  # Of a configuration.
GATE, POST_NORM = "_apply_gate", "_apply_post_expert_norm"  # Methods of an experts module.


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    return pkgutil.resolve_name(NAMES[name])
