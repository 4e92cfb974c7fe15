"""Every name outside JAX's stable API that turnout uses. Each is looked up when first used."""

import pkgutil
from typing import Any

NAMES = {
    "ShapedArray": "jax.core:ShapedArray",
    "Tracer": "jax.core:Tracer",
    "Zero": "jax.interpreters.ad:Zero",
    "batching_rules": "jax.interpreters.batching:primitive_batchers",
    "dce_rules": "jax.interpreters.partial_eval:dce_rules",
    "is_undefined_primal": "jax.interpreters.ad:is_undefined_primal",
    "jvp_rules": "jax.interpreters.ad:primitive_jvps",
    "lower_fun": "jax.interpreters.mlir:lower_fun",
    "register_lowering": "jax.interpreters.mlir:register_lowering",
    "transpose_rules": "jax.interpreters.ad:primitive_transposes",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    return found
