"""Top-k routing."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout._rules.options import Score, literal
from turnout.torch._arguments import as_integer
from turnout.torch._operator import Library, Operator, allocator, choose_route, run, with_shape
from turnout.torch._routing import (
    as_rows,
    by_token,
    choice_gradients,
    constant,
    save_choice,
    slots_shape,
)


class Routing(NamedTuple):
    """The experts that each token goes to."""

    ids: Tensor
    """int32 [..., k], by falling key. -1 is a dropped slot."""
    weights: Tensor
    """float32 [..., k]."""
    counts: Tensor
    """int32 [E]: the slots that each expert got."""


def _call(
    library: Library,
    logits: Tensor,
    options: tuple[Any, ...],
    chosen_logits: Tensor | None,
) -> Routing:
    k, score, normalize, scale, bias, num_groups, group_topk, group_score_top, mask, given_ids = options
    allocate, sizes = allocator(library, logits), logits.shape
    shape = slots_shape(sizes, k)
    strides = shape[1], 1
    ids, weights = allocate(shape, strides, torch.int32), allocate(shape, strides, torch.float32)
    counts = allocate((sizes[1],), (1,), torch.int32)
    library.route(
        logits=logits,
        k=k,
        score=score,
        normalize=normalize,
        scale=scale or literal(scale),
        bias=bias,
        num_groups=num_groups,
        group_topk=group_topk,
        group_score_top=group_score_top,
        mask=mask,
        given_ids=given_ids,
        ids=ids,
        weights=weights,
        counts=counts,
        chosen_logits=chosen_logits,
    )
    return tuple.__new__(Routing, (ids, weights, counts))  # In half the time of its constructor.


@Operator
def _route(
    library: Library,
    logits: Tensor,
    k: int,
    score: str,
    normalize: bool,
    scale: float,
    bias: Tensor | None,
    num_groups: int | None,
    group_topk: int | None,
    group_score_top: int | None,
    mask: Tensor | None,
    given_ids: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    chosen_logits = logits.new_empty(slots_shape(logits.shape, k), dtype=torch.float32)
    options = k, score, normalize, scale, bias, num_groups, group_topk, group_score_top, mask, given_ids
    ids, weights, counts = _call(library, logits, options, chosen_logits)
    return weights, ids, counts, chosen_logits


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_choice(ctx, inputs, output[1], output[3], distinct=inputs[-1] is None)


_route.register_autograd(_save, lambda ctx, *grads: choice_gradients(ctx, grads[0], dense=False))


def route(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax_topk",
    normalize: bool = False,
    bias: Tensor | None = None,
    num_groups: int | None = None,
    group_topk: int | None = None,
    group_score_top: int | None = None,
    scale: float = 1.0,
    mask: Tensor | None = None,
    ids: Tensor | None = None,
) -> Routing:
    """Choose each token's k best experts and weigh them. Ties go to the lowest index, and NaN ranks last.

    Args:
        logits: [..., E] in bfloat16, float16 or float32, with E at most 4096.
        k: The choices per token, from 1 to E.
        score: "softmax_topk" (over the chosen k), "softmax" (over all E), "sigmoid" or "sqrtsoftplus".
        normalize: Divide the chosen scores by their sum.
        bias: [E], added to the scores (with "softmax_topk", to the logits) for the choice alone.
        num_groups: Split the experts into this many equal runs, and choose from the best of them.
        group_topk: The groups that are kept.
        group_score_top: A group's score is the sum of this many of its largest keys. The default is
            `max(1, k // group_topk)`.
        scale: Multiplies the weights.
        mask: bool [...], true for real tokens. The others get id -1 and weight 0.
        ids: int32 or int64 [..., k]. These experts are weighed and counted, and none is chosen. An id outside
            [0, E) comes back as -1, with weight 0.

    Returns:
        `Routing(ids, weights, counts)`. The weights have a gradient with respect to `logits`.
    """
    k = k if type(k) is int else as_integer("route", "k", k)
    flat = isinstance(logits, Tensor) and logits.dim() == 2
    rows = logits if flat else as_rows("route", logits)
    if mask is not None or ids is not None:
        mask, ids = by_token("route", "mask", mask, logits), by_token("route", "ids", ids, logits, k)
    bias = None if bias is None else constant(bias)
    options = k, score, normalize, scale, bias, num_groups, group_topk, group_score_top, mask, ids
    if choose_route("route", (rows, bias, mask, ids)) == "direct":  # Decoding has no time for the operator.
        routing = run(_call, (rows, options, None))
    else:
        weights, chosen, counts, _ = _route(rows, *options)
        routing = Routing(chosen, weights, counts)
    if flat:
        return routing
    shape = (*logits.shape[:-1], k)
    return Routing(routing.ids.view(shape), with_shape(routing.weights, shape), routing.counts)
