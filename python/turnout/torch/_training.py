"""What operations with weights share: autocast, initial values, and gradients that go into `main_grad`."""

from typing import TypeVar

import torch
from torch import Tensor

from turnout.torch import _private
from turnout.torch._arguments import FLOAT_TYPES, check_tensor
from turnout.torch.quantized import Quantized

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def is_autocasting(tensor: Tensor) -> bool:
    kind = tensor.device.type
    return kind != "meta" and torch.is_autocast_enabled(kind)


def autocast(tensor: MaybeTensor) -> MaybeTensor:
    """A product's operand in the type that a linear layer would multiply it in."""
    if tensor is None or not _private.any_autocast_enabled():
        return tensor
    if not is_autocasting(tensor) or tensor.dtype not in FLOAT_TYPES:
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def autocast_fields(tensors: dict[str, Tensor], names: tuple[str, ...]) -> None:
    if _private.any_autocast_enabled():
        tensors.update({name: autocast(tensors[name]) for name in names if name in tensors})


def precision_fields(dtype: torch.dtype) -> dict[str, bool]:
    """Read when a product runs, as PyTorch's own do. Older settings, such as `allow_tf32`, set it too."""
    allowed = dtype is torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return {"allow_tf32": True} if allowed else {}


def weight_shape(
    module: str, count_name: str, count: int, in_features: int, out_features: int
) -> tuple[int, int, int]:
    """[count, out_features, in_features], from a module's arguments."""
    if min(count, in_features, out_features) < 0:
        raise ValueError(
            f"{module}: {count_name}, in_features and out_features must not be negative, "
            f"got {count}, {in_features} and {out_features}"
        )
    return count, out_features, in_features


def draw_as_linear(values: Tensor, in_features: int) -> Tensor:
    """Fills a weight or a bias as `torch.nn.Linear` does."""
    bound = in_features**-0.5 if in_features else 0.0
    return torch.nn.init.uniform_(values, -bound, bound)


def refuse_create_graph(operation: str) -> None:
    """For a backward pass that autograd cannot see into, and whose terms it would take for constants."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{operation}: there is no second derivative, so create_graph must be False, got True"
        )


def check_main_grad(operation: str, name: str, main_grad: Tensor | None, weight: Tensor | Quantized) -> None:
    """Refuse a bad buffer in the forward pass, where the traceback still shows who gave it."""
    if main_grad is None:
        return
    check_tensor(operation, name, main_grad)
    if main_grad.dtype != torch.float32:
        raise TypeError(f"{operation}: {name} must be float32, got {main_grad.dtype}")
    if main_grad.shape != weight.shape or main_grad.device != weight.device:
        raise ValueError(
            f"{operation}: {name} must have its weight's shape and device, {list(weight.shape)} on "
            f"{weight.device}, got {list(main_grad.shape)} on {main_grad.device}"
        )
    if main_grad.requires_grad:
        raise ValueError(f"{operation}: {name} must not require a gradient, got one that does")


def main_grad_of(module: torch.nn.Module, name: str) -> Tensor | None:
    """The `main_grad` of a module's parameter, or None if the parameter gets no gradient in this call."""
    parameter = getattr(module, name)
    if not (parameter.requires_grad and torch.is_grad_enabled()):
        return None
    main_grad: Tensor | None = getattr(parameter, "main_grad", None)
    if main_grad is None:
        raise ValueError(
            f"{type(module).__name__}: use_main_grad needs a float32 buffer in {name}.main_grad, got none"
        )
    return main_grad
