"""What each rank runs where Megatron's `SequentialMLP` is no reference."""

from tests.hosts.megatron import jobs

# isort: split
import pytest
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.moe.router import TopKRouter
from megatron.core.transformer.transformer_block import TransformerBlock

from tests.hosts.megatron.as_transformer_engine import fused_functions_on_turnout
from tests.manual import examples
from turnout.megatron import Experts, Router, use_turnout
from turnout.torch import sorted_experts

SIZES = torch.tensor([5, 0, 9, 2])


def _step(function):
    torch.manual_seed(1)
    rows, probs = torch.randn(16, jobs.HIDDEN, requires_grad=True), torch.rand(16, requires_grad=True)
    y = function(rows, probs)
    y.backward(torch.randn_like(y))
    return [y.detach(), rows.grad, probs.grad]


def _experts(turnout=None, **fields):
    return jobs.make_layer(jobs.make_config(ep=2, **fields), turnout or {}).experts


def recipe_and_its_results(device, **fields):
    experts = _experts(later=fields)
    weights = experts.linear_fc1.weight.mT, experts.linear_fc2.weight.mT
    got = _step(lambda rows, probs: experts(rows, SIZES, probs)[0])
    want = _step(
        lambda rows, probs: sorted_experts(rows, SIZES, *weights, row_weights=probs, recipe=experts.recipe)
    )
    return experts.recipe, got, want


def interleaved_and_plain(device):
    """Runs of 8 gates and 8 ups, with a bfloat16 `main_grad`, which no product can add to."""
    results = []
    order = torch.arange(2 * jobs.WIDTH).view(2, -1, 8).transpose(0, 1).flatten()
    for run, rows in ((8, order), (None, slice(None))):
        experts = _experts(
            {"use_main_grad": True}, add_bias_linear=True, later={"moe_mlp_glu_interleave_size": run}
        )
        fc1 = experts.linear_fc1
        fc1.weight.data, fc1.bias.data = fc1.weight.data[:, rows], torch.randn_like(fc1.bias)[:, rows]
        fc1.weight.main_grad = torch.ones_like(fc1.weight)
        experts.linear_fc2.weight.main_grad = torch.zeros_like(
            experts.linear_fc2.weight, dtype=torch.bfloat16
        )
        outputs = _step(lambda x, probs, experts=experts: experts(x, SIZES, probs)[0])
        assert experts.linear_fc2.weight.main_grad.any()
        back = order.argsort() if run else rows
        results.append([*outputs, fc1.weight.main_grad[:, back], fc1.bias.grad[:, back]])
    return results


def three_micro_batches(device, delayed):
    """All forward passes, then all backward passes. One has no rows, and one needs no input's gradient."""
    experts = _experts({"use_main_grad": True, "recipe": "nvfp4"}, later={"delay_wgrad_compute": delayed})
    for weight in experts.parameters():
        vars(weight).update(main_grad=torch.zeros_like(weight), grad_added_to_main_grad=False)
    outputs, totals = [], []
    for sizes, trains in ((SIZES, True), (0 * SIZES, True), (SIZES.flip(0), False)):
        rows = torch.randn(int(sizes.sum()), jobs.HIDDEN, requires_grad=trains)
        outputs.append(experts(rows, sizes, torch.rand(len(rows)))[0])
    for y in outputs if delayed else ():
        y.square().sum().backward()
    for y in outputs:
        experts.zero_grad()
        experts.backward_dw() if delayed else y.square().sum().backward()
        assert all(weight.grad is not None for weight in experts.parameters())  # Megatron's hooks need one.
        totals.append([weight.main_grad.clone() for weight in experts.parameters()])
    return totals


def with_divided_biased_experts(device, etp):
    """Megatron's config refuses this, since its own experts would add the second bias on every rank."""
    config = jobs.make_config(ep=2, etp=etp, use_cpu_initialization=True, later={"add_bias_linear": True})
    layer = jobs.make_layer(config, {})
    bias = layer.experts.linear_fc2.bias
    torch.nn.init.normal_(bias)
    layer.experts.linear_fc1.bias.data.fill_(0.5)
    x, grad = jobs.batch(0)
    y, _ = layer(x.requires_grad_())
    y.backward(grad)
    torch.distributed.all_reduce(bias.grad, group=parallel_state.get_expert_data_parallel_group())
    every = torch.zeros(2, *bias.shape)
    every[parallel_state.get_expert_model_parallel_rank()] = bias.grad
    torch.distributed.all_reduce(every)
    return y.detach(), x.grad, layer.router.weight.grad, every


def fused_pass(device, **fields):
    with fused_functions_on_turnout():
        return jobs.one_pass(
            device, None, later={"moe_permute_fusion": True, "moe_router_fusion": True}, **fields
        )


def block(device, turnout):
    """A dense layer and two MoE layers, from Megatron's own spec and as the manual shows."""
    config = jobs.make_config(ep=2, moe_layer_freq=[0, 1, 1], hidden_dropout=0, attention_dropout=0)
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False)
    jobs.make_layer(config, None)
    names = {"config": config, "spec": spec, "TransformerBlock": TransformerBlock}
    exec(
        examples("megatron")["docs/megatron.md"] if turnout else "model = TransformerBlock(config, spec)",
        names,
    )
    model = names["model"]
    kinds = [sum(type(module) is kind for module in model.modules()) for kind in (Experts, Router)]
    x, grad = jobs.batch(0)
    y = model(x.requires_grad_(), torch.ones(1, 1, jobs.LENGTH, jobs.LENGTH).triu(1).bool())
    y.backward(grad)
    return kinds, (y.detach(), x.grad)


def latent_shapes(device):
    """The layer's own projections to that size need TransformerEngine."""
    config = jobs.make_config(ep=2, later={"moe_latent_size": 8})
    experts = Experts(4, config, pg_collection=ProcessGroupCollection.use_mpu_process_groups())
    return [parameter.shape for parameter in experts.parameters()]


def refusals(device):
    for fields, message in (
        ({"activation": "tanh"}, "activation_func must be .* got tanh"),
        ({"glu_linear_offset": 1.0}, "glu_linear_offset=1.0"),
        ({"later": {"fp8": "hybrid"}}, "fp8_recipe=.* got 'delayed'"),
        ({"later": {"fp8": "e4m3", "first_last_layers_bf16": True}}, "first_last_layers_bf16"),
        ({"later": {"fp8_param": True}}, "fp8_param"),
        ({"later": {"fine_grained_activation_offloading": True, "offload_modules": ["moe_act"]}}, "moe_act"),
    ):
        with pytest.raises(NotImplementedError, match=message):
            _experts(**fields)
    assert _experts({"recipe": None}, later={"fp8": "hybrid"}).recipe is None
    with pytest.raises(ValueError, match="recipe must be None or one of"):
        _experts({"recipe": "int3"})
    with pytest.raises(ValueError, match="spec must hold an MoE layer"):
        use_turnout(get_gpt_layer_local_spec())
    with pytest.raises(ValueError, match="main_grad to be a tensor"):
        _step(lambda rows, probs: _experts({"use_main_grad": True})(rows, SIZES, probs)[0])
    experts = _experts()
    experts.linear_fc1.weight.__fsdp_param__ = True
    with pytest.raises(NotImplementedError, match="Megatron-FSDP"):
        _step(lambda rows, probs: experts(rows, SIZES, probs)[0])


def missing_private_methods(device):
    names = "_apply_aux_loss", "_apply_seq_aux_loss", "_apply_global_aux_loss", "_apply_expert_bias"
    return [name for name in names if not hasattr(TopKRouter, name)]
