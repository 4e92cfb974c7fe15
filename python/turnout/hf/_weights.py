"""The weights of a transformers experts module, as `experts` takes them: plain, packed or in FP8.

A packed module is the model's own, with its gate and biases. Each weight's parameter gives way to a few
frozen ones, which `Packing` names. They all hold integers, so that no cast of the model alters them.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from turnout._checkpoints.packing import Packing, Shape, pieces
from turnout._quant.state import layout_of_parts
from turnout.hf import _peft, _private
from turnout.torch import Quantized

IMPLEMENTATION = "turnout_packed"
Weight = Tensor | Quantized | tuple[Quantized, Quantized]


class Traits(NamedTuple):
    """The flags of transformers' experts interface, and one that Llama 4 would need."""

    has_gate: bool
    is_transposed: bool
    has_bias: bool = False
    is_concatenated: bool = True
    weight_inputs: bool = False

    @property
    def names(self) -> tuple[str, str]:
        return "gate_up_proj" if self.has_gate else "up_proj", "down_proj"


def traits_of(module: Any) -> Traits | None:
    """None unless the module is experts that turnout can run."""
    if hasattr(module, "has_gate") and hasattr(module, "is_transposed"):
        return Traits(module.has_gate, module.is_transposed, module.has_bias, module.is_concatenated)
    # PEFT derives a class from the module's own for the length of a call.
    is_llama4 = type(module).__name__ in ("Llama4TextExperts", "ParametrizedLlama4TextExperts")
    return Traits(True, True, weight_inputs=True) if is_llama4 else None


def asks_for_turnout(config: Any) -> bool:
    implementation = getattr(config, _private.IMPLEMENTATION)
    return isinstance(implementation, str) and implementation.startswith("turnout")


def wrap_parts(packing: Packing, arrays: Mapping[str, Tensor]) -> Quantized:
    """As `from_parts(...).mT` without its checks, which `experts` repeats and which slow decoding."""
    layout = layout_of_parts(packing.format, arrays["data"].shape, packing.block, 0, False)
    buffers = {f"row_{name}": array for name, array in arrays.items()}
    return Quantized(layout, torch.bfloat16, buffers, transposed=True)


def _viewed(array: Tensor, dtype: str) -> Tensor:
    return array if dtype == "uint8" else array.view(getattr(torch, dtype))


def _packed_weight(module: Any, name: str, packing: Packing) -> Weight:
    arrays = {array: getattr(module, parameter) for array, parameter in packing.names(name).items()}
    arrays = {array: _viewed(t, packing.dtype(array)) for array, t in arrays.items()}
    first = wrap_parts(packing, {array: t[:, 0] for array, t in arrays.items()})
    if arrays["data"].shape[1] == 1:
        return first
    return first, wrap_parts(packing, {array: t[:, 1] for array, t in arrays.items()})


def _fp8_weight(module: Any, name: str) -> Weight:
    """Of `FP8Experts`, into which transformers itself loads FP8, MXFP8 and DeepSeek-V4's MXFP4."""
    codes, scales = getattr(module, name), getattr(module, f"{name}_scale_inv")
    if nn.utils.parametrize.is_parametrized(module, name):
        raise NotImplementedError(
            f"turnout.hf: PEFT cannot adapt {type(module).__name__}.{name}, which is quantized, by itself. "
            "Import turnout.peft before the adapter is made"
        )
    is_fp4, block = codes.dtype == torch.int8, tuple(module.block_size or ())
    codes, scales = codes.detach().view(torch.uint8), scales.detach()
    count, rows, cols = codes.shape
    if (is_fp4 or block == (1, 32)) and scales.element_size() == 1:
        packing = Packing("mxfp4" if is_fp4 else "mxfp8", (1, 32))
        return wrap_parts(packing, {"data": codes, "scale": scales.view(torch.uint8)})
    if is_fp4 or block not in ((), (128, 128)):
        raise NotImplementedError(
            f"turnout.hf: {type(module).__name__} has blocks of {block} with {scales.dtype} scales, and "
            "turnout takes 128x128 blocks, one scale a matrix, or 1x32 blocks with E8M0 scales"
        )
    scales = (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()
    if block and scales.shape[1] == pieces(rows, 128):
        return wrap_parts(Packing("fp8", (128, 128)), {"data": codes, "scale": scales})
    halves = 2 if name == "gate_up_proj" and scales.numel() > count else 1  # Each has scales of its own.
    packing = Packing("fp8", (128, 128) if block else None)
    codes = codes.view(count, halves, -1, cols)
    scales = scales.view(count, halves, -1, *scales.shape[2:] if block else ())
    parts = [wrap_parts(packing, {"data": codes[:, i], "scale": scales[:, i]}) for i in range(halves)]
    return parts[0] if halves == 1 else (parts[0], parts[1])


def is_fp8(module: Any, name: str) -> bool:
    return hasattr(module, f"{name}_scale_inv") and getattr(module, name).element_size() == 1


def weight_of(module: Any, name: str, traits: Traits) -> Weight:
    """[experts, in, out], with nothing copied."""
    if name in getattr(module, "frozen_weights", ()):
        return _packed_weight(module, name, module.frozen_weights[name])
    if is_fp8(module, name):
        return _fp8_weight(module, name)
    w: Tensor = getattr(module, name)
    return w if traits.is_transposed else w.mT


def as_stored(packing: Packing, array: str, values: Tensor) -> Tensor:
    """The same bits as the integers of the array's parameter."""
    dtype, shape = packing.stored(array, tuple(values.shape))
    return values.contiguous().view(-1).view(getattr(torch, dtype)).view(shape)


def placeholder(packing: Packing, array: str, shape: Shape) -> nn.Parameter:
    dtype, stored_shape = packing.stored(array, shape)
    return nn.Parameter(torch.empty(stored_shape, dtype=getattr(torch, dtype), device="meta"), False)


class _Guard:
    """The hook of a packed module. Making one prepares PEFT, also in a process that unpickles the module."""

    def __init__(self) -> None:
        _peft.prepare()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def __call__(self, module: Any, inputs: Any) -> None:
        if not asks_for_turnout(module.config):
            raise ValueError(
                f"turnout.hf: packed experts need experts_implementation={IMPLEMENTATION!r}, got "
                f"{getattr(module.config, _private.IMPLEMENTATION)!r}. For another, first call dequantize()"
            )


def mark_packed(module: Any, config: Any, packings: dict[str, Packing]) -> None:
    module.frozen_weights, module.config = packings, getattr(module, "config", config)
    module.packed_guard = module.register_forward_pre_hook(_Guard())


def unpack(module: Any, dtype: torch.dtype) -> None:
    """Gives a packed module its own trainable parameters again."""
    traits = traits_of(module)
    assert traits
    for name, packing in module.frozen_weights.items():
        w: Any = _packed_weight(module, name, packing)
        values = torch.cat([part.mT.dequantize(dtype) for part in (w if isinstance(w, tuple) else [w])], 1)
        setattr(module, name, nn.Parameter(values.mT.contiguous() if traits.is_transposed else values))
        for parameter in set(packing.names(name).values()) - {name}:
            delattr(module, parameter)
    module.packed_guard.remove()
    del module.frozen_weights, module.packed_guard
