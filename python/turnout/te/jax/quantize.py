"""What selects a precision in `transformer_engine.jax.quantize`: a set of quantizers, here one recipe."""

import dataclasses
import enum
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from turnout.jax._operands import as_key
from turnout.te._unsupported import require
from turnout.te.common.recipe import Recipe, checked

__all__ = ["QuantizerFactory", "QuantizerSet", "ScalingMode", "noop_quantizer_set"]


class ScalingMode(enum.Enum):
    """The first three are supported. NVFP4 is chosen by its recipe, which uses both of its modes."""

    NO_SCALING = enum.auto()
    CURRENT_TENSOR_SCALING = enum.auto()
    MXFP8_1D_SCALING = enum.auto()
    DELAYED_TENSOR_SCALING = enum.auto()
    NVFP4_1D_SCALING = enum.auto()
    NVFP4_2D_SCALING = enum.auto()


_RECIPE_OF_MODE = {"NO_SCALING": None, "CURRENT_TENSOR_SCALING": "fp8", "MXFP8_1D_SCALING": "mxfp8"}
# Of the forward pass's operands, and of gradients.
_ELEMENT_TYPES = {
    None: (None, None),
    "mxfp8": ("float8_e4m3fn", "float8_e4m3fn"),
    "nvfp4": ("float4_e2m1fn", "float4_e2m1fn"),
    "fp8": ("float8_e4m3fn", "float8_e5m2"),
    "fp8_block": ("float8_e4m3fn", "float8_e4m3fn"),
}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class QuantizerSet:
    """How a product quantizes its input, its kernel and its gradient. A pytree, whose only leaf is `key`."""

    recipe: str | None = dataclasses.field(default=None, metadata={"static": True})
    n_groups: int | None = dataclasses.field(default=None, metadata={"static": True})
    key: Array | None = None


noop_quantizer_set = QuantizerSet()


def _choose_recipe(scaling_mode: ScalingMode | None, fp8_recipe: Recipe | None) -> str | None:
    if fp8_recipe is not None:
        require("create_set with fp8_recipe", "scaling_mode", scaling_mode, None)
        recipe = checked("create_set", "fp8_recipe", fp8_recipe)
        if recipe._options:
            raise NotImplementedError(f"create_set: fp8_recipe must have its default options, got {recipe}")
        return recipe.name
    mode = "NO_SCALING" if scaling_mode is None else getattr(scaling_mode, "name", scaling_mode)
    require("create_set", "scaling_mode", mode, *_RECIPE_OF_MODE)
    return _RECIPE_OF_MODE[str(mode)]


class QuantizerFactory:
    """Makes the `quantizer_set` of `grouped_dense` and `grouped_gemm`."""

    @staticmethod
    def create_set(
        n_quantizer_sets: int = 1,
        scaling_mode: ScalingMode | None = None,
        fwd_dtype: DTypeLike | None = None,
        bwd_dtype: DTypeLike | None = None,
        is_2x2x: bool | None = None,
        n_groups: int | None = None,
        checkpoint_name: str | None = None,
        fp8_recipe: Recipe | None = None,
        *,
        key: Array | None = None,
        **kwargs: Any,
    ) -> QuantizerSet | tuple[QuantizerSet, ...]:
        """One set, or a tuple of several, from either `scaling_mode` or `fp8_recipe`.

        The two types, if given, must be the recipe's own. `key` is the PRNG key by which NVFP4 rounds
        gradients; several sets each get a split of it. `is_2x2x` has no effect: each product quantizes an
        operand along the axis that it needs.
        """
        if kwargs:
            raise NotImplementedError(f"create_set: turnout does not support {', '.join(kwargs)}")
        require("create_set", "checkpoint_name", checkpoint_name, None)
        recipe = _choose_recipe(scaling_mode, fp8_recipe)
        given = {"fwd_dtype": fwd_dtype, "bwd_dtype": bwd_dtype}
        for (name, dtype), own in zip(given.items(), _ELEMENT_TYPES[recipe], strict=True):
            if dtype is not None:
                require(f"create_set for the {recipe} recipe", name, jnp.dtype(dtype).name, own)
        if n_quantizer_sets == 1:
            return QuantizerSet(recipe, n_groups, key)
        keys = (
            [None] * n_quantizer_sets
            if key is None
            else jax.random.split(as_key("create_set", key), n_quantizer_sets)
        )
        return tuple(QuantizerSet(recipe, n_groups, each) for each in keys)


def as_quantizer_set(operation: str, given: Any, groups: int) -> QuantizerSet:
    """TransformerEngine's own set does only if it holds no quantizer."""
    if isinstance(given, QuantizerSet):
        if given.n_groups not in (None, groups):
            raise ValueError(f"{operation}: quantizer_set must be for {groups} groups, got {given.n_groups}")
        return given
    if given is None or all(getattr(given, name, True) is None for name in ("x", "kernel", "dgrad")):
        return noop_quantizer_set
    raise NotImplementedError(
        f"{operation}: quantizer_set must come from turnout.te.jax's QuantizerFactory, got {given!r}"
    )
