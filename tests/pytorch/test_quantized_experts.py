"""`experts` with frozen, quantized weights."""

import pytest
import torch

from turnout.torch import experts

from .checks import assert_close, opcheck_calls
from .experts_reference import differentiate, random_ids, random_layer, reference
from .quantized_reference import FORMATS, checkpoint_weight, exact, quantize_weight, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes x")

# On a GPU, the first has few enough rows for the weights to stay packed.
TOKENS = [21, 650]


def each_weight(function, weights):
    return {
        name: tuple(map(function, w)) if isinstance(w, tuple) else function(w) for name, w in weights.items()
    }


def frozen_layer(device, convert, dtype=torch.bfloat16, **sizes):
    """The other arguments, the weights and what `convert` makes of them. Expert 1 gets no rows."""
    layer = random_layer(
        device, dtype, **{"tokens": 21, "d": 160, "n": 144, "experts": 5, "bias": True} | sizes
    )
    layer["ids"][layer["ids"] == 1] = -1
    weights = {name: layer.pop(name) for name in ("w_up", "w_down")}
    return layer, weights, each_weight(convert, weights)


def in_format(format):
    return lambda w: quantize_weight(w, **FORMATS[format])


def check(layer, quantized, **options):
    dtype, grad_out = layer["x"].dtype, torch.randn_like(layer["x"])
    values = each_weight(lambda w: w.double() if torch.is_tensor(w) else exact(w), quantized)
    got = differentiate(experts, layer, grad_out, **quantized, **options)
    want = differentiate(
        reference, layer, grad_out, dtype=torch.float64, stored_as=dtype, **values, **options
    )
    assert got.keys() == {"out", "x", "weights", "b_up", "b_down"}
    for name in want:
        # A column of a bias's gradient is a few sums of rounded terms, which can all cancel.
        terms = float(want[name].abs().max()) if name.startswith("b_") else 0.0
        assert_close(got[name], want[name], roundings=4, dtype=dtype, terms=terms)
    return got


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("format", FORMATS)
def test_formats(device, format, tokens):
    layer, weights, quantized = frozen_layer(device, in_format(format), tokens=tokens)
    assert relative_error(check(layer, quantized)["out"], experts(**layer, **weights)) > 0.01


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8", "fp8_e5m2 1x128", "fp8 128x128"])
@pytest.mark.parametrize(("d", "n"), [(160, 128), (75, 141)])
def test_gate_and_up(device, format, tokens, d, n):
    layer, weights, _ = frozen_layer(device, in_format(format), tokens=tokens, d=d, n=n, pair=True)
    weights["w_up"] = (weights["w_up"][0] * 1.5, weights["w_up"][1])
    check(layer, each_weight(in_format(format), weights))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("kind", ["multiplier", "divisor"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_a_global_scale_for_each_half(device, tokens, kind, interleaved):
    layer, _, quantized = frozen_layer(device, lambda w: checkpoint_weight(w, kind, 2), tokens=tokens)
    check(layer, quantized, interleaved=interleaved)


@pytest.mark.parametrize("format", ["mxfp4", "fp8 128x128"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "swiglu_oai", "interleaved": True},
        {"weight_inputs": True},
        {"activation": "gelu"},
        {"expert_offset": 2},
    ],
    ids=lambda options: next(iter(options.values())),
)
def test_options(device, format, options):
    layer, _, quantized = frozen_layer(device, in_format(format), gated=options.get("activation") != "gelu")
    check(layer, quantized, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("format", ["nvfp4", "fp8 128x128"])
def test_other_types_take_weights_dequantized_to_them(device, dtype, format):
    layer, _, quantized = frozen_layer(device, in_format(format), dtype)
    if dtype == torch.float16 and device.type == "cuda":  # The weights stay packed, and enter exactly.
        check(layer, quantized)
        return
    got = differentiate(experts, layer, layer["x"], **quantized)
    want = differentiate(experts, layer, layer["x"], **each_weight(lambda w: w.dequantize(dtype), quantized))
    assert [name for name in got if not torch.equal(got[name], want[name])] == []


def test_one_weight_can_train_beside_a_quantized_one(device):
    layer, weights, quantized = frozen_layer(device, in_format("mxfp4"))
    layer["w_down"] = weights["w_down"]
    got = differentiate(experts, layer, layer["x"], w_up=quantized["w_up"])
    want = differentiate(reference, layer, layer["x"], dtype=torch.float64, w_up=exact(quantized["w_up"]))
    assert_close(got["w_down"], want["w_down"], roundings=4)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8 128x128"])
def test_batch_invariance(device, format):
    layer, _, quantized = frozen_layer(device, in_format(format), tokens=700)
    whole = differentiate(experts, layer, layer["x"], batch_invariant=True, **quantized)["out"]
    for tokens in (slice(0, 1), slice(300, 337)):
        part = layer | {name: layer[name][tokens] for name in ("x", "ids", "weights")}
        assert torch.equal(experts(**part, **quantized, batch_invariant=True), whole[tokens])


def test_bad_weights_are_refused():
    layer, weights, quantized = frozen_layer("cpu", in_format("mxfp4"), pair=True)
    gate, up = quantized["w_up"]
    for change, message in [
        ({"w_down": quantized["w_down"].mT}, "w_down must have row-wise blocks along `in`"),
        ({"w_up": (gate, weights["w_up"][1])}, "must be quantized to one format"),
        ({"w_up": (in_format("nvfp4")(weights["w_up"][0]), up)}, "must be quantized to one format"),
        ({"w_up": up}, r"w_up must have shape \[5, 160, 288\], got \[5, 160, 144\]"),
        ({"main_grad_down": weights["w_down"].float()}, "a quantized w_down has no gradient"),
    ]:
        with pytest.raises(ValueError, match=message):
            experts(**layer, **quantized | change)


def test_compiles_as_one_graph(device):
    torch._dynamo.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (24, 40):
        layer, _, quantized = frozen_layer(device, in_format("nvfp4"), tokens=tokens, pair=True)
        got, want = (
            differentiate(function, layer, layer["x"], **quantized) for function in (compiled, experts)
        )
        assert [name for name in got if not torch.equal(got[name], want[name])] == []


def test_opcheck():
    layer, _, quantized = frozen_layer("cpu", in_format("nvfp4"), tokens=8, d=16, n=8)
    layer["ids"].clamp_(min=0)  # The pre-activations of a dropped slot stay unwritten, and would differ.
    layer["x"].requires_grad_()
    assert opcheck_calls(lambda: experts(**layer, **quantized)) == {"experts"}


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("format", ["nvfp4", "fp8 128x128"])
def test_a_graph_follows_new_routing(gpu, format, tokens):
    layer, _, quantized = frozen_layer(gpu, in_format(format), tokens=tokens)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        differentiate(experts, layer, layer["x"], **quantized)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = differentiate(experts, layer, layer["x"], **quantized)
    for ids in (random_ids(tokens, 5, 2, gpu), torch.tensor(-1)):
        layer["ids"].copy_(ids)
        graph.replay()
        want = differentiate(experts, layer, layer["x"], **quantized)
        assert [name for name in want if not torch.equal(captured[name], want[name])] == []
