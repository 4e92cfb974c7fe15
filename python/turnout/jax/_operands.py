"""Quantized operands and recipes as fields of the C API."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from turnout._rules.options import check_recipe
from turnout.jax._library import Arrays, as_array
from turnout.jax.quantized import GroupedQuantized, Quantized

Weight = Array | Quantized


def as_weight(operation: str, name: str, w: object) -> Weight:
    return w if isinstance(w, Quantized) else as_array(operation, name, w)


def quantized_fields(
    operation: str, name: str, value: Quantized | GroupedQuantized
) -> tuple[Arrays, dict[str, Any]]:
    """The operands and options that take the place of the array `name`. No gradient reaches them."""
    value._check_single(operation, name)
    if value.row is None:
        raise ValueError(f"{operation}: {name} must have a row-wise copy, got {value!r}")
    operands, options = value._fields(f"quantized_{name}", "row")
    if isinstance(value, Quantized):
        options[f"quantized_{name}_transposed"] = value.transposed
    return jax.lax.stop_gradient(operands), options


def weight_fields(operation: str, name: str, w: Weight, transpose_w: bool) -> tuple[Arrays, dict[str, Any]]:
    if not isinstance(w, Quantized):
        return {name: w}, {}
    if w.batch_dim != 0 or len(w._layout.shape) != 3:
        raise ValueError(f"{operation}: a quantized {name} must have 3 axes and batch_dim=0, got {w!r}")
    return quantized_fields(operation, name, w.mT if transpose_w else w)


def output_width(w: Weight, transpose_w: bool) -> int:
    """The library refuses a weight that has no such axis."""
    return w.shape[1 if transpose_w else 2] if len(w.shape) == 3 else 0


def precision_options(operation: str, precision: jax.lax.PrecisionLike, dtype: Any) -> dict[str, bool]:
    """The option that lets float32 products use TF32, if `precision` or JAX's setting asks for no more."""
    asked: Any = jax.default_matmul_precision.value if precision is None else precision
    if asked is None or dtype != jnp.float32:
        return {}
    allowed = all(
        _allows_tf32(operation, each) for each in (asked if type(asked) in (tuple, list) else [asked])
    )
    return {"allow_tf32": True} if allowed else {}


def _allows_tf32(operation: str, precision: Any) -> bool:
    presets = jax.lax.DotAlgorithmPreset
    if isinstance(precision, str) and precision in presets.__members__:
        precision = presets[precision]
    if isinstance(precision, presets):
        return precision.name in ("DEFAULT", "TF32_TF32_F32", "BF16_BF16_F32", "F16_F16_F32")
    if isinstance(precision, jax.lax.DotAlgorithm):
        return False
    try:
        return jax.lax.Precision(precision) != jax.lax.Precision.HIGHEST
    except ValueError:
        raise ValueError(
            f"{operation}: precision must be one that jax.lax.dot takes, got {precision!r}"
        ) from None


def as_key(operation: str, key: object) -> Array:
    key = as_array(operation, "key", key)
    if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) and key.ndim == 0:
        return key
    if key.dtype == jnp.uint32 and key.ndim == 1:
        typed: Array = jax.random.wrap_key_data(key)
        return typed
    raise TypeError(f"{operation}: key must be one PRNG key, got {key.dtype} {list(key.shape)}")


def seed_operands(operation: str, recipe: str | None, key: Array | None) -> Arrays:
    """Checks both arguments."""
    check_recipe(operation, recipe)
    if key is None:
        return {}
    if recipe != "nvfp4":
        raise ValueError(f"{operation}: key applies to recipe='nvfp4' alone, got recipe={recipe!r}")
    return {"seed_tensor": jax.random.bits(as_key(operation, key), (), jnp.uint32)}


def check_seeded(operation: str, recipe: str | None, operands: Arrays) -> None:
    """For the backward pass. With a fixed seed, every step would round its gradients the same way."""
    if recipe == "nvfp4" and "seed_tensor" not in operands:
        raise ValueError(f"{operation}: the gradient under recipe='nvfp4' needs a key, got None")
