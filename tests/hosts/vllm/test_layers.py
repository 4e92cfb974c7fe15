"""Single layers: each activation, each form of exchange, and what stays with vLLM."""

import functools
import itertools
import logging
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from .checkpoints import CASES, EXPERTS, HIDDEN
from .engines import RoutedExperts, engine, routed_rows, watch_turnout

# isort: split
import vllm
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.quantization import get_quantization_config

import turnout.vllm
from turnout.torch import route
from turnout.vllm import _formats, _private
from turnout.vllm._method import Method

NUMBERS = itertools.count()


@pytest.fixture(scope="module")
def config(checkpoint):
    with (
        engine(checkpoint("plain").folder) as llm,
        vllm.config.set_current_vllm_config(llm.llm_engine.vllm_config),
    ):
        yield llm.llm_engine.vllm_config


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger(_private.LOGGER), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger(_private.LOGGER), "propagate", False)
    return lambda: [r.getMessage() for r in caplog.records if r.name == _private.LOGGER and r.levelno > 20]


def make_layer(k=2, width=64, **options):
    factory = getattr(fused_moe, "FusedMoEFactory", None) or fused_moe.FusedMoE
    if options.get("activation", "").endswith("no_mul") and hasattr(fused_moe, "FusedMoEFactory"):
        options["ckpt_names"] = ("up_proj", "down_proj", None)
    options |= {"params_dtype": torch.bfloat16, "prefix": f"layers.{next(NUMBERS)}.experts"}
    # vLLM allows activations with no gate only on a GPU.
    with mock.patch.object(fused_moe.config, "current_platform", is_rocm=lambda: False):
        return factory(EXPERTS, k, HIDDEN, width, **options).routed_experts


def loaded_layer(**options):
    layer = make_layer(has_bias=True, **options)
    for parameter in layer.parameters():
        parameter.normal_(std=0.3)
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def assert_computes(layer, activate, x, weights, ids):
    before, after = (weights, 1) if layer.apply_router_weight_on_input else (1, weights)
    rows = x.float()[:, None, :] * (before * torch.ones_like(weights))[..., None]
    h = torch.einsum("tkoi,tki->tko", layer.w13_weight.float()[ids], rows) + layer.w13_bias[ids]
    y = torch.einsum("tkoi,tki->tko", layer.w2_weight.float()[ids], activate(h)) + layer.w2_bias[ids]
    want = (y * (after * torch.ones_like(weights))[..., None]).sum(1)
    with watch_turnout() as calls:
        assert (layer.forward_modular(x, weights, ids) - want).norm() < 2**-7 * want.norm()
    assert calls.call_count == 1


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("id_type", [None, torch.int64])
def test_route_chooses_as_vllms_kernel_does(config, renormalize, id_type):
    router = config.compilation_config.static_forward_context[
        loaded_layer(renormalize=renormalize).layer_name
    ].router
    x, logits = torch.randn(9, HIDDEN), torch.randn(9, EXPERTS)
    with mock.patch("turnout.vllm._routing.route", side_effect=route) as calls:
        got = router.select_experts(x, logits, id_type)
    assert calls.call_count == (id_type is None and not hasattr(router, "masks_padding"))
    torch.testing.assert_close(got, _private.compute_routing(router, x, logits, id_type))


def gated(curve):
    return lambda h: curve(h.chunk(2, -1)[0]) * h.chunk(2, -1)[1]


def clamped(alpha, beta, limit, split=lambda h: h.chunk(2, -1)):
    def activate(h):
        gate, up = split(h)[0].clamp(max=limit), split(h)[1].clamp(-limit, limit)
        return (up + beta) * gate * torch.sigmoid(alpha * gate)

    return activate


def gelu_tanh(h):
    return F.gelu(h, approximate="tanh")


@pytest.mark.parametrize(
    ("name", "options", "activate"),
    [
        ("silu", {}, gated(F.silu)),
        ("silu", {"swiglu_limit": 2.0}, clamped(1, 0, 2)),
        ("gelu", {}, gated(F.gelu)),
        ("gelu_tanh", {}, gated(gelu_tanh)),
        ("swigluoai", {}, clamped(1.702, 1, 7, lambda h: (h[..., ::2], h[..., 1::2]))),
        ("swigluoai_uninterleave", {"swiglu_limit": 2.0}, clamped(1, 0, 2)),
        ("swigluoai_uninterleave", {"swiglu_limit": 2.0, "swiglu_beta": 1.0}, clamped(1, 1, 2)),
        (
            "swigluoai_uninterleave",
            {"swiglu_limit": 3.0, "swiglu_alpha": 0.5, "swiglu_beta": 1.0},
            clamped(0.5, 1, 3),
        ),
        ("silu_no_mul", {}, F.silu),
        ("gelu_no_mul", {}, F.gelu),
        ("gelu_tanh_no_mul", {}, gelu_tanh),
        ("relu2_no_mul", {}, lambda h: h.relu() ** 2),
    ],
)
def test_each_activation(config, name, options, activate):
    assert_computes(loaded_layer(activation=name, **options), activate, *routed_rows(30))


@pytest.mark.parametrize("weight_inputs", [False, True])
@pytest.mark.parametrize("exchange", ["none", "tokens", "batches"])
def test_each_form_of_exchange(config, monkeypatch, exchange, weight_inputs):
    """vLLM's own stand-ins for an all-to-all within one rank. DeepEP's two have their forms."""
    if exchange == "batches":
        monkeypatch.setattr(
            _private, "make_exchange", lambda *_, **__: BatchedPrepareAndFinalize(32, EXPERTS, 1, 0)
        )
    k = 1 if weight_inputs else 2
    layer = loaded_layer(k=k, apply_router_weight_on_input=weight_inputs)
    layer.quant_method.exchanges_rows |= exchange == "tokens"
    for tokens in (30, 1):
        assert_computes(layer, gated(F.silu), *routed_rows(tokens, k=k))


def quantization(case, **changes):
    fields = CASES[case].quantization | changes
    return {"quant_config": get_quantization_config(fields["quant_method"]).from_config(fields)}


class OtherExperts(RoutedExperts):
    pass


REFUSED = {
    "activation swiglustep": lambda: {"activation": "swiglustep"},
    "activation gelu with alpha None, beta None and limit 3": lambda: {
        "activation": "gelu",
        "swiglu_limit": 3,
    },
    "what OtherExperts computes": lambda: {"routed_experts_cls": OtherExperts},
    "these are 64x64": lambda: quantization("fp8_blocks", weight_block_size=[64, 64]),
    "not whole blocks of 16": lambda: quantization("compressed_nvfp4") | {"width": 40},
    "gated activations only": lambda: quantization("fp8_tensor") | {"activation": "relu2_no_mul"},
    "gates are interleaved": lambda: quantization("fp8_tensor") | {"activation": "swigluoai"},
    "got 8 bits": lambda: quantization("gptq", bits=8, modules_in_block_to_quantize=["experts"]),
}


def assert_stays(log, reason, **options):
    # vLLM has few kernels of its own on this platform.
    with _private.without_kernels():
        layer = make_layer(**options)
    assert not isinstance(layer.quant_method, Method)
    (line,) = log()
    assert f"{layer.layer_name} stays with vLLM" in line
    assert reason in line


@pytest.mark.parametrize("reason", REFUSED)
def test_a_layer_that_turnout_cannot_take_stays_with_vllm(config, log, reason):
    assert_stays(log, reason, **REFUSED[reason]())


@pytest.mark.parametrize(
    ("reason", "part", "name", "value"),
    [
        ("--moe-backend asks for triton", "kernel_config", "moe_backend", "triton"),
        ("LoRA", "", "lora_config", vllm.config.LoRAConfig()),
        ("elastic", "parallel_config", "enable_elastic_ep", True),
    ],
)
def test_so_does_each_layer_of_an_engine_that_needs_vllms_kernels(
    config, log, monkeypatch, reason, part, name, value
):
    monkeypatch.setattr(getattr(config, part, config), name, value)
    assert_stays(log, reason)


def test_so_does_a_layer_in_another_format(config, log, monkeypatch):
    monkeypatch.delitem(_formats._METHODS, "UnquantizedFusedMoEMethod")
    assert_stays(log, "does not read the weights of UnquantizedFusedMoEMethod")


def test_vllm_has_every_name_that_turnout_uses():
    assert _private.missing() == []


def test_compiled_graphs_are_not_shared_with_stock_vllm(config):
    assert "VLLM_USE_TURNOUT" in vllm.envs.compile_factors()


@pytest.fixture
def wrap(monkeypatch):
    """Registers as if for the first time."""
    monkeypatch.setattr(turnout.vllm, "_switch_on", functools.cache(turnout.vllm._switch_on.__wrapped__))
    with mock.patch.object(_private, "wrap_choice_of_method") as wrap:
        yield wrap


@pytest.mark.parametrize(("value", "times"), [(None, 0), ("0", 0), ("1", 1)])
def test_only_the_setting_switches_it_on(monkeypatch, wrap, value, times):
    monkeypatch.setenv("VLLM_USE_TURNOUT", value) if value else monkeypatch.delenv("VLLM_USE_TURNOUT")
    turnout.vllm.register()
    turnout.vllm.register()
    assert wrap.call_count == times


def test_a_misspelled_setting_is_refused(monkeypatch):
    monkeypatch.setenv("VLLM_USE_TURNOUT", "yes")
    with pytest.raises(ValueError, match="VLLM_USE_TURNOUT must be 0 or 1, got 'yes'"):
        turnout.vllm.register()


@pytest.mark.parametrize("version", [(0, 25, 1), (0, 37, 0), (1, 0, 0), (0, 0, "dev")])
def test_an_untested_release_is_left_alone(monkeypatch, wrap, log, version):
    monkeypatch.setattr(vllm, "__version_tuple__", version)
    turnout.vllm.register()
    assert not wrap.called
    (line,) = log()
    assert "all layers stay with vLLM" in line


def test_so_is_one_that_lacks_a_name(monkeypatch, wrap, log):
    monkeypatch.setitem(_private.NAMES, "gone", "vllm.envs:gone")
    turnout.vllm.register()
    assert not wrap.called
    (line,) = log()
    assert "lacks vllm.envs:gone" in line
