"""Small transformers models on disk, plain or with their linear layers and experts in a quantized layout."""

import json
import re

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file, save_file

import turnout.hf  # noqa: F401
from tests.checkpoint_files import projection, save_shards
from tests.pytorch.test_hf_models import MODELS, SHARED, logits_and_gradients

_QUANTIZED = re.compile(r"(experts\.\d+\.\w+|shared_experts?\.\w+|[qo]_proj)\.weight")


def make_model(name="qwen3_moe", width=64, hidden=64):
    sizes = SHARED | MODELS[name] | {"hidden_size": hidden, "intermediate_size": width}
    sizes |= {"moe_intermediate_size": width} if "moe_intermediate_size" in sizes else {}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(name, **sizes))
    for parameter_name, parameter in model.named_parameters():
        if parameter_name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter)
    return model


def edit_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | fields))


def write_quantized(folder, layout, quantization, name="qwen3_moe", width=64, change=lambda tensors: tensors):
    """Writes `folder / "quantized"`, and returns it with the eager model that has the same values."""
    plain, quantized = folder / "plain", folder / "quantized"
    make_model(name, width).save_pretrained(plain)
    values, random = load_file(plain / "model.safetensors"), np.random.default_rng(0)
    tensors = dict(values)
    for key in filter(_QUANTIZED.search, list(values)):
        own, values[key] = projection(layout, *tensors.pop(key).shape, random)
        tensors |= {key.removesuffix("weight") + last: tensor for last, tensor in own.items()}
    save_file(values, plain / "model.safetensors", {"format": "pt"})
    quantized.mkdir()
    (quantized / "config.json").write_text((plain / "config.json").read_text())
    if quantization:
        edit_config(quantized, quantization_config=quantization)
    return save_shards(change(tensors), quantized), load(plain, "eager")


def load(folder, experts="turnout_packed", dtype=torch.float32, **options):
    options["use_kernels"] = False  # Later releases would fetch attention kernels.
    options |= {"experts_implementation": experts} if experts else {}
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", dtype=dtype, **options
    )


def experts_weights(model):
    return {name: p for name, p in model.named_parameters() if ".experts." in name and "bias" not in name}


def assert_packed_and_alike(ours, eager, device="cpu"):
    """The experts are frozen and small, and the logits and every other gradient are those of `eager`."""
    packed, plain = experts_weights(ours), experts_weights(eager)
    assert not any(p.requires_grad or p.is_floating_point() for p in packed.values())
    assert sum(p.nbytes for p in packed.values()) <= 1.1 * sum(p.numel() for p in plain.values())
    tokens = torch.randint(97, (3, 11), device=device)
    got, want = (logits_and_gradients(model.to(device).train(), tokens) for model in (ours, eager))
    for name in want.keys() - plain.keys():
        assert (got[name] - want[name]).norm() <= 5e-5 * want[name].norm(), name
    ours.zero_grad()
    eager.zero_grad()
