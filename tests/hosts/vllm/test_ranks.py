"""Engines of two ranks."""

import pytest
import torch

from tests.pytorch.ranks import Ranks

from .checkpoints import EXPERTS, LAYERS, write
from .engines import PROMPTS, STEPS, TOLERANCE, engine, error, generate, layers_of, routed_rows, watch_turnout

SHARDINGS = {
    "tensor": {"tensor_parallel_size": 2},
    "expert_map": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
    "all_to_all": {"data_parallel_size": 2, "enable_expert_parallel": True},
    "data": {"data_parallel_size": 2},
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    ranks = Ranks(2, "cpu", tmp_path_factory.mktemp("ranks"))
    yield ranks
    ranks.close()


def serve(device, folder, sharding):
    with engine(folder, **SHARDINGS[sharding]) as llm, watch_turnout() as calls:
        layer, rank = layers_of(llm)[0], llm.llm_engine.vllm_config.parallel_config.data_parallel_rank
        generated = generate(llm, [prompt[rank:] for prompt in PROMPTS])
        seen = layer.local_num_experts, layer.quant_method.exchanges_rows, calls.call_count
        return generated, seen


@pytest.mark.parametrize(
    ("sharding", "case"),
    [
        *(
            ("tensor", case)
            for case in ("shared_expert", "gpt_oss_mxfp4", "fp8_blocks", "compressed_int4", "awq")
        ),
        *(("expert_map", case) for case in ("shared_expert", "gpt_oss_mxfp4", "modelopt_nvfp4")),
        *(("all_to_all", case) for case in ("shared_expert", "gpt_oss_mxfp4", "fp8_blocks")),
        ("data", "plain"),
    ],
)
def test_two_ranks_match_transformers(ranks, checkpoint, sharding, case):
    folder, reference = checkpoint(case)
    options = SHARDINGS[sharding]
    for generated, (experts, exchanges_rows, calls) in ranks.run(serve, folder, sharding):
        assert error(generated, reference) < TOLERANCE
        assert experts == (EXPERTS // 2 if "enable_expert_parallel" in options else EXPERTS)
        assert exchanges_rows == ("data_parallel_size" in options)
        assert calls >= LAYERS * STEPS


def partial_sums(device, folder, trained=None):
    with engine(folder, **SHARDINGS["tensor"]) as llm:
        if trained:
            llm.collective_rpc("reload_weights", kwargs={"weights_path": str(trained)})
        torch.manual_seed(0)
        return layers_of(llm)[0].forward_modular(*routed_rows(8)).tolist()


@pytest.mark.parametrize("case", ["gpt_oss_mxfp4", "gptq"])
def test_a_reload_leaves_no_garbage_where_the_checkpoint_has_nothing(ranks, checkpoint, tmp_path, case):
    """These ranks poison new memory. One has a spare block of GPT-OSS, and GPTQ may have unused biases."""
    old, new = checkpoint(case).folder, write(tmp_path, case, seed=1).folder
    assert ranks.run(partial_sums, old, new) == ranks.run(partial_sums, new)
