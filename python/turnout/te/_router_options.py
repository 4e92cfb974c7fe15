"""TransformerEngine's router options as those of the C API, for every framework."""

import enum
from typing import NamedTuple

_SCORE_FUNCTIONS = ("softmax", "sigmoid", "sqrtsoftplus")
_MAP_FORMS: dict[str | int, str] = {"bytemap": "map", 0: "map", "bitmap_u8": "bitmap", 1: "bitmap"}


class RoutingMapFormat(enum.IntEnum):
    """A bool for each expert, or a bit."""

    BYTEMAP = 0
    BITMAP_U8 = 1


class Choice(NamedTuple):
    score: str
    normalize: bool
    num_groups: int | None
    group_topk: int | None


def check_score_function(operation: str, name: str) -> None:
    if name not in _SCORE_FUNCTIONS:
        raise ValueError(f"{operation}: score_function must be one of {_SCORE_FUNCTIONS}, got {name!r}")


def map_form(operation: str, routing_map_format: str | int) -> str:
    """The C API's name of the output: "map" or "bitmap"."""
    key = getattr(routing_map_format, "value", routing_map_format)  # TransformerEngine's own enum too.
    if key not in _MAP_FORMS:
        raise ValueError(
            f"{operation}: routing_map_format must be 'bytemap' (0) or 'bitmap_u8' (1), got {key!r}"
        )
    return _MAP_FORMS[key]


def read_choice(
    operation: str,
    score_function: str,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    has_bias: bool,
) -> Choice:
    softmax = score_function == "softmax"
    if softmax and has_bias:
        raise ValueError(f"{operation}: expert_bias needs 'sigmoid' or 'sqrtsoftplus', got 'softmax'")
    score = "softmax_topk" if softmax and not use_pre_softmax else score_function
    if group_topk is None or group_topk <= 0:
        num_groups = group_topk = None
    return Choice(score, not softmax and topk > 1, num_groups, group_topk)
