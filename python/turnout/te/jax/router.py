"""The functions of `transformer_engine.jax.router`. Ties go to the lowest index, and NaN ranks last."""

import jax.numpy as jnp
from jax import Array

from turnout.jax._library import Arrays, as_array, as_arrays, differentiable, gradient_specs, like, spec
from turnout.jax._primitive import Spec
from turnout.jax._routing import as_logits, choose
from turnout.jax._tokens import Tokens
from turnout.te._router_options import check_score_function, map_form, read_choice

__all__ = ["fused_moe_aux_loss", "fused_topk_with_score_function"]


def _map_spec(logits: Array, form: str) -> dict[str, Spec]:
    *tokens, experts = logits.shape
    return {
        form: spec(logits.shape, bool) if form == "map" else spec((*tokens, (experts + 7) // 8), jnp.uint8)
    }


def _probabilities(logits: Array, k: int, score: str, form: str) -> Arrays:
    tokens = Tokens(logits.ndim - 1)

    def forward(operands: Arrays) -> Arrays:
        results = {"probabilities": spec(logits.shape, jnp.float32)} | _map_spec(logits, form)
        return tokens.run("router_probabilities", operands, results, {"k": k, "score": score})

    def backward(operands: Arrays, _: Arrays, grads: Arrays) -> Arrays:
        saved, wanted = (
            operands | {"grad_probabilities": grads["probabilities"]},
            gradient_specs(operands, "logits"),
        )
        return tokens.run("router_probabilities_backward", saved, wanted, {"score": score})

    return differentiable({"logits": logits}, forward, backward, aligned=tokens.align)


def fused_topk_with_score_function(
    logits: Array,
    topk: int,
    use_pre_softmax: bool = False,
    num_groups: int = -1,
    group_topk: int = -1,
    scaling_factor: float = 1.0,
    score_function: str = "softmax",
    expert_bias: Array | None = None,
    compute_aux_scores: bool = False,
    routing_map_format: str | int = "bytemap",
) -> tuple[Array, Array]:
    """`(probs, routing_map)` from logits [..., E].

    `probs` has the logits' shape and type, and is zero for experts that were not chosen. The map is bool
    [..., E], or with "bitmap_u8" uint8 [..., ceil(E / 8)]. With `compute_aux_scores`, the first result is
    float32 and adds up to 1 over all E, and the map marks the `topk` largest logits.
    """
    operation = "fused_topk_with_score_function"
    logits = as_logits(operation, logits)
    score = (
        getattr(score_function, "name", "").lower() or score_function
    )  # It may be TransformerEngine's enum.
    check_score_function(operation, score)
    form = map_form(operation, routing_map_format)
    if compute_aux_scores:
        results = _probabilities(logits, topk, score, form)
        return results["probabilities"], results[form]
    choice = read_choice(
        operation, score, topk, use_pre_softmax, num_groups, group_topk, expert_bias is not None
    )
    operands = as_arrays(operation, logits=logits, bias=expert_bias)
    dense = {"dense_weights": like(logits)} | _map_spec(logits, form)
    results = choose(operands, topk, dense, scale=scaling_factor, **choice._asdict())
    return results["dense_weights"], results[form]


def fused_moe_aux_loss(probs: Array, tokens_per_expert: Array, topk: int, coeff: float) -> Array:
    """The load-balancing loss of `probs` [T, E] and `tokens_per_expert` [E], a scalar of the same type."""
    operation = "fused_moe_aux_loss"
    probs = as_array(operation, "probs", probs)
    if probs.ndim != 2:
        raise ValueError(f"{operation}: probs must have shape [T, E], got {list(probs.shape)}")
    options = {"num_experts": probs.shape[1], "k": topk, "coeff": coeff, "total_tokens": max(len(probs), 1)}
    tokens = Tokens(1)

    def forward(operands: Arrays) -> Arrays:
        return tokens.run("dense_balance_loss", operands, {"loss": spec((), probs.dtype)}, options)

    def backward(operands: Arrays, _: Arrays, grads: Arrays) -> Arrays:
        saved = {"counts": operands["counts"], "grad_loss": grads["loss"]}
        return tokens.run("dense_balance_loss", saved, gradient_specs(operands, "probabilities"), options)

    counts = as_array(operation, "tokens_per_expert", tokens_per_expert)
    return differentiable(
        {"probabilities": probs, "counts": counts}, forward, backward, aligned=tokens.align
    )["loss"]
