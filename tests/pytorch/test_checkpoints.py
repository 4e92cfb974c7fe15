import json
import re

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from tests.checkpoint_files import EXPERTS, HIDDEN, LAYOUTS, PREFIX, configure, fuse, make_layer, save_shards
from tests.pytorch.checks import assert_close
from turnout.torch import experts, load_experts


def decoded(w):
    return (
        torch.cat([decoded(half) for half in w], -1) if isinstance(w, tuple) else w.dequantize(torch.float32)
    )


def assert_exact(loaded, values):
    for name, want in values.items():
        got = decoded(loaded[name]) if name.startswith("w_") else loaded[name].float()
        assert torch.equal(got.cpu(), torch.from_numpy(want)), name


@pytest.fixture
def saved(tmp_path):
    def save(tensors):
        save_file(tensors, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return save


@pytest.mark.parametrize("width", [128, 96])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layer_loads_exactly_and_runs(layout, width, device, tmp_path):
    configure(tmp_path, layout)
    tensors, values = make_layer(layout, width)
    loaded = load_experts(save_shards(tensors, tmp_path), 1, device=device)
    assert_exact(loaded, values)
    weights, ids = torch.rand(33, EXPERTS, device=device).topk(2)
    x = torch.randn(33, HIDDEN, device=device).bfloat16()
    plain = loaded | {name: torch.from_numpy(value).to(device) for name, value in values.items()}
    assert_close(experts(x, ids, weights, **loaded), experts(x.float(), ids, weights, **plain), roundings=3)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_runs_of_experts_add_up_to_the_layer(layout, saved, tmp_path):
    configure(tmp_path, layout)
    path = saved(make_layer(layout)[0])
    weights, ids = torch.rand(9, EXPERTS).topk(2)
    x = torch.randn(9, HIDDEN)
    first, rest, whole = (
        experts(x, ids, weights, **load_experts(path, PREFIX, experts=run, dtype=torch.float32))
        for run in (range(1), range(1, EXPERTS), None)
    )
    assert_close(first + rest, whole)


def test_gpt_oss_takes_its_activation_from_the_configuration(saved, tmp_path):
    saved(make_layer("gpt_oss")[0])
    (tmp_path / "config.json").write_text('{"swiglu_limit": 3}', encoding="utf-8-sig")
    options = {name: value for name, value in load_experts(tmp_path, 1).items() if name[1] != "_"}
    assert options == {"activation": "swiglu_oai", "interleaved": True, "limit": 3.0}
    for value in ("null", "NaN", '"7"'):
        (tmp_path / "config.json").write_text(f'{{"swiglu_limit": {value}}}')
        with pytest.raises(ValueError, match="swiglu_limit must be a positive number"):
            load_experts(tmp_path, 1)


@pytest.mark.parametrize("names", [("w1", "w3", "w2"), ("up_proj", "down_proj")])
def test_mixtral_names_and_experts_with_no_gate(names, saved):
    tensors, values = make_layer("modelopt", names=names)
    assert_exact(load_experts(saved(tensors), 1), values)


def test_biases_and_bfloat16_block_scales(saved):
    tensors, values = make_layer("deepseek")
    for name in [name for name in tensors if name.endswith("scale_inv")]:
        tensors[name] = tensors[name].astype(ml_dtypes.bfloat16)
    widened = {name: t.astype(np.float32) if "scale" in name else t for name, t in tensors.items()}
    values = {name: decoded(w).numpy() for name, w in load_experts(saved(widened), 1).items()}
    values["b_up"] = np.arange(EXPERTS * 256, dtype=np.float32).reshape(EXPERTS, 256)
    for expert, (gate, up) in enumerate(values["b_up"].reshape(EXPERTS, 2, 128)):
        tensors |= {f"{PREFIX}{expert}.gate_proj.bias": gate, f"{PREFIX}{expert}.up_proj.bias": up}
    assert_exact(load_experts(saved(tensors), 1, dtype=torch.float32), values)


def test_shards_load_with_no_index_and_other_layers_shards_need_not_exist(tmp_path):
    tensors, values = make_layer("modelopt")
    index = save_shards(tensors, tmp_path) / "model.safetensors.index.json"
    listed = json.loads(index.read_text())
    listed["weight_map"]["model.layers.11.mlp.experts.0.down_proj.weight"] = "absent.safetensors"
    index.write_text(json.dumps(listed))
    assert_exact(load_experts(index, 1), values)
    with pytest.raises(FileNotFoundError, match=r"11\.mlp\.experts\.0\..* is missing"):
        load_experts(tmp_path, 11)
    index.unlink()
    assert_exact(load_experts(tmp_path, 1), values)


@pytest.mark.parametrize("in_out", [False, True])
@pytest.mark.parametrize("layout", ["deepseek", "fp8_rows", "mxfp8"])
def test_fused_tensors_in_either_order_of_axes(layout, in_out, saved):
    tensors, values = make_layer(layout)
    fused = fuse(tensors, in_out)
    assert_exact(load_experts(saved(fused), 1), values)
    assert_exact(load_experts(saved(fused), 1, experts=range(1, 3)), {k: v[1:] for k, v in values.items()})
    for name in fused:
        with pytest.raises(ValueError, match=f"{re.escape(name.split('_scale')[0])}.* is missing"):
            load_experts(saved({key: tensor for key, tensor in fused.items() if key != name}), 1)
        with pytest.raises(ValueError, match="must have"):
            load_experts(saved(fused | {name: fused[name][:2]}), 1)


def run_layer(layer, **options):
    torch.manual_seed(0)
    weights, ids = torch.rand(9, EXPERTS).topk(2)
    return experts(3 * torch.randn(9, HIDDEN), ids, weights, **layer, **options)


@pytest.fixture
def configured(saved, tmp_path):
    """The layer as a folder with that configuration gives it, and its weights alone."""

    def load(config, names=("gate_proj", "up_proj", "down_proj")):
        saved(make_layer("mxfp8", 32, names)[0])
        (tmp_path / "config.json").write_text(json.dumps(config))
        layer = load_experts(tmp_path, 1, dtype=torch.float32)
        assert load_experts(tmp_path / "model.safetensors", 1).get("defaults") == layer.get("defaults")
        return layer, {name: layer[name] for name in ("w_up", "w_down")}

    return load


OAI = {"hidden_act": "swigluoai", "swiglu_alpha": 1.3, "swiglu_limit": 2}
OAI_OPTIONS = {"activation": "swiglu_oai", "alpha": 1.3, "limit": 2}


@pytest.mark.parametrize(
    ("config", "given", "meant"),
    [
        (OAI, {}, OAI_OPTIONS),
        ({"text_config": OAI}, {}, OAI_OPTIONS),
        (OAI | {"hidden_act": "silu"}, {}, OAI_OPTIONS),  # As transformers saves MiniMax-M3.
        (OAI, {"activation": "swiglu_oai"}, OAI_OPTIONS),
        (OAI, {"limit": 1}, OAI_OPTIONS | {"limit": 1}),
        (OAI, {"activation": "swiglu"}, {}),
        ({"hidden_act": "silu", "swiglu_limit": 2.0}, {}, {"limit": 2}),
        ({"swiglu_limit": 2.0}, {"limit": 1}, {"limit": 1}),
        ({"hidden_activation": "gelu"}, {}, {"activation": "geglu"}),
        ({"hidden_activation": "gelu_pytorch_tanh"}, {}, {"activation": "geglu_tanh"}),
        ({"text_config": {"model_type": "llama4_text"}}, {}, {"weight_inputs": True}),
        ({"hidden_act": "xielu"}, {"activation": "geglu"}, {"activation": "geglu"}),
        ({"swiglu_limits": [0, 7]}, {"limit": 2}, {"limit": 2}),
    ],
)
def test_the_configuration_gives_the_options_that_the_caller_does_not(configured, config, given, meant):
    layer, weights = configured(config)
    assert torch.equal(run_layer(layer, **given), run_layer(weights, **meant))


def test_the_configuration_gives_an_activation_with_no_gate_and_it_compiles(configured):
    layer, weights = configured({"mlp_hidden_act": "relu2"}, ("up_proj", "down_proj"))
    inputs = torch.randn(9, HIDDEN), torch.zeros(9, 1).long(), torch.ones(9, 1)
    compiled = torch.compile(lambda *inputs: experts(*inputs, **layer), fullgraph=True, backend="eager")
    assert torch.equal(compiled(*inputs), experts(*inputs, **weights, activation="relu2"))


@pytest.mark.parametrize("config", [{"hidden_act": "silu", "swiglu_limit": 0}, {"swiglu_limits": [7, 0]}])
def test_plain_swiglu_adds_no_keyword(configured, config):
    assert configured(config)[0].keys() == {"w_up", "w_down"}


@pytest.mark.parametrize(
    "config",
    [
        {"hidden_act": "xielu"},
        {"hidden_act": "relu"},
        {"swiglu_limit": "7"},
        {"swiglu_limits": [0, 7]},
        {"mlp_gate_softcap": 30},
    ],
)
def test_an_activation_that_turnout_lacks_is_refused_by_name(configured, config):
    ((key, value),) = config.items()
    with pytest.raises(ValueError, match=re.escape(f"configuration has {key} {value!r}")):
        run_layer(configured(config)[0])


@pytest.mark.parametrize("evidence", ["config", "index", "router", "its name"])
def test_a_shard_that_ends_before_the_last_expert_is_refused(evidence, tmp_path):
    tensors, values = make_layer("modelopt", 32)
    shard = tmp_path / ("part" if evidence in ("config", "index") else "model-00001-of-00002.safetensors")
    first = {name: tensor for name, tensor in tensors.items() if f"{PREFIX}2." not in name}
    router = {PREFIX.replace("experts.", "gate.weight"): np.ones((EXPERTS, HIDDEN), np.float32)}
    save_file(first | (router if evidence == "router" else {}), shard)
    if evidence == "config":
        (tmp_path / "config.json").write_text(json.dumps({"num_experts": EXPERTS}))
    if evidence == "index":
        files = {name: shard.name if name in first else "rest" for name in tensors}
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    message = "only some of a model's shards" if evidence == "its name" else rf"{PREFIX}2\..* is missing"
    with pytest.raises(ValueError, match=message):
        load_experts(shard, 1)
    assert_exact(load_experts(shard, 1, experts=range(2)), {k: v[:2] for k, v in values.items()})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_missing_or_misshapen_tensor_is_named(layout, saved, tmp_path):
    configure(tmp_path, layout)
    tensors, _ = make_layer(layout, 32)
    for name in [name for name in tensors if not re.search(f"input|shape|{PREFIX}1.", name)]:
        with pytest.raises(ValueError, match=f"{re.escape(name)} is missing"):
            load_experts(saved({key: tensor for key, tensor in tensors.items() if key != name}), 1)
        for wrong in (np.stack([tensors[name]] * 5), tensors[name].astype(np.int16)):
            with pytest.raises(ValueError, match=f"{re.escape(name)} must"):
                load_experts(saved(tensors | {name: wrong}), 1)


def test_a_truncated_shard_names_the_tensor(tmp_path):
    save_shards(make_layer("compressed_tensors")[0], tmp_path)
    shard = tmp_path / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"00002.safetensors is truncated: it lacks 5 bytes of {PREFIX}"):
        load_experts(tmp_path, 1)


def test_the_configuration_shows_that_the_last_expert_is_missing(saved, tmp_path):
    saved(make_layer("deepseek")[0])
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"n_routed_experts": EXPERTS + 1}}))
    with pytest.raises(ValueError, match=rf"experts\.{EXPERTS}\.gate_proj\.weight_scale_inv is missing"):
        load_experts(tmp_path, 1)


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        (f"{PREFIX}0.up_proj.pre_quant_scale", {}, "pre_quant_scale is no part of a layout"),
        ("mtp.layers.1.mlp.experts.0.up_proj.weight", {}, "layer 1 has several experts"),
        (
            "other",
            {"layer": 0},
            "no experts in layer 0; it has 1 layers, such as 'model.layers.1.mlp.experts'",
        ),
        ("other", {"layer": "model.layers.0"}, "no experts in layer 'model.layers.0'"),
        ("other", {"experts": range(2, 4)}, r"a run of the layer's 3, got range\(2, 4\)"),
    ],
)
def test_what_cannot_be_loaded_is_refused(saved, extra, options, message):
    path = saved(make_layer("modelopt", 32)[0] | {extra: np.ones(1)})
    with pytest.raises(ValueError, match=message):
        load_experts(path, **{"layer": 1} | options)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ('{"weight_map": {', "is not valid JSON"),
        ("{}", "has no 'weight_map'"),
        ('{"weight_map": {"a": "../model.safetensors"}}', "a file in its own folder for a"),
    ],
)
def test_a_damaged_index_is_refused(tmp_path, index, message):
    (tmp_path / "model.safetensors.index.json").write_text(index)
    with pytest.raises(ValueError, match=message):
        load_experts(tmp_path, 1)


@pytest.mark.parametrize("name", ["modelopt_nvfp4", "compressed_tensors_nvfp4", "deepseek_fp8"])
def test_the_peers_projections(name, vectors, saved):
    """Each becomes the down projection of one expert."""
    case = load_file(vectors / "formats" / f"ckpt_{name}.safetensors")
    down = {key: tensor for key, tensor in case.items() if key.startswith("weight")}
    hidden, width = case["y"].shape
    if name == "deepseek_fp8":
        down["weight"] = down["weight"].view(ml_dtypes.float8_e4m3fn)
        up = {key: tensor.T.copy() for key, tensor in down.items()}
    else:
        shapes = {"weight_scale": (width, -(-hidden // 16))}
        up = {
            k: np.zeros(shapes.get(k, (width, hidden // 2)), np.uint8) if t.ndim == 2 else t
            for k, t in down.items()
        }
    tensors = {f"0.{p}_proj.{key}": t for p, own in (("up", up), ("down", down)) for key, t in own.items()}
    assert_exact(load_experts(saved(tensors), ""), {"w_down": case["y"].T[None]})


def test_the_peers_gpt_oss_projection(vectors, saved):
    case = load_file(vectors / "formats" / "ckpt_gptoss_mxfp4.safetensors")
    blocks, scales, y = (np.concatenate([case[key]] * 32, 1) for key in ("blocks", "scales", "y"))
    count, hidden, width = y.shape
    tensors = {
        "down_proj_blocks": blocks,
        "down_proj_scales": scales,
        "down_proj_bias": np.zeros((count, hidden), np.float32),
        "gate_up_proj_blocks": np.zeros((count, 2 * width, hidden // 32, 16), np.uint8),
        "gate_up_proj_scales": np.zeros((count, 2 * width, hidden // 32), np.uint8),
        "gate_up_proj_bias": np.zeros((count, 2 * width), np.float32),
    }
    assert_exact(load_experts(saved(tensors), ""), {"w_down": y.mT})
