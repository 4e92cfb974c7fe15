"""The formats and the recipes. `src/quant` has the library's tables of both."""

import enum
from typing import Any, NamedTuple

# What shares a scale: None is the whole matrix.
Block = tuple[int, int | None] | None
ROW: Block = (1, None)


class Format(NamedTuple):
    bits: int
    blocks: tuple[Block, ...]  # The default first.
    scale_bytes: int = 1
    has_amax: bool = False
    transposes: bool = True  # Whether the column-wise codes are stored as the transpose of the values.
    may_have_zero_points: bool = False


_MXFP8 = Format(8, ((1, 32),), transposes=False)
_FP8 = Format(8, (None, (1, 128), (128, 128), ROW), scale_bytes=4)
FORMATS = {
    "mxfp8": _MXFP8,
    "mxfp8_e5m2": _MXFP8,
    "mxfp4": Format(4, ((1, 32),)),
    "nvfp4": Format(4, ((1, 16), (16, 16)), has_amax=True),
    "fp8": _FP8,
    "fp8_e5m2": _FP8,
    "int4": Format(4, ((1, 32), (1, 64), (1, 128)), scale_bytes=2, may_have_zero_points=True),
}


def is_for_weights(format: str, block: Block) -> bool:
    """Whether such a tensor has neither a column-wise copy nor splits."""
    return format == "int4" or block == ROW


class RecipeOption(enum.IntFlag):
    """The C API's `recipe_options`: departures from a recipe's defaults."""

    E5M2_GRADIENTS = 1
    E4M3_GRADIENTS = 2
    NO_STOCHASTIC_ROUNDING = 4
    NO_HADAMARD = 8
    LINE_WEIGHTS = 16
    OTHER_SCALES = 32


# Each recipe's options of `quantize` for a weight.
RECIPES: dict[str, dict[str, Any]] = {
    "mxfp8": {"format": "mxfp8"},
    "nvfp4": {"format": "nvfp4", "block": (16, 16)},
    "fp8": {"format": "fp8"},
    "fp8_block": {"format": "fp8", "block": (128, 128), "pow2": True},
}
# The same for the weights that an option changes, by the recipe's name and the option's.
WEIGHTS: dict[str, dict[str, Any]] = RECIPES | {
    "nvfp4 LINE_WEIGHTS": {"format": "nvfp4"},
    "fp8 OTHER_SCALES": {"format": "fp8", "pow2": True},
    "fp8_block OTHER_SCALES": {"format": "fp8", "block": (128, 128)},
}
# Recipes whose gradients have the other FP8 type.
VARIANTS = {
    "mxfp8_hybrid": ("mxfp8", RecipeOption.E5M2_GRADIENTS),
    "fp8_block_hybrid": ("fp8_block", RecipeOption.E5M2_GRADIENTS),
    "fp8_e4m3": ("fp8", RecipeOption.E4M3_GRADIENTS),
}
