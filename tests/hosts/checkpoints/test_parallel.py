"""transformers' own expert parallelism on two ranks, with plain and packed experts."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from transformers.distributed import DistributedConfig

from tests.pytorch.hf_checkpoints import load, write_quantized
from tests.pytorch.ranks import Ranks
from turnout.hf import TurnoutConfig, _forward

HAS_STYLES = hasattr(DistributedConfig, "ep_implementation")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("transformers would give each rank a GPU of its own")
    ranks = Ranks(2, "cpu", tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()


def sharded_and_whole(device, folder, format, style):
    os.environ.update(RANK=str(dist.get_rank()), LOCAL_RANK=str(dist.get_rank()), WORLD_SIZE="2")
    options = {"quantization_config": TurnoutConfig(format)} if format else {}
    if style == "columns":
        split = {"tp_plan": {"model.layers.*.mlp.experts.gate_up_proj": "packed_colwise"}}
    else:
        split = {"ep_size": 2, "ep_implementation": style} if HAS_STYLES else {"enable_expert_parallel": True}
    config = DistributedConfig(tp_size=2, **split)
    sharded, whole = load(folder, distributed_config=config, **options), load(folder, **options)
    local = [p.to_local().shape[0] for p in sharded.model.layers[0].mlp.experts.parameters()]
    tokens = torch.arange(14).view(2, 7)
    with mock.patch.object(_forward, "experts", wraps=_forward.experts) as calls:
        logits = sharded(tokens).logits.detach(), whole(tokens).logits.detach()
    return local, [call.kwargs.get("total_experts") for call in calls.call_args_list], *logits


@pytest.mark.parametrize(
    ("part", "format"), [("plain", None), ("plain", "nvfp4"), ("plain", "int4"), ("quantized", None)]
)
@pytest.mark.parametrize("style", ["all_reduce", "all_to_all"] if HAS_STYLES else ["all_reduce"])
def test_each_rank_has_half_of_the_experts(style, part, format, ranks, tmp_path):
    write_quantized(tmp_path, "modelopt", {"quant_method": "modelopt"})
    for local, totals, got, want in ranks.run(sharded_and_whole, tmp_path / part, format, style):
        assert set(local) == {4}
        assert totals == [8 if style == "all_reduce" else None] * 2 + [None] * 2
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("part", "format"), [("plain", "nvfp4"), ("quantized", None)])
def test_tensor_parallelism_is_refused_for_packed_experts(part, format, ranks, tmp_path):
    write_quantized(tmp_path, "modelopt", {"quant_method": "modelopt"})
    with pytest.raises(NotImplementedError, match="cannot be split by tensor parallelism"):
        ranks.run(sharded_and_whole, tmp_path / part, format, "columns")
