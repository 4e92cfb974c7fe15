"""A layer's parameters, as vLLM's loaders leave them, seen as the weights of `experts`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turnout._checkpoints.packing import pieces
from turnout.torch import Quantized
from turnout.vllm import _private

Weight = Tensor | Quantized | tuple[Quantized, Quantized]
PROJECTIONS = ("w13", "w2")  # Up, with the gates first unless they are interleaved, and down.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # Where each of eight values lies in its word.


def _with_one_scale(codes: Tensor, scale: Tensor) -> Quantized:
    """As FP8 blocks that all have it, which is how `turnout.hf` multiplies such a checkpoint."""
    scales = scale[:, None, None].expand(-1, *(pieces(size, 128) for size in codes.shape[1:]))
    return Quantized.from_parts("fp8", codes, scales, block=(128, 128), batch_dim=0).mT


@dataclass(frozen=True)
class Storage:
    """Each parameter is named after its projection and one of the fields, such as "w2_weight_scale"."""

    format: str | None = None
    block: tuple[int, int | None] | None = None
    data: str = "weight"
    scale: str = "weight_scale"
    multiplier: str | None = None
    divisor: str | None = None
    zero_point: str | None = None
    transposed: bool = False  # The parameters are [experts, in, out].
    gated_only: bool = False  # vLLM allocates two halves, whatever the activation.

    @property
    def block_length(self) -> int:
        return (self.block and self.block[1]) or 1

    @property
    def scales_halves(self) -> bool:
        """Whether the first and the second half of the up weight have a scale each."""
        return bool(self.multiplier or self.divisor) or (self.format == "fp8" and self.block is None)

    def _part(self, layer: Any, projection: str, name: str) -> Tensor:
        parameter: Tensor = getattr(layer, f"{projection}_{name}")
        return parameter.mT if self.transposed else parameter

    def before_loading(self, layer: Any) -> None:
        """Nothing is to be done for most formats."""

    def after_loading(self, layer: Any) -> None:
        """Nothing is to be done for most formats."""

    def weight(self, layer: Any, projection: str) -> Weight:
        """[experts, in, out], with nothing copied."""
        data = self._part(layer, projection, self.data)
        if self.format is None:
            return data.mT
        data, scale = data.view(torch.uint8), self._part(layer, projection, self.scale)
        if self.format == "fp8" and self.block is None:
            scales = scale.view(len(scale), -1).unbind(1)
            first, *second = map(_with_one_scale, data.chunk(len(scales), 1), scales)
            return (first, second[0]) if second else first
        names = {"multiplier": self.multiplier, "divisor": self.divisor, "zero_point": self.zero_point}
        more: dict[str, Any] = {
            key: self._part(layer, projection, name) for key, name in names.items() if name
        }
        return Quantized.from_parts(self.format, data, scale, block=self.block, batch_dim=0, **more).mT


class GptOssStorage(Storage):
    """GPT-OSS's loader deals out whole blocks of the width, so the last ranks may have some to spare."""

    def after_loading(self, layer: Any) -> None:
        """No loader writes the spare blocks, and a reload leaves garbage in them."""
        moe, blocks = layer.moe_config, layer.w2_weight_scale.shape[-1]
        own = max(moe.intermediate_size // self.block_length - moe.tp_rank * blocks, 0)
        for name in ("w13_weight", "w13_weight_scale", "w13_bias"):
            getattr(layer, name).data[:, 2 * own * self.block_length :] = 0
        layer.w2_weight.data[..., own * self.block_length // 2 :] = 0
        layer.w2_weight_scale.data[..., own:] = 0


@dataclass(frozen=True)
class Int4Storage(Storage):
    """Codes and zero points come packed in words. The latter, and AWQ's codes, are packed along `out`."""

    is_awq: bool = False

    def before_loading(self, layer: Any) -> None:
        """Transposed parameters keep their shapes, and get the strides with which `in` is contiguous."""
        names = () if not self.transposed else (self.scale,) if self.is_awq else (self.scale, self.data)
        for parameter in (
            getattr(layer, f"{projection}_{name}") for projection in PROJECTIONS for name in names
        ):
            parameter.data = parameter.data.view(parameter.mT.shape).mT

    def _unpack(self, words: Tensor) -> Tensor:
        """[..., out, in] bytes from words that hold several rows each."""
        pairs = words.mT.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        values = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        return (values.unflatten(-1, (-1, 8))[..., _AWQ_ORDER].flatten(-2) if self.is_awq else values).mT

    def _replace(self, layer: Any, name: str, values: Tensor) -> None:
        values = values.contiguous()
        _private.replace_parameter(layer, name, values.mT if self.transposed else values)

    def after_loading(self, layer: Any) -> None:
        """Repacks what lies along `out`, in place of the parameter. A second call finds nothing to do."""
        for projection in PROJECTIONS:
            # GPTQ's method makes biases in case the checkpoint has any. After a reload they hold garbage.
            bias = f"{projection}_bias"
            if not layer.moe_config.has_bias and bias not in getattr(layer, _private.LOADED_BIASES, ()):
                layer.register_parameter(bias, None)
            data, scale = (self._part(layer, projection, name) for name in (self.data, self.scale))
            if self.is_awq and data.dtype == torch.int32:
                codes = [values[:, ::2] | values[:, 1::2] << 4 for values in map(self._unpack, data)]
                self._replace(layer, f"{projection}_{self.data}", torch.stack(codes))
            if (
                self.zero_point
                and (zeros := self._part(layer, projection, self.zero_point)).shape != scale.shape
            ):
                self._replace(layer, f"{projection}_{self.zero_point}", self._unpack(zeros))
