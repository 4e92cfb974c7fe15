"""Top-k routing."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from turnout._rules.options import Score
from turnout.jax._library import as_arrays, known, spec
from turnout.jax._routing import as_logits, by_token, choose


class Routing(NamedTuple):
    """The experts that each token goes to."""

    ids: Array
    """int32 [..., k], by falling key. -1 is a dropped slot."""
    weights: Array
    """float32 [..., k]."""
    counts: Array
    """int32 [E]: the slots that each expert got."""


def route(
    logits: Array,
    k: int,
    *,
    score: Score = "softmax_topk",
    normalize: bool = False,
    bias: Array | None = None,
    num_groups: int | None = None,
    group_topk: int | None = None,
    group_score_top: int | None = None,
    scale: float = 1.0,
    mask: Array | None = None,
    ids: Array | None = None,
) -> Routing:
    """Choose and weigh each token's k best experts, from `logits` [..., E]. The weights are differentiable.

    `bias` is [E], `mask` bool [...] and `ids` [..., k]. The other options are static. docs/router.md
    describes them all. Ties go to the lowest index, and NaN ranks last.
    """
    logits, k = as_logits("route", logits), known("route", "k", k)
    operands = as_arrays(
        "route",
        logits=logits,
        bias=bias,
        mask=by_token("route", "mask", mask, logits),
        given_ids=by_token("route", "ids", ids, logits, k),
    )
    groups = {"num_groups": num_groups, "group_topk": group_topk, "group_score_top": group_score_top}
    counts = {"counts": spec(logits.shape[-1:], jnp.int32)}
    chosen = choose(operands, k, counts, score=score, normalize=normalize, scale=scale, **groups)
    return Routing(chosen["ids"], chosen["weights"], chosen["counts"])
