"""A small model for a format's own writer to quantize, and the check of what it wrote."""

import copy

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from tests.pytorch.hf_checkpoints import assert_packed_and_alike, edit_config, load, make_model
from turnout.torch import load_experts


def linear_layers(folder):
    """The weights of a saved model's attention and experts, as linear layers under the checkpoint's names."""
    make_model(hidden=256, width=128).save_pretrained(folder)
    root, tensors = nn.Module(), load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parent, (*path, last, _) = root, name.split(".")
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = getattr(parent, part)
        parent.add_module(last, layer := nn.Linear(1, 1, bias=False))
        layer.weight = nn.Parameter(tensors.pop(name))
        layer.out_features, layer.in_features = layer.weight.shape
    return root, tensors


def check(folder, others, quantized, values, quantization, tolerance=0.0):
    """`tolerance` is for a writer that decodes in bfloat16."""
    save_file(others | {name: t.contiguous() for name, t in quantized.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=quantization)
    ours, layer = load(folder), load_experts(folder, 1, dtype=torch.float32)
    eager = copy.deepcopy(ours).dequantize()
    eager.set_experts_implementation("eager")
    assert_packed_and_alike(ours, eager)
    eager.save_pretrained(folder / "decoded")
    decoded = load_file(folder / "decoded" / "model.safetensors")
    for name, value in values.items():
        torch.testing.assert_close(decoded[name], value.float(), rtol=tolerance, atol=0)
    experts = eager.model.layers[1].mlp.experts
    assert torch.equal(layer["w_up"].dequantize().mT, experts.gate_up_proj)
    assert torch.equal(layer["w_down"].dequantize().mT, experts.down_proj)
