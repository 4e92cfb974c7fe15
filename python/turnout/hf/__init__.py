"""Importing this module registers `experts_implementation="turnout"` with transformers.

    import turnout.hf
    model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="turnout")

The model and its checkpoints stay as they are, and its weights are read in place. "turnout_mxfp8" runs the
experts by that recipe, and there is such a name for each. "turnout_packed" keeps a quantized checkpoint's
experts packed, and so frozen. `TurnoutConfig` packs those of an unquantized one.
"""

import functools

from transformers.integrations.moe import ExpertsInterface

from turnout._quant.formats import RECIPES
from turnout.hf import _llama4, _loading, _mxfp4, _private
from turnout.hf._config import TurnoutConfig
from turnout.hf._forward import experts_forward
from turnout.hf._weights import IMPLEMENTATION

__all__ = ["TurnoutConfig"]


def _register() -> None:
    recipes = {"turnout": None, IMPLEMENTATION: None} | {f"turnout_{recipe}": recipe for recipe in RECIPES}
    for name, recipe in recipes.items():
        for functions in (ExpertsInterface, _private.fp8_functions):
            functions.register(name, functools.partial(experts_forward, recipe=recipe))
    for part in (_llama4, _loading, _mxfp4):
        part.register()


_register()
