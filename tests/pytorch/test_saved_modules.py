"""Savers such as accelerate's keep one tensor of each storage, and take the others for tied weights."""

import pytest
import torch
from safetensors.torch import load_file, save_file

import turnout.te.pytorch as te
from turnout.te.pytorch._stacking import joined_view
from turnout.torch import BatchedLinear, GroupedLinear, MoE

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes")

MODULES = {
    "te.GroupedLinear": lambda device: te.GroupedLinear(3, 16, 8, device=device),
    "converted": lambda device: te.GroupedLinear(3, 16, 8, device="cpu").to(device, torch.bfloat16),
    "quantized": te.quantized_model_init()(lambda device: te.GroupedLinear(3, 32, 32, device=device)),
    "te.BatchedLinear": lambda device: te.BatchedLinear(3, 16, 8, device=device),
    "BatchedLinear": lambda device: BatchedLinear(3, 32, 32, quantized_weight=True, device=device),
    "GroupedLinear": lambda device: GroupedLinear(3, 16, 8, device=device),
    "MoE": lambda device: MoE(16, 8, 4, 2, device=device),
}


@pytest.mark.parametrize("name", MODULES)
def test_one_tensor_of_each_storage_restores_the_module(cpu_or_gpu, tmp_path, name):
    saved, restored = (torch.nn.Sequential(*(MODULES[name](cpu_or_gpu) for _ in range(2))) for _ in range(2))
    state = saved.state_dict()
    keys = {tensor.untyped_storage().data_ptr(): key for key, tensor in state.items()}.values()
    save_file({key: state[key] for key in keys}, tmp_path / "model.safetensors")
    restored.load_state_dict(load_file(tmp_path / "model.safetensors"))
    torch.testing.assert_close(restored.state_dict(), state, rtol=0, atol=0)


def test_a_state_dict_still_stands_for_the_parameters(cpu_or_gpu):
    """Distributed checkpoints load into it in place."""
    layer = te.GroupedLinear(3, 16, 8, device=cpu_or_gpu)
    y, state = layer(torch.ones(3, 16, device=cpu_or_gpu), [1, 1, 1]), layer.state_dict()
    state["weight1"].fill_(2)
    assert [bool((weight == 2).all()) for weight in (layer.weight0, layer.weight1, layer.weight2)] == [
        0,
        1,
        0,
    ]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    del layer, y
    assert (state["weight1"] == 2).all()


def test_assigned_weights_are_joined_again(tmp_path):
    saved, layer = (te.GroupedLinear(3, 16, 8, device=device) for device in ("cpu", "meta"))
    torch.save(saved.state_dict(), tmp_path / "state.pt")
    layer.load_state_dict(torch.load(tmp_path / "state.pt"), assign=True)
    joined = joined_view([layer.weight0, layer.weight1, layer.weight2])
    assert torch.equal(joined, torch.stack([saved.weight0, saved.weight1, saved.weight2]))
