"""Sorting tokens by expert, and moving their rows there and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout._rules.options import check_plan_rows, check_plan_tokens
from turnout.torch._arguments import as_integer, check_tensor
from turnout.torch._operator import Library, Operator, split_scalar, with_shape


class Plan(NamedTuple):
    """Where each slot goes. Slot `t * k + j` is choice j of token t. All three tensors are int32."""

    order: Tensor
    """[T * k]: the slot of each row, by expert and then by slot, with the dropped slots last."""
    position: Tensor
    """[T, k]: the row of each slot, or -1 if it is dropped."""
    group_sizes: Tensor
    """[num_experts]: the rows of each local expert."""


@Operator
def _plan(
    library: Library, ids: Tensor, num_experts: int, offset: int, offset_tensor: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    order = ids.new_empty(ids.numel(), dtype=torch.int32)
    position = order.new_empty(ids.shape)
    group_sizes = order.new_empty(num_experts)
    library.plan(
        ids=ids,
        expert_offset=offset,
        expert_offset_tensor=offset_tensor,
        order=order,
        position=position,
        group_sizes=group_sizes,
    )
    return order, position, group_sizes


@Operator
def _dispatch(library: Library, x: Tensor, order: Tensor, position: Tensor) -> Tensor:
    out = x.new_empty((order.numel(), *x.shape[1:]))
    library.dispatch(x=x, order=order, position=position, out=out)
    return out


@Operator
def _combine(
    library: Library, rows: Tensor, order: Tensor, position: Tensor, weights: Tensor | None
) -> Tensor:
    out = rows.new_empty((position.shape[0], *rows.shape[1:]))
    library.combine(rows=rows, position=position, weights=weights, out=out)
    return out


@Operator
def _combine_backward(
    library: Library,
    grad_out: Tensor,
    rows: Tensor | None,
    order: Tensor,
    position: Tensor,
    weights: Tensor | None,
    for_rows: bool,
) -> tuple[Tensor, Tensor]:
    """The weights get a gradient if `rows` is given. One that is not wanted comes back empty."""
    grad_rows = grad_out.new_empty((order.numel() if for_rows else 0, grad_out.shape[1]))
    grad_weights = new_weight_gradient(grad_out, rows, weights)
    library.combine_backward(
        grad_out=grad_out,
        rows=rows,
        order=order,
        position=position,
        weights=weights,
        grad_rows=grad_rows if for_rows else None,
        grad_weights=None if rows is None else grad_weights,
    )
    return grad_rows, grad_weights


def new_weight_gradient(grad_out: Tensor, rows: Tensor | None, weights: Tensor | None) -> Tensor:
    """Room for the gradient of `weights` if the rows that it needs were kept, and else an empty tensor."""
    return grad_out.new_empty(0) if rows is None or weights is None else torch.empty_like(weights)


def _save_dispatch(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _dispatch_gradient(ctx: Any, grad_rows: Tensor) -> tuple[Tensor | None, ...]:
    order, position = ctx.saved_tensors
    return _combine(grad_rows, order, position, None), None, None


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, order, position, weights = inputs
    ctx.save_for_backward(
        rows if weights is not None and weights.requires_grad else None, order, position, weights
    )


def _combine_gradient(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    rows, order, position, weights = ctx.saved_tensors
    for_rows = ctx.needs_input_grad[0]
    grad_rows, grad_weights = _combine_backward(grad_out, rows, order, position, weights, for_rows)
    return grad_rows if for_rows else None, None, None, None if rows is None else grad_weights


_dispatch.register_autograd(_save_dispatch, _dispatch_gradient)
_combine.register_autograd(_save_combine, _combine_gradient)


def _check_plan(operation: str, plan: Plan) -> None:
    for name in ("order", "position"):
        if not hasattr(plan, name):
            raise TypeError(f"{operation}: plan must be a Plan, got {type(plan).__name__}")
        check_tensor(operation, f"plan.{name}", getattr(plan, name))


def _by_token(operation: str, name: str, tensor: Tensor, tokens: torch.Size) -> Tensor:
    """`tensor` [*tokens, n] as [T, n]."""
    check_tensor(operation, name, tensor)
    check_plan_tokens(operation, name, tensor.shape, tokens)
    return tensor if tensor.ndim == 2 else tensor.unsqueeze(0).flatten(0, -2)


def plan(ids: Tensor, num_experts: int, *, expert_offset: int | Tensor = 0) -> Plan:
    """Sort the slots by expert, stably and without waiting for the device.

    Args:
        ids: [T, k], int32 or int64: each token's global expert ids. T may be several axes.
        num_experts: the number of local experts, at most 8192.
        expert_offset: the id of the first local expert, an int or a device scalar. A slot with any id outside
            the local ones (-1, say) is dropped.
    """
    check_tensor("plan", "ids", ids)
    num_experts = as_integer("plan", "num_experts", num_experts)
    if num_experts < 0:
        raise ValueError(f"turnout_plan: num_experts must not be negative, got {num_experts}")
    if ids.ndim <= 2:
        return Plan(*_plan(ids, num_experts, *split_scalar(expert_offset)))
    order, position, group_sizes = _plan(ids.flatten(0, -2), num_experts, *split_scalar(expert_offset))
    return Plan(order, position.view(ids.shape), group_sizes)


def dispatch(x: Tensor, plan: Plan) -> Tensor:
    """Copy each token of `x` [T, d] to the rows of its slots, giving [T * k, d]. The rest are zero.

    The copy is exact, for integers and float8 too, and differentiable for float32, bfloat16 and float16.
    """
    _check_plan("dispatch", plan)
    tokens = plan.position.shape[:-1]
    position = _by_token("dispatch", "position", plan.position, tokens)
    return _dispatch(_by_token("dispatch", "x", x, tokens), plan.order, position)


def combine(rows: Tensor, plan: Plan, weights: Tensor | None = None) -> Tensor:
    """Sum each token's rows of `rows` [T * k, d], times `weights` [T, k] if given, into [T, d].

    The sum is float32, in the order of the choices, and rounded once to the type of `rows`. The rows and
    weights of dropped slots may hold anything: they add nothing and get a zero gradient.
    """
    check_tensor("combine", "rows", rows)
    _check_plan("combine", plan)
    check_plan_rows(rows.shape, plan.order.numel())
    tokens = plan.position.shape[:-1]
    if weights is not None:
        weights = _by_token("combine", "weights", weights, tokens)
    out = _combine(rows, plan.order, _by_token("combine", "position", plan.position, tokens), weights)
    return out if len(tokens) == 1 else with_shape(out, (*tokens, rows.shape[1]))
