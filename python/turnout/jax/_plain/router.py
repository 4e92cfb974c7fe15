"""The router and its losses."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from turnout.jax._plain.fields import Fields, Results, only, scalar

_EPSILON = 1e-20
_EXCLUDED = -(2**31)


def _scores(logits: Array, score: str) -> Array:
    if score == "sigmoid":
        return jax.nn.sigmoid(logits)
    if score == "sqrtsoftplus":  # Far below zero it is exp(x / 2), whose slope stays finite.
        low = logits < -30
        return jnp.where(
            low, jnp.exp(jnp.minimum(logits, -30) / 2), jnp.sqrt(jax.nn.softplus(jnp.maximum(logits, -30)))
        )
    return jax.nn.softmax(logits)


def _ordered(keys: Array) -> Array:
    """Integers that rise with the keys. The two zeros are equal, and NaN is below all but `_EXCLUDED`."""
    bits = jax.lax.bitcast_convert_type(keys, jnp.int32)
    return jnp.where(jnp.isnan(keys), _EXCLUDED + 1, jnp.where(bits < 0, _EXCLUDED - bits, bits))


def _best(ranks: Array, k: int) -> Array:
    return jax.lax.top_k(ranks, k)[1]


def _choose(fields: Fields, logits: Array) -> Array:
    k, groups, kept = fields["k"], fields.get("num_groups"), fields.get("group_topk")
    top = (
        (fields.get("group_score_top") or max(1, k // fields["group_topk"]))
        if groups and groups != kept
        else 0
    )
    # Every score rises with its logit, so only a sum can change the order.
    are_scores = fields["score"] != "softmax_topk" and ("bias" in fields or top > 1)
    keys = _scores(logits, fields["score"]) if are_scores else logits
    keys = keys + fields["bias"].astype(jnp.float32) if "bias" in fields else keys
    if not top:
        return _best(_ordered(keys), k)
    size = keys.shape[1] // fields["num_groups"]
    by_group = jnp.where(jnp.isnan(keys), -jnp.inf, keys).reshape(len(keys), groups, size)
    best = _best(_ordered(jax.lax.top_k(by_group, top)[0].sum(-1)), fields["group_topk"])
    allowed = (best[:, :, None] == jnp.arange(keys.shape[1]) // size).any(1)
    return _best(jnp.where(allowed, _ordered(keys), _EXCLUDED), k)


def _counts(ids: Array, experts: int) -> Array:
    """From [..., slots] to [..., experts]."""
    return (ids[..., None] == jnp.arange(experts)).sum(-2, dtype=jnp.int32)


def _weights(fields: Fields, ids: Array, chosen: Array, logits: Array | None) -> Array:
    """`logits` are needed only for a softmax over all experts that is not normalized."""
    live, score, scale = ids >= 0, fields["score"], fields.get("scale", 1.0)
    chosen = jnp.where(live, chosen, 0)
    if score == "softmax" and not fields.get("normalize") and logits is not None:
        scores = jnp.exp(chosen - jax.nn.logsumexp(only(logits, live.any(1)), 1, keepdims=True))
    elif score in ("softmax", "softmax_topk"):
        scores = jax.nn.softmax(jnp.where(live, chosen, jnp.finfo(jnp.float32).min))
    else:
        scores = jnp.where(live, _scores(chosen, score), 0)
        if fields.get("normalize"):  # Dividing by the total twice keeps the gradient in range.
            total = jax.lax.stop_gradient(scores.sum(1, keepdims=True) + _EPSILON)
            scores = scores / total
            scores = scores / (scores.sum(1, keepdims=True) + _EPSILON / total)
    return jnp.where(live, scale * scores, 0)


def _dense(ids: Array, values: Array, experts: int) -> Array:
    """From [T, k] to [T, E]."""
    return jnp.where(ids[..., None] == jnp.arange(experts), values[..., None], 0).sum(1)


def route(fields: Fields, wanted: Fields) -> Results:
    logits = fields["logits"].astype(jnp.float32)
    experts = logits.shape[1]
    ids = fields["given_ids"] if "given_ids" in fields else _choose(fields, logits)
    real = fields["mask"].astype(bool)[:, None] if "mask" in fields else True
    ids = jnp.where(real & (ids >= 0) & (ids < experts), ids, -1)
    chosen = jnp.where(ids >= 0, jnp.take_along_axis(logits, ids, 1), 0)
    weights = _weights(fields, ids, chosen, logits)
    marked = _counts(ids, experts) > 0
    return {
        "ids": ids,
        "weights": weights,
        "chosen_logits": chosen,
        "counts": _counts(ids.ravel(), experts),
        "dense_weights": _dense(ids, weights, experts),
        "map": marked,
        "bitmap": jnp.packbits(marked, 1, bitorder="little"),
    }


def route_backward(fields: Fields, wanted: Fields) -> Results:
    ids, logits = fields["ids"], fields["logits"].astype(jnp.float32) if "logits" in fields else None
    grad = fields.get("grad_weights")
    if grad is None:
        grad = jnp.take_along_axis(fields["grad_dense_weights"], ids, 1)
    _, pull_back = jax.vjp(lambda *inputs: _weights(fields, ids, *inputs), fields["chosen_logits"], logits)
    grad_chosen, grad_all = pull_back(grad.astype(jnp.float32))
    dense = _dense(ids, grad_chosen, wanted["grad_logits"].shape[1])
    return {"grad_logits": dense if grad_all is None else dense + grad_all}


def _real(fields: Fields) -> Array:
    return jnp.broadcast_to(fields.get("mask", True), len(fields["logits"])).astype(bool)


def _loss(fields: Fields, of_logits: Callable[[Array], Array]) -> Results:
    """`of_logits` sees zeros in the rows of the tokens that are not real."""
    function = jax.value_and_grad(lambda logits: fields["coeff"] * of_logits(only(logits, _real(fields))))
    loss, grad = function(fields["logits"].astype(jnp.float32))
    return {"loss": loss, "grad_logits": grad * fields.get("grad_loss", 1)}


def balance_loss(fields: Fields, wanted: Fields) -> Results:
    (tokens, experts), k, sequences = fields["logits"].shape, fields["k"], fields.get("num_sequences") or 1
    real = _real(fields).reshape(sequences, tokens // sequences, 1)
    ids = _best(_ordered(fields["logits"].astype(jnp.float32)), k).reshape(*real.shape[:2], k)
    own = _counts(jnp.where(real, ids, -1).reshape(sequences, real.shape[1] * k), experts)
    counts = fields.get("counts", own).reshape(own.shape).astype(jnp.float32)
    is_given = "total_tokens" in fields or "total_tokens_tensor" in fields
    total = jnp.maximum(scalar(fields, "total_tokens") if is_given else real.sum(1), 1).astype(jnp.float32)

    def loss(logits: Array) -> Array:
        scores = _scores(logits, fields["score"])
        shares = (scores / (scores.sum(1, keepdims=True) + _EPSILON)).reshape(*real.shape[:2], experts)
        return experts / k * (jnp.where(real, shares, 0).sum(1) * counts / total**2).sum(1).mean()  # type: ignore[no-any-return]

    return _loss(fields, loss) | (
        {"own_counts": own.reshape(wanted["own_counts"].shape)} if "own_counts" in wanted else {}
    )


def z_loss(fields: Fields, wanted: Fields) -> Results:
    real = _real(fields)
    return _loss(
        fields, lambda x: jnp.where(real, jax.nn.logsumexp(x, 1) ** 2, 0).sum() / jnp.maximum(real.sum(), 1)
    )


def update_bias(fields: Fields, wanted: Fields) -> Results:
    counts = fields["counts"]
    experts = counts.shape[-1]
    if jnp.issubdtype(
        counts.dtype, jnp.integer
    ):  # The mean as a whole part and a remainder, which are exact.
        wholes, rests = (part.sum(-1, keepdims=True) for part in jnp.divmod(counts, experts))
        below = wholes + rests // experts - counts
        direction = jnp.where(below == 0, rests % experts > 0, jnp.sign(below))
    else:
        counts = counts.astype(jnp.float32)
        direction = jnp.sign(counts.sum(-1, keepdims=True) - experts * counts)
    return {"out": fields["bias"].astype(jnp.float32) + fields["rate"] * direction}
