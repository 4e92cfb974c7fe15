"""A backward pass in two halves: the inputs' gradients at once, and the parameters' on request."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

Pending = deque[Callable[[], None]]


class _Delayed(torch.autograd.Function):
    """The parameters are no inputs, so Megatron's hooks on them fire in the second half alone."""

    @staticmethod
    def forward(
        ctx: Any,
        function: Callable[..., Tensor],
        parameters: Sequence[Tensor],
        pending: Pending,
        anchor: Tensor,
        *inputs: Tensor,
    ) -> Tensor:
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        with torch.enable_grad():
            out = function(*leaves)
        ctx.graph = get_gradient_edge(out), leaves, parameters, pending
        return out.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.graph is None:
            raise RuntimeError("turnout.megatron.Experts: a delayed weight gradient allows one backward pass")
        (out, leaves, parameters, pending), ctx.graph = ctx.graph, None
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        grads = iter(torch.autograd.grad([out], wanted, [grad], retain_graph=True) if wanted else ())
        pending.append(lambda: torch.autograd.backward([out], [grad], inputs=parameters))
        return None, None, None, None, *(next(grads) if leaf.requires_grad else None for leaf in leaves)


def with_delayed_parameters(
    function: Callable[..., Tensor], parameters: Sequence[Tensor], pending: Pending, *inputs: Tensor
) -> Tensor:
    """`function(*inputs)`. Its backward pass leaves the gradients of `parameters` to `pending`."""
    anchor = torch.empty(0, requires_grad=True)  # So that the pass runs even if no input needs it.
    out: Tensor = _Delayed.apply(function, parameters, pending, anchor, *inputs)
    return out
