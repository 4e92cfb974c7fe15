"""transformers' own expert parallelism on two ranks, with plain and packed experts."""

import os

import pytest
import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

from tests.pytorch.hf_checkpoints import load, write_quantized
from tests.pytorch.ranks import Ranks
from turnout.hf import TurnoutConfig


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("transformers would give each rank a GPU of its own")
    ranks = Ranks(2, "cpu", tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()


def sharded_and_whole(device, folder, format, expert_parallel=True):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    options = {"quantization_config": TurnoutConfig(format)} if format else {}
    newer = {"ep_size": 2} if hasattr(DistributedConfig, "ep_size") else {"enable_expert_parallel": True}
    by_columns = {"tp_plan": {"model.layers.*.mlp.experts.gate_up_proj": "packed_colwise"}}
    config = DistributedConfig(tp_size=2, **newer if expert_parallel else by_columns)
    sharded, whole = load(folder, distributed_config=config, **options), load(folder, **options)
    local = [p.to_local().shape[0] for p in sharded.model.layers[0].mlp.experts.parameters()]
    tokens = torch.arange(14).view(2, 7)
    return local, sharded(tokens).logits.detach(), whole(tokens).logits.detach()


@pytest.mark.parametrize(("part", "format"), [("plain", None), ("plain", "nvfp4"), ("quantized", None)])
def test_each_rank_has_half_of_the_experts(part, format, ranks, tmp_path):
    write_quantized(tmp_path, "modelopt", {"quant_method": "modelopt"})
    for local, got, want in ranks.run(sharded_and_whole, tmp_path / part, format):
        assert set(local) == {4}
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("part", "format"), [("plain", "nvfp4"), ("quantized", None)])
def test_tensor_parallelism_is_refused_for_packed_experts(part, format, ranks, tmp_path):
    write_quantized(tmp_path, "modelopt", {"quant_method": "modelopt"})
    with pytest.raises(NotImplementedError, match="cannot be split by tensor parallelism"):
        ranks.run(sharded_and_whole, tmp_path / part, format, expert_parallel=False)
