"""What varies among INT4 checkpoints. test_checkpoints.py has what holds for every layout."""

import json

import numpy as np
import pytest
import torch

from tests.checkpoint_files import INT4, PREFIX, make_layer, save_shards
from tests.pytorch.test_checkpoints import assert_exact
from turnout.torch import load_experts


def load(folder, tensors, quantization):
    (folder / "config.json").write_text(json.dumps({"quantization_config": quantization}))
    return load_experts(save_shards(tensors, folder), 1)


@pytest.mark.parametrize(("length", "block"), [(96, 32), (128, 128), (192, 64), (256, 128), (4096, 128)])
@pytest.mark.parametrize("layout", ["gptq", "awq"])
def test_longer_groups_repeat_their_scales(layout, length, block, tmp_path):
    tensors, values = make_layer(layout, 384, length=length)
    loaded = load(tmp_path, tensors, INT4[layout][1] | {"group_size": -1 if length > 384 else length})
    assert_exact(loaded, values)
    assert loaded["w_down"].block == (1, block)


def test_zero_points_in_the_middle_are_left_out(tmp_path):
    tensors, _ = make_layer("gptq")
    tensors |= {
        name: np.full_like(t, 0x77777777) for name, t in tensors.items() if "down_proj.qzeros" in name
    }
    loaded = load(tmp_path, tensors, INT4["gptq"][1])
    assert (loaded["w_up"].row.zero_point is None, loaded["w_down"].row.zero_point is None) == (False, True)


def test_what_earlier_releases_of_compressed_tensors_wrote(tmp_path):
    """Signed zero points, a placeholder for the order, no shape, and float32 scales."""
    tensors, values = make_layer("int4_asymmetric")
    for name in [name for name in tensors if name.endswith("zero_point")]:
        owner, words = name.removesuffix("zero_point"), tensors[name]
        numbers = words[:, None] >> np.arange(0, 32, 4)[:, None] & 15
        tensors[name] = (numbers.reshape(-1, words.shape[1]) - 8).astype(np.int8)
        tensors[f"{owner}g_idx"] = np.full(tensors.pop(f"{owner}shape")[1], -1, np.int32)
        tensors[f"{owner}scale"] = tensors[f"{owner}scale"].astype(np.float32)
    loaded = load(tmp_path, tensors, INT4["int4_asymmetric"][1])
    assert_exact(loaded, values)
    assert loaded["w_up"].row.scale.dtype == torch.float16


ASYMMETRIC = {"config_groups": {"all": {"weights": {"num_bits": 4, "symmetric": False}}}}


@pytest.mark.parametrize(
    ("layout", "options", "changes", "message"),
    [
        ("gptq", {"reorder": True}, {}, "g_idx reorders the inputs, as desc_act"),
        ("int4", {"reorder": True}, {}, "weight_g_idx reorders the inputs"),
        ("gptq", {"bits": 8}, {}, "qweight must have .* 4-bit codes in a row, got 160 of 8 bits"),
        ("int4", {"bits": 8}, {}, "weight_packed must have .* 4-bit codes in a row, got 160 of 8 bits"),
        ("awq", {"length": 16}, {}, "scales must have groups of a multiple of 32, got 16"),
        ("int4", {}, ASYMMETRIC, "weight_zero_point is missing"),
        ("awq", {}, {"version": "gemv"}, "can be read only if .*version 'gemv'"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, "can be read only if .*checkpoint_format 'marlin'"),
        ("gptq", {}, {"quant_method": "auto-round"}, "can be read only if .*quant_method 'auto-round'"),
        ("gptq", {}, {"quant_method": None}, "qweight can be read only if config.json gives"),
        ("gptq", {}, {"quant_method": "awq"}, "must be"),
        ("gptq", {}, {"rotation": "hadamard"}, "rotates its weights"),
    ],
)
def test_what_cannot_run_is_refused_by_name(layout, options, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(tmp_path, make_layer(layout, **options)[0], INT4[layout][1] | changes)


def test_a_damaged_order_is_named(tmp_path):
    tensors, _ = make_layer("gptq")
    tensors[f"{PREFIX}2.up_proj.g_idx"][5] = 99
    with pytest.raises(ValueError, match=r"2\.up_proj\.g_idx must hold numbers from 0 to 2"):
        load(tmp_path, tensors, INT4["gptq"][1])
