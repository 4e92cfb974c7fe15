"""The rules for options and shapes that every framework's functions share."""

import math
import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any, Literal

from turnout._quant.formats import RECIPES, VARIANTS

Score = Literal["softmax_topk", "softmax", "sigmoid", "sqrtsoftplus"]
Mode = Literal["ring", "all_to_all"]
FLOAT_NAMES = ("bfloat16", "float16", "float32")


def environment_flag(variable: str) -> bool:
    """As the library reads its own: on unless it is absent, empty or 0."""
    return os.environ.get(variable, "0") not in ("", "0")


def check_float_name(operation: str, name: str, dtype: str) -> None:
    if dtype not in FLOAT_NAMES:
        raise TypeError(f"{operation}: {name} must be bfloat16, float16 or float32, got {dtype}")


def literal(scale: float) -> float:
    """The C API reads +0 as its default of 1."""
    return scale if scale != 0 else -0.0


def check_given(operation: str, name: str, number: float | None) -> None:
    """The library takes None for a field that was left out, which is zero."""
    if number is None:
        raise TypeError(f"{operation}: {name} must be a number, got None")


def check_total(operation: str, name: str, total: object) -> None:
    """A loss's number of tokens, where the C API reads 0 as none."""
    if isinstance(total, Integral) and int(total) <= 0:
        raise ValueError(f"{operation}: {name} must be positive, got {total}")


def count_sequences(logits: Sequence[int], per_sequence: bool) -> int:
    """The balance loss's `num_sequences`, from the shape of its logits."""
    if per_sequence and len(logits) != 3:
        raise ValueError(f"balance_loss: per_sequence needs logits of shape [B, Q, E], got {list(logits)}")
    return logits[0] if per_sequence else 0


def check_recipe(operation: str, recipe: str | None) -> None:
    if recipe is not None and (not isinstance(recipe, str) or recipe not in (*RECIPES, *VARIANTS)):
        choices = ", ".join(map(repr, (*RECIPES, *VARIANTS)))
        raise ValueError(f"{operation}: recipe must be None or one of {choices}, got {recipe!r}")


def recipe_fields(operation: str, recipe: str) -> dict[str, Any]:
    """A recipe's name as the library's fields."""
    check_recipe(operation, recipe)
    if recipe in VARIANTS:
        return {"recipe": VARIANTS[recipe][0], "recipe_options": int(VARIANTS[recipe][1])}
    return {"recipe": recipe}


def check_token_shapes(operation: str, x: Sequence[int], ids: Sequence[int], weights: Sequence[int]) -> None:
    if len(x) < 2 or ids[:-1] != x[:-1] or weights != ids:
        raise ValueError(
            f"{operation}: x must be [..., d] and ids and weights [..., k], with the same leading axes, "
            f"got {list(x)}, {list(ids)} and {list(weights)}"
        )


def check_parallel_options(operation: str, mode: str, capacity_factor: float | None) -> None:
    """Refuse an unknown mode, or a factor that is not a positive number."""
    if mode not in ("ring", "all_to_all"):
        raise ValueError(f"{operation}: mode must be 'ring' or 'all_to_all', got {mode!r}")
    if capacity_factor is not None and not 0 < capacity_factor < math.inf:
        raise ValueError(f"{operation}: capacity_factor must be positive and finite, got {capacity_factor}")


def shard_capacity(capacity_factor: float | None, slots: int) -> int | None:
    """The rows of a shard whose own tokens have this many slots."""
    return None if capacity_factor is None else math.ceil(capacity_factor * slots)


def sender_capacity(capacity: int, shards: int, slots: int) -> int:
    """The rows that each shard may send to each other in "all_to_all" mode."""
    return min((capacity + shards - 1) // shards, slots)


def check_plan_tokens(operation: str, name: str, shape: Sequence[int], tokens: Sequence[int]) -> None:
    if len(shape) == 0 or shape[:-1] != tokens:
        raise ValueError(
            f"turnout_{operation}: {name} must have one row for each of the plan's {list(tokens)} tokens, "
            f"got shape {list(shape)}"
        )


def check_plan_rows(shape: Sequence[int], rows: int) -> None:
    if len(shape) != 2 or shape[0] != rows:
        raise ValueError(f"turnout_combine: rows must have shape [{rows}, any], got {list(shape)}")


def signed_seed(seed: int) -> int:
    """A seed of up to 64 bits as the signed integer that the bindings take."""
    return seed - 2**64 if 2**63 <= seed < 2**64 else seed


def blame_split_quantize(error: Exception) -> None:
    """One C function serves `quantize` and `split_quantize`, and gives its own name in an error."""
    error.args = (str(error).replace("turnout_quantize:", "split_quantize:", 1),)
