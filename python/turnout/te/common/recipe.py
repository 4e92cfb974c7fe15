"""The recipes of `transformer_engine.common.recipe`."""

import dataclasses
import enum
from dataclasses import dataclass
from typing import Any, ClassVar

from turnout._quant.formats import RecipeOption
from turnout.te._unsupported import require

__all__ = [
    "DelayedScaling",
    "Float8BlockScaling",
    "Float8CurrentScaling",
    "Format",
    "MXFP8BlockScaling",
    "NVFP4BlockScaling",
    "Recipe",
]


class Format(enum.Enum):
    """The type of the elements. HYBRID is E4M3 in the forward pass and E5M2 for gradients."""

    E2M1 = enum.auto()
    E4M3 = enum.auto()
    E5M2 = enum.auto()
    HYBRID = enum.auto()

    def __repr__(self) -> str:
        return str(self)


@dataclass(frozen=True)
class Recipe:
    """How the operands of a product's three passes are quantized."""

    name: ClassVar[str]
    """The `recipe=` of turnout's own functions."""
    _alternatives: ClassVar[dict[str, tuple[Any, RecipeOption]]] = {}
    """The fields that take a value beside their default: that value, and what it changes in the products."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            other = self._alternatives.get(field.name, ())[:1]
            require(type(self).__name__, field.name, getattr(self, field.name), field.default, *other)

    @property
    def _options(self) -> int:
        """The C API's `recipe_options`."""
        return sum(
            int(flag) for name, (value, flag) in self._alternatives.items() if getattr(self, name) == value
        )

    def mxfp8(self) -> bool:
        return self.name == "mxfp8"

    def nvfp4(self) -> bool:
        return self.name == "nvfp4"

    def float8_current_scaling(self) -> bool:
        return self.name == "fp8"

    def float8_per_tensor_scaling(self) -> bool:
        return self.name == "fp8"

    def float8_block_scaling(self) -> bool:
        return self.name == "fp8_block"

    def delayed(self) -> bool:
        return False

    def custom(self) -> bool:
        return False


@dataclass(frozen=True)
class MXFP8BlockScaling(Recipe):
    """E4M3 with a power of two for each 32 elements."""

    name = "mxfp8"
    _alternatives: ClassVar = {"fp8_format": (Format.HYBRID, RecipeOption.E5M2_GRADIENTS)}
    margin: int = 0
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None
    enable_2d_quantization: bool = False


@dataclass(frozen=True)
class NVFP4BlockScaling(Recipe):
    """E2M1, with 16x16 blocks for weights, the Hadamard transform, and gradients rounded at random."""

    name = "nvfp4"
    _alternatives: ClassVar = {
        "disable_rht": (True, RecipeOption.NO_HADAMARD),
        "disable_stochastic_rounding": (True, RecipeOption.NO_STOCHASTIC_ROUNDING),
        "disable_2d_quantization": (True, RecipeOption.LINE_WEIGHTS),
    }
    disable_rht: bool = False
    disable_stochastic_rounding: bool = False
    disable_2d_quantization: bool = False
    row_scaled_activation: bool = False
    nvfp4_4over6: str = "none"
    nvfp4_4over6_e4m3_use_256: str = "all"
    nvfp4_4over6_err_mode: str = "MAE"
    fp4_format: Format = Format.E2M1
    fp8_format: Format = Format.E4M3
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclass(frozen=True)
class Float8CurrentScaling(Recipe):
    """FP8 with one scale for each group's matrix."""

    name = "fp8"
    _alternatives: ClassVar = {
        "use_power_2_scales": (True, RecipeOption.OTHER_SCALES),
        "fp8_format": (Format.E4M3, RecipeOption.E4M3_GRADIENTS),
    }
    use_power_2_scales: bool = False
    fp8_format: Format = Format.HYBRID
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


@dataclass(frozen=True)
class Float8BlockScaling(Recipe):
    """E4M3 with a power of two for each 1x128 block, or 128x128 in a weight."""

    name = "fp8_block"
    _alternatives: ClassVar = {
        "use_f32_scales": (True, RecipeOption.OTHER_SCALES),
        "fp8_format": (Format.HYBRID, RecipeOption.E5M2_GRADIENTS),
    }
    use_f32_scales: bool = False
    fp8_format: Format = Format.E4M3
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1
    fp8_dpa: bool = False
    fp8_mha: bool = False
    backward_override: str | None = None


class DelayedScaling(Recipe):
    """Refused: turnout keeps no history of amaxes."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("turnout does not support DelayedScaling: use Float8CurrentScaling")


def checked(operation: str, name: str, recipe: object) -> Recipe:
    """`recipe`, or for None the default, which is MXFP8."""
    if recipe is None:
        return _DEFAULT
    if not isinstance(recipe, Recipe):
        kind = f"{type(recipe).__module__}.{type(recipe).__name__}"
        raise TypeError(f"{operation}: {name} must be one of turnout.te.common.recipe, got a {kind}")
    return recipe


_DEFAULT = MXFP8BlockScaling()
