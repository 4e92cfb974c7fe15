import pytest
import torch
from torch.utils.checkpoint import checkpoint

import turnout
from turnout.torch import experts

from .checks import FLOAT_TYPES, assert_close, assert_same_bits
from .experts_reference import ACTIVATIONS, GATED, differentiate, random_ids, random_layer, reference

# A gradient is rounded as G, as dH, as a row of dX and as their sum.
ROUNDINGS = 4


def check(layer, **options):
    dtype = layer["x"].dtype
    grad_out = torch.randn_like(layer["x"])
    got = differentiate(experts, layer, grad_out, **options)
    want = differentiate(reference, layer, grad_out, dtype=torch.float64, stored_as=dtype, **options)
    assert got.keys() == want.keys()
    for name in want:
        try:
            assert_close(got[name], want[name], roundings=ROUNDINGS, dtype=dtype)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None
    return got


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("out_in", [True, False])
@pytest.mark.parametrize("gates", ["first", "interleaved", "pair"])
def test_weight_layouts(device, dtype, out_in, gates):
    layer = random_layer(device, dtype, bias=True, pair=gates == "pair", out_in=out_in)
    check(layer, interleaved=gates == "interleaved")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(device, dtype, activation):
    layer = random_layer(device, dtype, d=72, n=200, gated=activation in GATED, bias=True, coarse=True)
    check(layer, activation=activation)


@pytest.mark.parametrize("activation", GATED)
@pytest.mark.parametrize("interleaved", [False, True])
def test_limit_clamps_values_and_gradients(device, activation, interleaved):
    layer = random_layer(device, d=64, n=136, bias=True, coarse=True)
    alpha = 1.3 if activation == "swiglu_oai" else None
    clamped = check(layer, activation=activation, alpha=alpha, limit=0.75, interleaved=interleaved)
    assert not torch.equal(
        clamped["out"], experts(**layer, activation=activation, alpha=alpha, interleaved=interleaved)
    )


def test_swiglu_oai_clamps_at_seven_by_default(device):
    layer = random_layer(device, coarse=True)
    layer["x"] *= 8
    check(layer, activation="swiglu_oai")


@pytest.mark.parametrize(("bias", "d"), [(False, 256), (True, 600)])
def test_weight_inputs(device, bias, d):
    check(random_layer(device, bias=bias, d=d), weight_inputs=True)


@pytest.mark.parametrize(
    ("tokens", "d", "n", "count", "k"),
    [
        (1, 128, 64, 16, 4),
        (37, 1025, 43, 4, 2),
        (323, 8, 8, 3, 1),
        (90, 136, 328, 40, 8),
        (5, 64, 24, 300, 3),
    ],
)
@pytest.mark.parametrize("pair", [False, True])
def test_awkward_shapes(device, tokens, d, n, count, k, pair):
    check(random_layer(device, tokens=tokens, d=d, n=n, experts=count, k=k, bias=True, pair=pair))


@pytest.mark.parametrize(("d", "n"), [(512, 256), (328, 840), (576, 2312)])
@pytest.mark.parametrize(
    ("activation", "layout"),
    [
        ("swiglu", {}),
        ("swiglu", {"pair": True, "bias": True, "out_in": False}),
        ("swiglu", {"pair": True, "dtype": torch.float16}),
        ("swiglu_oai", {"bias": True, "out_in": False}),
        ("silu", {"gated": False, "bias": True}),
    ],
)
def test_many_tiles(gpu, d, n, activation, layout):
    """Wide tiles in clusters, several to a block, with rows gathered by the loader or copied first."""
    layer = random_layer(gpu, tokens=4000, d=d, n=n, experts=24, k=4, coarse=True, **layout)
    check(layer, activation=activation, interleaved=activation == "swiglu_oai")


@pytest.mark.parametrize("limit", [1, 2, 7])
def test_sm_limit_changes_no_bit(gpu, limit):
    layer = random_layer(gpu, tokens=900, d=512, n=384, bias=True)
    want = differentiate(experts, layer, layer["x"])
    turnout.set_sm_limit(limit)
    try:
        assert_same_bits(differentiate(experts, layer, layer["x"]), want)
    finally:
        turnout.set_sm_limit(None)


@pytest.mark.parametrize("empty", [{"tokens": 0}, {"k": 0}, {"n": 0}, {"d": 0}])
def test_empty_work(device, empty):
    check(random_layer(device, **{"tokens": 16, "d": 64, "n": 32, **empty}, bias=True))


@pytest.mark.parametrize("weight_inputs", [False, True])
@pytest.mark.parametrize("on_device", [False, True])
def test_foreign_ids_are_dropped_and_their_values_never_read(device, weight_inputs, on_device):
    layer = random_layer(device, experts=4, k=3, bias=True)
    layer["ids"] = torch.randint(-1, 10, (256, 3), device=device)
    layer["ids"][layer["ids"] == 5] = 2**40 + 4  # leaves one expert empty
    options = {
        "expert_offset": torch.tensor(3, device=device) if on_device else 3,
        "weight_inputs": weight_inputs,
    }
    check(layer, **options)

    dropped = (layer["ids"] < 3) | (layer["ids"] > 6)
    grad_out = torch.randn_like(layer["x"])
    want = differentiate(experts, layer, grad_out, **options)
    layer["weights"][dropped] = layer["x"][dropped.all(1)] = grad_out[dropped.all(1)] = torch.nan
    assert_same_bits(differentiate(experts, layer, grad_out, **options), want)
    assert not want["weights"][dropped].any()
    assert not want["w_up"][2].any()


def test_identity_experts_with_dropped_slots(device):
    x = torch.rand(3, 8, device=device)
    eye = torch.eye(8, device=device).expand(2, 8, 8)
    ids = torch.tensor([[0, -1], [-1, -1], [1, 0]], device=device)
    out = experts(x, ids, torch.full((3, 2), 0.5, device=device), eye, eye, activation="relu")
    assert torch.equal(out, x * torch.tensor([[0.5], [0], [1]], device=device))


def test_nan_stays_with_its_token_and_experts(device):
    layer = random_layer(device)
    layer["x"][7] = torch.nan
    got = differentiate(experts, layer, torch.ones_like(layer["x"]), limit=1.0)
    assert got["out"].isnan().any(1).nonzero().flatten().tolist() == [7]
    assert got["w_down"].isnan().flatten(1).any(1).nonzero().flatten().tolist() == sorted(
        layer["ids"][7].tolist()
    )


@pytest.mark.parametrize("weights_dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_strided_arguments_of_any_type_equal_packed_ones(device, weights_dtype):
    layer = random_layer(device, tokens=4)
    want = experts(**layer)
    layer["ids"] = layer["ids"].int().repeat(1, 3)[:, :2]
    layer["weights"] = layer["weights"].to(weights_dtype).repeat(1, 3)[:, :2]
    layer["x"] = layer["x"].repeat(1, 2)[:, :256]
    assert torch.equal(check(layer)["out"], want)
    layer["x"] = layer["x"].T.contiguous().T
    assert torch.equal(check(layer)["out"], want)


def test_leading_axes(device):
    layer = random_layer(device, tokens=12)
    batched = layer | {name: layer[name].unflatten(0, (3, 4)) for name in ("x", "ids", "weights")}
    assert torch.equal(experts(**batched), experts(**layer).unflatten(0, (3, 4)))


def test_same_bits_every_time(device):
    layer = random_layer(device, tokens=512, n=32, experts=16, k=8)
    want = differentiate(experts, layer, layer["x"])
    for _ in range(100 if device.type == "cuda" else 10):
        assert_same_bits(differentiate(experts, layer, layer["x"]), want)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_batch_invariance(device, dtype):
    tokens = 4096 if device.type == "cuda" else 300
    layer = random_layer(device, dtype, tokens=tokens, d=512, n=384, k=4, bias=True)
    trained = differentiate(experts, layer, layer["x"], batch_invariant=True)["out"]
    for part in (slice(0, 1), slice(5, 7), slice(3, 20), slice(100, 290)):
        few = layer | {name: layer[name][part] for name in ("x", "ids", "weights")}
        assert torch.equal(experts(**few, batch_invariant=True), trained[part])


@pytest.mark.parametrize("weight_inputs", [False, True])
@pytest.mark.parametrize("trained", ["x", "weights", "w_up", "w_gate", "w_down", "b_up", "b_down"])
def test_one_gradient_alone(device, trained, weight_inputs):
    layer = random_layer(device, tokens=40, d=64, n=32, bias=True, pair=True)
    want = differentiate(experts, layer, layer["x"], weight_inputs=weight_inputs)
    got = differentiate(experts, layer, layer["x"], frozen=set(want) - {trained}, weight_inputs=weight_inputs)
    assert set(got) == {"out", trained}
    assert_same_bits(got, want)


@pytest.mark.parametrize("pair", [False, True])
@pytest.mark.parametrize("out_in", [False, True])
def test_main_grad_accumulates(device, pair, out_in):
    layer = random_layer(device, pair=pair, out_in=out_in)
    layer["ids"][layer["ids"] == 3] = -1
    want = differentiate(reference, layer, layer["x"], dtype=torch.float64, stored_as=torch.bfloat16)
    names = ["w_gate", "w_up", "w_down"][not pair :]
    parameters = [
        w.requires_grad_() for w in (*(layer["w_up"] if pair else [layer["w_up"]]), layer["w_down"])
    ]
    *up, down = buffers = [torch.ones_like(w, dtype=torch.float32) for w in parameters]
    outs = [
        experts(**layer, main_grad_up=tuple(up) if pair else up[0], main_grad_down=down) for _ in range(2)
    ]
    for out in outs:
        out.backward(layer["x"])
    for name, parameter, buffer in zip(names, parameters, buffers, strict=True):
        assert parameter.grad is None
        assert_close(buffer - 1, 2 * want[name], roundings=ROUNDINGS, dtype=torch.bfloat16)


def test_only_preactivations_are_kept(device):
    layer = random_layer(device, bias=True)
    arguments = {value.untyped_storage().data_ptr() for value in layer.values()}
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        experts(**layer)
        assert kept == []
        layer["x"].requires_grad_()
        experts(**layer)
    assert [t.shape for t in kept if t.untyped_storage().data_ptr() not in arguments] == [(256 * 2, 2 * 128)]


def test_retained_graph_and_checkpointing(device):
    layer = random_layer(device)
    x = layer["x"].requires_grad_()
    loss = experts(**layer).sum()
    (first,) = torch.autograd.grad(loss, x, retain_graph=True)
    assert torch.equal(torch.autograd.grad(loss, x)[0], first)
    for reentrant in (False, True):
        x.grad = None
        checkpoint(experts, *layer.values(), use_reentrant=reentrant).sum().backward()
        assert torch.equal(x.grad, first)


def test_second_derivative_is_an_error(device):
    layer = random_layer(device)
    x = layer["x"].requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(experts(**layer).sum(), x, create_graph=True)


def test_autocast(device):
    layer = random_layer(device, bias=True)
    want = experts(**layer)
    layer |= {"x": layer["x"].float().requires_grad_(), "b_up": layer["b_up"].float()}
    with torch.autocast(device.type, torch.bfloat16):
        out = experts(**layer)
    assert torch.equal(out, want)
    assert torch.autograd.grad(out.sum(), layer["x"])[0].dtype == torch.float32


@pytest.mark.parametrize("pair", [False, True])
def test_compiles_as_one_graph(device, pair):
    torch._dynamo.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (24, 40):
        layer = random_layer(device, tokens=tokens, d=64, n=32, bias=True, pair=pair)
        want = differentiate(experts, layer, layer["x"], limit=2.0)
        assert_same_bits(differentiate(compiled, layer, layer["x"], limit=2.0), want)


def test_captured_step_replays_with_new_routing(gpu):
    layer = random_layer(gpu, tokens=2000, d=512, n=256, experts=16, k=4, bias=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        differentiate(experts, layer, layer["x"])
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = differentiate(experts, layer, layer["x"])
    for ids in (random_ids(2000, 16, 4, gpu), random_ids(2000, 5, 4, gpu) - 1, torch.tensor(-1)):
        layer["ids"].copy_(ids)
        graph.replay()
        assert_same_bits(captured, differentiate(experts, layer, layer["x"]))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "activation must be one of 'swiglu'.*got 'tanh'"),
        ({"activation": "relu", "alpha": 2}, ValueError, "alpha applies only to swiglu_oai, got 2 with relu"),
        ({"activation": "relu", "limit": 2}, ValueError, "limit applies only to gated"),
        ({"activation": "relu", "interleaved": True}, ValueError, "interleaved applies only to gated"),
        ({"activation": "relu"}, ValueError, r"w_up must have shape \[2, 8, 4\], got \[2, 8, 8\]"),
        ({"activation": None}, ValueError, "activation must be the name of one, got None"),
        ({"b_down": 1.0}, TypeError, "b_down must be a tensor, got float"),
        ({"main_grad_down": True}, TypeError, "main_grad_down must be a tensor, got bool"),
        ({"limit": 0}, ValueError, "limit must be positive, got 0"),
        ({"limit": float("nan")}, ValueError, "limit must be positive, got nan"),
        ({"w_up": (torch.ones(2, 8, 4),) * 2, "interleaved": True}, ValueError, "interleaved needs"),
        ({"w_up": (torch.ones(2, 8, 4),) * 3}, TypeError, "pair of tensors"),
        ({"w_down": torch.ones(2, 8, 4)}, ValueError, r"w_down must have shape \[any, any, 8\]"),
        (
            {"w_down": torch.ones(2, 4, 8).half()},
            TypeError,
            "w_down must have the type of x, float32, got float16",
        ),
        ({"b_up": torch.ones(2, 4)}, ValueError, r"b_up must have shape \[2, 8\]"),
        ({"ids": torch.zeros(3, 2)}, TypeError, "ids must be int32 or int64"),
        ({"ids": [[0, 1]] * 3}, TypeError, "ids must be a tensor, got list"),
        ({"weights": torch.ones(3, 1)}, ValueError, "weights must have the shape of ids"),
        ({"x": torch.ones(1, 3, 8)}, ValueError, "same leading axes"),
        ({"main_grad_down": torch.ones(2, 4, 8).half()}, TypeError, "main_grad_down must be float32"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        experts(**random_layer("cpu", torch.float32, tokens=3, d=8, n=4, experts=2) | change)


@pytest.mark.parametrize("tokens", [0, 1, 32, 33])
def test_inference_goes_around_the_operator_with_the_same_bits(device, tokens):
    layer = random_layer(device, tokens=tokens, d=64, n=32, bias=True)
    want = differentiate(experts, layer, layer["x"])["out"]
    torch._C._set_deterministic_algorithms(False)  # Filling new tensors takes another allocator.
    got = experts(**layer)
    assert got.is_contiguous()
    assert torch.equal(got, want)
