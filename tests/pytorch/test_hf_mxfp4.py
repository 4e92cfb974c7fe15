"""GPT-OSS with packed MXFP4 experts, against the model that transformers dequantizes from the same folder."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from transformers.quantizers import auto, quantizer_mxfp4

from tests.checkpoint_files import gpt_oss_layer, save_shards
from tests.pytorch.hf_checkpoints import load
from tests.pytorch.test_hf_models import (
    MODELS,
    SHARED,
    assert_static_cache_compiles_whole,
    generate,
    logits_and_gradients,
)

SIZES = SHARED | MODELS["gpt_oss"] | {"hidden_size": 64, "intermediate_size": 96}
SIZES["layer_types"] = ["full_attention"] * 2  # transformers compiles a sliding window's cache twice.


def write_checkpoint(folder, without=None):
    config = transformers.AutoConfig.for_model("gpt_oss", **SIZES)
    state = transformers.AutoModelForCausalLM.from_config(config).state_dict()
    tensors = {name: tensor.numpy() for name, tensor in state.items() if ".experts." not in name}
    for layer in range(config.num_hidden_layers):
        packed, _ = gpt_oss_layer(8, 64, 96, np.random.default_rng(layer))
        tensors |= {f"model.layers.{layer}.mlp.experts.{name}": tensor for name, tensor in packed.items()}
    tensors.pop(without, None)
    skipped = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    quantization = {"quant_method": "mxfp4", "modules_to_not_convert": skipped}
    (folder / "config.json").write_text(
        json.dumps(config.to_diff_dict() | {"quantization_config": quantization})
    )
    return save_shards(tensors, folder)


def load_dequantized(folder, experts="eager"):
    return load(folder, experts, quantization_config=transformers.Mxfp4Config(dequantize=True)).float()


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path)


def test_experts_stay_packed_and_match_in_both_passes(folder, device):
    ours, eager = load(folder).to(device), load_dequantized(folder).to(device)
    weights = [p for name, p in ours.named_parameters() if ".experts." in name and "bias" not in name]
    assert sum(p.nbytes for p in weights) == 2 * 8 * 3 * 64 * 96 * 17 // 32
    tokens = torch.randint(97, (3, 11), device=device)
    got, want = logits_and_gradients(ours.train(), tokens), logits_and_gradients(eager.train(), tokens)
    for name, reference in want.items():
        if not name.endswith(("gate_up_proj", "down_proj")):
            assert (got[name] - reference).norm() <= 5e-5 * reference.norm(), name
    assert torch.equal(generate(ours, tokens), generate(eager, tokens))


def test_in_bfloat16_it_is_as_close_as_the_dequantized_experts(folder, device):
    packed, exact = load(folder, dtype=torch.bfloat16), load_dequantized(folder)
    packed, exact = (model.to(device).model.layers[0].mlp.experts for model in (packed, exact))
    weights, ids = torch.rand(40, 8, device=device).topk(2)
    x = torch.randn(40, 64, device=device).bfloat16()
    got, want = packed(x, ids, weights), exact(x.float(), ids, weights)
    assert got.dtype == torch.bfloat16
    assert (got - want).norm() < 2**-7 * want.norm()


def test_generate_with_a_static_cache_compiles_whole(folder, device):
    assert_static_cache_compiles_whole(load(folder).to(device), load_dequantized(folder).to(device), device)


def test_a_trained_model_saves_its_experts_as_they_came(folder, tmp_path):
    model = load(folder)
    model.gradient_checkpointing_enable()
    logits_and_gradients(model.train(), tokens := torch.randint(97, (2, 7)))
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    model.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved")
    assert torch.equal(again(tokens).logits, model.eval()(tokens).logits)
    name = "model.layers.1.mlp.experts.down_proj_blocks"
    original, _ = gpt_oss_layer(8, 64, 96, np.random.default_rng(1))
    assert np.array_equal(load_file(tmp_path / "saved/model.safetensors")[name], original["down_proj_blocks"])


def test_dequantized_experts_still_train_through_turnout(folder):
    model = load_dequantized(folder, "turnout")
    gradients = logits_and_gradients(model, torch.randint(97, (2, 7)))
    assert gradients["model.layers.0.mlp.experts.down_proj"].any()


@pytest.mark.parametrize("experts", ["turnout", "turnout_nvfp4"])
def test_other_implementations_leave_the_checkpoint_to_transformers(folder, experts, monkeypatch):
    monkeypatch.setattr(quantizer_mxfp4, "is_accelerate_available", lambda: True)
    monkeypatch.setattr(quantizer_mxfp4, "is_kernels_available", lambda: False)
    model = load(folder, experts, torch.bfloat16)
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "mxfp4", quantizer_mxfp4.Mxfp4HfQuantizer)
    stock = load(folder, experts, torch.bfloat16)
    assert model.config.to_dict() == stock.config.to_dict()
    torch.testing.assert_close(model.state_dict(), stock.state_dict(), rtol=0, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    gradients = logits_and_gradients(model, torch.randint(97, (2, 7)))
    assert gradients["model.layers.0.mlp.experts.down_proj"].any()


def test_a_missing_scale_or_a_truncated_shard_is_named(tmp_path):
    name = "model.layers.1.mlp.experts.down_proj_scales"
    with pytest.raises(ValueError, match=f"{name} is missing"):
        load(write_checkpoint(tmp_path, without=name))
    shard = write_checkpoint(tmp_path) / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-3])
    with pytest.raises(ValueError, match=r"truncated: it lacks 3 bytes of model\.layers"):
        load(tmp_path)


def test_hiding_the_configuration_does_not_leave_random_experts(folder):
    with pytest.raises(ValueError, match=r"proj_scales, .*quantization_config=None"):
        load(folder, quantization_config=None)


def test_packed_experts_refuse_another_implementation(folder):
    model = load(folder)
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match="need experts_implementation='turnout_packed', got 'eager'"):
        model(torch.randint(97, (1, 3)))
