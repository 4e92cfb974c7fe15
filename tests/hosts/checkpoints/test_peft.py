"""PEFT, Trainer and accelerate on models whose experts run on turnout."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests.pytorch.hf_checkpoints import experts_weights, load, write_quantized
from tests.pytorch.test_hf_mxfp4 import load_dequantized, write_checkpoint
from tests.pytorch.test_hf_packed import BLOCK_FP8
from turnout.hf import TurnoutConfig


@pytest.fixture(params=["gpt_oss", "stored", "quantized", "quantized from fused tensors"])
def models(request, tmp_path):
    """A function that loads a model with packed experts, and one such model with plain ones."""
    if request.param == "gpt_oss":
        return lambda **options: load(tmp_path, **options), load_dequantized(write_checkpoint(tmp_path))
    folder, eager = write_quantized(tmp_path, "deepseek", BLOCK_FP8)
    if request.param == "stored":
        return lambda **options: load(folder, **options), eager
    if request.param == "quantized from fused tensors":
        eager.save_pretrained(tmp_path / "plain", save_original_format=False)
    config = TurnoutConfig("nvfp4")
    return lambda **options: load(tmp_path / "plain", quantization_config=config, **options), eager


def test_an_adapter_elsewhere_trains_and_loads_again(models, tmp_path):
    packed, _ = models
    model, tokens = get_peft_model(packed(), LoraConfig(target_modules=["q_proj"])), torch.randint(97, (4, 9))
    before = model(tokens).logits
    train(model, tokens, tmp_path / "run")
    assert (model.eval()(tokens).logits - before).norm() > 1e-3 * before.norm()
    model.save_pretrained(tmp_path / "adapter")
    (again := packed()).load_adapter(str(tmp_path / "adapter"))
    torch.testing.assert_close(again(tokens).logits, model(tokens).logits)


def train(model, tokens, folder, steps=2, resume=False):
    settings = {"max_steps": steps, "save_steps": 2, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(folder, use_cpu=True, report_to="none", **settings)
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)


def test_trainer_resumes_a_packed_model(models, tmp_path):
    packed, _ = models
    whole, resumed, tokens = packed(), packed(), torch.randint(97, (1, 9))
    train(whole, tokens, tmp_path / "whole", 3)
    train(packed(), tokens, tmp_path / "halves")
    train(resumed, tokens, tmp_path / "halves", 3, resume=True)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    torch.testing.assert_close(experts_weights(resumed), experts_weights(packed()), rtol=0, atol=0)


def test_a_device_map_with_a_layer_on_disk(models, tmp_path):
    packed, _ = models
    whole, tokens = packed(), torch.randint(97, (2, 7))
    places = {f"model.{name}": "cpu" for name in ("embed_tokens", "norm", "rotary_emb", "layers.0")}
    split = packed(
        device_map=places | {"lm_head": "cpu", "model.layers.1": "disk"}, offload_folder=tmp_path / "o"
    )
    assert all(p.is_meta for p in split.model.layers[1].mlp.experts.parameters())
    assert torch.equal(split(tokens).logits, whole(tokens).logits)
