"""What keeps a router balanced: its two losses, and the update of its selection bias."""

from collections.abc import Mapping
from dataclasses import replace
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
    run,
    spec,
    split_scalar,
)
from turnout.jax._partitioning import Block
from turnout.jax._primitive import Call, Spec
from turnout.jax._routing import as_logits, by_token, flat
from turnout.jax._tokens import Tokens


def _real_tokens(operands: Arrays) -> Array:
    own = jnp.count_nonzero(operands["mask"]) if "mask" in operands else len(operands["logits"])
    return jnp.asarray(own, jnp.int32)


class _Mean(Tokens):
    """A loss that is a mean over tokens, to which a block adds in proportion to its real ones."""

    def compute(self, call: Call, operands: Arrays, block: Block) -> Arrays:
        if block.count == 1:
            return super().compute(call, operands, block)
        own = _real_tokens(operands)
        return self.share(call, operands, block, (own / jnp.maximum(block.total(own), 1)).astype(jnp.float32))

    def share(self, call: Call, operands: Arrays, block: Block, fraction: Array | float) -> Arrays:
        if "grad_loss" in operands:
            return super().compute(call, operands | {"grad_loss": operands["grad_loss"] * fraction}, block)
        found = super().compute(call, operands, block)
        return found | {"loss": found["loss"] * fraction}


class _BalanceOfSequences(_Mean):
    """Each sequence stays whole, as if it were one token."""

    def compute(self, call: Call, operands: Arrays, block: Block) -> Arrays:
        logits, wanted = operands["logits"], dict(call.results)
        rows = (
            operands
            | {"logits": flat(logits)}
            | ({"mask": operands["mask"].ravel()} if "mask" in operands else {})
        )
        if "grad_logits" in wanted:
            wanted["grad_logits"] = spec(rows["logits"].shape, logits.dtype)
        call = replace(
            call, results=tuple(wanted.items()), options=(*call.options, ("num_sequences", len(logits)))
        )
        return self.share(call, rows, block, 1 / block.count)


class _Balance(Tokens):
    """The blocks' losses add up, once each has the counts and the number of tokens of them all."""

    def compute(self, call: Call, operands: Arrays, block: Block) -> Arrays:
        if block.count == 1:
            return super().compute(call, operands, block)
        counted = {}
        if "counts" not in operands:
            counted = super().compute(call, operands, block)
            operands = operands | {"counts": block.total(counted["own_counts"])}
            call = replace(call, results=tuple(r for r in call.results if r[0] != "own_counts"))
        if "total_tokens_tensor" not in operands and "total_tokens" not in dict(call.options):
            operands = operands | {"total_tokens_tensor": block.total(_real_tokens(operands))}
        return counted | super().compute(call, operands, block)


def _loss(
    operation: str, tokens: Tokens, operands: Arrays, options: Mapping[str, Any], **counted: Spec
) -> Array:
    """Either loss. The backward pass takes what the forward pass has `counted` as given."""

    def forward(operands: Arrays) -> Arrays:
        return tokens.run(operation, operands, {"loss": spec((), jnp.float32), **counted}, options)

    def backward(operands: Arrays, results: Arrays, grads: Arrays) -> Arrays:
        saved = (
            operands | ({"counts": results["own_counts"]} if counted else {}) | {"grad_loss": grads["loss"]}
        )
        return tokens.run(operation, saved, gradient_specs(saved, "logits"), options)

    return differentiable(operands, forward, backward, aligned=tokens.align)["loss"]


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
    logits = as_logits(operation, logits)
    sequences = count_sequences(logits.shape, per_sequence)
    check_given(operation, "coeff", coeff)
    check_total(operation, "total_tokens", total_tokens)
    options, total = split_scalar("total_tokens", total_tokens)
    options |= {"k": k, "score": score, "coeff": coeff}
    operands = as_arrays(
        operation, logits=logits, counts=counts, mask=by_token(operation, "mask", mask, logits)
    )
    tokens: Tokens = _Balance(logits.ndim - 1)
    own_counts = spec((sequences, logits.shape[-1]) if sequences else logits.shape[-1:], jnp.int32)
    if sequences:
        tokens = _BalanceOfSequences(1, tokens.fields | {"counts", "own_counts"})
        if counts is not None and operands["counts"].shape != own_counts.shape:
            raise ValueError(
                f"{operation}: counts must have shape {list(own_counts.shape)}, got {list(counts.shape)}"
            )
    return _loss(
        operation, tokens, operands | total, options, **({"own_counts": own_counts} if counts is None else {})
    )


def z_loss(logits: Array, *, coeff: float = 1.0, mask: Array | None = None) -> Array:
    """`coeff` times the mean of `logsumexp(logits)**2`, from [..., E], as a float32 scalar.

    `mask`, bool [...], is true for the tokens that count. With none of them the loss is 0.
    """
    logits = as_logits("z_loss", logits)
    operands = as_arrays("z_loss", logits=logits, mask=by_token("z_loss", "mask", mask, logits))
    check_given("z_loss", "coeff", coeff)
    return _loss("z_loss", _Mean(logits.ndim - 1), operands, {"coeff": coeff})


def update_bias(bias: Array, counts: Array, rate: float) -> Array:
    """`bias + rate * sign(mean(counts) - counts)`, for [E] or [layers, E]. No gradient flows back.

    Sum the counts over all shards first. The result is float32 even for a 16-bit bias, whose type would
    round small steps away.
    """
    operands = {
        "bias": as_array("update_bias", "bias", bias),
        "counts": as_array("update_bias", "counts", counts),
    }
    check_given("update_bias", "rate", rate)
    out = spec(operands["bias"].shape, jnp.promote_types(operands["bias"].dtype, jnp.float32))
    return run("update_bias", operands, {"out": out}, {"rate": rate})["out"]
