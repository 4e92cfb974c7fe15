"""What reinforcement learning needs: new weights at once, and the trainer's bits."""

import pytest
import torch
from safetensors.torch import load_file

from tests.pytorch.hf_checkpoints import load

from .checkpoints import CASES, write
from .engines import TOLERANCE, engine, error, generate, layers_of, routed_rows


def addresses(llm):
    return [parameter.data_ptr() for layer in layers_of(llm) for parameter in layer.parameters()]


@pytest.mark.parametrize(
    "case", ["plain", "gpt_oss_mxfp4", "fp8_blocks", "modelopt_nvfp4", "compressed_int4"]
)
def test_weights_that_are_written_in_place_are_used_at_once(checkpoint, tmp_path, case):
    (folder, old), (trained, new) = checkpoint(case), write(tmp_path, case, seed=1)
    with engine(folder) as llm, torch.no_grad():
        assert error(generate(llm), old) < TOLERANCE
        before = addresses(llm)
        llm.apply_model(lambda model: model.load_weights(load_file(trained / "model.safetensors").items()))
        assert error(generate(llm), new) < TOLERANCE
        assert addresses(llm) == before


@pytest.mark.parametrize("case", ["plain", "fp8_blocks", "compressed_int4_zero_points", "gptq", "awq"])
def test_reloaded_weights_keep_the_addresses_that_cuda_graphs_hold(checkpoint, tmp_path, case):
    (folder, _), (trained, new) = checkpoint(case), write(tmp_path, case, seed=1)
    with engine(folder) as llm:
        generate(llm)
        before = addresses(llm)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(trained)})
        assert error(generate(llm), new) < TOLERANCE
        assert addresses(llm) == before


@pytest.mark.parametrize("case", ["plain", "gpt_oss_mxfp4", "fp8_tensor", "modelopt_nvfp4"])
@torch.no_grad()
def test_the_load_balancer_can_move_experts(checkpoint, case):
    x, weights, ids = routed_rows(20)
    with engine(checkpoint(case).folder) as llm:
        layer = layers_of(llm)[0]
        want = layer.forward_modular(x, weights, ids)
        for part in layer.get_expert_weights():
            part.view(torch.uint8).copy_(part.view(torch.uint8).flip(0))
        assert torch.equal(layer.forward_modular(x, weights, layer.local_num_experts - 1 - ids), want)


@pytest.mark.parametrize(
    "case",
    ["plain", "gpt_oss", "gpt_oss_mxfp4", "fp8_blocks", "fp8_tensor", "modelopt_nvfp4", "compressed_int4"],
)
def test_a_layer_gives_the_trainers_bits(checkpoint, monkeypatch, case):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    folder, (x, weights, ids) = checkpoint(case).folder, routed_rows(700)
    trainer = load(folder, "turnout_packed" if CASES[case].format else "turnout", torch.bfloat16).train()
    want = trainer.model.layers[0].mlp.experts(x.clone().requires_grad_(), ids, weights)
    assert want.requires_grad
    with engine(folder) as llm:
        for size in (1, 7, 100, 700):
            parts = zip(*(t[: 20 * size].split(size) for t in (x, weights, ids.int())), strict=True)
            got = torch.cat([layers_of(llm)[0].forward_modular(*part) for part in parts])
            assert torch.equal(got, want[: len(got)]), size
