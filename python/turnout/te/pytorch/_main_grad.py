"""Megatron's rules for a weight whose gradient goes to its `main_grad` buffer."""

from typing import Any

import torch
from torch import Tensor


def is_under_megatron_fsdp(weight: Tensor) -> bool:
    return hasattr(weight, "__fsdp_param__") or hasattr(weight, "_mfsdp_parameter_group")


def main_grad(module: str, weight: Any) -> Tensor:
    """Megatron's FSDP allocates it on demand."""
    found = (
        weight.get_main_grad() if hasattr(weight, "__fsdp_param__") else getattr(weight, "main_grad", None)
    )
    if not isinstance(found, Tensor) or (found.shape, found.device) != (weight.shape, weight.device):
        got = f"{list(found.shape)} on {found.device}" if isinstance(found, Tensor) else repr(found)
        raise ValueError(
            f"{module}: fused gradient accumulation needs each weight's main_grad to be a tensor "
            f"{list(weight.shape)} on {weight.device}, got {got}"
        )
    return found


def placeholder(weight: Any) -> Tensor | None:
    """Megatron's hooks need autograd to see some gradient, which they then leave alone."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    weight.grad_added_to_main_grad = True
    allocate = torch.zeros if getattr(weight, "zero_out_wgrad", False) else torch.empty
    return allocate(weight.shape, dtype=weight.dtype, device=weight.device)


class _IntoMainGrad(torch.autograd.Function):
    """Gets no gradient if the product has added it to the buffer already."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, module: str, values: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.weight, ctx.module = weight, module
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        if grad is not None:
            buffer = main_grad(ctx.module, ctx.weight)
            (buffer.copy_ if getattr(ctx.weight, "overwrite_main_grad", False) else buffer.add_)(grad)
        return placeholder(ctx.weight), None, None


def into_main_grad(module: str, weight: Tensor, values: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
    """A tensor to multiply by in `weight`'s place, whose gradient goes to `weight.main_grad`.

    The second result is that buffer, if a product can add to it directly. `values` stand for the weight's.
    """
    values = weight.detach() if values is None else values
    if not (weight.requires_grad and torch.is_grad_enabled()):
        return values, None
    buffer = getattr(weight, "main_grad", None)
    is_fixed = not is_under_megatron_fsdp(weight) and not getattr(weight, "overwrite_main_grad", False)
    is_direct = is_fixed and isinstance(buffer, Tensor) and buffer.dtype == torch.float32
    return _IntoMainGrad.apply(weight, module, values), main_grad(module, weight) if is_direct else None
