"""The fused FP8 layer, beside the same recipe on 16-bit buffers and beside float64."""

from functools import partial

import pytest
import torch

import turnout
from turnout import _C
from turnout.torch import cached_weights, experts, plan, quantize, sorted_experts

from .checks import assert_close, assert_same_bits
from .experts_reference import ACTIVATIONS, GATED, activate, differentiate, random_layer, reference
from .quantized_reference import Recipe, exact, quantize_weight, relative_error

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes x")

BF16 = torch.bfloat16
FUSED = {"recipe": "fp8_block"}


@pytest.fixture(params=[0, 4], ids=["small tiles", "large tiles"])
def tiles(request, device):
    """With few SMs, a small product takes the wide tiles and the clusters of a large one."""
    if request.param and device.type == "cpu":
        pytest.skip("the CPU has one size of tile")
    turnout.set_sm_limit(request.param or None)
    yield
    turnout.set_sm_limit(None)


def through_c(layer, grad_out, fused, frozen=(), **options):
    """All three passes, with buffers of either kind."""
    x, width = layer["x"], layer["w_up"].shape[2]
    shape, dtype = (width + width // 32 + 8, torch.uint8) if fused else (width, x.dtype)
    h, grad_h = (x.new_zeros((layer["ids"].numel(), shape), dtype=dtype) for _ in range(2))
    got = {name: torch.empty_like(tensor) for name, tensor in layer.items() if name not in ("ids", *frozen)}
    options, out = FUSED | options, torch.empty_like(x)
    of_down = {"w_down", "b_down"} | (set() if options.get("weight_inputs") else {"weights"})
    down, up = ({f"grad_{n}": t for n, t in got.items() if (n in of_down) == side} for side in (True, False))
    if fused and "b_up" in got:
        down["fused_grad_b_up"] = up.pop("grad_b_up")
    _C.experts(layer, options, preactivation=h, out=out)
    _C.experts_down_backward(
        layer, options, down, preactivation=h, grad_out=grad_out, grad_preactivation=grad_h
    )
    _C.experts_up_backward(layer, options, up, grad_preactivation=grad_h)
    return got | {"out": out}, h, grad_h


def decoded(buffer, width, halves, decode):
    """Codes come first, and then the scales of each block for all rows."""
    rows, blocks = len(buffer), -(-width // halves // 128)
    codes, rest = buffer.flatten()[: rows * width], buffer.flatten()[rows * width :]
    scales = rest[: 4 * halves * blocks * rows].view(torch.float32).view(halves, blocks, rows)
    scales = scales.repeat_interleave(128, dim=1)[:, : width // halves].flatten(0, 1).T
    return decode(codes).view(rows, width).double() * scales


def e3m4(codes):
    codes = codes.view(-1, 4)[:, [0, 2, 1, 3]].int()
    exponent, mantissa = codes >> 4 & 7, (codes & 15) / 16
    magnitude = torch.where(exponent > 0, 1 + mantissa, 2 * mantissa) * 2.0 ** (exponent - 15)
    return torch.where(codes > 127, -magnitude, magnitude)


def saturated(h, activation, interleaved):
    """Each block ends at the largest of its values whose size matters."""
    depth = {"swiglu": 14, "swiglu_oai": 14, "geglu": 7, "relu2": 0}[activation]
    ceiling = 7 * 9 / 8 if activation == "swiglu_oai" else torch.inf
    h = h.clone()
    gates, ups = (
        (h[:, ::2], h[:, 1::2]) if interleaved else h.chunk(2, 1) if activation in GATED else (h, 0 * h)
    )
    counted = gates.clamp(-depth, ceiling), ups.clamp(-ceiling, ceiling) * (gates >= -depth)
    for values, counts in zip((gates, ups), counted, strict=True):
        for block, count in zip(values.split(128, 1), counts.split(128, 1), strict=True):
            amax = count.abs().amax(1, keepdim=True)
            block.clamp_(-amax, amax)
    return h


@pytest.mark.parametrize(
    ("activation", "interleaved", "d", "n", "hybrid"),
    [
        ("swiglu", False, 272, 384, False),
        ("swiglu", False, 144, 192, True),  # a block of the gradient holds gates and ups
        ("geglu", False, 48, 80, False),  # and so would a box of the weights
        ("swiglu_oai", True, 128, 208, True),
        ("swiglu", True, 64, 1152, False),  # too wide to gather
        ("relu2", False, 160, 400, False),
    ],
)
@pytest.mark.usefixtures("tiles")
def test_product_by_product(device, activation, interleaved, d, n, hybrid):
    """A last bit in a product's input can move a code by a whole step, so each starts from the library's."""
    gated = activation in GATED
    layer = random_layer(device, tokens=420, d=d, n=n, experts=4, gated=gated, bias=True)
    layer["ids"][layer["ids"] == 1] = -1
    layer["b_up"][2, 6] = -50
    x, ids, weights, w_up, w_down, _, b_down = layer.values()
    grad_out = torch.randn_like(x) * 2 ** (8 * torch.rand(len(x), 1, device=device)).to(BF16)
    options = {"activation": activation, "interleaved": interleaved, "recipe_options": int(hybrid)}
    got, kept, grad_kept = through_c(layer, grad_out, True, **options)
    plain, plain_h, _ = through_c(layer, grad_out, False, **options)
    assert torch.equal(got["out"], plain["out"])
    # Only without that gradient does Hopper differentiate in the product's own epilogue.
    assert_same_bits(through_c(layer, grad_out, True, frozen=["b_up"], **options)[0], got)

    order, _, sizes = plan(ids, 4)
    sizes, width = sizes.tolist(), w_up.shape[2]
    slots = order[: sum(sizes)].long()
    tokens, expert, s = slots // 2, ids.flatten()[slots], weights.flatten()[slots, None].double()
    h = decoded(kept, width, 1 + gated, e3m4)[: len(slots)]
    h = torch.stack(h.chunk(2, dim=1), dim=2).flatten(1) if interleaved else h
    plain_h = saturated(plain_h[: len(slots)].double(), activation, interleaved)
    assert ((h - plain_h).abs() <= plain_h.abs() / 31 + plain_h.abs().amax(1, keepdim=True) / 1700).all()
    assert abs((h * plain_h).sum() / plain_h.square().sum() - 1) < 1e-3

    recipe, dtype = Recipe("fp8_block"), torch.float8_e5m2 if hybrid else torch.float8_e4m3fn
    rows = {"format": "fp8_e5m2" if hybrid else "fp8", "block": (1, 128), "pow2": True}
    of_e4m3 = recipe._options
    recipe._options = lambda role: rows if role == "gradient" else of_e4m3(role)
    grad_h = decoded(grad_kept, width, 1, lambda codes: codes.view(dtype))[: len(slots)]
    a = activate(h.requires_grad_(), activation, None, None, interleaved)
    g = recipe.input_gradient(grad_out[tokens], w_down, sizes).to(BF16).double()
    want_grad_h = torch.autograd.grad(a, h, s * g)[0].to(BF16)
    assert relative_error(grad_h, exact(quantize(want_grad_h, **rows))) < (0.02 if hybrid else 0.012)
    weighted = exact(quantize((s * a).detach().to(BF16), **of_e4m3("activation"))).to(BF16)
    assert relative_error(got["w_down"], recipe.weight_gradient(weighted, grad_out[tokens], sizes)) < 0.005

    dots = (g * a).sum(1) + (grad_out[tokens].double() * b_down[expert]).sum(1)
    by_row = recipe.input_gradient(grad_h.to(BF16), w_up, sizes)
    want = {
        "weights": dots.new_zeros(ids.numel()).index_copy(0, slots, dots).view(ids.shape),
        "x": by_row.new_zeros(x.shape).index_add(0, tokens, by_row),
        "w_up": recipe.weight_gradient(x[tokens], grad_h.to(BF16), sizes),
        "b_up": torch.stack([piece.sum(0) for piece in want_grad_h.double().split(sizes)]),
        "b_down": plain["b_down"].double(),
    }
    for field in want:
        assert_close(got[field], want[field], roundings=2, dtype=BF16, fp8=True)


def assert_not_much_worse_than_with_16_bit_buffers(layer, **options):
    grad_out = torch.randn_like(layer["x"])
    want = differentiate(reference, layer, grad_out, dtype=torch.float64, **options)
    got = differentiate(experts, layer, grad_out, **FUSED, **options)
    assert_same_bits(got, through_c(layer, grad_out, True, **options)[0])
    plain = through_c(layer, grad_out, False, **options)[0]
    for field in want:
        assert relative_error(got[field], want[field]) <= 1.25 * relative_error(plain[field], want[field]), (
            field
        )
    return got


@pytest.mark.parametrize(
    "options",
    [{"activation": name} for name in ACTIVATIONS] + [{"weight_inputs": True}, {"limit": 1.5}],
    ids=lambda options: "-".join(map(str, *options.items())),
)
def test_no_gradient_is_much_worse_than_with_16_bit_buffers(device, options):
    gated = options.get("activation", "swiglu") in GATED
    layer = random_layer(device, tokens=500, d=128, n=128, experts=16, gated=gated, bias=True)
    assert_not_much_worse_than_with_16_bit_buffers(layer, **options)


@pytest.mark.parametrize("gate", [-1e3, -1e6])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_dead_gate_leaves_its_neighbours_their_gradients(device, activation, gate):
    layer = random_layer(device, tokens=500, d=128, n=128, experts=4, gated=activation in GATED, bias=True)
    layer["b_up"][:, 0] = gate
    assert_not_much_worse_than_with_16_bit_buffers(layer, activation=activation)


@pytest.mark.parametrize("scale", [0.14, 0.04, 0.01])
def test_a_dead_gate_beside_small_pre_activations(device, scale):
    layer = random_layer(device, tokens=500, d=128, n=128, experts=4, bias=True)
    layer["x"] *= scale
    layer["b_up"] *= scale
    layer["b_up"][:, 0] = -1e3
    assert_not_much_worse_than_with_16_bit_buffers(layer)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("gate", "up", "options"),
    [
        (-1e3, 1e4, {}),
        (-1e3, -1e4, {"activation": "geglu"}),
        (1e4, 0, {"activation": "swiglu_oai"}),
        (0, -1e4, {"activation": "swiglu_oai"}),
        (1e4, 1e4, {"limit": 1.7}),
        (-1e4, 0, {"activation": "swiglu_oai", "alpha": 0.5}),
        (-1e4, 0, {"activation": "swiglu_oai", "alpha": 1e4}),
    ],
)
def test_a_value_whose_size_does_not_matter_sets_no_scale(device, gate, up, options, interleaved):
    """Nor does it get a gradient of its own, beside those of its neighbours."""
    layer = random_layer(device, tokens=500, d=128, n=128, experts=4, bias=True)
    columns = [74, 75] if interleaved else [37, 165]
    layer["b_up"][:, columns] = torch.tensor([gate, up]).to(layer["b_up"])
    got = assert_not_much_worse_than_with_16_bit_buffers(layer, interleaved=interleaved, **options)["b_up"]
    outliers = [column for column, value in zip(columns, (gate, up), strict=True) if value]
    assert got[:, outliers].abs().max() < 1e-3 * got.abs().mean()


@pytest.mark.parametrize("size", [100, 300, 1e3, 3e3])
@pytest.mark.parametrize(("n", "column"), [(128, 37), (128, 165), (16, 5)], ids=["gate", "up", "narrow"])
def test_a_huge_live_value_leaves_its_neighbours_their_gradients(device, n, column, size):
    """Its own column outweighs theirs, so they are compared without it."""
    layer = random_layer(device, tokens=500, d=128, n=n, experts=4, bias=True)
    layer["b_up"][:, column] = size
    layer["w_down"][:, column % n] /= size
    grad_out, others = torch.randn_like(layer["x"]), torch.arange(n, device=device) != column % n
    want = differentiate(reference, layer, grad_out, dtype=torch.float64)
    got, plain = (through_c(layer, grad_out, fused)[0] for fused in (True, False))
    for field, part in (("w_up", (..., others.repeat(2))), ("w_down", (slice(None), others))):
        errors = [relative_error(result[field][part], want[field][part]) for result in (got, plain)]
        assert errors[0] <= 1.25 * errors[1], field


@pytest.mark.parametrize("activation", ["silu", "gelu", "swiglu"])
def test_a_dead_gate_stays_dead_beside_huge_live_ones(device, activation):
    layer = random_layer(device, tokens=500, d=128, n=128, experts=4, gated=activation in GATED, bias=True)
    layer["x"] *= 1e5
    assert_not_much_worse_than_with_16_bit_buffers(layer, activation=activation)


@pytest.mark.parametrize("fault", [-torch.inf, torch.inf, torch.nan])
@pytest.mark.parametrize("column", [1, 128, 129], ids=["gate", "up of a dead gate", "up"])
@pytest.mark.parametrize("activation", ["swiglu", "swiglu_oai"])
def test_a_value_that_is_not_finite_does_not_saturate(device, activation, column, fault):
    layer = random_layer(device, tokens=40, d=32, n=128, experts=2, bias=True)
    layer["b_up"][:, 0] = -1000
    layer["b_up"][0, column] = fault
    got = differentiate(experts, layer, layer["x"], activation=activation, **FUSED)
    for field in ("w_up", "w_down", "b_up"):
        assert got[field].flatten(1).isfinite().all(1).tolist() == [False, True], field


@pytest.mark.parametrize("scale", [0.2, 0.05, 0.01])
def test_small_tokens_leave_the_bias_its_gradient(device, scale):
    layer = random_layer(device, tokens=500, d=128, n=128, experts=16, bias=True)
    layer["x"] *= scale
    assert_not_much_worse_than_with_16_bit_buffers(layer)


@pytest.mark.parametrize(("tokens", "columns"), [((0, 900), (5, 256)), ((380, 640), (133, 256))])
@pytest.mark.usefixtures("tiles")
def test_a_small_column_keeps_a_scale_of_its_own_in_the_weight_gradient(device, tokens, columns):
    """In every step of the sum, or in only some steps and one half of a tile."""
    layer = random_layer(device, tokens=900, d=256, n=128, experts=2)
    layer["x"][slice(*tokens), slice(*columns, 16)] *= 2.0**-20
    grad_out = torch.randn_like(layer["x"])
    got = differentiate(experts, layer, grad_out, **FUSED)["w_up"]
    want = differentiate(reference, layer, grad_out, dtype=torch.float64)["w_up"]
    assert ((got - want).norm(dim=2) / want.norm(dim=2)).max() < 0.15


def test_it_keeps_little_more_than_half_of_the_bytes(device):
    layer = random_layer(device, tokens=64, d=64, n=256, experts=2)
    layer["x"].requires_grad_()
    given = {tensor.data_ptr() for tensor in layer.values()}

    def kept(**options):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            experts(**layer, **options)
        return sum(tensor.nbytes for tensor in saved if tensor.data_ptr() not in given)

    assert 0.5 < kept(**FUSED) / kept() <= 0.55


@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
@pytest.mark.parametrize("spoiled", ["x", "w_up", "w_down", "b_up", "grad_out"])
@pytest.mark.parametrize("frozen", [(), ("b_up",)], ids=["all", "b_up frozen"])
def test_a_value_that_is_not_finite_reaches_the_same_results(device, frozen, spoiled, fault):
    layer = random_layer(device, tokens=150, d=144, n=128, experts=2, k=1, bias=True)
    layer["ids"][3], grad_out = 0, torch.randn_like(layer["x"])
    (layer | {"grad_out": grad_out})[spoiled][3 if spoiled in ("x", "grad_out") else 0][5:6] = fault
    got, plain = (through_c(layer, grad_out, fused, frozen)[0] for fused in (True, False))
    assert not got["w_up"][0].isfinite().all()
    for field in got:
        assert torch.equal(*(result[field].flatten(1).isfinite().all(1) for result in (got, plain))), field


@pytest.mark.parametrize("n", [128, 80])
def test_pairs_strides_and_buffers_change_no_bit(device, n):
    layer = random_layer(device, tokens=200, d=144, n=n, experts=3, bias=True)
    grad_out = torch.randn_like(layer["x"])
    want = differentiate(experts, layer, grad_out, **FUSED)
    strided = {"x": layer["x"].T.contiguous().T} | {
        name: layer[name].contiguous() for name in ("w_up", "w_down")
    }
    got = differentiate(experts, layer | strided, grad_out, **FUSED)
    for field in ("w_up", "w_down"):  # The transposed product multiplies its scales in another order.
        assert_close(got.pop(field), want[field].double(), fp8=True)
    assert_same_bits(got, want)

    got = differentiate(experts, layer | {"w_up": layer["w_up"].chunk(2, dim=2)}, grad_out, **FUSED)
    assert_close(torch.cat([got.pop("w_gate"), got.pop("w_up")], dim=2), want["w_up"].double(), fp8=True)
    assert_same_bits(got, want)

    buffers = {f"main_grad_{half}": torch.ones_like(layer[f"w_{half}"]).float() for half in ("up", "down")}
    leaves = {name: layer[name].detach().requires_grad_() for name in ("w_up", "w_down")}
    experts(**layer | leaves, **buffers, **FUSED).backward(grad_out)
    for half in ("up", "down"):
        assert_close(want[f"w_{half}"], buffers[f"main_grad_{half}"].double() - 1, fp8=True)
    for field in ("x", "weights", "w_up", "w_down", "b_up", "b_down"):
        assert_same_bits(
            differentiate(experts, layer, grad_out, frozen=layer.keys() - {field}, **FUSED), want
        )


@pytest.mark.parametrize("weight_inputs", [False, True])
def test_sorted_rows_are_the_same_layer(device, weight_inputs):
    layer = random_layer(device, tokens=300, d=144, n=128, experts=3, k=1, bias=True)
    sizes = torch.tensor([9, 140, 0, 131], device=device)
    layer["ids"] = torch.tensor([-1] * 9 + [0] * 140 + [2] * 131 + [-1] * 20, device=device)[:, None]
    layer["x"][layer["ids"][:, 0] < 0] = torch.nan
    options = FUSED | {"weight_inputs": weight_inputs}

    def of_sorted(x, ids, weights, **rest):
        return sorted_experts(x, sizes, row_weights=weights[:, 0], expert_offset=1, **rest)

    want = differentiate(experts, layer, layer["x"], **options)
    assert all(result.isfinite().all() for result in want.values())
    assert_same_bits(differentiate(of_sorted, layer, layer["x"], **options), want)


@pytest.mark.parametrize("n", [128, 1152])
@pytest.mark.usefixtures("tiles")
def test_batch_invariance(device, n):
    layer = random_layer(device, tokens=400, d=272, n=n, experts=3, bias=True)
    options = FUSED | {"batch_invariant": True}
    whole = differentiate(experts, layer, layer["x"], frozen=("w_up", "w_down"), **options)["out"]
    for tokens in (slice(0, 1), slice(300, 337)):
        part = layer | {field: layer[field][tokens] for field in ("x", "ids", "weights")}
        assert torch.equal(experts(**part, **options), whole[tokens])


@pytest.mark.parametrize(("d", "n", "out_in"), [(2048, 512, True), (1040, 976, False), (1040, 976, True)])
def test_weights_that_are_quantized_beside_their_product_change_no_bit(gpu, d, n, out_in):
    """Each call finds the scratch as the one before left it, with other weights."""
    layer = random_layer(gpu, tokens=4700, d=d, n=n, experts=18, out_in=out_in)
    layer["ids"][layer["ids"] == 3] = -1
    for name in ("w_up", "w_down"):
        layer[name][:, :128] /= 16
    run = partial(differentiate, experts, layer, layer["x"], **FUSED)
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()), torch.no_grad():
        replayed = experts(**layer, **FUSED)
    for name in ("w_up", "w_down"):
        layer[name].copy_(3 * layer[name].flip(0))
        got = run()
        graph.replay()
        with cached_weights():
            assert_same_bits(got, run())
        assert torch.equal(replayed, got["out"])
    layer["w_up"][17, 5, 200] = torch.inf
    assert torch.equal(experts(**layer, **FUSED).isfinite().all(1), (layer["ids"] != 17).all(1))


@pytest.mark.parametrize("n", [128, 192])
@pytest.mark.usefixtures("tiles")
def test_it_serves_the_weights_of_a_checkpoint(device, n):
    layer = random_layer(device, tokens=900, d=272, n=n, experts=3)
    layer |= {
        name: quantize_weight(layer[name], format="fp8", block=(128, 128)) for name in ("w_up", "w_down")
    }
    trained = differentiate(lambda x: experts(**layer | {"x": x}, **FUSED), {"x": layer["x"]}, layer["x"])
    assert torch.equal(experts(**layer, **FUSED), trained["out"])


@pytest.mark.parametrize(("tokens", "k"), [(0, 2), (5, 0), (5, 2)])
def test_no_slot(device, tokens, k):
    layer = random_layer(device, tokens=tokens, d=32, n=16, k=k, bias=True)
    layer["ids"].fill_(-1)
    assert not any(result.any() for result in differentiate(experts, layer, layer["x"], **FUSED).values())


def test_bad_buffers_are_refused():
    layer = random_layer("cpu", tokens=4, d=16, n=16)
    out, kept = torch.empty_like(layer["x"]), torch.zeros(8, 41, dtype=torch.uint8)
    for changes, message in [
        ({"recipe": "fp8"}, "a uint8 preactivation needs the recipe fp8_block"),
        ({name: layer[name].float() for name in ("x", "w_up", "w_down")}, "needs a bfloat16 x"),
        (random_layer("cpu", tokens=4, d=16, n=8), "needs widths that are positive multiples of 16"),
        ({"preactivation": kept[:, :32]}, r"preactivation must have shape \[8, 41\]"),
        ({"preactivation": kept.T.contiguous().T}, "preactivation must be contiguous"),
        ({"preactivation": kept.new_zeros(329)[1:].view(8, 41)}, "preactivation must be aligned to 16 bytes"),
    ]:
        with pytest.raises(ValueError, match=message):
            _C.experts(layer | FUSED | {"preactivation": kept, "out": out} | changes)
    backward = layer | FUSED | {"preactivation": kept, "grad_out": out}
    with pytest.raises(ValueError, match="grad_preactivation must be a buffer of its own"):
        _C.experts_down_backward(backward, grad_preactivation=kept)
    with pytest.raises(TypeError, match="grad_preactivation must have"):
        _C.experts_down_backward(backward, grad_preactivation=out.new_zeros(8, 32))


def test_the_wrong_half_refuses_the_gradient_of_the_bias():
    layer = random_layer("cpu", tokens=4, d=16, n=16, bias=True) | FUSED
    x, grad = layer["x"], torch.empty_like(layer["b_up"])
    with pytest.raises(ValueError, match="grad_b_up must be left out beside a uint8 grad_preactivation"):
        _C.experts_up_backward(
            layer, grad_preactivation=torch.zeros(8, 41, dtype=torch.uint8), grad_b_up=grad
        )
    with pytest.raises(ValueError, match="fused_grad_b_up needs a uint8 preactivation"):
        _C.experts_down_backward(layer, preactivation=x.new_zeros(8, 32), grad_out=x, fused_grad_b_up=grad)
