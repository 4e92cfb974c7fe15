"""What keeps a router balanced: its two losses, and the update of its selection bias."""

from typing import Any

import torch
from torch import Tensor

from turnout._rules.options import Score, check_given, count_sequences
from turnout.torch._arguments import check_tensor
from turnout.torch._operator import Library, Operator
from turnout.torch._routing import as_rows, by_token, constant, split_total


@Operator
def _balance_loss(
    library: Library,
    logits: Tensor,
    counts: Tensor | None,
    mask: Tensor | None,
    total_tensor: Tensor | None,
    total: int,
    k: int,
    score: str,
    coeff: float,
    sequences: int,
) -> tuple[Tensor, Tensor]:
    loss = logits.new_empty((), dtype=torch.float32)
    experts = logits.shape[1] if counts is None else 0
    own_counts = logits.new_empty((sequences, experts) if sequences else (experts,), dtype=torch.int32)
    library.balance_loss(
        logits=logits,
        k=k,
        score=score,
        coeff=coeff,
        num_sequences=sequences,
        mask=mask,
        counts=counts,
        total_tokens=total,
        total_tokens_tensor=total_tensor,
        loss=loss,
        own_counts=own_counts if counts is None else None,
    )
    return loss, own_counts


@Operator
def _balance_loss_backward(
    library: Library,
    grad_loss: Tensor,
    logits: Tensor,
    counts: Tensor,
    mask: Tensor | None,
    total_tensor: Tensor | None,
    total: int,
    k: int,
    score: str,
    coeff: float,
    sequences: int,
) -> Tensor:
    grad_logits = logits.new_empty(logits.shape)
    library.balance_loss(
        grad_loss=grad_loss,
        grad_logits=grad_logits,
        logits=logits,
        counts=counts,
        mask=mask,
        total_tokens_tensor=total_tensor,
        total_tokens=total,
        k=k,
        score=score,
        coeff=coeff,
        num_sequences=sequences,
    )
    return grad_logits


def _save_balance(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, counts, mask, total_tensor, *ctx.options = inputs
    ctx.save_for_backward(logits, output[1] if counts is None else counts, mask, total_tensor)
    ctx.set_materialize_grads(False)


def _balance_gradients(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    grad_logits = None if grad is None else _balance_loss_backward(grad, *ctx.saved_tensors, *ctx.options)
    return grad_logits, *[None] * 8


_balance_loss.register_autograd(_save_balance, _balance_gradients)


def balance_loss(
    logits: Tensor,
    k: int,
    *,
    score: Score = "softmax",
    coeff: float = 1.0,
    counts: Tensor | None = None,
    total_tokens: int | Tensor | None = None,
    mask: Tensor | None = None,
    per_sequence: bool = False,
) -> Tensor:
    """The load-balancing loss, `coeff * E / (k * N**2) * sum(counts[e] * p[t, e])`: `coeff` if all is even.

    p is a token's scores divided by their sum over all E. It is never stored.

    Args:
        logits: [..., E], or [B, Q, E] with `per_sequence`.
        k: The choices per token.
        score: As in `route`. Both kinds of softmax give the softmax over all E.
        coeff: Multiplies the loss.
        counts: [E], or [B, E] with `per_sequence`: the slots of each expert, which may span ranks. By default
            each real token's k largest logits are counted.
        total_tokens: N, as an int or an integer scalar on the device. By default the number of real tokens.
        mask: bool [...], true for real tokens. What the other rows hold does not matter.
        per_sequence: Give each sequence its own counts and N, and average over B.

    Returns:
        A float32 scalar, with a gradient with respect to `logits`.
    """
    check_given("balance_loss", "coeff", coeff)
    rows = as_rows("balance_loss", logits)
    sequences = count_sequences(logits.shape, per_sequence)
    total, total_tensor = split_total("balance_loss", "total_tokens", total_tokens)
    mask = by_token("balance_loss", "mask", mask, logits)
    return _balance_loss(rows, constant(counts), mask, total_tensor, total, k, score, coeff, sequences)[0]


@Operator
def _z_loss(library: Library, logits: Tensor, mask: Tensor | None, coeff: float) -> Tensor:
    loss = logits.new_empty((), dtype=torch.float32)
    library.z_loss(logits=logits, coeff=coeff, mask=mask, loss=loss)
    return loss


@Operator
def _z_loss_backward(
    library: Library, grad: Tensor, logits: Tensor, mask: Tensor | None, coeff: float
) -> Tensor:
    grad_logits = logits.new_empty(logits.shape)
    library.z_loss(logits=logits, coeff=coeff, mask=mask, grad_loss=grad, grad_logits=grad_logits)
    return grad_logits


def _save_z(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, mask, ctx.coeff = inputs
    ctx.save_for_backward(logits, mask)


def _z_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    logits, mask = ctx.saved_tensors
    return _z_loss_backward(grad, logits, mask, ctx.coeff), None, None


_z_loss.register_autograd(_save_z, _z_gradients)


def z_loss(logits: Tensor, *, coeff: float = 1.0, mask: Tensor | None = None) -> Tensor:
    """`coeff` times the mean over real tokens of `logsumexp(logits)**2`, which keeps logits small.

    Args:
        logits: [..., E].
        coeff: Multiplies the loss.
        mask: bool [...], true for real tokens. With none of them the loss is 0.

    Returns:
        A float32 scalar, with a gradient with respect to `logits`.
    """
    check_given("z_loss", "coeff", coeff)
    return _z_loss(as_rows("z_loss", logits), by_token("z_loss", "mask", mask, logits), coeff)


@Operator
def _update_bias(library: Library, bias: Tensor, counts: Tensor, rate: float) -> Tensor:
    out = bias.new_empty(bias.shape, dtype=torch.float32)
    library.update_bias(bias=bias, counts=counts, rate=rate, out=out)
    return out


def update_bias(bias: Tensor, counts: Tensor, rate: float) -> Tensor:
    """The next selection bias of loss-free balancing: `bias + rate * sign(mean(counts) - counts)`.

    Args:
        bias: [E] or [layers, E], which is left as it is.
        counts: Of the same shape: each expert's slots since the last update, summed over all ranks.
        rate: The step, typically 1e-3.

    Returns:
        A float32 tensor, whatever the type of `bias`, since 16 bits would round small steps away.
    """
    check_tensor("update_bias", "bias", bias)
    check_given("update_bias", "rate", rate)
    with torch.no_grad():
        return _update_bias(bias, counts, rate)
