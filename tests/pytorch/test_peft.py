"""PEFT's LoRA on experts that run on turnout, against PEFT's own on eager experts."""

import copy
import functools
import pkgutil
import subprocess
import sys
from unittest import mock

import pytest
import torch
import transformers
from peft import PeftModel, get_peft_model, prepare_model_for_kbit_training
from peft.helpers import rescale_adapter_scale
from safetensors.torch import load_file

from tests.pytorch.hf_checkpoints import load
from tests.pytorch.peft_models import (
    EXPERTS,
    Checkpoint,
    adapted,
    assert_alike,
    assert_near,
    config,
    step,
    tokens_on,
    trainable,
)
from tests.pytorch.test_hf_experts import CLASSES, assert_matches, build, build_or_skip
from tests.pytorch.test_hf_packed import fp8_experts
from turnout.hf import TurnoutConfig, _forward
from turnout.hf._weights import traits_of
from turnout.peft import _private

MAIN_KINDS = ["qwen3_moe", "qwen3_moe in nvfp4", "stored gpt_oss"]
KINDS = [*MAIN_KINDS, "gpt_oss", "gpt_oss in mxfp8", "llama4_text", "llama4_text in mxfp4", "stored fp8"]
KINDS += ["stored gptq", "granitemoe in int4"]


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return functools.cache(lambda kind: Checkpoint(kind, tmp_path_factory.mktemp("model")))


@pytest.fixture(params=MAIN_KINDS)
def checkpoint(request, checkpoints):
    return checkpoints(request.param)


def logits(model):
    return model.eval()(tokens_on()).logits


def test_peft_has_every_private_name_that_turnout_uses(checkpoints):
    for owner, function in _private.WRAPPED.values():
        assert getattr(pkgutil.resolve_name(owner), function).__wrapped__
    wrappers = filter(_private.is_wrapper, adapted(checkpoints("qwen3_moe").eager()).modules())
    assert [getattr(wrapper, _private.IS_OUT_IN) for wrapper in wrappers] == [True] * 4


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_is_pefts_own_and_builds_no_merged_weight(kind, checkpoints, device):
    ours, eager = checkpoints(kind).both(device)
    assert sum("experts" in name for name in trainable(ours)) == 8
    merging = mock.patch("torch.nn.utils.parametrize.register_parametrization", side_effect=AssertionError)
    with merging, mock.patch.object(_forward, "_unfused", side_effect=AssertionError):
        got = step(ours, tokens_on(device))
    assert_near(got, step(eager, tokens_on(device)))


@pytest.mark.parametrize(
    "options",
    [
        {"target_parameters": EXPERTS[:1]},
        {"target_parameters": EXPERTS[1:], "target_modules": []},
        {"target_parameters": ["layers.1.mlp.experts.down_proj", "experts.gate_up_proj_bias", EXPERTS[0]]},
        {"use_rslora": True, "rank_pattern": {"down_proj": 3}, "alpha_pattern": {"gate_up_proj": 1}},
        {"target_parameters": None, "target_modules": "all-linear"},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=["up", "down", "bias", "patterns", "all-linear", "modules_to_save"],
)
def test_options_of_the_configuration(options, checkpoint):
    assert_alike(*checkpoint.both(**options))


@pytest.mark.parametrize("rank", [256, 257])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss in mxfp8", "llama4_text"])
def test_the_largest_fused_rank_and_the_next(kind, rank, checkpoints):
    assert_alike(*checkpoints(kind).both(r=rank))


def test_gpt_oss_as_stored_refuses_a_larger_rank(checkpoints):
    with pytest.raises(ValueError, match="lora_up_a must have a rank from 1 to 256"):
        logits(adapted(checkpoints("stored gpt_oss").ours(), r=257))


@pytest.mark.parametrize("kind", ["qwen3_moe", "stored fp8"])
def test_a_gate_that_is_not_fused(kind, checkpoints, device):
    models = checkpoints(kind).both(device)
    for model in models:
        for layer in model.base_model.model.model.layers:
            layer.mlp.experts.get_base_layer().act_fn = torch.nn.Tanh()
    assert_alike(*models, device)


def with_adapter(module):
    targets = [f"experts.{name}" for name in traits_of(module).names]
    model = adapted(torch.nn.ModuleDict({"experts": module}), target_modules=[], target_parameters=targets)
    model.experts.config = module.config
    return model.experts.requires_grad_()


@pytest.mark.parametrize("name", CLASSES)
def test_every_experts_class(name):
    assert_matches(with_adapter(build_or_skip(name)), "eager")


def test_a_subclass_cannot_drop_the_adapter(checkpoints):
    def override_forward(module):
        class Experts(type(module)):
            def forward(self, x, ids, weights, **ignored):
                return super().forward(x, ids, weights)

        module.__class__ = Experts
        return module

    assert_matches(with_adapter(override_forward(build("Qwen3MoeExperts"))), "eager")
    override_forward((packed := checkpoints("qwen3_moe in nvfp4").ours()).model.layers[0].mlp.experts)
    with pytest.raises(NotImplementedError, match="overrides forward, so its packed down_proj"):
        logits(adapted(packed))


def test_a_model_that_has_been_saved(checkpoint, tmp_path):
    (model := checkpoint.ours()).save_pretrained(tmp_path)
    assert_alike(model := adapted(model), adapted(checkpoint.eager()))
    if checkpoint.is_packed:
        torch.testing.assert_close(model.unload().dequantize().state_dict(), checkpoint.eager().state_dict())


def test_experts_that_train_beside_their_adapter(checkpoints):
    assert_alike(*(model.requires_grad_() for model in checkpoints("qwen3_moe").both()))


def test_a_recipe(checkpoints):
    ours, eager = (model.base_model.model for model in checkpoints("qwen3_moe").both(lora_alpha=16))
    ours.set_experts_implementation("turnout_mxfp8")
    got, want = (layer_step(model.model.layers[0].mlp.experts, 64) for model in (ours, eager))
    assert_near(got, want, 0.1)
    assert not torch.allclose(got["y"], want["y"], rtol=1e-3, atol=1e-3)


def layer_step(experts, hidden, dtype=torch.float32, device="cpu"):
    torch.manual_seed(3)
    weights, ids = torch.rand(40, 4, device=device).topk(2)
    x, grad = torch.randn(2, 40, hidden, device=device).bfloat16().to(dtype)
    y = experts(x, ids, weights)
    y.backward(grad)
    return {"y": y.float()} | {name: p.grad.float() for name, p in trainable(experts).items()}


@pytest.mark.parametrize("how", ["float32 adapter", "bfloat16 adapter", "autocast"])
def test_in_bfloat16(how, checkpoint, device):
    dtype = torch.float32 if how == "autocast" else torch.bfloat16
    ours, exact = checkpoint.ours(dtype=dtype).to(device), adapted(checkpoint.eager()).to(device)
    ours = get_peft_model(ours, config(), autocast_adapter_dtype=how == "float32 adapter")
    assert {p.dtype for p in trainable(ours).values()} == {dtype if "bf" in how else torch.float32}
    ours.load_state_dict(trainable(exact), strict=False)
    ours, exact = (model.base_model.model.model.layers[0].mlp.experts for model in (ours, exact))
    with torch.autocast(device.type, torch.bfloat16, enabled=how == "autocast"):
        got = layer_step(ours, 64, dtype, device)
    # GPT-OSS's clamp has a gradient that jumps, where rounding moves a value across the limit.
    assert_near(
        got, layer_step(exact, 64, device=device), 0.1 if hasattr(exact.get_base_layer(), "limit") else 0.02
    )


@pytest.mark.parametrize("layout", ["deepseek", "deepseek_v4"])
def test_experts_that_transformers_keeps_in_fp8(layout):
    packed, values = fp8_experts(layout, 128)
    plain = copy.deepcopy(packed)
    for name, value in values.items():
        delattr(plain, name), delattr(plain, f"{name}_scale_inv")
        setattr(plain, name, torch.nn.Parameter(value.float()))
    ours, other = (adapted(torch.nn.ModuleDict({"experts": m}), target_modules=[]) for m in (packed, plain))
    assert_near(layer_step(ours.experts, 128), layer_step(other.experts, 128))
    for merge in (ours.merge_and_unload, ours.experts.merge):
        with pytest.raises(
            NotImplementedError, match=r"cannot be merged into \w+_proj while that is quantized"
        ):
            merge()


@pytest.mark.parametrize("option", [{"use_dora": True}, {"lora_dropout": 0.1}, {"lora_bias": True}], ids=str)
def test_variants_are_refused_by_name(option, checkpoint):
    model = checkpoint.ours()
    names = list(model.state_dict())
    with pytest.raises(ValueError, match=next(iter(option))):
        adapted(model, target_modules=[], **option)
    assert list(model.state_dict()) == names


def test_a_batch_of_mixed_adapters_is_refused(checkpoint):
    with pytest.raises(ValueError, match="mixed"):
        adapted(checkpoint.ours()).eval()(tokens_on(), adapter_names=["default", "__base__", "default"])


@pytest.mark.parametrize("kind", [*MAIN_KINDS, "llama4_text in mxfp4", "stored gptq"])
def test_files_are_pefts_own_and_load_with_or_without_turnout(kind, checkpoints, tmp_path):
    checkpoint = checkpoints(kind)
    ours, eager = checkpoint.both()
    files = []
    for name, model in (("ours", ours), ("eager", eager)):
        model.save_pretrained(tmp_path / name)
        files.append(load_file(tmp_path / name / "adapter_model.safetensors"))
    torch.testing.assert_close(*files, rtol=0, atol=0)
    want = logits(eager)
    assert_near(logits(PeftModel.from_pretrained(checkpoint.eager(), tmp_path / "ours")), want)
    for options in ({}, {"low_cpu_mem_usage": True}):
        assert_near(logits(PeftModel.from_pretrained(checkpoint.ours(), tmp_path / "eager", **options)), want)
    (model := checkpoint.ours()).load_adapter(str(tmp_path / "eager"))
    assert_near(logits(model), want)
    options = {"quantization_config": TurnoutConfig(checkpoint.format)} if checkpoint.format else {}
    assert_near(logits(load(str(tmp_path / "ours"), **options)), want)


def test_packed_experts_need_no_import(checkpoints):
    program = f"""
import peft, transformers, turnout.hf
model = transformers.AutoModelForCausalLM.from_pretrained(
    {str(checkpoints("stored gpt_oss").folder)!r}, experts_implementation="turnout_packed", use_kernels=False
)
model.add_adapter(peft.LoraConfig(target_modules=["q_proj"], target_parameters={EXPERTS}))
assert sum("experts" in name for name, p in model.named_parameters() if p.requires_grad) == 8
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_pickled_model_needs_no_import(checkpoints, tmp_path):
    model = adapted(checkpoints("qwen3_moe in nvfp4").ours())
    torch.save((model, tokens_on(), logits(model)), tmp_path / "model.pt")
    program = f"""
import torch
model, tokens, want = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
torch.testing.assert_close(model(tokens).logits, want)
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_a_model_that_does_not_ask_for_turnout_is_left_alone(checkpoints):
    ours, eager = checkpoints("qwen3_moe").both()
    ours.set_experts_implementation("grouped_mm")
    with mock.patch("turnout.peft._forward._lora", side_effect=AssertionError):
        assert_alike(ours, eager)


def test_disabling_and_unloading(checkpoint):
    model, without = adapted(checkpoint.ours()), logits(checkpoint.ours())
    with_adapter = logits(model)
    assert (with_adapter - without).norm() > 0.01 * without.norm()
    with model.disable_adapter():
        assert torch.equal(logits(model), without)
    assert torch.equal(logits(model), with_adapter)
    assert torch.equal(logits(unloaded := model.unload()), without)
    assert list(unloaded.state_dict()) == list(checkpoint.ours().state_dict())


def test_an_adapter_scaled_by_zero_adds_nothing(checkpoint):
    model = adapted(checkpoint.ours())
    with rescale_adapter_scale(model, 0.0):
        assert_near(logits(model), logits(checkpoint.ours()))


def test_several_adapters(checkpoint):
    models = checkpoint.both()
    for model in models:
        torch.manual_seed(2)
        model.add_adapter("other", config(r=3, lora_alpha=1))
        model.add_adapter("attention", config(target_parameters=None))
    for active in (["other"], ["attention"], ["default", "attention", "other"]):
        for model in models:
            model.base_model.set_adapter(active)
        assert_alike(*models)


@pytest.mark.filterwarnings("ignore:turnout.peft. merging dequantizes")
def test_merging(checkpoint, tmp_path):
    model, without = adapted(checkpoint.ours()), logits(checkpoint.eager())
    want, trained = logits(model), list(trainable(model))
    model.merge_adapter()
    assert_near(logits(model), want)
    model.unmerge_adapter()
    assert_near(logits(model), want)
    assert list(trainable(model)) == trained
    with model.disable_adapter():
        assert_near(logits(model), without)
    adapted(checkpoint.ours()).merge_and_unload(safe_merge=True).save_pretrained(tmp_path)
    assert_near(logits(load(tmp_path, "eager")), want)


def test_merging_an_adapter_elsewhere_leaves_the_experts_packed(checkpoints):
    model = adapted(checkpoints("qwen3_moe in nvfp4").ours(), target_parameters=None)
    want, merged = logits(model), model.merge_and_unload()
    assert merged.model.layers[0].mlp.experts.down_proj.dtype == torch.uint8
    assert_near(logits(merged), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant, checkpoint):
    ours = prepare_model_for_kbit_training(checkpoint.ours())
    ours.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": reentrant})
    assert_alike(adapted(ours, target_modules=[]), adapted(checkpoint.eager(), target_modules=[]))


def test_it_compiles_whole(checkpoint):
    ours, eager = (model.base_model.model.model.layers[0].mlp.experts for model in checkpoint.both())
    ours.compile(fullgraph=True, backend="aot_eager")
    assert_near(layer_step(ours, 64), layer_step(eager, 64))


def train(model, folder, steps, resume=False):
    settings = {"max_steps": steps, "save_steps": 2, "learning_rate": 0.1, "lr_scheduler_type": "constant"}
    arguments = transformers.TrainingArguments(
        folder, use_cpu=True, report_to="none", optim="sgd", **settings
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens_on(rows=1)]
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume_from_checkpoint=resume)


def test_trainer_trains_and_resumes(checkpoint, tmp_path):
    ours, eager = checkpoint.both(init_lora_weights=True)
    train(eager, tmp_path / "eager", 3)
    train(ours, tmp_path / "ours", 2)
    train(resumed := adapted(checkpoint.ours(), init_lora_weights=True), tmp_path / "ours", 3, resume=True)
    assert_near(trainable(resumed), trainable(eager), 1e-3)
