"""Checkpoints from each format's own writer, against the values that the same library decodes from them."""

import importlib

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.quant_config import QuantizationConfig
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from tests.hosts.checkpoints.writing import check, linear_layers


def calibrate(layer):
    """By each block's extremes, as llm-compressor's observers do."""
    args, w = layer.quantization_scheme.weights, layer.weight.detach()
    grid = torch.atleast_2d(layer.weight_scale).shape
    blocks = w.view(grid[0], -1, grid[1], w.shape[1] // grid[1])
    overall = None
    if hasattr(layer, "weight_global_scale"):
        overall = layer.weight_global_scale.data = generate_gparam(w.min(), w.max())
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
    layer.weight_scale.data = scale.to(w.dtype).view_as(layer.weight_scale)


def compress(root, preset):
    scheme = preset_name_to_scheme(preset, ["Linear"])
    apply_quantization_config(root, config := QuantizationConfig(config_groups={"all": scheme}))
    for layer in root.modules():
        if isinstance(layer, nn.Linear):
            calibrate(layer)
    compressor = ModelCompressor.from_pretrained_model(root)
    compressor.compress_model(root)
    return compressor, config.model_dump(mode="json")


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8", "MXFP4", "NVFP4", "NVFP4A16"])
def test_compressed_tensors(preset, tmp_path):
    root, others = linear_layers(tmp_path)
    compressor, quantization = compress(root, preset)
    quantized = {name: tensor.clone() for name, tensor in root.state_dict().items()}
    compressor.decompress_model(root)
    values = {name: tensor for name, tensor in root.state_dict().items() if name.endswith(".weight")}
    is_rounded = any(value.dtype == torch.bfloat16 for value in values.values()) and "NVFP4" in preset
    check(tmp_path, others, quantized, values, quantization, 2**-7 if is_rounded else 0)


@pytest.mark.parametrize(
    ("preset", "dtype"),
    [("W4A16", torch.bfloat16), ("W4A16_ASYM", torch.float16), ("W4A16_ASYM", torch.float32)],
    ids=str,
)
def test_compressed_tensors_int4(preset, dtype, tmp_path):
    root, others = linear_layers(tmp_path)
    compressor, quantization = compress(root.to(dtype), preset)
    quantized = {name: tensor.clone() for name, tensor in root.state_dict().items()}
    compressor.decompress_model(root)
    values = {name: tensor for name, tensor in root.state_dict().items() if name.endswith(".weight")}
    check(tmp_path, others, quantized, values, quantization, 2**-8 if dtype == torch.bfloat16 else 2**-11)


@pytest.fixture
def modelopt(monkeypatch):
    # ModelOpt decorates a helper with this, which later releases of PyTorch lack.
    monkeypatch.setattr(torch.jit, "script", lambda function: function, raising=False)
    return importlib.import_module("modelopt.torch.quantization.qtensor")


def test_modelopt_fp8(modelopt, tmp_path):
    root, others = linear_layers(tmp_path)
    quantized, values = {}, {}
    for name, w in root.state_dict().items():
        packed, scale = modelopt.FP8QTensor.quantize(w)
        quantized |= {name: packed._quantized_data, f"{name}_scale": scale}
        values[name] = packed.dequantize(torch.float32, scale=scale)
    check(tmp_path, others, quantized, values, {"quant_method": "modelopt", "quant_algo": "FP8"})


def test_modelopt_nvfp4(modelopt, tmp_path):
    root, others = linear_layers(tmp_path)
    quantized, values = {}, {}
    for name, w in root.state_dict().items():
        packed, scale, overall = modelopt.NVFP4QTensor.quantize(w, 16)
        quantized |= {name: packed._quantized_data, f"{name}_scale": scale, f"{name}_scale_2": overall}
        values[name] = packed.dequantize(
            torch.float32, scale=scale, double_scale=overall, block_sizes={-1: 16}
        )
    check(tmp_path, others, quantized, values, {"quant_method": "modelopt", "quant_algo": "NVFP4"})


@pytest.mark.parametrize(
    ("block", "scales"), [((128, 128), "float"), ((128, 128), "ue8m0"), ((1, 32), "ue8m0"), (None, "float")]
)
def test_transformers_fp8(block, scales, tmp_path):
    root, others = linear_layers(tmp_path)
    config = FineGrainedFP8Config(weight_block_size=block, scale_fmt=scales)
    quantizer = type("Quantizer", (), {"quantization_config": config})
    quantized, values = Fp8Quantize(quantizer).convert(root.state_dict()), {}
    for name in root.state_dict():
        parts = {"weight": quantized[name], "weight_scale_inv": quantized[f"{name}_scale_inv"].float()}
        values |= Fp8Dequantize(quantizer).convert(parts, full_layer_name=name)
    check(tmp_path, others, quantized, values, config.to_dict())
