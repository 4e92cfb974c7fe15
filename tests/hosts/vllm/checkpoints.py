"""Tiny checkpoints with quantized experts, each beside a plain one that has the same values."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

from tests.checkpoint_files import gpt_oss_layer, projection
from tests.pytorch.hf_checkpoints import edit_config, load

VOCABULARY, LAYERS, EXPERTS, HIDDEN, WIDTH = 97, 2, 4, 128, 256
_SIZES = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "num_experts_per_tok": 2,
    "initializer_range": 0.08,
    "bos_token_id": None,
    "eos_token_id": None,
}
_MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH, "norm_topk_prob": True},
    "glm4_moe": {"n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH, "first_k_dense_replace": 0},
    # Three blocks, which two ranks cannot share evenly.
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": 96, "sliding_window": 16},
}
# vLLM has no quantized linear layers on this platform.
_PLAIN = ["lm_head"] + [
    f"model.layers.{layer}.{name}"
    for layer in range(LAYERS)
    for name in ("mlp.gate", *(f"self_attn.{part}_proj" for part in "qkvo"))
]


def _compressed(format, weights, rows=None):
    scheme = {"targets": ["Linear"], "weights": {"symmetric": True} | weights, "input_activations": rows}
    groups = {"config_groups": {"all": scheme}, "quantization_status": "compressed"}
    return {"quant_method": "compressed-tensors", "format": format, "ignore": _PLAIN} | groups


def _floats(bits, strategy, **more):
    return {"type": "float", "num_bits": bits, "strategy": strategy} | more


def _mx(bits, **more):
    return _floats(bits, "group", group_size=32, scale_dtype="torch.uint8", **more)


def _integers(group, symmetric=True, **more):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group, "symmetric": symmetric}
    return _compressed("pack-quantized", weights | more)


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": _PLAIN, "group_size": 16}


class Case(NamedTuple):
    format: str | None = None  # Of the `Quantized` that turnout must get.
    layout: str | None = None  # Of `projection`.
    quantization: dict | None = None
    model: str = "qwen3_moe"
    scale_name: str = "weight_scale_inv"


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "modules_to_not_convert": _PLAIN}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": True, "desc_act": False}
_AWQ = {
    "quant_method": "awq",
    "bits": 4,
    "group_size": 32,
    "zero_point": True,
    "modules_to_not_convert": _PLAIN,
}
CASES = {
    "plain": Case(),
    "shared_expert": Case(model="glm4_moe"),
    "gpt_oss": Case(model="gpt_oss"),
    "gpt_oss_mxfp4": Case("mxfp4", "gpt_oss", {"quant_method": "mxfp4"}, "gpt_oss"),
    "fp8_blocks": Case("fp8", "deepseek", _FP8 | {"weight_block_size": [128, 128]}),
    "fp8_tensor": Case("fp8", "fp8_tensor", _FP8),
    "fp8_store_mxfp4": Case("mxfp4", "deepseek_v4", _FP8 | {"store_dtype": "mxfp4"}),
    "modelopt_fp8": Case("fp8", "fp8_tensor", _modelopt("FP8")),
    "modelopt_mxfp8": Case("mxfp8", "mxfp8", _modelopt("MXFP8"), scale_name="weight_scale"),
    "modelopt_nvfp4": Case("nvfp4", "modelopt", _modelopt("NVFP4")),
    "compressed_fp8_blocks": Case(
        "fp8",
        "fp8_blocks",
        _compressed(
            "float-quantized",
            _floats(8, "block", block_structure=[128, 128]),
            _floats(8, "group", group_size=128, dynamic=True),
        ),
    ),
    "compressed_fp8_rows": Case(
        "fp8",
        "fp8_rows",
        _compressed("float-quantized", _floats(8, "channel"), _floats(8, "token", dynamic=True)),
    ),
    "compressed_int4": Case("int4", "int4", _integers(32)),
    "compressed_int4_zero_points": Case("int4", "int4_asymmetric", _integers(128, symmetric=False)),
    "gptq": Case("int4", "int4", _GPTQ),
    "awq": Case("int4", "awq", _AWQ),
    "compressed_mxfp8": Case(
        "mxfp8",
        "mxfp8",
        _compressed("mxfp8-quantized", _mx(8), _mx(8, dynamic=True)),
        scale_name="weight_scale",
    ),
    "compressed_mxfp4": Case("mxfp4", "mxfp4_packed", _compressed("mxfp4-pack-quantized", _mx(4))),
    "compressed_nvfp4": Case(
        "nvfp4",
        "compressed_tensors",
        _compressed("nvfp4-pack-quantized", _floats(4, "tensor_group", group_size=16)),
    ),
}


class Checkpoint(NamedTuple):
    folder: Path
    reference: torch.nn.Module  # transformers' own experts, in float32.


def _quantize_projections(case, tensors, values, random):
    for key in filter(re.compile(r"experts\.\d+\.\w+\.weight").search, list(values)):
        own, values[key] = projection(case.layout, *tensors.pop(key).shape, random)
        if case.layout == "deepseek_v4":  # As its model hands them to the layer.
            own = {"weight": own["weight"].view(np.uint8), "weight_scale": own["scale"].view(np.uint8)}
        if case.quantization is _GPTQ:  # vLLM takes only its symmetric form, which has no need of `qzeros`.
            own = {"qweight": own["weight_packed"].T.copy(), "scales": own["weight_scale"].T.copy()}
        for name, tensor in own.items():
            tensors[key.removesuffix("weight") + name.replace("weight_scale_inv", case.scale_name)] = tensor


def _quantize_gpt_oss(case, tensors, values, random):
    for prefix in (f"model.layers.{layer}.mlp.experts." for layer in range(LAYERS)):
        packed, decoded = gpt_oss_layer(EXPERTS, HIDDEN, _MODELS["gpt_oss"]["intermediate_size"], random)
        for role, name in (("up", "gate_up_proj"), ("down", "down_proj")):
            del tensors[prefix + name]
            values[prefix + name] = decoded[f"w_{role}"].copy()
            values[f"{prefix}{name}_bias"] = decoded[f"b_{role}"]
        tensors |= {prefix + name: tensor for name, tensor in packed.items()}


def write(folder, name, seed=0):
    case, plain, served = CASES[name], folder / "plain", folder / "served"
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(case.model, **_SIZES | _MODELS[case.model])
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        if key.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.5)
    model.bfloat16().float().save_pretrained(plain)
    if case.layout is None:
        return Checkpoint(plain, load(plain, "eager"))
    values = load_file(plain / "model.safetensors")
    tensors, quantize = dict(values), _quantize_gpt_oss if case.model == "gpt_oss" else _quantize_projections
    quantize(case, tensors, values, np.random.default_rng(seed))
    config.architectures = [type(model).__name__]
    config.save_pretrained(served)
    edit_config(served, quantization_config=case.quantization)
    for place, contents in ((plain, values), (served, tensors)):
        save_file(contents, place / "model.safetensors", {"format": "pt"})
    return Checkpoint(served, load(plain, "eager"))
