"""`TurnoutConfig`: experts that are quantized while they load."""

import copy
import hashlib
import io
import weakref
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.pytorch.hf_checkpoints import (
    assert_packed_and_alike,
    edit_config,
    experts_weights,
    load,
    make_model,
)
from tests.pytorch.test_checkpoints import decoded
from tests.pytorch.test_hf_models import MODELS
from turnout.hf import TurnoutConfig, _quantizer
from turnout.torch import load_experts, quantize

# Saved when the form was new. Every later release must open it, so it is never written again.
VERSION_1 = Path(__file__).parent / "data" / "packed_model_v1"
FORMATS = [("nvfp4", (16, 16)), ("mxfp4", None), ("mxfp8", None), ("fp8", None), ("fp8", (1, 128))]


@pytest.fixture
def folder(tmp_path):
    make_model().save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


def rounded(folder, format, block=None):
    """The eager model, with each of its experts' weights quantized and dequantized."""
    model = load(folder, "eager")
    is_in_out = model.config.model_type in ("gpt_oss", "llama4_text")
    for parameter in experts_weights(model).values():
        w = parameter.detach().mT if is_in_out else parameter.detach()
        w.copy_(quantize(w.contiguous(), format, block=block, batch_dim=0).dequantize())
    return model


def assert_same_state(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize(
    ("name", "format", "block"),
    [
        *((name, "nvfp4", None) for name in MODELS),
        *(("qwen3_moe", *format) for format in [*FORMATS, ("fp8_e5m2", (128, 128)), ("fp8", (1, None))]),
        ("gpt_oss", "int4", None),
        *(("qwen3_moe", "int4", (1, length)) for length in [64, 128]),
    ],
)
def test_it_runs_saves_reloads_and_dequantizes(name, format, block, device, tmp_path):
    make_model(name).save_pretrained(tmp_path / "plain")
    ours = load(tmp_path / "plain", None, quantization_config=TurnoutConfig(format, block=block))
    eager = rounded(tmp_path / "plain", format, block)
    assert_packed_and_alike(ours, eager, device)

    ours.save_pretrained(tmp_path / "packed", max_shard_size="60KB")
    again, report = load(tmp_path / "packed", None, output_loading_info=True)
    assert not any(report.values())
    assert_same_state(again, ours)
    assert_packed_and_alike(again, eager, device)

    assert_same_state(again.dequantize(), eager)
    assert all(parameter.requires_grad for parameter in again.parameters())
    again.save_pretrained(tmp_path / "dequantized")
    assert_same_state(load(tmp_path / "dequantized", "eager"), eager)
    saved, plain = (load_file(tmp_path / part / "model.safetensors") for part in ("dequantized", "plain"))
    assert saved.keys() == plain.keys()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_int4_with_zero_points_has_scales_of_the_model_s_type(dtype, folder, tmp_path):
    saved, config = tmp_path / "saved", TurnoutConfig("int4", zero_point=True)
    load(folder, None, dtype, quantization_config=config).save_pretrained(saved)
    plain = load(folder, "eager", dtype).model.layers[1].mlp.experts.down_proj
    want = quantize(plain, "int4", zero_point=True, batch_dim=0).dequantize(torch.float32)
    again = load(saved, None).to(torch.bfloat16).to(torch.float32)
    assert again.config.quantization_config.zero_point
    assert torch.equal(again.dequantize(torch.float32).model.layers[1].mlp.experts.down_proj, want)
    assert torch.equal(decoded(load_experts(saved, 1)["w_down"]).mT, want)
    tensors = load_file(saved / "model.safetensors")
    save_file(
        {name: t for name, t in tensors.items() if "zero_point" not in name}, saved / "model.safetensors"
    )
    with pytest.raises(ValueError, match="proj_zero_point is missing"):
        load(saved)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_on_a_gpu_it_gives_the_bytes_of_the_cpu(name, gpu, tmp_path):
    pytest.importorskip("accelerate")
    make_model(name).save_pretrained(tmp_path)
    options = {"quantization_config": TurnoutConfig("nvfp4"), "dtype": torch.bfloat16}
    model = load(tmp_path, device_map="cuda", **options)
    assert all(parameter.is_cuda for parameter in model.parameters())
    assert_same_state(model, load(tmp_path, **options))


def test_only_one_weight_is_unquantized_at_a_time(folder, monkeypatch):
    seen = []

    def watched(w, *args, **options):
        assert all(earlier() is None for earlier in seen)
        assert w.dtype == torch.bfloat16
        seen.append(weakref.ref(w))
        return quantize(w, *args, **options)

    monkeypatch.setattr(_quantizer, "quantize", watched)
    load(folder, dtype=torch.bfloat16, quantization_config=TurnoutConfig("mxfp4"))
    assert len(seen) == 4


def test_casts_copies_and_pickles_leave_the_experts_as_they_are(folder):
    model, file = load(folder, quantization_config=TurnoutConfig("nvfp4")), io.BytesIO()
    before, tokens = copy.deepcopy(model), torch.randint(97, (2, 7))
    torch.testing.assert_close(
        experts_weights(model.to(torch.bfloat16)), experts_weights(before), rtol=0, atol=0
    )
    torch.save(model, file)
    again = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert torch.equal(again(tokens).logits, model(tokens).logits)
    assert before.dequantize()(tokens).logits.dtype == torch.float32


def test_version_1_still_opens():
    """Its layers are in MXFP4, MXFP8, NVFP4 with each kind of global scale, and FP8 with each block."""
    model, digest = load(VERSION_1, None).dequantize(), hashlib.sha256()
    for number, layer in enumerate(model.model.layers):
        loaded = load_experts(VERSION_1, number, dtype=torch.float32)
        for w, values in (
            (loaded["w_up"], layer.mlp.experts.gate_up_proj),
            (loaded["w_down"], layer.mlp.experts.down_proj),
        ):
            assert torch.equal(decoded(w).mT, values)
            digest.update(values.detach().numpy().tobytes())
    assert digest.hexdigest()[:16] == "9ed84b585f2d94cd"


def test_a_later_version_and_a_damaged_save_are_refused(folder, tmp_path):
    saved, name = tmp_path / "saved", "model.layers.1.mlp.experts.down_proj"
    load(folder, quantization_config=TurnoutConfig("nvfp4")).save_pretrained(saved)
    tensors = load_file(saved / "model.safetensors")
    for key in [key for key in tensors if key.startswith(name)]:
        for damaged in ({k: t for k, t in tensors.items() if k != key}, tensors | {key: tensors[key][:7]}):
            save_file(damaged, saved / "model.safetensors")
            with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.\w+.* (is missing|must)"):
                load(saved)
    save_file({k: t for k, t in tensors.items() if "1.mlp.experts" not in k}, saved / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.\w+ could not be loaded"):
        load(saved)
    edit_config(saved, quantization_config={"quant_method": "turnout", "version": 2, "more": 1})
    for read in (load, lambda folder: load_experts(folder, 0)):
        with pytest.raises(ValueError, match="format version 2, and this turnout reads up to 1"):
            read(saved)


@pytest.mark.parametrize("lost", ["1.mlp.experts.7.", "1.mlp.experts."])
def test_missing_experts_are_refused(lost, folder):
    tensors = load_file(folder / "model.safetensors")
    save_file({name: t for name, t in tensors.items() if lost not in name}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.experts\.gate_up_proj could not be loaded"):
        load(folder, quantization_config=TurnoutConfig("mxfp4"))


def test_what_makes_no_sense_is_refused(folder, tmp_path):
    with pytest.raises(ValueError, match="TurnoutConfig: format must be one of"):
        TurnoutConfig("int3")
    with pytest.raises(ValueError, match="zero_point needs int4"):
        TurnoutConfig("mxfp4", zero_point=True)
    config = TurnoutConfig("mxfp4")
    with pytest.raises(ValueError, match="need experts_implementation='turnout_packed', got 'eager'"):
        load(folder, "eager", quantization_config=config)
    model = load(folder, "turnout", quantization_config=config)
    model.set_experts_implementation("eager")
    with pytest.raises(ValueError, match=r"got 'eager'.*dequantize"):
        model(torch.randint(97, (1, 3)))
    with pytest.raises(ValueError, match=r"TurnoutConfig\(None\).* no quantized experts"):
        load(folder, quantization_config=TurnoutConfig(None))
    dense = transformers.LlamaConfig(vocab_size=8, hidden_size=32, intermediate_size=8, num_hidden_layers=1)
    transformers.AutoModelForCausalLM.from_config(dense).save_pretrained(tmp_path / "dense")
    with pytest.raises(ValueError, match="LlamaForCausalLM has no experts"):
        load(tmp_path / "dense", quantization_config=config)
