"""torchtitan's own trainer on its own models, made small, and fed with random tokens."""

from tests.hosts.torchtitan import on_cpu  # noqa: F401

# isort: split
import dataclasses
from typing import NamedTuple
from unittest import mock

import spmd_types as spmd
import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import distribute_tensor
from torch.distributed.tensor.debug import _clear_sharding_prop_cache
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data.loader import BaseDataLoader
from torchtitan.components.data.types import TokenizedTrainingMicrobatch
from torchtitan.components.loss import CrossEntropyLoss
from torchtitan.components.optim import AdamW, LRSchedulersContainer, Optim, OptimizersContainer
from torchtitan.components.tokenizer import BaseTokenizer
from torchtitan.config import OverrideConfig, TrainingConfig
from torchtitan.config.configs import DebugConfig
from torchtitan.config.override import parse_cli_imports
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.distributed import activation_remat
from torchtitan.models.common.moe import RoutedExperts, TokenChoiceTopKRouter
from torchtitan.models.gpt_oss import flavors as gpt_oss
from torchtitan.models.qwen3 import flavors as qwen3
from torchtitan.observability.metrics import MetricsProcessor
from torchtitan.trainer import Trainer

TURNOUT = "turnout.torchtitan.routed_experts"
TOKENS, STEPS = 32, 4
MODELS = {
    "qwen3": (
        qwen3,
        "debugmodel_moe",
        "_build_qwen3_moe_layers",
        {"n_heads": 4, "n_kv_heads": 4, "moe_hidden_dim": 64, "num_experts": 8, "top_k": 2},
    ),
    "gpt_oss": (gpt_oss, "debugmodel", "_build_gptoss_layers", {"hidden_dim": 64}),
}
POLICIES = {
    "none": lambda: None,
    "default": activation_remat.DefaultActivationRematConfig,
    "full": activation_remat.FullActivationRematConfig,
    "save_all": lambda: activation_remat.ActivationRematConfig(save_regions=["*"]),
}


class NoTokenizer(BaseTokenizer):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseTokenizer.Config):
        pass

    def __init__(self, config, **_):
        super().__init__()

    encode = decode = get_vocab_size = None


class RandomTokens(BaseDataLoader):
    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        pass

    def __init__(self, config, *, dp_rank, **_):
        self.rank, self.batches = dp_rank, 0

    def __iter__(self):
        while True:
            self.batches += 1
            generator = torch.Generator().manual_seed(100 * self.batches + self.rank)
            tokens = torch.randint(16, (TOKENS,), generator=generator)
            yield TokenizedTrainingMicrobatch(
                input=tokens,
                labels=tokens + 1,
                positions=torch.arange(TOKENS),
                padding_mask=torch.zeros(TOKENS, dtype=torch.bool),
                loss_token_counts=torch.tensor(TOKENS),
                routing_token_counts=torch.tensor([TOKENS]),
            )

    def state_dict(self):
        return {"batches": self.batches}

    def load_state_dict(self, state):
        self.batches = state["batches"]


def small_model(name, parallelism):
    flavors, flavor, builder, sizes = MODELS[name]
    build = getattr(flavors, builder)
    with mock.patch.object(flavors, builder, lambda **given: build(**given | sizes | {"n_layers": 2})):
        config = flavors.build_model_config(flavor, parallelism=parallelism, seq_len=TOKENS)
    config.local_compile_regions = []
    return config


@torch.no_grad()
def draw_anew(network):
    """On the CPU every rank draws the same shard, which would give all the same experts and load."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in network.named_parameters():
        if parameter.dim() > 1:
            whole = torch.randn(parameter.shape, generator=generator) * (1 if "embed" in name else 0.05)
            parameter.copy_(
                distribute_tensor(whole, parameter.device_mesh, parameter.placements, src_data_rank=None)
            )


class Step(NamedTuple):
    loss: float
    gradients: dict
    choices: list


def train(
    _,
    folder,
    override=None,
    *,
    like=None,
    model="qwen3",
    ep=2,
    tp=1,
    policy="default",
    until=STEPS,
    typechecks=False,
):
    """Resumes from the folder, and returns this rank's steps by number.

    `like` is every rank's result of another job, whose choices of experts this one repeats. Rounding would
    otherwise flip a near tie, which changes an expert's gradient by a tenth in a batch this small.
    """
    parallelism = ParallelismConfig(expert_parallel_degree=ep, tensor_parallel_degree=tp)
    config = Trainer.Config(
        model=small_model(model, parallelism),
        override=OverrideConfig(imports=parse_cli_imports([override] if override else [])),
        parallelism=parallelism,
        activation_remat=POLICIES[policy](),
        loss=CrossEntropyLoss.Config(global_vocab_size=2048),
        # A tiny eps would blow the rounding of the smallest gradients up to whole steps.
        optim=Optim.Config(
            optimizer=OptimizersContainer.Config(optimizers=[AdamW.Config(pattern=".*", lr=1e-3, eps=1e-3)]),
            lr_scheduler=LRSchedulersContainer.Config(warmup_steps=1),
        ),
        training=TrainingConfig(
            disable_cuda_graphs=True,
            num_tokens_per_microbatch_per_dp_rank=TOKENS,
            max_context_length=TOKENS,
            steps=STEPS,
        ),
        tokenizer=NoTokenizer.Config(),
        dataloader=RandomTokens.Config(),
        checkpointer=CheckpointManager.Config(interval=2, last_save_model_only=False),
        metrics=MetricsProcessor.Config(log_freq=1),
        debug=DebugConfig(seed=0, spmd_typechecking=typechecks),
        dump_folder=str(folder),
    )
    _clear_sharding_prop_cache()  # It would hand this job the meshes of the last.
    trainer = config.build()
    engine, steps = trainer.engine, {}
    (network,), optim_step = engine.model_parts, engine.optim_step
    draw_anew(network)
    for module in network.modules():
        if isinstance(module, FSDPModule):
            module.set_force_sum_reduction_for_comms(True)  # Only NCCL can scale while it sums.

    kinds = {type(each).__name__ for each in network.modules() if isinstance(each, RoutedExperts)}
    assert kinds == {"TurnoutExperts" if override else "RoutedExperts"}
    choices, select = [], TokenChoiceTopKRouter._select_experts

    def choose(*args, **kwargs):
        ids = select(*args, **kwargs)
        with spmd.no_typecheck():
            if like is not None:
                step = like[torch.distributed.get_rank()][engine.num_completed_steps + 1]
                ids.copy_(torch.tensor(step.choices[len(choices)]))
            choices.append(ids.tolist())
        return ids

    def record_and_step():
        gradients = {
            name: value.grad.full_tensor().numpy().copy() for name, value in network.named_parameters()
        }
        steps[engine.num_completed_steps + 1] = Step(engine.loss.item(), gradients, choices.copy())
        choices.clear()
        return optim_step()

    engine.optim_step = record_and_step
    trainer.should_continue_training = lambda: engine.num_completed_steps < until
    with mock.patch("time.sleep"), mock.patch.object(TokenChoiceTopKRouter, "_select_experts", choose):
        trainer.train()
    trainer.close()
    return steps
