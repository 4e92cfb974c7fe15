"""Linear layers with one weight for each batch."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from turnout._quant.state import HEADER
from turnout._rules.batched import Recipe, check_options
from turnout.torch._arguments import check_tensor
from turnout.torch._recipes import quantize_weight
from turnout.torch._training import draw_as_linear, main_grad_of, weight_shape
from turnout.torch.batched import anchored_batched_gemm
from turnout.torch.quantized import Quantized


def _take_saved(state: dict[str, Any], prefix: str) -> Quantized:
    """Reads what `Quantized.state_dict(prefix)` wrote, and removes it from `state`."""
    saved = Quantized.from_state_dict(state, prefix)
    for name in (HEADER, *saved._buffers):
        del state[prefix + name]
    return saved


class MXFP8Weight(nn.Module):
    """A weight [G, out, in] that lives in MXFP8 alone, as a row-wise and a column-wise copy.

    Its gradient is added to `main_grad`, a float32 buffer of its shape that the caller attaches, unless
    `requires_grad` is false. An optimizer steps a master copy, and `requantize` takes that. Its state is that
    of `Quantized.state_dict`. Its one parameter is empty and is not saved: freezing that freezes the weight.
    """

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        made = quantize_weight(values, "mxfp8")
        self._layout, self.dtype, self.shape = made._layout, made.dtype, made.shape
        for name, buffer in made._buffers.items():
            self.register_buffer(name, buffer)
        self.main_grad: Tensor | None = None
        self._anchor = nn.Parameter(values.new_empty((0, 0, 0)))

    @property
    def requires_grad(self) -> bool:
        return self._anchor.requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._anchor.requires_grad = requires_grad

    @property
    def quantized(self) -> Quantized:
        """The same bytes."""
        buffers = {name: buffer for name, buffer in self._buffers.items() if buffer is not None}
        return Quantized(self._layout, self.dtype, buffers)

    @property
    def device(self) -> torch.device:
        """Of both copies."""
        return self.quantized.device

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """[G, out, in], from the row-wise copy."""
        return self.quantized.dequantize(dtype)

    def requantize(self, master: Tensor) -> None:
        """Overwrite both copies from `master` [G, out, in], in place, so that captured graphs see them."""
        check_tensor("requantize", "master", master)
        if master.shape != self.shape:
            raise ValueError(
                f"requantize: master must have shape {list(self.shape)}, got {list(master.shape)}"
            )
        for name, buffer in quantize_weight(master.to(self.device), "mxfp8")._buffers.items():
            self.get_buffer(name).copy_(buffer)

    def extra_repr(self) -> str:
        return f"'mxfp8', shape={list(self.shape)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows `to`, as a parameter and its gradient would."""
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device=self.device)).dtype
        super()._apply(fn, recurse)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix + HEADER] = self.quantized.state_dict()[HEADER]
        super()._save_to_state_dict(destination, prefix, keep_vars)
        del destination[f"{prefix}_anchor"]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: Any, *results: Any) -> None:
        if any(name.startswith(prefix) for name in state):
            saved = _take_saved(state, prefix).unswizzle()
            if saved._layout != self._layout or saved.transposed or set(saved._buffers) != set(self._buffers):
                raise ValueError(f"{prefix}{HEADER} must be that of {self.quantized!r}, got {saved!r}")
            state.update({prefix + name: buffer for name, buffer in saved._buffers.items()})
        # With `assign=True`, it goes to the device of the codes.
        codes = state.get(f"{prefix}row_data", self._anchor)
        state[f"{prefix}_anchor"] = torch.empty_like(self._anchor, device=codes.device)
        super()._load_from_state_dict(state, prefix, metadata, *results)


class BatchedLinear(nn.Module):
    """`num_batches` linear layers: [..., G, in_features] to [..., G, out_features], or with G first.

    The parameters are `weight` [G, out_features, in_features] and `bias` [G, out_features], initialized as in
    `torch.nn.Linear`. A layer loads the state of one with the other kind of weight too.

    Args:
        batch_dim: -2 or 0, the input's axis that has the G batches.
        recipe: None or "mxfp8", as for `batched_gemm`.
        use_main_grad: add the weight's gradient to `weight.main_grad`, a float32 buffer of the weight's shape
            that the caller attaches. `weight.grad` stays None.
        quantized_weight: `weight` is a `MXFP8Weight`, which always uses `main_grad`.
    """

    def __init__(
        self,
        num_batches: int,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        batch_dim: int = -2,
        recipe: Recipe | None = None,
        use_main_grad: bool = False,
        quantized_weight: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_options("BatchedLinear", batch_dim, recipe)
        shape = weight_shape("BatchedLinear", "num_batches", num_batches, in_features, out_features)
        self.num_batches, self.out_features, self.in_features = shape
        self.batch_dim, self.recipe = batch_dim, recipe
        self.use_main_grad = use_main_grad or quantized_weight
        values = torch.zeros(shape, device=device, dtype=dtype)
        self.weight = MXFP8Weight(values) if quantized_weight else nn.Parameter(values)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(values.new_empty(shape[:2])) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw the parameters anew."""
        weight = self.weight
        if isinstance(weight, MXFP8Weight):
            values = torch.empty(weight.shape, dtype=weight.dtype, device=weight.device)
            weight.requantize(draw_as_linear(values, self.in_features))
        else:
            draw_as_linear(weight, self.in_features)
        if self.bias is not None:
            draw_as_linear(self.bias, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        """[..., G, in_features] to [..., G, out_features], or the same with G first."""
        weight = self.weight
        main_grad = (
            main_grad_of(self, "weight") if self.use_main_grad or isinstance(weight, nn.Module) else None
        )
        anchor = None
        if main_grad is not None:
            check_tensor("BatchedLinear", "weight.main_grad", main_grad)
            main_grad = main_grad.mT if main_grad.ndim == 3 else main_grad
            anchor = weight._anchor if isinstance(weight, MXFP8Weight) else None
        w = weight.quantized if isinstance(weight, MXFP8Weight) else weight
        return anchored_batched_gemm(x, w.mT, self.batch_dim, self.bias, None, self.recipe, main_grad, anchor)

    def extra_repr(self) -> str:
        return (
            f"num_batches={self.num_batches}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}, batch_dim={self.batch_dim}, "
            f"recipe={self.recipe!r}"
        )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        name = f"{prefix}weight"
        if isinstance(self.weight, MXFP8Weight):
            if name in state:
                if state[name].shape != self.weight.shape:
                    raise ValueError(
                        f"{name} must have shape {list(self.weight.shape)}, got {list(state[name].shape)}"
                    )
                state.update(quantize_weight(state.pop(name), "mxfp8").state_dict(f"{name}."))
        elif f"{name}.{HEADER}" in state:
            state[name] = _take_saved(state, f"{name}.").dequantize(self.weight.dtype)
        super()._load_from_state_dict(state, prefix, *others)
