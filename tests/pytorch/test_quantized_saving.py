import copy
import io
import json
import resource
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from tests.pytorch.quant_reference import assert_equal, assert_same, uneven
from turnout.torch import (
    GroupedQuantized,
    Quantized,
    load_quantized,
    quantize,
    save_quantized,
    split_quantize,
)

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes")
# Saved by release 0.1.0 from `examples`. Every later release must open them, so they are never written again.
VERSION_1 = Path(__file__).parent / "data" / "quantized_v1"


def examples(device="cpu"):
    x = ((torch.arange(6 * 40).view(6, 40) * 37 % 101 - 50) / 8).to(device, torch.bfloat16)
    both = {"columnwise": True}
    grouped = split_quantize(x[:, :16], [2, 0, 3], "nvfp4", rht=True, swizzle=True, **both)
    codes = quantize(x.view(3, 2, 40)[..., :32], "nvfp4", batch_dim=0).row
    halves = torch.arange(1.0, 7.0, device=device).view(3, 2)
    parts = ("nvfp4", codes.data, codes.scale[:, :2, :2])
    return {
        "mxfp8": quantize(x, "mxfp8", **both),
        "interleaved": quantize(x.view(3, 2, 40).half(), "mxfp4", batch_dim=-2, swizzle=True),
        "fp8": quantize(x.float(), "fp8_e5m2", rowwise=False, **both),
        "fp8.blocks": quantize(x, "fp8", block=(1, 128), **both),
        "fp8.squares": quantize(x, "fp8", block=(128, 128)).mT,
        "grouped": grouped,
        "grouped.split": grouped[2],
        "weight.multiplied": Quantized.from_parts(*parts, batch_dim=0, multiplier=halves).mT,
        "weight.divided": Quantized.from_parts(*parts, batch_dim=0, divisor=halves),
    }


def assert_all_same(got, want):
    assert got.keys() == want.keys()
    for name, value in want.items():
        assert type(got[name]) is type(value)
        assert_same(got[name], value)
        assert_equal(got[name].dequantize(), value.dequantize())


def test_version_1_still_opens():
    want = examples()
    loaded = load_quantized(VERSION_1.with_suffix(".safetensors"))
    for name in want:
        assert_equal(loaded[name].dequantize(), loaded.pop(f"{name}.values"), name)
    assert_all_same(loaded, want)
    pickled = torch.load(VERSION_1.with_suffix(".pt"), weights_only=True)
    assert_all_same(pickled, {name: want[name] for name in ("grouped", "weight.multiplied")})


def test_torch_save_and_deepcopy(device):
    want, file = examples(device), io.BytesIO()
    torch.save(want, file)
    for location in (None, "cpu"):
        got = torch.load(io.BytesIO(file.getvalue()), weights_only=True, map_location=location)
        assert {value.device.type for value in got.values()} == {location or device.type}
        assert_all_same(got, want)
    assert_all_same(copy.deepcopy(want), want)


def test_safetensors(device, tmp_path):
    want, bias = examples(device), uneven(3, 4, device=device).T
    save_quantized(want | {"mxfp8.bias": bias}, tmp_path / "model.safetensors")
    got = load_quantized(tmp_path / "model.safetensors", device)
    assert {value.device.type for value in got.values()} == {device.type}
    assert_equal(got.pop("mxfp8.bias"), bias)
    assert_all_same(got, want)
    assert_same(got["grouped"][2], want["grouped.split"])


def test_a_state_dict_goes_through_safetensors_itself(tmp_path):
    want = examples()["grouped"]
    save_file(want.state_dict(), tmp_path / "one")
    assert_same(GroupedQuantized.from_state_dict(load_file(tmp_path / "one")), want)
    with pytest.raises(ValueError, match="is that of a GroupedQuantized, not a Quantized"):
        Quantized.from_state_dict(want.state_dict())


@pytest.fixture
def state():
    return quantize(uneven(6, 32), "nvfp4", columnwise=True).state_dict("w.")


def check_refused(state, path, message):
    save_file(state, path)
    with pytest.raises(ValueError, match=message):
        load_quantized(path)


def test_a_truncated_file_names_the_tensor(state, tmp_path):
    path = tmp_path / "cut"
    save_file(state, path)
    whole = path.read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    cuts = dict.fromkeys((0, 5, 8, start - 1), "before the end of its list of tensors")
    for name, entry in json.loads(whole[8:start]).items():
        cuts[start + entry["data_offsets"][1] - 3] = f"lacks 3 bytes of {name}"
    for length, message in cuts.items():
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=f"cut is truncated: .*{message}"):
            load_quantized(path)


def test_a_missing_or_misshapen_tensor_is_named(state, tmp_path):
    for name, tensor in state.items():
        others = {key: value for key, value in state.items() if key != name}
        check_refused(others, tmp_path / "file", f"{name} is missing")
        check_refused(others | {name: tensor[:-1]}, tmp_path / "file", f"{name} (must have shape|is damaged)")
        check_refused(others | {name: tensor.half()}, tmp_path / "file", f"{name} must be")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"version": 3}, "w.turnout_header has format version 3, and this turnout reads up to 2"),
        ({"format": "int3"}, "w.turnout_header: format must be one of"),
        ({"shape": [6, -32]}, "w.turnout_header is damaged: its 'shape'"),
        ({"shape": [7, 32]}, r"w.row_data must have shape \[7, 16\]"),
        ({"dtype": "load"}, "w.turnout_header is damaged: its 'dtype'"),
        ({"buffers": ["row_data", "row_amax"]}, "w.row_scale is required"),
        ({"splits": 2}, "w.offsets is required"),
    ],
)
def test_a_header_that_does_not_fit_is_refused(state, tmp_path, changes, message):
    header = json.dumps(json.loads(bytes(state["w.turnout_header"].tolist())) | changes)
    state["w.turnout_header"] = torch.tensor(list(header.encode()), dtype=torch.uint8)
    check_refused(state, tmp_path / "file", message)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"PK\x03\x04" + bytes(60), "is not a safetensors file"),
        (b"version 1\noid sha256:00\nsize 12\n", "is a Git LFS pointer"),
        ((3).to_bytes(8, "little") + b"{x}", "its list of tensors cannot be read"),
    ],
)
def test_another_kind_of_file_is_refused(tmp_path, contents, message):
    (tmp_path / "file").write_bytes(contents)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path / "file")


def test_a_save_that_fails_half_way_leaves_the_old_file(tmp_path):
    old, path = quantize(uneven(2, 32), "mxfp8"), tmp_path / "file"
    save_quantized({"w": old}, path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))  # As if the disk filled up.
    try:
        with pytest.raises(SafetensorError, match="too large"):
            save_quantized({"w": torch.zeros(2**21)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same(load_quantized(path)["w"], old)
    assert list(tmp_path.iterdir()) == [path]


def test_names_that_would_not_load_again_are_refused(tmp_path):
    quantized, plain = quantize(uneven(2, 32), "mxfp8"), torch.ones(1)
    with pytest.raises(ValueError, match=r"both be saved as w\.row_scale"):
        save_quantized({"w": quantized, "w.row_scale": plain}, tmp_path / "file")
    with pytest.raises(ValueError, match=r"must not end like a buffer's, got v\.row_data"):
        save_quantized({"v.row_data": plain}, tmp_path / "file")
