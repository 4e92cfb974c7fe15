"""Checks of the arguments that Python uses before the library sees them."""

import operator
from typing import Any

import torch
from torch import Tensor

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)


def check_tensor(operation: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{operation}: {name} must be a tensor, got {type(value).__name__}")


def check_tensors(operation: str, *, optional: bool = False, **arguments: object) -> None:
    for name, value in arguments.items():
        if not ((optional and value is None) or isinstance(value, Tensor)):
            check_tensor(operation, name, value)


def check_devices(operation: str, first: str, device: torch.device, **others: Any) -> None:
    """Those of `others` that are given must lie on `device`, which is that of the argument `first`."""
    for name, other in others.items():
        if other is not None and other.device != device:
            raise ValueError(
                f"{operation}: {name} must be on the device of {first}, {device}, got {other.device}"
            )


def check_float_type(operation: str, name: str, dtype: object) -> None:
    if dtype not in FLOAT_TYPES:
        raise TypeError(f"{operation}: {name} must be bfloat16, float16 or float32, got {dtype!r}")


def as_integer(operation: str, name: str, value: Any) -> int:
    if isinstance(value, (int, torch.SymInt)) and not isinstance(value, bool):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{operation}: {name} must be an integer, got {value!r}")
    return operator.index(value)


def addresses(tensor: Tensor) -> tuple[int, int]:
    """Where its first element begins and its last ends, if it has any."""
    last = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize
