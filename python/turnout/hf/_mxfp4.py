"""Keeps GPT-OSS's MXFP4 experts packed when `from_pretrained` is given "turnout_packed" for them."""

import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from turnout._checkpoints.layers import check_gpt_oss
from turnout._checkpoints.packing import Packing
from turnout._checkpoints.safetensors import Entry, File
from turnout.hf import _peft, _private
from turnout.hf._forward import Lora, sharding_options
from turnout.hf._invariance import as_served
from turnout.hf._quantizer import FrozenExpertsQuantizer
from turnout.hf._weights import IMPLEMENTATION, wrap_parts
from turnout.torch import Quantized, experts
from turnout.torch._training import autocast

_PROJECTIONS = ("gate_up_proj", "down_proj")


class PackedExperts(nn.Module):
    """`GptOssExperts` with the checkpoint's own tensors as parameters. Codes and scales are frozen."""

    frozen_weights = _PROJECTIONS
    is_transposed = True  # As the weights that it stands for are, which shapes an adapter.

    def __init__(self, dense: Any) -> None:
        super().__init__()
        _peft.prepare()
        self.config, self.num_experts = dense.config, dense.num_experts
        self.alpha, self.limit = dense.alpha, dense.limit
        for name in _PROJECTIONS:
            weight = getattr(dense, name)
            count, inputs, outputs = weight.shape
            scales = (count, outputs, inputs // 32)
            for part, shape in (("blocks", (*scales, 16)), ("scales", scales)):
                codes = nn.Parameter(weight.new_empty(shape, dtype=torch.uint8), requires_grad=False)
                self.register_parameter(f"{name}_{part}", codes)
            self.register_parameter(f"{name}_bias", getattr(dense, f"{name}_bias"))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _peft.prepare()

    def packed_weight(self, name: str) -> Quantized:
        codes, scales = getattr(self, f"{name}_blocks").flatten(-2), getattr(self, f"{name}_scales")
        return wrap_parts(Packing("mxfp4", (1, 32)), {"data": codes, "scale": scales})

    def dequantized(self, dtype: torch.dtype) -> nn.Module:
        from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts

        with torch.device("meta"):
            dense = GptOssExperts(self.config)
        for name in _PROJECTIONS:
            setattr(dense, name, nn.Parameter(self.packed_weight(name).mT.dequantize(dtype).mT.contiguous()))
            setattr(dense, f"{name}_bias", getattr(self, f"{name}_bias"))
        return dense.train(self.training)

    def forward(
        self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor, **adapters: Lora
    ) -> Tensor:
        """[T, d] from tokens [T, d] and their choices [T, k]."""
        if (implementation := getattr(self.config, _private.IMPLEMENTATION)) != IMPLEMENTATION:
            raise ValueError(
                f"turnout.hf: packed MXFP4 experts need experts_implementation={IMPLEMENTATION!r}, got "
                f"{implementation!r}. For any other, load the model again with that one"
            )
        x = autocast(hidden_states)
        w_up, w_down = (self.packed_weight(name) for name in _PROJECTIONS)
        b_up, b_down = (getattr(self, f"{name}_bias").to(x.dtype) for name in _PROJECTIONS)
        gate = {"activation": "swiglu_oai", "interleaved": True, "alpha": self.alpha, "limit": self.limit}
        gate |= sharding_options(self, w_down.shape[0], router_indices) | adapters | as_served()
        y = experts(x, router_indices, routing_weights, w_up, w_down, b_up=b_up, b_down=b_down, **gate)
        return y.to(hidden_states.dtype)


def _find(stored: dict[str, Entry], module: str, base_prefix: str, tensor: str) -> Entry:
    """A model may be loaded with or without the head that it was saved with."""
    name = f"{module}.{tensor}"
    for candidate in (name, f"{base_prefix}.{name}", name.removeprefix(f"{base_prefix}.")):
        if candidate in stored:
            return stored[candidate]
    raise ValueError(f"{name} is missing from the checkpoint")


class PackedQuantizer(FrozenExpertsQuantizer):
    """Has transformers load and save the experts' tensors as they are."""

    serialized_names: ClassVar[dict[str, list[str]]] = {  # type: ignore[misc]
        name: [f"{name}_blocks", f"{name}_scales"] for name in _PROJECTIONS
    }

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Sequence[str] | None = None, **kwargs: Any
    ) -> None:
        # transformers would only warn of a missing tensor, and leave it uninitialized.
        files = [file for file in checkpoint_files or () if str(file).endswith(".safetensors")]
        stored = {name: entry for file in files for name, entry in File(file, "pt").entries().items()}
        skipped = getattr(self.quantization_config, "modules_to_not_convert", None)
        for name, module in list(model.named_modules()):
            if type(module).__name__ == "GptOssExperts" and _private.should_convert_module(name, skipped):
                if files:
                    check_gpt_oss(functools.partial(_find, stored, name, model.base_model_prefix))
                model.set_submodule(name, PackedExperts(module))

    def _dequantize(self, model: Any, dtype: Any = None) -> Any:
        for name in [name for name, module in model.named_modules() if isinstance(module, PackedExperts)]:
            model.set_submodule(name, model.get_submodule(name).dequantized(dtype))
        vars(model).pop(_private.CONVERSIONS, None)  # The model saves in its usual form again.
        return model


_Stock: Any = _private.quantizers["mxfp4"]


class _Undecided(_Stock):  # type: ignore[misc]
    """transformers makes and validates a quantizer before it shows it the model. This one waits for the
    model, and then becomes either turnout's or transformers' own."""

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        self._environment = args, kwargs

    def preprocess_model(self, model: Any, *args: Any, **kwargs: Any) -> None:
        environment = self.__dict__.pop("_environment", ((), {}))
        is_wanted = getattr(model.config, _private.IMPLEMENTATION) == IMPLEMENTATION
        is_packed = self.pre_quantized and not self.quantization_config.dequantize
        is_ours = is_wanted and is_packed and model.config.model_type == "gpt_oss"
        self.__class__ = PackedQuantizer if is_ours else _Stock  # type: ignore[assignment]
        self.validate_environment(*environment[0], **environment[1])
        self.preprocess_model(model, *args, **kwargs)


def register() -> None:
    _private.quantizers["mxfp4"] = _Undecided
