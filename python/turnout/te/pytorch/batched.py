"""TransformerEngine's `BatchedLinear`, and its earlier form `BatchedGEMM`."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from turnout._rules.batched import Recipe, check_options, check_shapes
from turnout.te._unsupported import require
from turnout.te.common import recipe as recipes
from turnout.te.pytorch._grouped_linear_ops import Call, GroupedLinearFunction
from turnout.te.pytorch._main_grad import into_main_grad
from turnout.te.pytorch._parameters import check_conversion, decode_saved, new_weights
from turnout.te.pytorch._quantized_weight import QuantizedWeight
from turnout.te.pytorch.quantization import current_model_init, recipe_for
from turnout.torch import _private
from turnout.torch._arguments import as_integer, check_tensor
from turnout.torch._operator import with_shape
from turnout.torch._training import autocast
from turnout.torch.batched import anchored_batched_gemm

__all__ = ["BatchedGEMM", "BatchedLinear"]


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
        module = type(self).__name__
        check_options(module, batch_dim, None)
        sizes = {"num_gemms": num_gemms, "out_features": out_features, "in_features": in_features}
        for name, size in sizes.items():
            if as_integer(module, name, size) < 0:
                raise ValueError(f"{module}: {name} must not be negative, got {size}")
        self.num_gemms, self.in_features, self.out_features = num_gemms, in_features, out_features
        self.batch_dim = batch_dim
        values = self._initialize(torch.empty(tuple(sizes.values()), device=device, dtype=dtype))
        if (init := current_model_init()) is not None:
            require(module, "recipe", init.recipe.name, "mxfp8")
        (self.weight,) = new_weights(module, values, per_group=False)

    def _initialize(self, values: Tensor) -> Tensor:
        return _draw(values)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw the weight anew, in place."""
        self.weight.copy_(self._initialize(torch.empty_like(self.weight)))

    @_private.disable_dynamo
    def forward(self, inp: Tensor) -> Tensor:
        """[..., G, in_features] to [..., G, out_features], or the same with G first."""
        is_quantized = isinstance(self.weight, QuantizedWeight)
        return self._product(inp, None, is_quantized and getattr(self.weight, "main_grad", None) is not None)

    def _product(self, inp: Tensor, bias: Tensor | None, uses_main_grad: bool) -> Tensor:
        module, chosen = type(self).__name__, recipe_for(self)
        require(module, "recipe", None if chosen is None else chosen.name, None, "mxfp8")
        if chosen is not None and chosen._options:
            return self._grouped_product(inp, bias, uses_main_grad, chosen)
        recipe: Recipe | None = None if chosen is None else "mxfp8"
        weight: Tensor = self.weight
        quantized = QuantizedWeight.join([weight]).mT if isinstance(weight, QuantizedWeight) else None
        weight, main_grad = weight if quantized is None else _StandIn.apply(weight), None
        if uses_main_grad:
            weight, main_grad = into_main_grad(module, self.weight, weight.detach())
        w, anchor = (weight.mT, None) if quantized is None else (quantized, weight.mT)
        main_grad = None if main_grad is None else main_grad.mT
        return anchored_batched_gemm(inp, w, self.batch_dim, bias, None, recipe, main_grad, anchor)

    def _grouped_product(
        self, inp: Tensor, bias: Tensor | None, uses_main_grad: bool, recipe: recipes.Recipe
    ) -> Tensor:
        """Only the grouped product has E5M2 gradients. It takes the batches first, which may cost a copy."""
        check_tensor(type(self).__name__, "inp", inp)
        check_shapes(inp.shape, (self.num_gemms, self.in_features, self.out_features), None, self.batch_dim)
        x, weight = autocast(inp).movedim(self.batch_dim, 0), self.weight
        w = (
            QuantizedWeight.join([weight])
            if isinstance(weight, QuantizedWeight)
            else autocast(weight.detach())
        )
        sizes = torch.full((self.num_gemms,), x.shape[1:-1].numel(), device=x.device)
        call = Call(sizes, recipe, None, [weight], uses_main_grad, None, None, None)
        parameters = [weight] if bias is None else [weight, bias]
        y: Tensor = GroupedLinearFunction.apply(x.flatten(0, -2).contiguous(), w, None, call, *parameters)
        y = with_shape(y, (*x.shape[:-1], self.out_features))
        return y if self.batch_dim == 0 else y.movedim(0, -2).clone(memory_format=torch.contiguous_format)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        check_conversion(type(self).__name__, self.weight, fn)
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


class BatchedLinear(BatchedGEMM):
    """`BatchedGEMM` with a `bias` [G, out_features], which starts at zero, and Megatron's options.

    Args:
        input_batch_dim: -2 or 0, the input's axis that has the G batches. `batch_dim` is its earlier name.
        accumulate_into_main_grad: as `fuse_wgrad_accumulation` of `GroupedLinear`.
        init_method: fills the weight, [G, out_features, in_features].
        rng_state_tracker_function: gives the tracker under whose `fork()` the weight is drawn.
    """

    def __init__(
        self,
        batch_size: int,
        in_features: int,
        out_features: int,
        *,
        input_batch_dim: int | None = None,
        batch_dim: int | None = None,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        accumulate_into_main_grad: bool = False,
        init_method: Callable[[Tensor], Any] | None = None,
        rng_state_tracker_function: Callable[[], Any] | None = None,
        name: str | None = None,
    ) -> None:
        if input_batch_dim is not None and batch_dim is not None:
            raise ValueError("BatchedLinear: batch_dim is the earlier name of input_batch_dim, got both")
        axis = next(given for given in (input_batch_dim, batch_dim, -2) if given is not None)
        # The base class draws the weight, so these come before it, and around `Module.__setattr__`.
        vars(self).update(_init_method=init_method or _draw, _tracker=rng_state_tracker_function)
        super().__init__(batch_size, in_features, out_features, batch_dim=axis, device=device, dtype=dtype)
        self.batch_size, self.accumulate_into_main_grad, self.name = (
            batch_size,
            accumulate_into_main_grad,
            name,
        )
        zeros = torch.zeros(batch_size, out_features, device=device, dtype=dtype)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    def _initialize(self, values: Tensor) -> Tensor:
        init_method, tracker = vars(self)["_init_method"], vars(self)["_tracker"]
        with contextlib.nullcontext() if tracker is None else tracker().fork():
            init_method(values)
        return values

    def reset_parameters(self) -> None:
        """Draw the weight anew and zero the bias, in place."""
        super().reset_parameters()
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    @_private.disable_dynamo
    def forward(self, inp: Tensor) -> Tensor:
        """[..., G, in_features] to [..., G, out_features], or the same with G first."""
        return self._product(inp, self.bias, self.accumulate_into_main_grad)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, bias={self.bias is not None}"
