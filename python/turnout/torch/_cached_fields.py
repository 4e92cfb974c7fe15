"""The fields by which a call inside `cached_weights()` gets its weights' copies."""

import weakref
from typing import Any

import torch
from torch import Tensor

from turnout.torch._arguments import FLOAT_TYPES
from turnout.torch._recipes import quantize_weight
from turnout.torch._record_operator import Options, Tensors
from turnout.torch._training import is_autocasting
from turnout.torch._weight_cache import WeightCache, can_cache


class _Converted(torch.autograd.Function):
    """`w` in another type, whose values are at hand. Autograd converts the gradient back."""

    @staticmethod
    def forward(ctx: Any, w: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _autocast(cache: WeightCache, w: Tensor) -> Tensor:
    if not is_autocasting(w) or (dtype := torch.get_autocast_dtype(w.device.type)) == w.dtype:
        return w
    converted: Tensor = _Converted.apply(w, cache.get([w], dtype, lambda: w.to(dtype)))
    return converted


def put_cached(cache: WeightCache, names: tuple[str, ...], tensors: Tensors, options: Options) -> None:
    """For one weight, or a gate and an up. Those that the library would refuse are left for it to refuse."""
    weights = [tensors[name] for name in names if name in tensors]
    if names[-1] not in tensors or not all(w.dtype in FLOAT_TYPES and can_cache(w) for w in weights):
        return
    tensors |= {name: _autocast(cache, tensors[name]) for name in names if name in tensors}
    values = [tensors[name] for name in names if name in tensors]
    kinds = {(w.shape, w.dtype, w.device) for w in values}
    if "recipe" not in options or len(kinds) > 1 or values[0].ndim != 3 or not values[0].numel():
        return
    if any(length % 16 for length in values[0].shape[1:]):
        return  # The library's own copy has padded rows, without which a slower kernel would take it.

    def quantize() -> Any:
        whole = values[0].mT if len(values) == 1 else torch.cat([w.mT for w in values], dim=1)
        return quantize_weight(whole, options["recipe"])

    ready, argument = (
        cache.get(weights, (options["recipe"], values[0].dtype), quantize),
        f"quantized_{names[-1]}",
    )
    tensors |= ready._layout.arrays(argument, ready._buffers)
    options |= ready._layout.options(argument) | {f"{argument}_transposed": True}


def take_cached(tensors: Tensors, *names: str) -> Tensors:
    """Removes the fields that `put_cached` added for these weights."""
    prefixes = tuple(f"quantized_{name}_" for name in names if name in tensors)
    return {field: tensors.pop(field) for field in list(tensors) if field.startswith(prefixes)}


class Borrowed:
    """The cached fields of a call, for its backward pass, which quantizes for itself if they have gone.

    Autograd is not to save them: activation checkpointing may run the call again outside the block, and
    under FSDP every layer's whole copy would live until its backward pass.
    """

    def __init__(self, fields: Tensors) -> None:
        self._references = {name: weakref.ref(tensor) for name, tensor in fields.items()}

    def fields(self) -> Tensors:
        alive = {name: tensor for name, held in self._references.items() if (tensor := held()) is not None}
        return alive if len(alive) == len(self._references) else {}
