"""How each of vLLM's quantization methods stores a layer's weights, before it lays them out for a kernel."""

from collections.abc import Callable
from typing import Any

import torch

from turnout.vllm._storage import GptOssStorage, Int4Storage, Storage


class Unsupported(Exception):
    """Why a layer stays with vLLM."""


def _fp8_block(method: Any) -> tuple[int, int] | None:
    # Later releases split the blocks that tensor parallelism would cut.
    block = getattr(method, "moe_block_shape", method.weight_block_size)
    if block is not None and tuple(block) != (128, 128):
        raise Unsupported(f"turnout takes FP8 blocks of 128x128, and these are {block[0]}x{block[1]}")
    return None if block is None else (128, 128)


def _fp8(method: Any) -> Storage:
    return Storage("fp8", _fp8_block(method), scale=method.weight_scale_name, gated_only=True)


def _compressed_fp8(method: Any) -> Storage:
    if method.weight_quant.strategy == "channel":
        return Storage("fp8", (1, None))
    return Storage("fp8", _fp8_block(method))


def _modelopt_nvfp4(method: Any) -> Storage:
    if method.quant_config.group_size != 16:
        raise Unsupported(f"turnout takes NVFP4 blocks of 16, and these are {method.quant_config.group_size}")
    return Storage("nvfp4", (1, 16), multiplier="weight_scale_2")


def _gpt_oss(method: Any) -> Storage:
    """Other models use this method too, with vLLM's general loader."""
    is_gpt_oss = method.moe.activation.value == "swigluoai" and method.moe.has_bias
    return (GptOssStorage if is_gpt_oss else Storage)("mxfp4", (1, 32), gated_only=True)


def _int4(method: Any, bits: int, group: int | None, reordered: bool = False, **fields: Any) -> Storage:
    if bits != 4 or group not in (32, 64, 128):
        raise Unsupported(
            f"turnout takes 4-bit integers in groups of 32, 64 or 128, got {bits} bits and {group}"
        )
    if reordered:
        raise Unsupported("its groups are reordered by activation")
    if method.moe.in_dtype == torch.float32:
        raise Unsupported("vLLM would convert its 16-bit scales to float32")
    return Int4Storage("int4", (1, group), **fields)


def _compressed_int4(method: Any) -> Storage:
    weights = method.weight_quant
    return _int4(
        method,
        weights.num_bits,
        weights.group_size,
        weights.actorder in ("group", "dynamic"),
        data="weight_packed",
        zero_point=None if weights.symmetric else "weight_zero_point",
        transposed=getattr(method, "is_transposed", True),
    )


_GPTQ_NAMES: dict[str, Any] = {"data": "qweight", "scale": "scales", "gated_only": True}


def _gptq(method: Any) -> Storage:
    config = method.quant_config
    if not config.is_sym:
        raise Unsupported("its GPTQ groups have zero points")
    reordered = getattr(config, "desc_act", False)
    return _int4(method, config.weight_bits, config.group_size, reordered, transposed=True, **_GPTQ_NAMES)


def _awq(method: Any) -> Storage:
    config = method.quant_config
    fields: dict[str, Any] = _GPTQ_NAMES | {"zero_point": "qzeros", "transposed": True, "is_awq": True}
    return _int4(method, config.weight_bits, config.group_size, **fields)


def _converted_int4(method: Any) -> Storage:
    """GPTQ or AWQ, which this method's loader transposes."""
    config = method.quant_config
    zero_point = "qzeros" if config.has_zp else None
    return _int4(method, config.weight_bits, config.group_size, zero_point=zero_point, **_GPTQ_NAMES)


_PACKED_MXFP4 = Storage("mxfp4", (1, 32), "weight_packed", gated_only=True)
_METHODS: dict[str, Storage | Callable[[Any], Storage]] = {
    "UnquantizedFusedMoEMethod": Storage(),
    "Fp8MoEMethod": _fp8,
    "GptOssMxfp4MoEMethod": _gpt_oss,
    "Mxfp4MoEMethod": Storage("mxfp4", (1, 32), gated_only=True),
    "PackedMxfp4MoEMethod": _PACKED_MXFP4,
    "ModelOptFp8MoEMethod": Storage("fp8"),
    "ModelOptMxFp8FusedMoE": Storage("mxfp8", (1, 32)),
    "ModelOptNvFp4FusedMoE": _modelopt_nvfp4,
    "CompressedTensorsW8A8Fp8MoEMethod": _compressed_fp8,
    "CompressedTensorsW8A8Mxfp8MoEMethod": Storage("mxfp8", (1, 32)),
    "CompressedTensorsW4A4Mxfp4MoEMethod": _PACKED_MXFP4,
    "CompressedTensorsW4A4Nvfp4MoEMethod": Storage(
        "nvfp4", (1, 16), "weight_packed", divisor="weight_global_scale"
    ),
    "CompressedTensorsWNA16MoEMethod": _compressed_int4,
    "CompressedTensorsWNA16MarlinMoEMethod": _compressed_int4,
    "AutoGPTQMoEMethod": _gptq,
    "AutoAWQMoEMethod": _awq,
    "MoeWNA16Method": _converted_int4,
}


def storage_of(method: Any) -> Storage:
    name = type(method).__name__
    if name not in _METHODS:
        raise Unsupported(f"turnout does not read the weights of {name}")
    found = _METHODS[name]
    return found if isinstance(found, Storage) else found(method)
