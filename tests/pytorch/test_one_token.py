"""One token is not sorted, and its second product adds up the slots. It gets the bits of any other batch."""

import pytest
import torch

from turnout.torch import Quantized, experts

from .experts_reference import random_layer
from .quantized_reference import FORMATS, WEIGHT_FORMATS, checkpoint_weight, quantize_weight

PACKED = FORMATS | WEIGHT_FORMATS
SOME = ["plain", "mxfp4", "fp8 128x128"]
OF_TOKENS = ("x", "ids", "weights")


def layer_with(weights, device, dtype=torch.bfloat16, **shape):
    shape = {"tokens": 3, "d": 640, "n": 384, "experts": 40, "k": 4, "bias": True, **shape}
    layer = random_layer(device, dtype, **shape)

    def pack(w):
        return tuple(map(pack, w)) if isinstance(w, tuple) else quantize_weight(w, **PACKED[weights])

    return layer if weights == "plain" else layer | {name: pack(layer[name]) for name in ("w_up", "w_down")}


def assert_each_token_keeps_its_bits(layer, **options):
    together = experts(**layer, **options)
    assert together.isfinite().all()
    for token, want in enumerate(together.split(1)):
        alone = layer | {name: layer[name][token : token + 1] for name in OF_TOKENS}
        assert torch.equal(experts(**alone, **options), want)
    return together


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("weights", ["plain", *PACKED])
def test_every_format(gpu, weights, dtype):
    assert_each_token_keeps_its_bits(layer_with(weights, gpu, dtype))


@pytest.mark.parametrize("k", [1, 2, 9, 12, 13, 32, 33])
@pytest.mark.parametrize("weights", SOME)
def test_any_number_of_slots(gpu, weights, k):
    assert_each_token_keeps_its_bits(layer_with(weights, gpu, k=k))


@pytest.mark.parametrize(("d", "n"), [(32, 32), (7168, 64), (96, 2080), (200, 72), (131, 43)])
@pytest.mark.parametrize("weights", SOME)
def test_any_widths(gpu, weights, d, n):
    layer = layer_with(weights, gpu, d=d, n=n, experts=9, k=8)
    assert_each_token_keeps_its_bits(layer, batch_invariant=True)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"pair": True}, {"activation": "geglu"}),
        ({}, {"activation": "swiglu_oai", "interleaved": True}),
        ({"gated": False, "bias": False}, {"activation": "relu2"}),
        ({}, {"weight_inputs": True}),
    ],
)
@pytest.mark.parametrize("weights", SOME)
def test_each_kind_of_gate(gpu, weights, shape, options):
    assert_each_token_keeps_its_bits(layer_with(weights, gpu, **shape), **options)


@pytest.mark.parametrize("weights", SOME)
def test_dropped_and_repeated_slots(gpu, weights):
    layer = layer_with(weights, gpu, tokens=4, experts=6)
    layer["ids"] = torch.tensor([[2, 2, 5, 2], [-1, 3, 6, 0], [6, -1, 2**40, 99], [1, 7, 7, 7]], device=gpu)
    layer["weights"][(layer["ids"] < 0) | (layer["ids"] > 5)] = torch.nan
    assert not assert_each_token_keeps_its_bits(layer)[2].any()


@pytest.mark.parametrize("weights", SOME)
def test_a_shard_with_strided_routing(gpu, weights):
    layer = layer_with(weights, gpu, tokens=5, experts=4)
    layer["ids"] = torch.randint(8, (4, 5), device=gpu, dtype=torch.int32).mT
    layer["weights"] = torch.rand(4, 5, device=gpu, dtype=torch.bfloat16).mT
    assert_each_token_keeps_its_bits(layer, expert_offset=torch.tensor(3, device=gpu))
    assert_each_token_keeps_its_bits(layer, expert_map=torch.tensor([3, -1, 0, -1, -1, 2, 1, -1], device=gpu))


def test_a_global_scale_for_each_run_of_outputs(gpu):
    layer = layer_with("plain", gpu, d=7168, n=64, experts=9, k=8)
    layer["w_down"] = layer["w_down"] * torch.linspace(1, 4, 7168, device=gpu, dtype=torch.bfloat16)
    layer |= {
        name: checkpoint_weight(layer[name], "amax", runs) for name, runs in (("w_up", 2), ("w_down", 7))
    }
    assert_each_token_keeps_its_bits(layer)


def test_float32_scales_of_any_size_give_the_bits_of_a_large_batch(gpu):
    """Only those near 1 are left to the accumulators whole."""
    layer = layer_with("fp8 128x128", gpu, tokens=400, experts=4, k=2, bias=False)
    state = layer["w_down"].state_dict()
    scales = state["row_scale"]
    scales *= torch.tensor([0, 2**-70, 2**-19, 2**-17, 1, 2**13, 2**15, 2**40], device=gpu)[
        torch.randint(8, scales.shape, device=gpu)
    ]
    layer["w_down"] = Quantized.from_state_dict(state)
    want = experts(**layer, batch_invariant=True)
    few = layer | {name: layer[name][:6] for name in OF_TOKENS}
    assert torch.equal(assert_each_token_keeps_its_bits(few), want[:6])
    assert torch.equal(experts(**layer), want)


@pytest.mark.parametrize("weights", SOME)
def test_a_graph_of_several_layers_follows_new_routing(gpu, weights):
    """The second product reads the ids before it waits, and the layers share its counters."""
    layer = layer_with(weights, gpu, tokens=2)

    def three_layers(tokens):
        x, ids, weights = (layer[name][:tokens] for name in OF_TOKENS)
        for _ in range(3):
            x = x + experts(**layer | {"x": x, "ids": ids, "weights": weights})
            ids = ids + 1
        return x

    three_layers(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = three_layers(1)
    for first in (0, 11, 36, 40, 5):
        layer["ids"].copy_(first + torch.arange(4))
        layer["x"].normal_()
        graph.replay()
        assert torch.equal(captured, three_layers(2)[:1])
