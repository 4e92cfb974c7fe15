"""Quantized checkpoints whose experts stay packed, against the eager model with the same values."""

import re
import types

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file
from transformers.integrations import finegrained_fp8, moe
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from tests.checkpoint_files import FP8, INT4, MX, fuse, projection, save_shards
from tests.pytorch.checks import assert_close
from tests.pytorch.hf_checkpoints import (
    assert_packed_and_alike,
    edit_config,
    experts_weights,
    load,
    make_model,
    write_quantized,
)
from tests.pytorch.test_hf_models import assert_static_cache_compiles_whole
from turnout.hf import TurnoutConfig
from turnout.hf._gates import fused_options

BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
METHODS = {name: {"quant_method": "compressed-tensors"} for name in (*FP8, *MX, "compressed_tensors")} | {
    "deepseek": BLOCK_FP8,
    "deepseek_own": BLOCK_FP8,
    "deepseek_v4": BLOCK_FP8,
    "mxfp8": {"quant_method": "mxfp8"},
    "modelopt": {"quant_algo": "NVFP4"},
    **{layout: quantization for layout, (_, quantization) in INT4.items()},
}


@pytest.mark.parametrize("layout", METHODS)
def test_every_layout_stays_packed_and_survives_a_save(layout, device, tmp_path):
    folder, eager = write_quantized(tmp_path, layout, METHODS[layout])
    ours, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    assert_packed_and_alike(ours, eager, device)
    ours.save_pretrained(tmp_path / "saved")
    again = load(tmp_path / "saved", None).to(device)
    torch.testing.assert_close(again.state_dict(), ours.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(again.dequantize().state_dict(), eager.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["deepseek", "fp8_rows", "fp8_tensor", "mxfp8", "modelopt", "gptq"])
def test_bfloat16_tokens(layout, device, tmp_path):
    folder, eager = write_quantized(tmp_path, layout, METHODS[layout])
    ours, exact = (model.to(device).model.layers[0].mlp.experts for model in (load(folder), eager))
    weights, ids = torch.rand(40, 8, device=device).topk(2)
    x = torch.randn(40, 64, device=device).bfloat16()
    assert_close(ours.bfloat16()(x, ids, weights), exact(x.float(), ids, weights), roundings=3)


@pytest.mark.parametrize("name", ["mixtral", "deepseek_v3"])
def test_renamed_and_shared_experts(name, tmp_path):
    folder, eager = write_quantized(tmp_path, "deepseek", BLOCK_FP8, name, width=128)
    assert_packed_and_alike(ours := load(folder), eager)
    ours.save_pretrained(tmp_path / "saved")
    assert_packed_and_alike(load(tmp_path / "saved"), eager)


@pytest.mark.parametrize("in_out", [False, True])
def test_fused_tensors(in_out, tmp_path):
    folder, eager = write_quantized(
        tmp_path, "deepseek", BLOCK_FP8, width=128, change=lambda t: fuse(t, in_out)
    )
    assert_packed_and_alike(load(folder), eager)


def test_llama_4_with_a_matrix_for_each_expert(tmp_path):
    eager, random = make_model("llama4_text").eval(), np.random.default_rng(0)
    tensors = {name: t.numpy() for name, t in eager.state_dict().items() if ".experts." not in name}
    for name, parameter in experts_weights(eager).items():
        prefix, _, fused = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if fused == "gate_up_proj" else [fused]
        for expert, matrix in enumerate(parameter.detach()):
            for part, columns in zip(parts, matrix.chunk(len(parts), 1), strict=True):
                own, values = projection("fp8_rows", 64, 64, random)
                columns.copy_(torch.from_numpy(values.T))
                tensors |= {f"{prefix}.{expert}.{part}.{last}": tensor for last, tensor in own.items()}
    eager.config.save_pretrained(tmp_path)
    edit_config(tmp_path, quantization_config=METHODS["fp8_rows"])
    assert_packed_and_alike(load(save_shards(tensors, tmp_path)), eager)


@pytest.mark.parametrize("layout", ["gptq", "int4_asymmetric"])
def test_other_weights_may_have_8_bits_reordered_groups_and_biases_of_zero(layout, tmp_path):
    name, made = "model.layers.0.self_attn.o_proj.", {}

    def change(tensors):
        shape = load_file(tmp_path / "plain/model.safetensors")[f"{name}weight"].shape
        own, made["values"] = projection(
            layout, *shape, np.random.default_rng(1), length=16, bits=8, reorder=True
        )
        biased = [key.rpartition(".")[0] for key in tensors if ".experts." in key or key.startswith(name)]
        biases = {f"{owner}.bias": np.zeros(64, np.float16) for owner in biased}
        return tensors | biases | {name + last: tensor for last, tensor in own.items()}

    folder, _ = write_quantized(tmp_path, layout, METHODS[layout], "mixtral", change=change)
    ours, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    assert torch.equal(ours.get_parameter(f"{name}weight"), torch.from_numpy(made["values"]))


def test_a_pair_with_a_gate_that_is_not_fused(tmp_path):
    folder, eager = write_quantized(tmp_path, "deepseek", BLOCK_FP8)
    for model in (ours := load(folder), eager):
        model.model.layers[0].mlp.experts.act_fn = torch.nn.Tanh()
    assert_packed_and_alike(ours, eager)


def test_unquantized_layers_and_layers_that_the_model_lacks(tmp_path):
    def change(tensors):
        plain = load_file(tmp_path / "plain/model.safetensors")
        extra = {n.replace("layers.1", "layers.2"): t for n, t in tensors.items() if "layers.1" in n}
        first = {name: tensor for name, tensor in plain.items() if "layers.0" in name}
        return {name: tensor for name, tensor in tensors.items() if "layers.0" not in name} | first | extra

    folder, eager = write_quantized(tmp_path, "modelopt", METHODS["modelopt"], change=change)
    load(folder).save_pretrained(tmp_path / "saved")
    ours, tokens = load(tmp_path / "saved"), torch.randint(97, (2, 7))
    assert [layer.mlp.experts.down_proj.dtype for layer in ours.model.layers] == [torch.float32, torch.uint8]
    torch.testing.assert_close(ours(tokens).logits, eager(tokens).logits, rtol=1e-4, atol=1e-4)


def test_a_model_without_its_head(tmp_path):
    folder, eager = write_quantized(tmp_path, "mxfp8", METHODS["mxfp8"])
    ours = transformers.AutoModel.from_pretrained(
        folder, experts_implementation="turnout_packed", use_kernels=False
    )
    tokens = torch.randint(97, (2, 7))
    torch.testing.assert_close(ours(tokens)[0], eager.model(tokens)[0], rtol=1e-4, atol=1e-4)


def test_scales_that_the_configuration_does_not_announce(tmp_path):
    folder, eager = write_quantized(tmp_path, "fp8_tensor", None)
    with pytest.raises(ValueError, match=r"has .*weight_scale, .*TurnoutConfig\(None\)"):
        load(folder)
    assert_packed_and_alike(load(folder, quantization_config=TurnoutConfig(None)), eager)
    (folder / "hf_quant_config.json").write_text("{}")
    assert_packed_and_alike(load(folder), eager)


@pytest.mark.parametrize("layout", ["modelopt", "awq"])
def test_generate_with_a_static_cache_compiles_whole(layout, device, tmp_path):
    folder, eager = write_quantized(tmp_path, layout, METHODS[layout])
    assert_static_cache_compiles_whole(load(folder).to(device), eager.to(device), device)


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.1.mlp.experts.7.up_proj.weight",
        "model.layers.1.mlp.experts.3.down_proj.weight_scale_inv",
        "model.layers.1.self_attn.q_proj.weight_scale_inv",
    ],
)
def test_a_missing_tensor_is_named(name, tmp_path):
    def without(tensors):
        return {key: tensor for key, tensor in tensors.items() if key != name}

    with pytest.raises(ValueError, match=f"{re.escape(name)} is missing"):
        load(write_quantized(tmp_path, "deepseek", BLOCK_FP8, change=without)[0])


def test_what_cannot_stay_packed_is_refused(tmp_path):
    folder, _ = write_quantized(tmp_path, "deepseek", BLOCK_FP8)
    with pytest.raises(ValueError, match="quantized already, with quant_method 'fp8'"):
        load(folder, quantization_config=TurnoutConfig("nvfp4"))
    edit_config(folder, moe_intermediate_size=32)
    with pytest.raises(ValueError, match=r"gate_up_proj is \[8, 64, 64\] .* checkpoint's is \[8, 128, 64\]"):
        load(folder)
    edit_config(
        folder, quantization_config={"quant_method": "compressed-tensors", "transform_config": {"a": 1}}
    )
    with pytest.raises(ValueError, match="rotates its weights"):
        load(folder)


def test_a_block_fp8_model_that_transformers_keeps_in_fp8_runs_on_turnout(device, tmp_path, monkeypatch):
    def experts_only(tensors):  # transformers' own FP8 linear layers would fetch a kernel.
        plain = load_file(tmp_path / "plain/model.safetensors")
        return {n: t for n, t in tensors.items() if ".experts." in n} | {
            n: t for n, t in plain.items() if ".experts." not in n
        }

    skipped = {"modules_to_not_convert": ["lm_head", *(f"{part}_proj" for part in "qkvo")]}
    folder, eager = write_quantized(tmp_path, "deepseek", BLOCK_FP8 | skipped, width=128, change=experts_only)
    # With no GPU this step would have the model dequantized.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *args, **kwargs: None)
    ours, tokens = load(folder, "turnout").to(device), torch.randint(97, (2, 7), device=device)
    assert ours.model.layers[0].mlp.experts.down_proj.dtype == torch.float8_e4m3fn
    torch.testing.assert_close(ours(tokens).logits, eager.to(device)(tokens).logits, rtol=1e-4, atol=1e-4)


def fp8_experts(layout, width, **gate):
    """transformers' own module for FP8 checkpoints, and the values of its weights."""
    sizes = {"hidden_size": 128, "moe_intermediate_size": width, "num_experts": 4, "hidden_act": "silu"}
    config = types.SimpleNamespace(**sizes, **gate, _experts_implementation="turnout")
    registry = {"experts_interface": finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS}
    kind = moe.use_experts_implementation(type("FP8Experts", (finegrained_fp8.FP8Experts,), {}), **registry)
    module = kind(config, block_size={"mxfp8": (1, 32), "fp8_tensor": None}.get(layout, (128, 128)))
    random, values = np.random.default_rng(0), {}
    for name, parts, shape in (("gate_up_proj", 2, (width, 128)), ("down_proj", 1, (128, width))):
        made = [projection(layout, *shape, random) for _ in range(4 * parts)]
        for parameter, arrays in zip((name, f"{name}_scale_inv"), zip(*(m[0].values() for m in made))):  # noqa: B905
            stack = np.stack([np.atleast_2d(array) for array in arrays])
            tensor = torch.from_numpy(stack.view(np.uint8)).view(getattr(torch, stack.dtype.name))
            setattr(module, parameter, torch.nn.Parameter(tensor.view(4, -1, stack.shape[-1]), False))
        values[name] = torch.from_numpy(np.stack([m[1] for m in made])).view(4, -1, shape[1])
    return module, values


@pytest.mark.parametrize(
    ("layout", "width", "gate"),
    [
        ("deepseek", 128, {}),
        ("deepseek", 160, {}),
        ("fp8_tensor", 96, {}),
        ("deepseek_v4", 128, {"swiglu_limit": 0.5}),
        ("mxfp8", 128, {"swiglu_limit": 0.5, "swiglu_alpha": 1.3}),
    ],
)
def test_experts_that_transformers_keeps_in_fp8_run_on_turnout(layout, width, gate, device):
    module, values = fp8_experts(layout, width, **gate)
    assert fused_options(module)
    weights, ids = torch.rand(21, 4, device=device).topk(2)
    x = torch.randn(21, 128, device=device, requires_grad=True)
    up, down = (value.to(device)[ids] for value in values.values())
    hidden = module._apply_gate(torch.einsum("td,tkhd->tkh", x, up))
    got, want = module.to(device)(x, ids, weights), torch.einsum("tk,tkn,tkdn->td", weights, hidden, down)
    assert_close(got, want, roundings=4)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)), roundings=8)
