"""Keeps the old names of private modules whose classes are named in users' pickles."""

import functools
import importlib
import sys
import types

# The old module, and where its classes are now.
_MOVED = {
    "turnout._quantized_layout": ("turnout._quant.layout", ("Layout",)),
    "turnout._hf_mxfp4": ("turnout.hf._mxfp4", ("PackedExperts", "PackedQuantizer")),
}


def _find(module: str, classes: tuple[str, ...], name: str) -> object:
    if name not in classes:  # Tools probe every loaded module, which must not import a framework.
        raise AttributeError(name)
    return getattr(importlib.import_module(module), name)


def register() -> None:
    for old, (module, classes) in _MOVED.items():
        sys.modules[old] = types.ModuleType(old)
        vars(sys.modules[old])["__getattr__"] = functools.partial(_find, module, classes)
