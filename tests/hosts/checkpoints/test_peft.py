"""PEFT, Trainer and accelerate on models whose experts run on turnout."""

import copy
import pkgutil

import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model

from tests.pytorch.hf_checkpoints import experts_weights, load, write_quantized
from tests.pytorch.test_hf_models import assert_same_step, both_models
from tests.pytorch.test_hf_mxfp4 import load_dequantized, write_checkpoint
from tests.pytorch.test_hf_packed import BLOCK_FP8, fp8_experts
from turnout.hf import TurnoutConfig, _private

ON_EXPERTS = {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
REFUSAL = r"PEFT cannot adapt .*_proj, which is quantized"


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


def test_an_adapter_on_packed_experts_is_refused(models, tmp_path):
    packed, plain = models
    config = LoraConfig(target_modules=["q_proj"], **ON_EXPERTS)
    get_peft_model(plain, copy.deepcopy(config)).save_pretrained(adapter := tmp_path / "adapter")
    for attempt in (
        lambda model: get_peft_model(model, copy.deepcopy(config)),
        lambda model: model.add_adapter(copy.deepcopy(config)),
        lambda model: PeftModel.from_pretrained(model, adapter),
        lambda model: model.load_adapter(str(adapter)),
    ):
        with pytest.raises(NotImplementedError, match=REFUSAL):
            attempt(packed())
    owner, function = _private.WRAPPED["inject_parameters"]
    assert getattr(pkgutil.resolve_name(owner), function).__wrapped__


@pytest.mark.parametrize("targets", ["all-linear", ["q_proj", "gate_proj", "up_proj", "down_proj"]])
def test_targets_that_peft_turns_into_the_experts_are_refused(targets, tmp_path):
    folder, eager = write_quantized(tmp_path, "deepseek", BLOCK_FP8)
    adapted = get_peft_model(eager, LoraConfig(target_modules=copy.copy(targets)))
    assert any("experts" in name and "lora" in name for name, _ in adapted.named_parameters())
    with pytest.raises(NotImplementedError, match=REFUSAL):
        get_peft_model(load(folder), LoraConfig(target_modules=targets))


def test_an_adapter_on_transformers_fp8_experts_is_refused():
    model = torch.nn.ModuleDict({"experts": fp8_experts("deepseek", 128)[0]})
    adapted = get_peft_model(model, LoraConfig(target_modules=[], **ON_EXPERTS))
    with pytest.raises(NotImplementedError, match=REFUSAL):
        adapted.experts(torch.randn(3, 128), torch.zeros(3, 1).long(), torch.ones(3, 1))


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


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
def test_an_adapter_on_plain_experts_trains_as_without_turnout(name):
    models = []
    for model in both_models(name, "cpu"):
        torch.manual_seed(0)
        models.append(
            get_peft_model(model, LoraConfig(target_modules=[], init_lora_weights=False, **ON_EXPERTS))
        )
        model.requires_grad_()
    assert_same_step(*models, "cpu")
