"""The functions of `transformer_engine.pytorch.router`. Ties go to the lowest index, and NaN ranks last."""

import torch
from torch import Tensor

from turnout._rules.options import check_given
from turnout.te._router_options import RoutingMapFormat, check_score_function, map_form, read_choice
from turnout.te.pytorch._quantiles import add_to_histogram, check_quantile_balancing
from turnout.te.pytorch._router_ops import dense_balance_loss, route_dense, router_probabilities
from turnout.torch._routing import as_rows, by_token, constant, split_total

__all__ = [
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]


def _like_tokens(rows: Tensor, logits: Tensor) -> Tensor:
    return rows if logits.dim() == 2 else rows.view(*logits.shape[:-1], rows.shape[1])


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: str | int = "bytemap",
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Route logits [..., E], and return `(probs, routing_map)`.

    `probs` has the shape and type of the logits, and is zero for experts that were not chosen. The map is
    bool [..., E], or with "bitmap_u8" uint8 [..., ceil(E / 8)]. If `topk_indices` is given (int16, int32 or
    int64 [..., topk]), it is filled by falling key and returned in the map's place.

    Quantile balancing takes all three `qb_` arguments. For every expert, each token then adds 1 to the bin of
    `qb_histogram`, int32 [E, bins], that holds the bias at which the expert's key would equal the token's
    best unchosen key. The bins divide `qb_bin_bounds`, float32 [2], evenly, and the outer two also take what
    lies beyond.
    """
    operation = "fused_topk_with_score_function"
    rows = as_rows(operation, logits)
    check_score_function(operation, score_function)
    form = map_form(operation, routing_map_format)
    if topk_indices is not None:
        by_token(operation, "topk_indices", topk_indices, logits, topk)
        if topk_indices.dtype not in (torch.int16, torch.int32, torch.int64):
            raise TypeError(
                f"{operation}: topk_indices must be int16, int32 or int64, got {topk_indices.dtype}"
            )
        if topk_indices.device != logits.device:
            raise ValueError(
                f"{operation}: topk_indices must be on {logits.device}, got {topk_indices.device}"
            )
        if form == "bitmap":
            raise ValueError(f"{operation}: topk_indices takes the place of the map, got 'bitmap_u8' as well")
        form = ""

    score, normalize, num_groups, group_topk = read_choice(
        operation, score_function, topk, use_pre_softmax, num_groups, group_topk, expert_bias is not None
    )
    if qb_histogram is not None or qb_bin_bounds is not None or qb_histogram_mode is not None:
        if score != "sigmoid" or expert_bias is None or group_topk is not None or topk >= rows.shape[1]:
            raise ValueError(
                f"{operation}: quantile balancing needs 'sigmoid', an expert_bias, no groups and topk below "
                f"{rows.shape[1]}, got {score_function!r}, {'no' if expert_bias is None else 'a'} bias, "
                f"group_topk={group_topk} and topk={topk}"
            )
        check_quantile_balancing(operation, rows, qb_histogram, qb_bin_bounds, qb_histogram_mode)
    scale = 1.0 if scaling_factor is None else scaling_factor
    probs, routing_map, ids, _ = route_dense(
        rows, topk, score, normalize, scale, constant(expert_bias), num_groups, group_topk, form
    )
    if qb_histogram is not None and qb_bin_bounds is not None and expert_bias is not None:
        add_to_histogram(qb_histogram, qb_bin_bounds, rows, expert_bias, ids)
    choice = (
        _like_tokens(routing_map, logits)
        if topk_indices is None
        else topk_indices.copy_(_like_tokens(ids, logits))
    )
    return _like_tokens(probs, logits), choice


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor, topk: int, score_function: str, routing_map_format: str | int = "bytemap"
) -> tuple[Tensor, Tensor]:
    """From logits [..., E], `(routing_map, scores)`: the map of the `topk` largest, and float32 scores
    [..., E] that add up to 1 for each token."""
    operation = "fused_compute_score_for_moe_aux_loss"
    check_score_function(operation, score_function)
    form = map_form(operation, routing_map_format)
    scores, routing_map = router_probabilities(as_rows(operation, logits), topk, score_function, form)
    return _like_tokens(routing_map, logits), _like_tokens(scores, logits)


def fused_moe_aux_loss(
    probs: Tensor,
    tokens_per_expert: Tensor,
    total_num_tokens: int | Tensor,
    num_experts: int,
    topk: int,
    coeff: float,
    deterministic: bool = False,
) -> Tensor:
    """The load-balancing loss, a scalar of the type of `probs`.

    `probs` is [R, C] and `tokens_per_expert` is [C], with C a multiple of `num_experts`. `total_num_tokens`
    is an int or an integer scalar on the device. The sum has a fixed order whatever `deterministic` says.
    """
    check_given("fused_moe_aux_loss", "coeff", coeff)
    total, total_tensor = split_total("fused_moe_aux_loss", "total_num_tokens", total_num_tokens)
    return dense_balance_loss(
        probs, tokens_per_expert.detach(), total_tensor, total, num_experts, topk, coeff
    )
