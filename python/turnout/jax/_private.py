"""Every name outside JAX's stable API that turnout uses. Each is looked up when first used."""

import pkgutil
from typing import Any

NAMES = {
    "ShapedArray": "jax.core:ShapedArray",
    "Tracer": "jax.core:Tracer",
    "VectorSubcoreMesh": "jax.experimental.pallas.tpu_sc:VectorSubcoreMesh",
    "Zero": "jax.interpreters.ad:Zero",
    "batching_rules": "jax.interpreters.batching:primitive_batchers",
    "custom_partitioning": "jax.experimental.custom_partitioning:custom_partitioning",
    "dce_rules": "jax.interpreters.partial_eval:dce_rules",
    "is_undefined_primal": "jax.interpreters.ad:is_undefined_primal",
    "jvp_rules": "jax.interpreters.ad:primitive_jvps",
    "lower_fun": "jax.interpreters.mlir:lower_fun",
    "pallas": "jax.experimental.pallas",
    "pallas_tpu": "jax.experimental.pallas.tpu",
    "primitives_that_need_devices": "jax._src.dispatch:prim_requires_devices_during_lowering",
    "register_lowering": "jax.interpreters.mlir:register_lowering",
    "sparse_core_info": "jax.experimental.pallas.tpu_sc:get_sparse_core_info",
    "transpose_rules": "jax.interpreters.ad:primitive_transposes",
}


def __getattr__(name: str) -> Any:
    if name not in NAMES:
        raise AttributeError(name)
    found = globals()[name] = pkgutil.resolve_name(NAMES[name])
    return found


def partitions_automatically(lowering: Any) -> bool:
    """Whether the program that is being lowered has automatic axes, real devices, and is no export."""
    module = lowering.module_context
    axes = module.axis_context
    has_mesh = getattr(axes, "abstract_mesh", None) is not None and axes.device_assignment is not None
    if not has_mesh or module.lowering_parameters.for_export:
        return False
    return any(axes.abstract_mesh.shape[name] > 1 for name in axes.abstract_mesh.auto_axes)
