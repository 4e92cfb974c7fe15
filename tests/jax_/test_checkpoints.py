from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import turnout.jax as tj
from tests.checkpoint_files import EXPERTS, HIDDEN, LAYOUTS, configure, fuse, make_layer, save_shards
from tests.jax_.checks import assert_close, integers, normal

VERSION_1 = Path(__file__).parents[1] / "pytorch/data/quantized_v1.safetensors"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_loads_exactly_and_runs(device, layout, tmp_path):
    configure(tmp_path, layout)
    tensors, values = make_layer(layout)
    loaded = tj.load_experts(save_shards(tensors, tmp_path), 1, dtype=jnp.float32)
    for name, want in values.items():
        np.testing.assert_array_equal(loaded[name].dequantize() if name[0] == "w" else loaded[name], want)
    tokens = normal(21, HIDDEN), integers(0, EXPERTS, 21, 2), normal(21, 2)
    assert_close(tj.experts(*tokens, **loaded), tj.experts(*tokens, **loaded | values), roundings=4)


def test_a_pair_fused_tensors_and_a_configured_activation_under_jit(cpu, tmp_path):
    tokens = normal(21, HIDDEN), integers(0, EXPERTS, 21, 2), normal(21, 2)
    (tmp_path / "config.json").write_text('{"hidden_act": "swigluoai", "swiglu_limit": 0.5}')
    pair, fused = make_layer("deepseek", 96), make_layer("deepseek")
    for tensors, values in (pair, (fuse(fused[0], in_out=True), fused[1])):
        layer = tj.load_experts(save_shards(tensors, tmp_path), 1, dtype=jnp.float32)
        got = jax.jit(lambda layer: tj.experts(*tokens, **layer))(layer)
        assert_close(got, tj.experts(*tokens, **values, activation="swiglu_oai", limit=0.5), roundings=4)


def test_experts_load_onto_their_shards(tmp_path):
    tensors, values = make_layer("modelopt")
    mesh, by_expert = Mesh(jax.devices("cpu")[:EXPERTS], "e"), PartitionSpec("e")
    w = tj.load_experts(save_shards(tensors, tmp_path), 1, device=NamedSharding(mesh, by_expert))["w_up"]
    assert w.row.multiplier.addressable_shards[0].data.shape == (1, 2)
    decode = jax.shard_map(
        lambda w: w.dequantize(jnp.float32), mesh=mesh, in_specs=by_expert, out_specs=by_expert
    )
    np.testing.assert_array_equal(decode(w), values["w_up"])


def test_pytorchs_files_open_and_are_written_again_as_they_were(device, tmp_path):
    from safetensors.numpy import load_file

    loaded = tj.load_quantized(VERSION_1)
    names = [name for name in loaded if not name.endswith(".values")]
    assert len(names) == 9
    for name in names:
        np.testing.assert_array_equal(loaded[name].dequantize(), loaded[f"{name}.values"], name, strict=True)
    tj.save_quantized(loaded, tmp_path / "again")
    got, want = load_file(tmp_path / "again"), load_file(VERSION_1)
    assert got.keys() == want.keys()
    for name, array in want.items():
        np.testing.assert_array_equal(got[name], array, name, strict=True)


def test_plain_arrays_of_every_kind_come_back(cpu, tmp_path):
    types = ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "bfloat16", "bool", "int8", "complex64"]
    want = {f"{t}{shape}": np.ones(shape, t) for t in types for shape in ((), (0, 2), (3, 2))}
    tj.save_quantized(want, tmp_path / "file")
    for name, array in tj.load_quantized(tmp_path / "file").items():
        np.testing.assert_array_equal(array, want.pop(name), strict=True)
    assert not want


def test_errors_name_the_tensor(cpu, tmp_path):
    quantized, path = tj.quantize(normal(4, 32), "nvfp4"), tmp_path / "file"
    state = quantized.state_dict("w.")
    del state["w.row_amax"]
    with pytest.raises(ValueError, match=r"w\.row_amax is missing"):
        tj.Quantized.from_state_dict(state, "w.")
    with pytest.raises(ValueError, match="from_parts: scale must have shape"):
        tj.Quantized.from_parts("nvfp4", quantized.row.data, quantized.row.scale[:3], amax=quantized.row.amax)
    tj.save_quantized({"w": quantized}, path)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match=r"truncated: it lacks 1 bytes of w\."):
        tj.load_quantized(path)
