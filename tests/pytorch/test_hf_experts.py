"""Each experts class of transformers by itself, and gates that must not be taken for known ones."""

import copy
import functools
import importlib
import inspect
import pkgutil
import re
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations import moe

from tests.pytorch.checks import assert_close
from turnout.hf import _private
from turnout.hf._forward import UNKNOWN_FLAGS
from turnout.hf._gates import fused_options
from turnout.torch import experts

EXPERTS, HIDDEN, WIDTH, TOP_K, TOKENS = 4, 16, 24, 2, 19
MANUAL_PAGE = Path(__file__).parents[2] / "docs" / "transformers.md"

CLASSES = {
    name: f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"\n@use_experts_implementation.*\n(?:@.*\n)*class (\w+)", path.read_text("utf-8"))
}


class SmallConfig:
    """Answers for any model's configuration, by what a field's name contains."""

    _experts_implementation = "eager"
    VALUES = (
        ("limit_after_act", True),
        ("limits", (1.5,)),
        ("layer_idx", 0),
        ("softcap", 1.5),
        ("_act", "silu"),
        ("intermediate", WIDTH),
        ("ffn", WIDTH),
        ("latent", None),
        ("hidden_size", HIDDEN),
        ("per_tok", TOP_K),
        ("experts", EXPERTS),
        ("limit", 1.5),
        ("alpha", 1.3),
        ("eps", 1e-5),
    )

    def __getattr__(self, name):
        for part, value in self.VALUES:
            if part in name:
                return value
        raise AttributeError(name)


def build(name):
    cls = getattr(importlib.import_module(CLASSES[name]), name)
    config = SmallConfig()
    others = list(inspect.signature(cls.__init__).parameters.values())[2:]
    module = cls(config, *(getattr(config, p.name) for p in others if p.default is p.empty))
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    # Some classes fix these. The limit is low enough to clamp, and alpha is not turnout's default.
    for attribute, value in (("limit", 1.5), ("alpha", 1.3)):
        if hasattr(module, attribute):
            setattr(module, attribute, value)
    return module


def random_inputs(device="cpu"):
    weights, ids = torch.rand(TOKENS, EXPERTS, device=device).topk(TOP_K)
    return torch.randn(TOKENS, HIDDEN, device=device), ids, weights


def results(module, implementation, x, ids, weights):
    module.config._experts_implementation = implementation
    leaves = {"x": x.clone().requires_grad_(), "weights": weights.clone().requires_grad_()}
    y = module(leaves["x"], ids, leaves["weights"])
    leaves |= dict(module.named_parameters())
    grad_y = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return {"y": y, **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), grad_y), strict=True))}


def assert_matches(module, reference, device="cpu"):
    inputs = random_inputs(device)
    got, want = results(module.to(device), "turnout", *inputs), results(module, reference, *inputs)
    for name in want:
        assert_close(got[name], want[name], roundings=2)


def test_the_classes_are_found():
    assert len(CLASSES) >= 55


def test_the_manual_lists_every_model():
    listed, found = MANUAL_PAGE.read_text("utf-8"), {module.split(".")[2] for module in CLASSES.values()}
    newest = re.findall(r"Version (\d+)\.(\d+) adds", listed)[-1]
    if [int(part) for part in transformers.__version__.split(".")[:2]] > [int(part) for part in newest]:
        pytest.skip("a transformers newer than the manual's list")
    assert not {model for model in found if f"`{model}`" not in listed}


def build_or_skip(name):
    try:
        return build(name)
    except (AttributeError, TypeError):
        if f"`{CLASSES[name].split('.')[2]}`" in MANUAL_PAGE.read_text("utf-8"):
            raise
        pytest.skip("a model newer than the manual's list, which SmallConfig cannot configure yet")


@pytest.mark.parametrize("name", CLASSES)
def test_every_class_matches_its_eager_result(name, device):
    assert_matches(build_or_skip(name), "eager", device)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("Qwen3MoeExperts", {"activation": "swiglu", "interleaved": False}),
        ("NemotronHExperts", {"activation": "silu"}),
        ("DeepseekV4Experts", {"activation": "swiglu", "interleaved": False, "limit": 1.5}),
        ("HYV4Experts", {"activation": "swiglu", "interleaved": False, "limit": 1.5}),
        ("GptOssExperts", {"activation": "swiglu_oai", "interleaved": True, "alpha": 1.3, "limit": 1.5}),
        (
            "MiniMaxM3VLExperts",
            {"activation": "swiglu_oai", "interleaved": False, "alpha": 1.3, "limit": 1.5},
        ),
    ],
)
def test_known_gates_are_fused(name, options):
    assert fused_options(build(name)) == options


@pytest.mark.parametrize("name", ["Qwen3MoeExperts", "NemotronHExperts", "DeepseekV4Experts"])
@pytest.mark.parametrize("act_fn", ["swish", "gelu", "gelu_python", "quick_gelu", "relu", "relu2", "sigmoid"])
def test_other_activations(name, act_fn, device):
    module = build(name)
    module.act_fn = ACT2FN[act_fn]
    assert_matches(module, "eager", device)


@pytest.mark.parametrize(
    "act_fn", ["gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"]
)
@pytest.mark.parametrize(
    ("name", "fused"), [("Gemma4TextExperts", "geglu_tanh"), ("NemotronHExperts", "gelu_tanh")]
)
def test_every_spelling_of_the_tanh_gelu_is_fused(name, fused, act_fn, device):
    module = build(name)
    module.act_fn = ACT2FN[act_fn]
    assert fused_options(module)["activation"] == fused
    assert_matches(module, "eager", device)


def test_gemma_4_is_fused_as_it_is_configured():
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "moe_intermediate_size": WIDTH}
    module = type(build("Gemma4TextExperts"))(transformers.Gemma4TextConfig(**sizes))
    assert fused_options(module) == {"activation": "geglu_tanh", "interleaved": False}
    module.act_fn.act = functools.partial(nn.functional.gelu, approximate="none")
    assert fused_options(module) is None


@pytest.mark.parametrize("name", _private.NAMES)
def test_transformers_still_has_the_private_name(name):
    assert getattr(_private, name) is not None


@pytest.mark.parametrize("name", _private.WRAPPED)
def test_transformers_still_has_the_wrapped_function(name):
    owner, function = _private.WRAPPED[name]
    assert getattr(pkgutil.resolve_name(owner), function).__wrapped__


def test_transformers_still_has_the_private_attributes():
    module = build("Qwen3MoeExperts")
    assert hasattr(transformers.Qwen3MoeConfig(), _private.IMPLEMENTATION)
    assert hasattr(module, _private.GATE)
    loader = inspect.getsource(inspect.getmodule(_private.WeightConverter))
    assert _private.CONVERSIONS in loader
    assert _private.INITIALIZED in loader
    assert not hasattr(module, "has_post_expert_norm") or _private.POST_NORM in inspect.getsource(moe)


def halved(function):
    return functools.wraps(function)(lambda *args: function(*args) / 2)


def subclassed_gate(module, monkeypatch):
    cls = type(module)
    members = {"_apply_gate": halved(cls._apply_gate), "__module__": cls.__module__}
    module.__class__ = type(cls.__name__, (cls,), members)


def gate_patched_on_the_class(module, monkeypatch):
    monkeypatch.setattr(type(module), "_apply_gate", halved(type(module)._apply_gate))


def gate_patched_on_the_instance(module, monkeypatch):
    module._apply_gate = halved(module._apply_gate)


def gate_changed_by_a_release(module, monkeypatch):
    code = (lambda self, gate_up: gate_up.chunk(2, dim=-1)[0].tanh()).__code__
    impostor = types.FunctionType(code.replace(co_qualname="_default_apply_gate"), vars(moe))
    monkeypatch.setattr(type(module), "_apply_gate", impostor)


def activation_patched_on_the_class(module, monkeypatch):
    monkeypatch.setattr(type(module.act_fn), "forward", halved(type(module.act_fn).forward))


def activation_patched_on_the_instance(module, monkeypatch):
    module.act_fn.forward = halved(module.act_fn.forward)


def activation_with_a_hook(module, monkeypatch):
    module.act_fn.register_forward_hook(lambda module, inputs, output: output / 2)


@pytest.mark.parametrize(
    "change",
    [
        subclassed_gate,
        gate_patched_on_the_class,
        gate_patched_on_the_instance,
        gate_changed_by_a_release,
        activation_patched_on_the_class,
        activation_patched_on_the_instance,
        activation_with_a_hook,
    ],
)
def test_a_changed_gate_is_called_and_not_replaced(change, device, monkeypatch):
    module = build("Qwen3MoeExperts")
    assert fused_options(module)
    change(module, monkeypatch)
    assert fused_options(module) is None
    assert_matches(module, "batched_mm", device)


def test_compiled_modules_keep_their_own_gates():
    modules = [build(name) for name in ("GptOssExperts", *["Qwen3MoeExperts"] * 4)]
    modules[2].act_fn = nn.Tanh()
    modules[3].act_fn, modules[4].act_fn = ACT2FN["gelu_pytorch_tanh"], ACT2FN["gelu_python_tanh"]
    for module in modules:
        module.config = types.SimpleNamespace(_experts_implementation="turnout")
    inputs = random_inputs()

    def run_all():
        return [module(*inputs) for module in modules]

    torch.testing.assert_close(torch.compile(run_all, fullgraph=True, backend="aot_eager")(), run_all())


def test_a_flag_from_a_later_release_is_refused(monkeypatch):
    monkeypatch.setitem(UNKNOWN_FLAGS, "has_third_projection", False)
    module = build("Qwen3MoeExperts")
    module.has_third_projection = True
    with pytest.raises(NotImplementedError, match="Qwen3MoeExperts sets has_third_projection"):
        results(module, "turnout", *random_inputs())


@pytest.fixture(params=["fused", "unfused"])
def biased(request, device):
    module = build("GptOssExperts").to(device)
    if request.param == "unfused":
        module._apply_gate = module._apply_gate
    return module


def test_runs_on_the_meta_device(biased):
    biased.config._experts_implementation = "turnout"
    y = biased.to("meta")(*random_inputs("meta"))
    assert (y.device.type, y.shape) == ("meta", (TOKENS, HIDDEN))


def test_sentinel_ids_are_dropped(biased, device):
    x, ids, weights = random_inputs(device)
    dropped = torch.rand_like(weights) < 0.4
    dropped[0] = True
    got = results(biased, "turnout", x, ids.masked_fill(dropped, EXPERTS), weights)
    want = results(biased, "eager", x, ids, weights.masked_fill(dropped, 0))
    want["weights"] = want["weights"].masked_fill(dropped, 0)
    for name in want:
        assert_close(got[name], want[name], roundings=2)


@pytest.mark.parametrize(
    ("parameters", "autocast"), [(torch.float32, True), (torch.bfloat16, True), (torch.bfloat16, False)]
)
def test_float32_tokens_with_bfloat16_products(biased, device, parameters, autocast):
    biased.bfloat16().limit = 100.0  # At a clamp, a rounding would switch a whole gradient on or off.
    x, ids, weights = random_inputs(device)
    x = x.bfloat16().float()
    want = results(copy.deepcopy(biased).float(), "eager", x, ids, weights)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        got = results(biased.to(parameters), "turnout", x, ids, weights)
    assert (got["y"].dtype, got["x"].dtype, got["down_proj"].dtype) == (x.dtype, x.dtype, parameters)
    for name in want:
        assert_close(got[name], want[name], roundings=6, dtype=torch.bfloat16)


@pytest.mark.parametrize("recipe", ["mxfp8", "nvfp4", "fp8", "fp8_block"])
def test_an_implementation_for_each_recipe(biased, device, recipe):
    x, ids, weights = random_inputs(device)
    got, plain = (results(biased, name, x, ids, weights) for name in (f"turnout_{recipe}", "turnout"))
    for name in ("y", "x", "down_proj"):
        assert (
            0.005
            < (got[name] - plain[name]).norm() / plain[name].norm()
            < (0.7 if recipe == "nvfp4" else 0.3)
        )
    if options := fused_options(biased):
        options |= {"b_up": biased.gate_up_proj_bias, "b_down": biased.down_proj_bias, "recipe": recipe}
        assert torch.equal(
            got["y"], experts(x, ids, weights, biased.gate_up_proj, biased.down_proj, **options)
        )


def test_weights_are_not_copied(biased, device):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        got = results(biased, "turnout", *random_inputs(device))
    assert {t.data_ptr() for t in saved if t.ndim == 3} == {
        biased.gate_up_proj.data_ptr(),
        biased.down_proj.data_ptr(),
    }
    assert got["gate_up_proj"].stride() == biased.gate_up_proj.stride()


@pytest.mark.parametrize("name", ["Qwen3MoeExperts", "GptOssExperts"])
def test_large_batches_take_pytorchs_product_on_a_blackwell_without_cublaslt(name, monkeypatch):
    module = build(name).bfloat16()
    x, ids, weights = (tensor.repeat(14, 1) for tensor in random_inputs())
    ids[::5, 0] = EXPERTS  # Dropped.
    inputs = x.bfloat16(), ids, weights.bfloat16()
    want = results(module, "turnout", *inputs)
    monkeypatch.setattr("turnout.torch._framework_product.lacks_cublaslt", lambda device: True)
    product = mock.Mock(wraps=torch.nn.functional.grouped_mm)
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", product)
    got = results(module, "turnout", *inputs)
    assert product.call_count == 2
    for key in want:  # A value that is rounded across a clamp's limit moves a whole gradient.
        assert (got[key] - want[key]).norm() < 0.05 * want[key].norm(), key
    module(*(tensor[:TOKENS] for tensor in inputs))
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    module(*inputs)
    assert product.call_count == 2
