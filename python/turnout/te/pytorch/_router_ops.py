"""The router's operators with dense [T, E] results."""

from typing import Any

import torch
from torch import Tensor

from turnout._rules.options import literal
from turnout.torch._operator import Library, Operator
from turnout.torch._routing import choice_gradients, save_choice, slots_shape


def _new_map(logits: Tensor, form: str) -> Tensor:
    """`form` is the C API's name of the output, "map" or "bitmap", or else "" for an empty placeholder."""
    tokens, experts = logits.shape
    if form == "map":
        return logits.new_empty((tokens, experts), dtype=torch.bool)
    return logits.new_empty((tokens, (experts + 7) // 8 if form else 0), dtype=torch.uint8)


@Operator
def route_dense(
    library: Library,
    logits: Tensor,
    k: int,
    score: str,
    normalize: bool,
    scale: float,
    bias: Tensor | None,
    num_groups: int | None,
    group_topk: int | None,
    form: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    weights = logits.new_empty(logits.shape)
    routing_map = _new_map(logits, form)
    ids = logits.new_empty(slots_shape(logits.shape, k), dtype=torch.int32)
    chosen_logits = torch.empty_like(ids, dtype=torch.float32)
    library.route(
        dense_weights=weights,
        ids=ids,
        chosen_logits=chosen_logits,
        **({form: routing_map} if form else {}),
        logits=logits,
        k=k,
        score=score,
        normalize=normalize,
        scale=literal(scale),
        bias=bias,
        num_groups=num_groups,
        group_topk=group_topk,
    )
    return weights, routing_map, ids, chosen_logits


def _save_dense(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_choice(ctx, inputs, output[2], output[3], distinct=True)


route_dense.register_autograd(_save_dense, lambda ctx, *grads: choice_gradients(ctx, grads[0], dense=True))


@Operator
def router_probabilities(
    library: Library, logits: Tensor, k: int, score: str, form: str
) -> tuple[Tensor, Tensor]:
    probabilities = logits.new_empty(logits.shape, dtype=torch.float32)
    routing_map = _new_map(logits, form)
    library.router_probabilities(
        logits=logits, k=k, score=score, probabilities=probabilities, **{form: routing_map}
    )
    return probabilities, routing_map


@Operator
def _router_probabilities_backward(library: Library, grad: Tensor, logits: Tensor, score: str) -> Tensor:
    grad_logits = logits.new_empty(logits.shape)
    library.router_probabilities_backward(
        logits=logits, score=score, grad_probabilities=grad, grad_logits=grad_logits
    )
    return grad_logits


def _save_probabilities(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.score = inputs[2]
    ctx.set_materialize_grads(False)


def _probabilities_gradients(ctx: Any, grad: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
    (logits,) = ctx.saved_tensors
    return None if grad is None else _router_probabilities_backward(grad, logits, ctx.score), None, None, None


router_probabilities.register_autograd(_save_probabilities, _probabilities_gradients)


@Operator
def dense_balance_loss(
    library: Library,
    probabilities: Tensor,
    counts: Tensor,
    total_tensor: Tensor | None,
    total: int,
    experts: int,
    k: int,
    coeff: float,
) -> Tensor:
    loss = probabilities.new_empty(())
    library.dense_balance_loss(
        probabilities=probabilities,
        counts=counts,
        num_experts=experts,
        k=k,
        coeff=coeff,
        total_tokens=total,
        total_tokens_tensor=total_tensor,
        loss=loss,
    )
    return loss


@Operator
def _dense_balance_loss_backward(
    library: Library,
    grad_loss: Tensor,
    rows: int,
    counts: Tensor,
    total_tensor: Tensor | None,
    total: int,
    experts: int,
    k: int,
    coeff: float,
) -> Tensor:
    grad = grad_loss.new_empty((rows, counts.shape[0]))
    library.dense_balance_loss(
        grad_loss=grad_loss,
        grad_probabilities=grad,
        counts=counts,
        total_tokens_tensor=total_tensor,
        total_tokens=total,
        num_experts=experts,
        k=k,
        coeff=coeff,
    )
    return grad


def _save_loss(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    probabilities, counts, total_tensor, *ctx.options = inputs
    ctx.rows = probabilities.shape[0]
    ctx.save_for_backward(counts, total_tensor)


def _loss_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _dense_balance_loss_backward(grad, ctx.rows, *ctx.saved_tensors, *ctx.options), *[None] * 6


dense_balance_loss.register_autograd(_save_loss, _loss_gradients)
