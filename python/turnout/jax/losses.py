"""What keeps a router balanced: its two losses, and the update of its selection bias."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from turnout._rules.options import Score, check_given, check_total, count_sequences
from turnout.jax._library import (
    Arrays,
    Scalar,
    as_array,
    as_arrays,
    differentiable,
    gradient_specs,
    like,
    run,
    spec,
    split_scalar,
)
from turnout.jax._primitive import Spec
from turnout.jax._routing import as_rows, by_token


def _loss(operation: str, operands: Arrays, options: Mapping[str, Any], **counted: Spec) -> Array:
    """Either loss. The backward pass takes what the forward pass has `counted` as given."""

    def forward(operands: Arrays) -> Arrays:
        return run(operation, operands, {"loss": spec((), jnp.float32), **counted}, options)

    def backward(operands: Arrays, results: Arrays, grads: Arrays) -> Arrays:
        saved = operands | ({"counts": results["own_counts"]} if counted else {})
        return run(operation, saved | {"grad_loss": grads["loss"]}, gradient_specs(saved, "logits"), options)

    return differentiable(operands, forward, backward)["loss"]


def balance_loss(
    logits: Array,
    k: int,
    *,
    score: Score = "softmax",
    coeff: float = 1.0,
    counts: Array | None = None,
    total_tokens: Scalar | None = None,
    mask: Array | None = None,
    per_sequence: bool = False,
) -> Array:
    """The load-balancing loss of `logits` [..., E]: a float32 scalar, which is `coeff` if all is even.

    `counts` is [E] and `mask` bool [...]. `total_tokens` is an int or a traced scalar. With `per_sequence`
    the logits are [B, Q, E] and the counts [B, E]. docs/router.md has the formula.
    """
    operation = "balance_loss"
    rows = as_rows(operation, logits)
    sequences = count_sequences(logits.shape, per_sequence)
    check_given(operation, "coeff", coeff)
    check_total(operation, "total_tokens", total_tokens)
    options, total = split_scalar("total_tokens", total_tokens)
    options |= {"k": k, "score": score, "coeff": coeff, "num_sequences": sequences}
    operands = as_arrays(
        operation, logits=rows, counts=counts, mask=by_token(operation, "mask", mask, logits)
    )
    own_counts = spec((sequences, rows.shape[1]) if sequences else rows.shape[1:], jnp.int32)
    return _loss(
        operation, operands | total, options, **({"own_counts": own_counts} if counts is None else {})
    )


def z_loss(logits: Array, *, coeff: float = 1.0, mask: Array | None = None) -> Array:
    """`coeff` times the mean of `logsumexp(logits)**2`, from [..., E], as a float32 scalar.

    `mask`, bool [...], is true for the tokens that count. With none of them the loss is 0.
    """
    rows = as_rows("z_loss", logits)
    operands = as_arrays("z_loss", logits=rows, mask=by_token("z_loss", "mask", mask, logits))
    check_given("z_loss", "coeff", coeff)
    return _loss("z_loss", operands, {"coeff": coeff})


def update_bias(bias: Array, counts: Array, rate: float) -> Array:
    """`bias + rate * sign(mean(counts) - counts)`, for [E] or [layers, E]. No gradient flows back.

    Sum the counts over all shards first, and keep the bias in float32, or small steps are rounded away.
    """
    operands = {
        "bias": as_array("update_bias", "bias", bias),
        "counts": as_array("update_bias", "counts", counts),
    }
    check_given("update_bias", "rate", rate)
    return run("update_bias", operands, {"out": like(operands["bias"])}, {"rate": rate})["out"]
