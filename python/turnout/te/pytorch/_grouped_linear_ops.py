"""The three passes of `GroupedLinear`, and where its weight gradient goes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turnout import _C
from turnout.te.common.recipe import Recipe
from turnout.te.pytorch._main_grad import main_grad, placeholder
from turnout.te.pytorch._stacking import joined_view, stacked
from turnout.torch import Quantized, _private
from turnout.torch._record_operator import _is_asked_for
from turnout.torch._training import precision_fields, refuse_create_graph


@dataclass(frozen=True)
class Call:
    """All of a call that has no gradient."""

    sizes: Tensor
    recipe: Recipe | None
    seed: Tensor | None
    weights: Sequence[Tensor]
    """The parameters: [out, in] for each group, or one [G, out, in]."""
    into_main_grad: bool
    is_first_microbatch: bool | None
    deferred: deque[Callable[[], None]] | None
    """Takes the weight gradient's work, if that is delayed."""
    dgrad_out: Tensor | None

    def numerics(self, x: Tensor) -> dict[str, Any]:
        """The fields that say how a product of rows like `x` is computed."""
        if self.recipe is None:
            return precision_fields(x.dtype)
        return {"recipe": self.recipe.name, "recipe_options": self.recipe._options}


def _weight_fields(w: Tensor | Quantized, transposed: bool) -> dict[str, Any]:
    if isinstance(w, Tensor):
        return {"w": w.mT if transposed else w}
    return w._layout.descriptor("quantized_w", w._buffers) | {"quantized_w_transposed": transposed}


@dataclass(frozen=True)
class _WeightGradient:
    call: Call
    x: Tensor
    grad_out: Tensor

    def _write(self, target: Tensor, accumulate: bool) -> None:
        fields = {"group_sizes": self.call.sizes, "seed_tensor": self.call.seed} | self.call.numerics(self.x)
        _C.grouped_gemm_weight_grad(
            x=self.x, grad_out=self.grad_out, grad_w=target.mT, accumulate=accumulate, **fields
        )

    def compute(self, dtype: torch.dtype) -> Sequence[Tensor]:
        """One for each parameter."""
        whole = self.x.new_empty((len(self.call.sizes), self.grad_out.shape[1], self.x.shape[1]), dtype=dtype)
        self._write(whole, False)
        return [whole] if self.call.weights[0].ndim == 3 else whole.unbind()

    def add_to_grad(self) -> None:
        for weight, grad in zip(self.call.weights, self.compute(self.call.weights[0].dtype), strict=True):
            if weight.requires_grad:
                weight.grad = grad if weight.grad is None else weight.grad.add_(grad)

    def add_to_main_grad(self) -> None:
        """The product writes to the buffers themselves where they are one tensor that it can add to."""
        weights, is_first = self.call.weights, self.call.is_first_microbatch is True
        targets = {
            i: main_grad("GroupedLinear", weight) for i, weight in enumerate(weights) if weight.requires_grad
        }
        adds = [not (is_first or getattr(weight, "overwrite_main_grad", False)) for weight in weights]
        if len(targets) == len(weights) and len(set(adds)) == 1:
            whole = targets[0] if targets[0].ndim == 3 else joined_view(list(targets.values()))
            if whole is not None and (whole.dtype == torch.float32 or not adds[0]):
                return self._write(whole, adds[0])
        grads = self.compute(torch.float32)
        for add, write in ((True, _private.foreach_add_), (False, _private.foreach_copy_)):
            if chosen := [i for i in targets if adds[i] == add]:
                write([targets[i] for i in chosen], [grads[i] for i in chosen])

    def for_autograd(self) -> Sequence[Tensor | None]:
        """Computes or defers it, and returns what autograd is to see."""
        call = self.call
        if call.deferred is not None:
            call.deferred.append(self.add_to_main_grad if call.into_main_grad else self.add_to_grad)
        elif call.into_main_grad:
            self.add_to_main_grad()
        else:
            return self.compute(call.weights[0].dtype)
        return [placeholder(w) if call.into_main_grad and w.requires_grad else None for w in call.weights]


def _is_wanted(name: str, nodes: Sequence[Any]) -> bool:
    return any(node is not None and _is_asked_for(name, node) for node in nodes)


class GroupedLinearFunction(torch.autograd.Function):
    """`w` is the weights' values, [G, out, in]. `parameters` are `call.weights`, then any biases."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor | Quantized, out: Tensor | None, call: Call, *parameters: Tensor
    ) -> Tensor:
        weights, biases = parameters[: len(call.weights)], parameters[len(call.weights) :]
        if out is None:
            out = x.new_empty((len(x), w.shape[1]))
        else:
            ctx.mark_dirty(out)
        bias = stacked(biases, 2) if biases else None
        _C.grouped_gemm(
            x=x, group_sizes=call.sizes, bias=bias, out=out, **call.numerics(x), **_weight_fields(w, True)
        )
        ctx.call, ctx.biases, ctx.quantized = call, biases, w if isinstance(w, Quantized) else None
        # The parameters and their codes are saved so that autograd notices a change to them.
        codes = [vars(weight).get("row_data") for weight in weights]
        needs_x = any(weight.requires_grad for weight in weights)
        ctx.save_for_backward(
            x if needs_x else None, w if isinstance(w, Tensor) else None, call.sizes, *weights, *codes
        )
        return out

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_create_graph("GroupedLinear")
        call, biases = ctx.call, ctx.biases
        x, plain, sizes, *_ = ctx.saved_tensors
        w = ctx.quantized if plain is None else plain
        grad_out = grad_out.contiguous()
        grad_x = None
        # A zero-bubble schedule asks for the input's gradient in one pass, and for the weights' in another.
        edges = [node for node, _ in ctx.next_functions]
        of_weights = edges[len(edges) - len(biases) - len(call.weights) :][: len(call.weights)]
        if _is_wanted("x", edges[:1]):
            # Autograd adopts a gradient without a copy only if nothing else refers to that tensor object.
            grad_x = (
                grad_out.new_empty((len(grad_out), w.shape[2]))
                if call.dgrad_out is None
                else call.dgrad_out.detach()
            )
            fields = {"input_gradient": True, "seed_tensor": call.seed} | call.numerics(grad_out)
            _C.grouped_gemm(x=grad_out, group_sizes=sizes, out=grad_x, **fields, **_weight_fields(w, False))
        grad_weights: Sequence[Tensor | None] = [None] * len(call.weights)
        if _is_wanted("w", of_weights):
            grad_weights = _WeightGradient(call, x.detach(), grad_out).for_autograd()
        grad_biases: Sequence[Tensor | None] = [None] * len(biases)
        if _is_wanted("bias", edges[len(edges) - len(biases) :]):
            whole = grad_out.new_empty((len(sizes), grad_out.shape[1]), dtype=biases[0].dtype)
            _C.grouped_gemm_weight_grad(grad_out=grad_out, group_sizes=sizes, grad_bias=whole)
            grad_biases = [whole] if biases[0].ndim == 2 else whole.unbind()
        return grad_x, None, None, None, *grad_weights, *grad_biases
