"""turnout's modules in Megatron-Core's `MoELayer` on four gloo ranks, against Megatron's own."""

import importlib
from unittest import mock

import pytest
import torch


def call(device, job, *args, **kwargs):
    """Only the ranks import Megatron."""
    module, _, name = job.rpartition(".")
    return getattr(importlib.import_module(f"tests.hosts.megatron.{module or 'jobs'}"), name)(
        device, *args, **kwargs
    )


def assert_match(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=2e-5)


SIGMOID = {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True}
LAYERS = {
    "swiglu": {},
    "all-gather": {"moe_token_dispatcher_type": "allgather"},
    "gpt-oss": {
        "activation": "quick_gelu",
        "glu_linear_offset": 1.0,
        "activation_func_clamp_value": 1.5,
        "add_bias_linear": True,
    },
    "quick_gelu with no clamp": {
        "activation": "quick_gelu",
        "glu_linear_offset": 1.0,
        "init_method_std": 0.6,
    },
    "geglu": {"activation": "gelu", "moe_router_pre_softmax": True, "moe_z_loss_coeff": 0.1},
    "squared_relu": {"activation": "squared_relu", "gated_linear_unit": False},
    "deepseek": SIGMOID
    | {
        "moe_router_num_groups": 4,
        "moe_router_group_topk": 2,
        "moe_router_topk_scaling_factor": 2.5,
        "moe_router_load_balancing_type": "seq_aux_loss",
        "moe_shared_expert_intermediate_size": 16,
    },
    "llama4": {
        "moe_router_topk": 1,
        "moe_router_score_function": "sigmoid",
        "moe_apply_probs_on_input": True,
        "add_bias_linear": True,
    },
    "a rank with no rows": SIGMOID | {"starve": True},
    "padding": {"padded": True, "moe_router_load_balancing_type": "global_aux_loss", "moe_z_loss_coeff": 0.1},
    "capacity": {"moe_expert_capacity_factor": 0.8, "moe_pad_expert_input_to_capacity": True},
    "sinkhorn": {"moe_router_load_balancing_type": "sinkhorn", "moe_aux_loss_coeff": 0},
    "float64 router": {"moe_router_dtype": "fp64"},
    "recomputed": {"recompute_granularity": "selective", "recompute_modules": ["moe"]},
    "expert tensor parallelism": {"etp": 2},
}


def on_pytorchs_product(*args, **kwargs):
    """As on a Blackwell card with no usable cuBLASLt."""
    importlib.import_module("tests.hosts.megatron.jobs")
    module = importlib.import_module("turnout.megatron.experts")
    with mock.patch.multiple(module, prefers_framework=lambda *operands: True, sorted_experts=None):
        return call(*args, **kwargs)


ON_PYTORCHS_PRODUCT = ["gpt-oss", "squared_relu", "llama4", "a rank with no rows"]


@pytest.mark.parametrize(
    ("name", "caller"),
    [*((name, call) for name in LAYERS), *((name, on_pytorchs_product) for name in ON_PYTORCHS_PRODUCT)],
)
def test_results_and_gradients_are_megatrons(ranks, name, caller):
    got, want = (ranks.run(caller, "one_pass", turnout, ep=2, **LAYERS[name]) for turnout in ({}, None))
    for ours, theirs in zip(got, want, strict=True):
        assert ours.keys() == theirs.keys()
        for key, value in theirs.items():
            torch.testing.assert_close(
                ours[key],
                value,
                rtol=0,
                atol=1e-5 * float(value.abs().max()),
                msg=lambda text, key=key: f"{key}: {text}",
            )


@pytest.mark.parametrize("on_cpu", [True, False])
def test_the_same_seed_draws_megatrons_weights(ranks, on_cpu):
    fields = {"ep": 2, "etp": 2, "use_cpu_initialization": on_cpu}
    got, want = (ranks.run(call, "initial_weights", turnout, **fields) for turnout in ({}, None))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


FUSED = {"use_main_grad": True}
DELAYED = {"later": {"delay_wgrad_compute": True}}
JOBS = {
    "expert tensor parallelism": ({}, {"etp": 2}, {}),
    "plain gradients": ({}, {"add_bias_linear": True}, {}),
    "main_grad": (FUSED, {"add_bias_linear": True, "overlap": True}, {}),
    "backward_dw": ({}, {"add_bias_linear": True, "overlap": True}, DELAYED),
    "backward_dw into main_grad": (FUSED, {"add_bias_linear": True, "overlap": True}, DELAYED),
}


@pytest.mark.parametrize("name", JOBS)
def test_training_follows_megatrons(ranks, name):
    options, fields, only_ours = JOBS[name]
    want = ranks.run(call, "train", None, range(4), ep=2, **fields)
    assert_match(ranks.run(call, "train", options, range(4), ep=2, **fields, **only_ours), want)


def losses(results):
    return [[step["loss"] for step in rank] for rank in results]


@pytest.mark.parametrize(
    ("saver", "loader", "fields", "layout"),
    [
        (FUSED, FUSED, {}, {"ep": 2, "etp": 2}),
        (None, FUSED, {"add_bias_linear": True}, {"ep": 4}),
        (FUSED, None, {"add_bias_linear": True}, {"ep": 4}),
        (None, FUSED, {"singleton": True}, {"ep": 2, "etp": 2}),
        (FUSED, None, {"singleton": True, "gated_linear_unit": False}, {"ep": 2, "etp": 2}),
        ("te", "te", {"add_bias_linear": True}, {"ep": 4}),
        ("te", FUSED, {}, {"ep": 2, "etp": 2}),
        (FUSED, "te", {}, {"ep": 4}),
    ],
    ids=[
        "own",
        "from sequential",
        "to sequential",
        "from singletons",
        "to singletons",
        "te",
        "from te",
        "to te",
    ],
)
def test_a_job_resumes_on_another_layout(ranks, tmp_path, saver, loader, fields, layout):
    want = ranks.run(call, "train", saver, range(5), ep=2, **fields)
    ranks.run(call, "train", saver, range(2), save=tmp_path, ep=2, **fields)
    got = ranks.run(call, "train", loader, range(2, 5), load=tmp_path, **layout, **fields)
    assert_match(losses(got), losses(rank[2:] for rank in want))


def test_a_block_spec_takes_turnout(ranks):
    for (kinds, got), (_, want) in zip(
        *(ranks.run(call, "options.block", on) for on in (True, False)), strict=True
    ):
        assert kinds == [2, 2]
        assert_match(got, want)


def test_the_routers_fusion_flag_needs_no_transformer_engine(ranks):
    got, want = (
        ranks.run(call, "one_pass", {}, ep=2, later={"moe_router_fusion": on}) for on in (True, False)
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("dispatcher", ["alltoall", "allgather"])
def test_megatrons_fused_permutations_and_router_run_on_turnout_te(ranks, dispatcher):
    fields = {"ep": 2, "moe_token_dispatcher_type": dispatcher, "init_method_std": 0.1}
    assert_match(ranks.run(call, "options.fused_pass", **fields), ranks.run(call, "one_pass", None, **fields))


def test_the_second_bias_counts_once_under_expert_tensor_parallelism(ranks):
    assert_match(*(ranks.run(call, "options.with_divided_biased_experts", etp) for etp in (2, 1)))


def test_delayed_gradients_come_in_order(ranks):
    got, want = (ranks.run(call, "options.three_micro_batches", delayed)[0] for delayed in (True, False))
    assert all(total.any() for total in want[0])
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_gates_may_be_interleaved_in_runs(ranks):
    assert_match(*ranks.run(call, "options.interleaved_and_plain")[0])


@pytest.mark.parametrize(
    ("fields", "recipe"),
    [
        ({"fp8": "hybrid", "fp8_recipe": "tensorwise"}, "fp8"),
        ({"fp8": "e4m3", "fp8_recipe": "tensorwise"}, "fp8_e4m3"),
        ({"fp8": "hybrid", "fp8_recipe": "blockwise"}, "fp8_block_hybrid"),
        ({"fp8": "e4m3", "fp8_recipe": "blockwise"}, "fp8_block"),
        ({"fp8": "hybrid", "fp8_recipe": "mxfp8"}, "mxfp8_hybrid"),
        ({"fp8": "e4m3", "fp8_recipe": "mxfp8"}, "mxfp8"),
        ({"fp4": "e2m1"}, "nvfp4"),
    ],
)
def test_the_config_selects_the_recipe(ranks, fields, recipe):
    chosen, got, want = ranks.run(call, "options.recipe_and_its_results", **fields)[0]
    assert chosen == recipe
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def test_latent_experts_have_the_latent_size(ranks):
    assert ranks.run(call, "options.latent_shapes")[0] == [(4, 64, 8), (4, 8, 32)]


def test_what_is_unsupported_is_named(ranks):
    ranks.run(call, "options.refusals")


def test_megatron_has_the_private_methods_that_the_router_calls(ranks):
    assert ranks.run(call, "options.missing_private_methods")[0] == []
