"""What the routers with sparse and with dense outputs share: flat views and the gradient of the weights."""

from typing import Any

import torch
from torch import Tensor

from turnout._rules.options import check_total, literal
from turnout.torch._arguments import as_integer, check_tensor
from turnout.torch._operator import Library, Operator, split_scalar


def as_rows(operation: str, logits: Tensor) -> Tensor:
    """[..., E] as [T, E]."""
    check_tensor(operation, "logits", logits)
    if logits.dim() == 0:
        raise ValueError(f"{operation}: logits must have shape [..., E], got a scalar")
    return logits.flatten(0, -2) if logits.dim() > 1 else logits[None]


def by_token(operation: str, name: str, tensor: Tensor | None, logits: Tensor, *rest: int) -> Tensor | None:
    """A tensor of shape [..., *rest], where the logits are [..., E], as [T, *rest]."""
    if tensor is None:
        return None
    check_tensor(operation, name, tensor)
    wanted = (*logits.shape[:-1], *rest)
    if tensor.shape != wanted:
        raise ValueError(f"{operation}: {name} must have shape {list(wanted)}, got {list(tensor.shape)}")
    return tensor.flatten(0, logits.dim() - 2) if logits.dim() > 1 else tensor[None]


def constant(tensor: Tensor | None) -> Tensor | None:
    """An argument that gets no gradient."""
    return tensor.detach() if isinstance(tensor, Tensor) and tensor.requires_grad else tensor


def slots_shape(logits: torch.Size, k: int) -> tuple[int, int]:
    """[T, k], and for a k that the library is about to refuse, something that can be allocated."""
    tokens, experts = logits
    return tokens, k if 0 <= k <= experts else 0


def split_total(operation: str, name: str, total: int | Tensor | None) -> tuple[int, Tensor | None]:
    """A loss's number of tokens as the C API's pair of fields, where 0 stands for none."""
    if total is not None and not isinstance(total, Tensor):
        total = as_integer(operation, name, total)
    check_total(operation, name, total)
    return split_scalar(0 if total is None else total)


@Operator
def _route_backward(
    library: Library,
    grad: Tensor,
    dense: bool,
    ids: Tensor,
    chosen_logits: Tensor,
    logits: Tensor | None,
    experts: int,
    dtype: torch.dtype,
    score: str,
    normalize: bool,
    scale: float,
    distinct_ids: bool,
) -> Tensor:
    grad_logits = ids.new_empty((ids.shape[0], experts), dtype=dtype)
    library.route_backward(
        score=score,
        normalize=normalize,
        scale=literal(scale),
        distinct_ids=distinct_ids,
        ids=ids,
        chosen_logits=chosen_logits,
        logits=logits,
        grad_weights=None if dense else grad,
        grad_dense_weights=grad if dense else None,
        grad_logits=grad_logits,
    )
    return grad_logits


def save_choice(
    ctx: Any, inputs: tuple[Any, ...], ids: Tensor, chosen_logits: Tensor, distinct: bool
) -> None:
    """For an operator whose inputs start with logits, k, score, normalize and scale."""
    logits, _, score, normalize, scale = inputs[:5]
    ctx.save_for_backward(ids, chosen_logits, logits if score == "softmax" and not normalize else None)
    ctx.options = (logits.shape[1], logits.dtype, score, normalize, scale, distinct)
    ctx.other_inputs = len(inputs) - 1
    # chosen_logits stays differentiable: that is how a second derivative raises, instead of being zero.
    ctx.set_materialize_grads(False)


def choice_gradients(ctx: Any, grad: Tensor | None, dense: bool) -> tuple[Tensor | None, ...]:
    """The gradients of that operator's inputs."""
    grad_logits = None if grad is None else _route_backward(grad, dense, *ctx.saved_tensors, *ctx.options)
    return grad_logits, *[None] * ctx.other_inputs
