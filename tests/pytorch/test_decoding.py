"""Small batches, whose two products share a launch on Hopper, with plain and with packed weights."""

import pytest
import torch

import turnout
from turnout.torch import Quantized, experts

from .checks import assert_close
from .contract.problem import limited
from .experts_reference import random_ids, random_layer, reference
from .quantized_reference import FORMATS, quantize_weight

WEIGHTS = ["plain", "mxfp8", "mxfp4", "nvfp4", "fp8 128x128"]


def layer_with(weights, device, **shape):
    layer = random_layer(device, **{"d": 608, "n": 352, "experts": 40, "k": 4, "bias": True, **shape})
    if weights != "plain":
        layer |= {name: quantize_weight(layer[name], **FORMATS[weights]) for name in ("w_up", "w_down")}
    return layer


def check(layer, **options):
    def exact(value):
        value = value if isinstance(value, torch.Tensor) else value.dequantize(torch.float32)
        return value.double() if value.is_floating_point() else value

    want = reference(**{name: exact(v) for name, v in layer.items()}, stored_as=torch.bfloat16, **options)
    got = experts(**layer, **options)
    assert_close(got, want, roundings=4)
    return got


@pytest.mark.parametrize("tokens", [1, 16, 150, 600])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_any_number_of_blocks_gives_the_same_bits(gpu, weights, interleaved, tokens):
    layer = layer_with(weights, gpu, tokens=tokens)
    want = check(layer, interleaved=interleaved)
    for sms in (1, 2, 7):
        with limited(sms=sms):
            assert torch.equal(experts(**layer, interleaved=interleaved), want)


@pytest.mark.parametrize("tokens", [17, 33, 65, 129, 300])
@pytest.mark.parametrize("weights", WEIGHTS)
def test_one_expert_that_takes_every_token(gpu, weights, tokens):
    """The tiles suit the mean size of a group, so this one has several of them, the last of one row."""
    layer = layer_with(weights, gpu, tokens=tokens)
    layer["ids"][:, 0] = 38
    check(layer)


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_token_gets_the_bits_that_it_has_in_a_training_batch(gpu, weights):
    layer = layer_with(weights, gpu, tokens=3000)
    trained = experts(**layer | {"x": layer["x"].clone().requires_grad_()}, batch_invariant=True)
    for part in (slice(0, 1), slice(7, 23), slice(100, 300), slice(1000, 1600)):
        few = layer | {name: layer[name][part] for name in ("x", "ids", "weights")}
        assert torch.equal(experts(**few, batch_invariant=True), trained[part])


@pytest.mark.parametrize("weights", WEIGHTS)
def test_a_graph_of_several_layers_follows_new_routing(gpu, weights):
    """The layers use the same workspace in turn, so a count left from the last one would end a wait early."""
    layer = layer_with(weights, gpu, tokens=3)

    def three_layers():
        x = layer["x"]
        for _ in range(3):
            x = x + experts(**layer | {"x": x})
        return x

    three_layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = three_layers()
    for ids in (*(random_ids(3, count, 4, gpu) - 1 for count in (41, 4, 4, 41)), torch.tensor(-1)):
        layer["ids"].copy_(ids)
        layer["x"].normal_()
        graph.replay()
        assert torch.equal(captured, three_layers())


def test_streams_that_compete_for_the_sms_all_finish(gpu):
    """Each launch wants every SM, and some of its blocks wait for others."""
    layers = [layer_with(weights, gpu, tokens=24) for weights in ("plain", "mxfp4", "plain", "fp8 128x128")]
    wants = [check(layer) for layer in layers]
    torch.cuda.synchronize()
    streams = [torch.cuda.Stream() for _ in layers]
    results = []
    for layer, stream in zip(layers, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)  # The calls pile up behind this, and then run side by side.
            results.append([experts(**layer) for _ in range(100)])
    torch.cuda.synchronize()
    for outs, want in zip(results, wants, strict=True):
        assert (torch.stack(outs) == want).all()


@pytest.mark.parametrize(("up", "down"), [("mxfp4", "fp8 128x128"), ("plain", "nvfp4"), ("mxfp8", "plain")])
def test_weights_of_two_kinds(device, up, down):
    layer = layer_with(up, device, tokens=5, experts=6)
    check(layer | {"w_down": layer_with(down, device, tokens=5, experts=6)["w_down"]})


def test_weights_of_two_stride_orders(device):
    layer = layer_with("plain", device, tokens=5, experts=6)
    check(layer | {"w_down": layer["w_down"].contiguous()})


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 100, 500])
@pytest.mark.parametrize("weights", FORMATS)
def test_both_packed_kernels_give_the_same_bits(weights, tokens):
    if not torch.cuda.is_available():
        pytest.skip("no GPU")
    layer = layer_with(weights, "cuda", tokens=tokens)
    want = check(layer)
    turnout.force_portable()
    try:
        assert torch.equal(experts(**layer), want)
    finally:
        turnout.force_portable(False)


@pytest.mark.parametrize("weights", ["plain", "nvfp4"])
def test_inference_with_leading_axes_and_under_autocast(device, weights):
    layer = layer_with(weights, device, tokens=6, experts=4)
    want = check(layer)
    batched = layer | {name: layer[name].unflatten(0, (2, 3)) for name in ("x", "ids", "weights")}
    with torch.autocast(device.type, torch.bfloat16):
        got = experts(**batched | {"x": batched["x"].float(), "b_up": layer["b_up"].float()})
    assert torch.equal(got, want.unflatten(0, (2, 3)))


def test_one_quantized_weight_in_each_of_three_places(device):
    layer = layer_with("mxfp8", device, tokens=3, d=64, n=64, experts=4)
    w = layer["w_down"]
    plain = w.dequantize()
    got = experts(**layer | {"w_up": (w, w)})
    assert_close(got, experts(**layer | {"w_up": (plain, plain), "w_down": plain}).double(), roundings=4)


@pytest.mark.parametrize("name", ["x", "ids", "weights", "w_up", "w_down"])
def test_a_missing_tensor_is_named(name):
    with pytest.raises(TypeError, match=f"{name} must be a tensor, got NoneType"):
        experts(**layer_with("plain", "cpu", tokens=1, experts=4) | {name: None})


def test_a_scale_that_is_a_parameter_gives_the_result_no_gradient():
    layer = layer_with("fp8 128x128", "cpu", tokens=2, experts=4)
    want = experts(**layer)
    state = layer["w_down"].state_dict()
    state["row_scale"] = torch.nn.Parameter(state["row_scale"])
    got = experts(**layer | {"w_down": Quantized.from_state_dict(state)})
    assert torch.equal(got, want)
    assert not got.requires_grad


def test_autocast_leaves_ids_of_a_wrong_type_as_they_are():
    layer = layer_with("plain", "cpu", tokens=1, experts=4)
    with torch.autocast("cpu", torch.bfloat16), pytest.raises(TypeError, match=r"ids must .* got float32"):
        experts(**layer | {"ids": layer["ids"].float()})
