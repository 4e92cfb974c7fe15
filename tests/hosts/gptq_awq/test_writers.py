"""Checkpoints that GPTQModel and AutoAWQ packed, against the values that they were given."""

import importlib.util
import sys

import pytest
import torch
from torch import nn
from transformers import AwqConfig

from tests.hosts.checkpoints.writing import check, linear_layers


def package_alone(name, monkeypatch, **attributes):
    """Skips a package's `__init__`, which imports every model that it can quantize, and patches them."""
    monkeypatch.setitem(
        sys.modules, name, package := importlib.util.module_from_spec(importlib.util.find_spec(name))
    )
    vars(package).update(attributes)


def round_to_nearest(layer, length, symmetric=False):
    """Puts a layer's weight on its grid. Returns float16 scales and zero points, each [out, groups]."""
    groups = layer.weight.data.unflatten(1, (-1, length))
    groups[3, 0].abs_()  # Its zero point is 0, which GPTQ's first format cannot hold in its own four bits.
    low, high = groups.amin(-1, True).clamp(max=0), groups.amax(-1, True)
    scales = (torch.maximum(-low, high) / 7.5 if symmetric else (high - low) / 15).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round()
    groups.copy_((((groups / scales).round() + zeros).clamp(0, 15) - zeros) * scales)
    return scales[..., 0], zeros[..., 0]


def pack_each(folder, pack, quantization):
    root, others = linear_layers(folder)
    quantized = {}
    for name, layer in root.named_modules():
        if isinstance(layer, nn.Linear):
            quantized |= pack(layer).state_dict(prefix=f"{name}.")
    check(folder, others, quantized, root.state_dict(), quantization)


@pytest.mark.parametrize(("format", "symmetric"), [("gptq", True), ("gptq", False), ("gptq_v2", False)])
def test_gptqmodel(format, symmetric, tmp_path, monkeypatch):
    package_alone("gptqmodel", monkeypatch, DEBUG_ON=False)
    package_alone("gptqmodel.models", monkeypatch)
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import FORMAT, QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    options = {"bits": 4, "group_size": 64, "sym": symmetric, "desc_act": False}
    config = QuantizeConfig(format=FORMAT(format), offload_to_disk=False, **options)

    def pack(layer):
        packed = TorchLinear(in_features=layer.in_features, out_features=layer.out_features, **options)
        packed.pack_original(layer, *round_to_nearest(layer, 64, symmetric), packed.g_idx)
        if format == "gptq":
            convert_gptq_v2_to_v1_format_module(packed, config)
        return packed

    pack_each(tmp_path, pack, config.to_dict())


def test_autoawq(tmp_path, monkeypatch):
    package_alone("awq", monkeypatch)
    from awq.modules.linear.gemm import WQLinear_GEMM

    def pack(layer):
        scales, zeros = round_to_nearest(layer, 128)
        return WQLinear_GEMM.from_linear(layer, 4, 128, scales=scales.T, zeros=zeros.T)

    pack_each(tmp_path, pack, AwqConfig(bits=4, group_size=128).to_dict())
