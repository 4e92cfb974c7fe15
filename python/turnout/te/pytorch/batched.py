"""TransformerEngine's `BatchedGEMM`."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from turnout._rules.batched import Recipe, check_options
from turnout.te._unsupported import require
from turnout.te.pytorch._parameters import check_conversion, decode_saved, new_weights
from turnout.te.pytorch._quantized_weight import QuantizedWeight
from turnout.te.pytorch.quantization import current_model_init, recipe_for
from turnout.torch import _private
from turnout.torch._arguments import as_integer
from turnout.torch.batched import anchored_batched_gemm, batched_gemm

__all__ = ["BatchedGEMM"]

_NAME = "BatchedGEMM"


class _StandIn(torch.autograd.Function):
    """A quantized weight to autograd, with no memory, so that nothing decodes it."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty((), dtype=weight.dtype, device=weight.device).expand(weight.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Tensor | None:
        return grad


def _draw(values: Tensor) -> Tensor:
    return nn.init.kaiming_uniform_(values, a=math.sqrt(5)) if values.numel() else values


class BatchedGEMM(nn.Module):
    """`y_g = x_g @ weight[g].T` for [..., G, in_features], or for [G, ..., in_features] with `batch_dim=0`.

    The one parameter is `weight` [G, out_features, in_features], and an enclosing `autocast` selects MXFP8.
    Under `quantized_model_init` the weight lives in MXFP8 alone. Its gradient is then added to
    `weight.main_grad` if the caller has attached that float32 buffer, and `weight.quantize_(master)` takes
    an optimizer's master copy.
    """

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        *,
        batch_dim: int = -2,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options(_NAME, batch_dim, None)
        sizes = {"num_gemms": num_gemms, "out_features": out_features, "in_features": in_features}
        for name, size in sizes.items():
            if as_integer(_NAME, name, size) < 0:
                raise ValueError(f"{_NAME}: {name} must not be negative, got {size}")
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.batch_dim = batch_dim
        values = _draw(torch.empty(tuple(sizes.values()), device=device, dtype=dtype))
        if (init := current_model_init()) is not None:
            require(_NAME, "recipe", init.recipe, "mxfp8")
        (self.weight,) = new_weights(_NAME, values, per_group=False)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weight anew, in place."""
        self.weight.copy_(_draw(torch.empty_like(self.weight)))

    @_private.disable_dynamo
    def forward(self, inp: Tensor) -> Tensor:
        """[..., G, in_features] to [..., G, out_features], or the same with G first."""
        chosen = recipe_for(self)
        require(_NAME, "recipe", chosen, None, "mxfp8")
        recipe: Recipe | None = None if chosen is None else "mxfp8"
        if isinstance(self.weight, QuantizedWeight):
            return self._with_quantized_weight(inp, self.weight, recipe)
        return batched_gemm(inp, self.weight.mT, batch_dim=self.batch_dim, recipe=recipe)

    def _with_quantized_weight(self, inp: Tensor, weight: QuantizedWeight, recipe: Recipe | None) -> Tensor:
        anchor = _StandIn.apply(weight).mT
        main_grad = getattr(weight, "main_grad", None) if anchor.requires_grad else None
        main_grad = None if main_grad is None else main_grad.mT
        w = QuantizedWeight.join([weight]).mT
        return anchored_batched_gemm(inp, w, self.batch_dim, None, None, recipe, main_grad, anchor)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        check_conversion(_NAME, self.weight, fn)
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            decode_saved(destination, prefix, self)

    def extra_repr(self) -> str:
        return (
            f"num_gemms={self.num_gemms}, in_features={self.in_features}, "
            f"out_features={self.out_features}, batch_dim={self.batch_dim}"
        )
