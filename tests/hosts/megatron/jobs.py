"""What each rank runs: Megatron's real `MoELayer`, data parallelism, optimizer and checkpoints."""

import tests.hosts.megatron.no_cuda  # noqa: F401

# isort: split
import functools
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.activations import squared_relu
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe.moe_layer import MoELayer

from tests.hosts.megatron.as_transformer_engine import grouped_mlp_on_turnout
from turnout.megatron import use_turnout

HIDDEN, WIDTH, EXPERTS, LENGTH, BATCH = 32, 32, 8, 6, 2
ACTIVATIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "quick_gelu": quick_gelu,
    "squared_relu": squared_relu,
    "tanh": F.tanh,
}
_layout = None
_lacks_gemm = not hasattr(moe_utils, "te_general_gemm")


def use_layout(ep, etp):
    global _layout
    if _layout != (ep, etp):
        with mock.patch.object(dist, "destroy_process_group"):  # The next layout uses the same groups.
            parallel_state.destroy_model_parallel()
        parallel_state.initialize_model_parallel(
            expert_model_parallel_size=ep, expert_tensor_parallel_size=etp
        )
        _layout = ep, etp
    model_parallel_cuda_manual_seed(5)
    torch.manual_seed(5)


def make_config(ep=1, etp=1, activation="silu", later=None, **fields):
    """`later` are fields that Megatron's own checks allow only with CUDA or TransformerEngine."""
    use_layout(ep, etp)
    defaults = {
        "num_layers": 3,
        "hidden_size": HIDDEN,
        "num_attention_heads": 2,
        "num_moe_experts": EXPERTS,
        "moe_ffn_hidden_size": WIDTH,
        "moe_router_topk": 2,
        "moe_aux_loss_coeff": 0.1,
        "moe_token_dispatcher_type": "alltoall",
        "gated_linear_unit": True,
        "add_bias_linear": False,
        "init_method_std": 0.3,
        "gradient_accumulation_fusion": False,
    }
    sizes = {"expert_model_parallel_size": ep, "expert_tensor_parallel_size": etp}
    config = TransformerConfig(activation_func=ACTIVATIONS[activation], **sizes, **defaults | fields)
    vars(config).update(later or {})
    return config


def make_layer(config, turnout):
    """`turnout` is None for Megatron's modules, "te" for its `TEGroupedMLP`, or `use_turnout`'s options."""
    spec = get_moe_module_spec(use_te=False, num_experts=EXPERTS)
    submodules = spec.keywords["submodules"] if isinstance(spec, functools.partial) else spec.submodules
    if turnout == "te":
        submodules.experts, turnout = grouped_mlp_on_turnout(), None
    if _lacks_gemm:  # Release 0.16's own router needs the name, and turnout's must do without it.
        moe_utils.te_general_gemm = None
        if turnout is not None and turnout.get("router", True):
            del moe_utils.te_general_gemm
    if turnout is not None:
        use_turnout(spec, **turnout)
    return MoELayer(config, submodules, layer_number=1)


class Model(MegatronModule):
    def __init__(self, config, turnout):
        super().__init__(config)
        self.mlp = make_layer(config, turnout)

    def forward(self, x, **options):
        return self.mlp(x, **options)[0]

    def sharded_state_dict(self, prefix="", sharded_offsets=(), metadata=None):
        """As the only layer of a block, which gives the layers an axis."""
        return self.mlp.sharded_state_dict(f"{prefix}mlp.", ((0, 0, 1),), metadata)


def batch(step, dtype=torch.float32):
    generator = torch.Generator().manual_seed(100 * step + dist.get_rank())
    return torch.randn(2, LENGTH, BATCH, HIDDEN, generator=generator).to(dtype)


def by_name(layer, read):
    """`read(parameter)` under the names of turnout's modules, whichever the layer has."""
    found = {}
    for name, parameter in layer.named_parameters():
        if ".local_experts." in name:
            found.setdefault(f"experts.{name.split('.', 3)[3]}", []).append(read(parameter).detach())
        elif name[-1].isdigit():
            found.setdefault(name.rstrip("0123456789"), []).append(read(parameter).detach())
        else:
            found[name] = read(parameter).detach().clone()
    return {name: torch.stack(value) if isinstance(value, list) else value for name, value in found.items()}


def one_pass(device, turnout, padded=False, starve=False, **fields):
    """The result and all gradients of a layer with random biases."""
    config = make_config(**fields)
    layer = make_layer(config, None)
    torch.manual_seed(parallel_state.get_expert_model_parallel_rank())
    for name, parameter in layer.experts.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(parameter)
    if config.moe_router_enable_expert_bias:
        layer.router.expert_bias.copy_(torch.arange(EXPERTS) * (10 if starve else 0.05))
    if turnout is not None:
        state, layer = layer.state_dict(), make_layer(config, turnout)
        layer.load_state_dict(state)
    x, grad = batch(0, config.params_dtype)
    options = {"padding_mask": torch.arange(LENGTH).expand(BATCH, -1) > 3} if padded else {}
    y, _ = layer(x.requires_grad_(), **options)
    y.backward(grad)
    results = by_name(layer, lambda parameter: parameter.grad) | {"y": y.detach(), "x": x.grad}
    return results | dict(layer.named_buffers())


def initial_weights(device, turnout, **fields):
    return by_name(make_layer(make_config(**fields), turnout), lambda parameter: parameter)


class Job:
    """A model under Megatron's data parallelism and its distributed Adam."""

    def __init__(self, turnout, overlap=False, singleton=False, **fields):
        self.config = make_config(**fields)
        options = {"overlap_grad_reduce": overlap, "use_distributed_optimizer": True}
        self.model = Model(self.config, turnout)
        self.wrapped = DistributedDataParallel(
            self.config, DistributedDataParallelConfig(**options), self.model
        )
        self.wrapped.broadcast_params()
        adam = OptimizerConfig(lr=1e-2, adam_eps=1e-4, clip_grad=0.5, use_distributed_optimizer=True)
        self.optimizer = get_megatron_optimizer(adam, [self.wrapped])
        self.metadata = {
            "distrib_optim_sharding_type": "fully_reshardable",
            "singleton_local_shards": singleton,
            "chained_optim_avoid_prefix": True,
            "dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True),
        }

    def step(self, number):
        """Of two micro-batches. Gives the first one's gradients, and the norm of all."""
        self.wrapped.zero_grad_buffer()
        self.optimizer.zero_grad()
        with self.wrapped.no_sync():
            first = self._micro_batch(2 * number)
        grads = by_name(self.model.mlp, lambda parameter: parameter.main_grad)
        loss = first + self._micro_batch(2 * number + 1)
        self.wrapped.finish_grad_sync()
        _, norm, _ = self.optimizer.step()
        return grads | {"loss": loss, "norm": torch.as_tensor(norm).float()}

    def _micro_batch(self, number):
        x, target = batch(number)
        loss = F.mse_loss(self.wrapped(x.requires_grad_()), target)
        experts = self.model.mlp.experts
        before = [parameter.main_grad.clone() for parameter in experts.parameters()]
        loss.backward()
        if self.config.delay_wgrad_compute:
            assert all(
                torch.equal(p.main_grad, old) for p, old in zip(experts.parameters(), before, strict=True)
            )
            self.model.mlp.backward_dw()
        return loss.detach()

    def _state(self, is_loading):
        model = self.model.sharded_state_dict(metadata=self.metadata)
        optimizer = self.optimizer.sharded_state_dict(model, is_loading=is_loading, metadata=self.metadata)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder):
        dist_checkpointing.save(self._state(False), str(folder))

    def load(self, folder):
        state = dist_checkpointing.load(self._state(True), str(folder))
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])


def train(device, turnout, steps, load=None, save=None, **fields):
    job = Job(turnout, **fields)
    if load is not None:
        job.step(99)  # With PyTorch's Adam, Megatron can describe the state to load only after a step.
        job.load(load)
    results = [job.step(step) for step in steps]
    if save is not None:
        job.save(save)
    return results
