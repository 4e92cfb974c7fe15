"""Has `from_pretrained` leave a model's experts packed: quantized as they load, or as they were stored."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.base import HfQuantizer

from turnout._checkpoints.packing import Packing, Shape
from turnout._quant.formats import FORMATS
from turnout._quant.layout import choose_block
from turnout.hf import _private
from turnout.hf._config import METHOD
from turnout.hf._stored import StoredModel
from turnout.hf._weights import as_stored, mark_packed, placeholder, traits_of, unpack
from turnout.torch import quantize

_EXPERTS_WEIGHT = re.compile(r"\bexperts\W+(gate_up|up|down)_proj")


class FrozenExpertsQuantizer(HfQuantizer):
    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_qat_trainable(self) -> bool:
        """Lets `Trainer` train the unquantized parameters, with no adapter."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def dequantize(self, model: Any, dtype: Any = None) -> Any:
        """transformers would take the configuration's type, of which saving leaves only the name."""
        return super().dequantize(model, dtype or model.dtype)


def packed_modules(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if "frozen_weights" in vars(module)}


def without_experts(conversions: Sequence[Any]) -> list[Any]:
    """Packed experts are saved under their own names, so none of the model's conversions is for them."""
    return [c for c in conversions if not any(map(_EXPERTS_WEIGHT.search, c.target_patterns))]


def set_like(module: nn.Module, name: str, parameter: Tensor, like: Tensor) -> None:
    """Sets a packed parameter, sharded over the ranks as `like` is."""
    if isinstance(like, DTensor) and not isinstance(parameter, DTensor):
        if not all(place.is_replicate() or place.is_shard(0) for place in like.placements):
            raise NotImplementedError(
                "turnout.hf: packed experts cannot be split by tensor parallelism. Use expert parallelism"
            )
        sharded = distribute_tensor(parameter, like.device_mesh, like.placements, src_data_rank=None)
        parameter = nn.Parameter(sharded, requires_grad=False)
    setattr(module, name, parameter)


def _shapes(module: Any, name: str, packing: Packing, shape: Sequence[int]) -> dict[str, Shape]:
    """Of the arrays into which a plain parameter of that shape is quantized."""
    traits = traits_of(module)
    count, rows, cols = (shape[0], shape[2], shape[1]) if traits and traits.is_transposed else shape
    if cols * FORMATS[packing.format].bits % 8:
        raise ValueError(f"TurnoutConfig: {packing.format} needs an even width, and {name} has {cols}")
    return {array: (count, 1, *own) for array, own in packing.shapes(rows, cols).items()}


class _Quantize:
    """The last step in loading one weight of one layer, so that only this one is ever held unquantized."""

    def convert(self, loaded: dict[str, Any], model: nn.Module, **kwargs: Any) -> dict[str, Tensor]:
        result: dict[str, Tensor] = {}
        for key, value in loaded.items():
            path, _, name = key.rpartition(".")
            arrays = self._quantized(
                model.get_submodule(path), name, value[0] if type(value) is list else value
            )
            result |= {f"{path}.{parameter}": array for parameter, array in arrays.items()}
        return result

    def _quantized(self, module: Any, name: str, w: Tensor) -> dict[str, Tensor]:
        plain, packing, traits = getattr(module, name), module.frozen_weights[name], traits_of(module)
        wanted = plain.to_local().shape if isinstance(plain, DTensor) else plain.shape
        if w.shape != wanted:
            raise ValueError(
                f"{name} must have shape {list(wanted)}, and the checkpoint gives {list(w.shape)}"
            )
        out_in = w.mT.contiguous() if traits and traits.is_transposed else w
        row = quantize(
            out_in, packing.format, block=packing.block, batch_dim=0, zero_point=packing.has_zero_points
        ).row
        if row and packing.scale_type and row.scale.dtype != getattr(torch, packing.scale_type):
            raise TypeError(f"{name} must load as {plain.dtype}, got {w.dtype}")
        arrays = {}
        for array, (count, _, *shape) in _shapes(module, name, packing, w.shape).items():
            unpadded = getattr(row, array).view(count, 1) if len(shape) == 1 else getattr(row, array)
            unpadded = unpadded[(slice(None), *map(slice, shape))]
            arrays[packing.names(name)[array]] = as_stored(packing, array, unpadded).unsqueeze(1)
        codes = placeholder(packing, "data", _shapes(module, name, packing, plain.shape)["data"])
        set_like(module, name, codes, plain)
        return arrays


@register_quantizer(METHOD)
class TurnoutQuantizer(FrozenExpertsQuantizer):
    quantization_config: Any
    stored: StoredModel | None = None
    is_own_format = True
    """Whether the checkpoint is one that this quantizer saved."""
    _pending: Any = None

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        if self.pre_quantized:
            self._pending = model, checkpoint_files or (), torch.get_default_dtype()
            return
        format = self.quantization_config.format
        block = choose_block("TurnoutConfig", format, self.quantization_config.block)
        role = "amax" if FORMATS[format].has_amax else None
        for module in model.modules():
            if traits := traits_of(module):
                half = "float16" if module.down_proj.dtype == torch.float16 else "bfloat16"
                scale_type = half if FORMATS[format].scale_bytes == 2 else None
                packing = Packing(format, block, role, scale_type, self.quantization_config.zero_point)
                mark_packed(module, model.config.get_text_config(), dict.fromkeys(traits.names, packing))
                for name in traits.names:  # The weight itself stays until it has loaded.
                    for array, shape in _shapes(module, name, packing, getattr(module, name).shape).items():
                        if array != "data":
                            setattr(module, packing.names(name)[array], placeholder(packing, array, shape))
        if not packed_modules(model):
            raise ValueError(f"TurnoutConfig: {type(model).__name__} has no experts that turnout can run")

    def update_weight_conversions(self, weight_conversions: Any, *args: Any, **kwargs: Any) -> Any:
        """The first call that shows how the checkpoint's names become the model's."""
        if self._pending:
            (model, files, dtype), self._pending = self._pending, None
            if self.is_own_format:
                weight_conversions = without_experts(weight_conversions)
            self.stored = StoredModel(model, files, weight_conversions, dtype)
            if not (self.stored.packed or self.stored.dequantized):
                raise ValueError(
                    "turnout.hf: the checkpoint's configuration, or TurnoutConfig(None), says that it is "
                    "quantized, and it has no quantized experts"
                )
        return weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        path, _, name = param_name.rpartition(".")
        return not self.pre_quantized and name in getattr(model.get_submodule(path), "frozen_weights", ())

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if self.param_needs_quantization(model, param_name):
            return FORMATS[self.quantization_config.format].bits / 8
        return param.element_size()

    def get_quantize_ops(self) -> _Quantize:
        return _Quantize()

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        for module in packed_modules(model).values():
            unpack(module, dtype)
        vars(model).pop(_private.CONVERSIONS, None)  # The model saves in its usual form again.
        return model
