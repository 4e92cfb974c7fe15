"""An adapter on turnout's experts under data parallelism on two ranks, against PEFT's own in one process."""

import os

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers.distributed import DistributedConfig

from tests.pytorch.peft_models import Checkpoint, adapted, assert_near, step, tokens_on, trainable
from tests.pytorch.ranks import Ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    group = Ranks(2, "cpu", tmp_path_factory.mktemp("ranks"))
    yield group
    group.close()


def distribute(model, how):
    if how == "DDP":
        return DistributedDataParallel(model)
    options = {"mesh": init_device_mesh("cpu", (2,))}
    if torch.__version__ < "2.16":  # Earlier releases may not shard integers.
        options["ignored_params"] = {p for p in model.parameters() if not p.is_floating_point()}
    if "bfloat16" in how:
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for layer in model.base_model.model.model.layers:
        if "experts apart" in how:
            fully_shard(layer.mlp.experts.get_base_layer(), **options)
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def gradients(device, checkpoint, how):
    tokens = tokens_on(rows=4)
    ours, whole = checkpoint.both()
    if "bfloat16" in how:  # Only the same rounding gives the same routing.
        whole = adapted(checkpoint.ours())
        for parameter in filter(torch.is_floating_point, whole.parameters()):
            parameter.data = parameter.data.bfloat16()
    ours.gradient_checkpointing_enable()
    wrapped = distribute(ours, how)
    for _ in range(2):  # DDP notices a parameter that got no gradient only in the next step.
        step(wrapped, tokens.chunk(2)[dist.get_rank()])
    got = {name: p.grad for name, p in trainable(ours).items()}
    got = {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in got.items()}
    step(whole, tokens)
    return got, {name: p.grad for name, p in trainable(whole).items()}


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_moe in nvfp4", "stored gpt_oss"])
@pytest.mark.parametrize("how", ["DDP", "FSDP2", "FSDP2, experts apart", "FSDP2 in bfloat16"])
def test_gradients_are_those_of_the_whole_batch(how, kind, ranks, tmp_path):
    for got, want in ranks.run(gradients, Checkpoint(kind, tmp_path), how):
        assert_near(got, want, 0.02 if "bfloat16" in how else 1e-4)


def expert_parallel_step(device, checkpoint):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    split = {"ep_size": 2} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    model = checkpoint.ours(distributed_config=DistributedConfig(tp_size=2, **split))
    step(adapted(model, target_modules=[]), tokens_on())


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers would give each rank a GPU of its own")
@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_moe in nvfp4"])
def test_expert_parallelism_is_refused(kind, ranks, tmp_path):
    with pytest.raises(
        NotImplementedError, match="cannot adapt down_proj under expert or tensor parallelism"
    ):
        ranks.run(expert_parallel_step, Checkpoint(kind, tmp_path))
