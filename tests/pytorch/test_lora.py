"""`lora_up` and `lora_down`, against the reference on weights that have the adapters merged in."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from turnout.torch import experts, sorted_experts

from .checks import FLOAT_TYPES, assert_close, assert_same_bits
from .contract.problem import can_cancel
from .experts_reference import ACTIVATIONS, GATED, differentiate, random_layer, reference
from .quantized_reference import FORMATS, WEIGHT_FORMATS, checkpoint_weight, exact, quantize_weight

# Beside the layer's four, a and b are rounded, and so is their product with the rows.
ROUNDINGS = 6
SCALES = {"up": 0.75, "down": -1.5}
FROZEN = ("w_up", "w_gate", "w_down", "b_up", "b_down")


def random_adapters(layer, rank, dtype=torch.float32, order="peft", halves=SCALES):
    """`order` gives the axes of a and b from the slowest to the fastest."""
    count, n, d = layer["w_down"].shape
    width = 2 * n if isinstance(layer["w_up"], tuple) else layer["w_up"].shape[2]
    orders = {"peft": [(0, 2, 1), (2, 1, 0)], "plain": [(0, 1, 2)] * 2, "transposed": [(1, 2, 0), (0, 2, 1)]}

    def draw(shape, axes):
        values = torch.randn(shape, device=layer["x"].device) / max(shape[1], 16) ** 0.5
        return torch.empty_permuted(shape, axes, dtype=dtype, device=values.device).copy_(values)

    adapters = {}
    for half in halves:
        fan_in, fan_out = (d, width) if half == "up" else (n, d)
        adapters[f"{half}_a"] = draw((count, fan_in, rank), orders[order][0])
        adapters[f"{half}_b"] = draw((count, rank, fan_out), orders[order][1])
    return adapters


def with_adapters(function):
    """Takes each a and b as an argument of its own, as `differentiate` gives them."""

    def call(**arguments):
        for half, scale in SCALES.items():
            if f"{half}_a" in arguments:
                arguments[f"lora_{half}"] = arguments.pop(f"{half}_a"), arguments.pop(f"{half}_b"), scale
        return function(**arguments)

    return call


adapted = with_adapters(experts)


@with_adapters
def merged(w_up, w_down, lora_up=None, lora_down=None, **others):
    def merge(w, adapter):
        return w if adapter is None else w + adapter[2] * adapter[0] @ adapter[1]

    w_up = torch.cat(w_up, dim=2) if isinstance(w_up, tuple) else w_up
    return reference(w_up=merge(w_up, lora_up), w_down=merge(w_down, lora_down), **others)


def compare(got, want, dtype):
    assert got.keys() == want.keys()
    for name in want:
        # A whole line of an adapter's gradient can be a multiple of one dot product, which may cancel.
        terms = (
            2 * float(want[name].detach().abs().max()) if can_cancel(want[name], rounded_terms=True) else 0.0
        )
        try:
            assert_close(got[name], want[name], roundings=ROUNDINGS, dtype=dtype, terms=terms)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def check(layer, adapters, frozen=FROZEN, **options):
    dtype, grad_out = layer["x"].dtype, torch.randn_like(layer["x"])
    got = differentiate(adapted, layer | adapters, grad_out, frozen=frozen, **options)
    want = differentiate(
        merged, layer | adapters, grad_out, frozen=frozen, dtype=torch.float64, stored_as=dtype, **options
    )
    compare(got, want, dtype)
    return got


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("gates", ["first", "interleaved", "pair"])
def test_weight_layouts_with_every_gradient(device, dtype, gates):
    layer = random_layer(
        device, dtype, d=136, n=200, bias=True, pair=gates == "pair", out_in=gates != "interleaved"
    )
    check(layer, random_adapters(layer, 16), frozen=(), interleaved=gates == "interleaved")


@pytest.mark.parametrize("rank", [1, 4, 17, 32, 33, 80, 256])
def test_ranks(device, rank):
    layer = random_layer(device, d=264, n=72)
    check(layer, random_adapters(layer, rank))


@pytest.mark.parametrize("order", ["peft", "plain", "transposed"])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_gradients_have_the_type_and_strides_of_their_factors(device, order, dtype):
    layer = random_layer(device, d=552, n=40, tokens=60)
    adapters = random_adapters(layer, 6, dtype, order)
    got = check(layer, adapters)
    assert all((got[name].dtype, got[name].stride()) == (dtype, w.stride()) for name, w in adapters.items())


@pytest.mark.parametrize("activation", sorted({*ACTIVATIONS} - {"relu", "swiglu_oai"}))
def test_activations(device, activation):
    layer = random_layer(device, d=72, n=296, tokens=90, gated=activation in GATED)
    check(layer, random_adapters(layer, 8), activation=activation)


@pytest.mark.parametrize("activation", ["relu", "swiglu_oai"])
def test_activations_with_a_kink(device, activation):
    """Only the down adapter leaves the pre-activations exact, so that they fall on the reference's side."""
    layer = random_layer(device, d=72, n=296, gated=activation in GATED, bias=True, coarse=True)
    options = {"interleaved": True, "limit": 0.75} if activation in GATED else {}
    check(layer, random_adapters(layer, 8, halves=["down"]), activation=activation, **options)


@pytest.mark.parametrize(
    ("tokens", "d", "n", "count", "k"),
    [
        (1, 128, 64, 16, 4),
        (37, 1025, 43, 4, 2),
        (3000, 16, 8, 2, 2),
        (5, 64, 24, 300, 3),
        (0, 64, 32, 4, 2),
        (9, 64, 0, 4, 2),
    ],
)
def test_awkward_shapes(device, tokens, d, n, count, k):
    layer = random_layer(device, tokens=tokens, d=d, n=n, experts=count, k=k, bias=True)
    check(layer, random_adapters(layer, 5))


@pytest.mark.parametrize(("n", "rank"), [(392, 16), (712, 16), (1096, 32), (712, 96)])
def test_wide_tiles_in_clusters(gpu, n, rank):
    """Rows are gathered beside the narrower experts, and copied beside the wider."""
    layer = random_layer(gpu, tokens=3000, d=1160, n=n, experts=6, bias=True)
    check(layer, random_adapters(layer, rank))


def test_rows_that_are_not_aligned(device):
    layer = random_layer(device, d=64, n=32)
    layer["x"] = torch.nn.functional.pad(layer["x"], (1, 0))[:, 1:]
    check(layer, random_adapters(layer, 16))


def test_weight_inputs(device):
    layer = random_layer(device, bias=True)
    check(layer, random_adapters(layer, 16), weight_inputs=True)


@pytest.mark.parametrize("half", SCALES)
def test_one_adapter(device, half):
    layer = random_layer(device, tokens=40, d=64, n=32)
    check(layer, random_adapters(layer, 4, halves=[half]))


@pytest.mark.parametrize("wanted", ["x", "weights", "up_a", "up_b", "down_a", "down_b"])
def test_one_gradient_alone_has_the_same_bits(device, wanted):
    layer = random_layer(device, tokens=40, d=64, n=32)
    layer |= random_adapters(layer, 4)
    grad_out = torch.randn_like(layer["x"])
    alone = differentiate(adapted, layer, grad_out, frozen=layer.keys() - {wanted})
    assert torch.equal(alone[wanted], differentiate(adapted, layer, grad_out)[wanted])


def test_a_shard_drops_the_other_slots_and_never_reads_an_idle_expert(device):
    layer = random_layer(device, experts=8, k=3, d=64, n=32)
    layer |= {name: layer[name][2:6] for name in ("w_up", "w_down")}
    layer["ids"][layer["ids"] == 3] = -1
    adapters = random_adapters(layer, 16)
    want = check(layer, adapters, expert_offset=2)
    for factor in adapters.values():
        factor[1] = torch.nan
    got = differentiate(adapted, layer | adapters, torch.ones_like(layer["x"]), expert_offset=2)
    assert torch.equal(got["out"], want["out"])
    assert all(got[name].isfinite().all() and not got[name][1].any() for name in adapters)


@pytest.mark.parametrize("weight_inputs", [False, True])
def test_sorted_rows(device, weight_inputs):
    layer = random_layer(device, tokens=300, d=72, n=40, experts=3, k=1, bias=True)
    sizes = torch.tensor([20, 150, 0, 70, 30], device=device)
    layer["ids"] = torch.arange(6, device=device).repeat_interleave(torch.cat([sizes, sizes[-1:]]))[:, None]
    layer |= random_adapters(layer, 16)

    @with_adapters
    def presorted(x, ids, weights, **others):
        return sorted_experts(x, sizes, row_weights=weights[:, 0], **others)

    grad_out, options = torch.randn_like(layer["x"]), {"weight_inputs": weight_inputs, "expert_offset": 1}
    want = differentiate(merged, layer, grad_out, dtype=torch.float64, stored_as=torch.bfloat16, **options)
    compare(differentiate(presorted, layer, grad_out, **options), want, torch.bfloat16)


QUANTIZERS = {
    name: lambda w, options=options: quantize_weight(w, **options)
    for name, options in (FORMATS | WEIGHT_FORMATS).items()
}
QUANTIZERS["nvfp4 with two amaxes"] = lambda w: checkpoint_weight(w, "amax", 2)


@pytest.mark.parametrize("format", QUANTIZERS)
@pytest.mark.parametrize(("tokens", "pair"), [(24, True), (600, False)])
def test_packed_weights(device, format, tokens, pair):
    layer = random_layer(device, tokens=tokens, d=256, n=128, experts=3, bias=True, pair=pair)
    layer |= random_adapters(layer, 16)
    up, quantized = layer.pop("w_up"), QUANTIZERS[format]
    packed = {
        "w_up": tuple(map(quantized, up)) if pair else quantized(up),
        "w_down": quantized(layer.pop("w_down")),
    }
    values = {name: tuple(map(exact, w)) if isinstance(w, tuple) else exact(w) for name, w in packed.items()}
    grad_out = torch.randn_like(layer["x"])
    want = differentiate(merged, layer, grad_out, dtype=torch.float64, stored_as=torch.bfloat16, **values)
    compare(differentiate(adapted, layer, grad_out, **packed), want, torch.bfloat16)


def test_dequantized_weights_meet_their_own_adapters(device):
    """test_quantized_gemm.py runs this again with the weights dequantized a few at a time."""
    layer = random_layer(device, torch.float16, tokens=90, d=256, n=128, experts=7)
    layer |= random_adapters(layer, 16)
    packed = {name: quantize_weight(layer.pop(name), format="mxfp4") for name in ("w_up", "w_down")}
    values = {name: w.dequantize(torch.float16).double() for name, w in packed.items()}
    grad_out = torch.randn_like(layer["x"])
    want = differentiate(merged, layer, grad_out, dtype=torch.float64, stored_as=torch.float16, **values)
    compare(differentiate(adapted, layer, grad_out, **packed), want, torch.float16)


def test_a_scale_of_zero_changes_nothing(device):
    layer = random_layer(device, tokens=40, d=64, n=32)
    a, b = random_adapters(layer, 4, halves=["up"]).values()
    assert torch.equal(experts(**layer, lora_up=(a, b, 0)), experts(**layer))


@pytest.mark.parametrize("rank", [16, 48])
@pytest.mark.parametrize("packed", [False, True])
def test_batch_invariance_in_training_and_inference(device, rank, packed):
    layer = random_layer(device, tokens=700, d=576, n=64, experts=4)
    layer |= random_adapters(layer, rank)
    if packed:
        layer |= {name: quantize_weight(layer[name], format="mxfp4") for name in ("w_up", "w_down")}
    whole = adapted(**layer | {"up_a": layer["up_a"].detach().requires_grad_()}, batch_invariant=True)
    for rows in (slice(3, 4), slice(100, 170)):
        part = {name: layer[name][rows] for name in ("x", "ids", "weights")}
        assert torch.equal(adapted(**layer | part, batch_invariant=True), whole[rows].detach())


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint", "autocast"])
def test_wrappers_give_the_same_bits(device, wrapper):
    layer = random_layer(device, tokens=40, d=64, n=32)
    layer |= random_adapters(layer, 4)
    grad_out = torch.randn_like(layer["x"])

    def autocast(x, w_up, w_down, **others):
        with torch.autocast(device.type, torch.bfloat16):
            return adapted(x=x.float(), w_up=w_up.float(), w_down=w_down.float(), **others)

    wrapped = {
        "compile": torch.compile(adapted, backend="aot_eager", fullgraph=True, dynamic=True),
        "checkpoint": lambda **arguments: checkpoint(adapted, use_reentrant=False, **arguments),
        "autocast": autocast,
    }[wrapper]
    got = differentiate(wrapped, layer, grad_out, frozen=FROZEN)
    assert_same_bits(got, differentiate(adapted, layer, grad_out, frozen=FROZEN))


def test_training_keeps_only_rows_as_wide_as_the_rank(device):
    layer = random_layer(device, tokens=40, d=64, n=32)
    layer |= {name: factor.requires_grad_() for name, factor in random_adapters(layer, 4).items()}
    given, kept = {tensor.data_ptr() for tensor in layer.values()}, []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor), lambda _: None):
        adapted(**layer)
    assert [t.shape for t in kept if t.data_ptr() not in given] == [(80, 64), (80, 16), (80, 16)]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, b: (a, b), TypeError, r"lora_up must be \(a, b, scale\), got 2 items"),
        (lambda a, b: a, TypeError, r"lora_up must be \(a, b, scale\), got Tensor"),
        (lambda a, b: (a, None, 1), TypeError, "lora_up_b must be a tensor, got NoneType"),
        (lambda a, b: (a, b, b.sum()), TypeError, "lora_up_scale must be a number, got Tensor"),
        (lambda a, b: (a, b, float("nan")), ValueError, "lora_up_scale must be finite"),
        (
            lambda a, b: (a.mT, b, 1),
            ValueError,
            r"lora_up_a must have shape \[8, 64, any\], got \[8, 4, 64\]",
        ),
        (lambda a, b: (a, b[..., :32], 1), ValueError, r"lora_up_b must have shape \[8, 4, 64\]"),
        (lambda a, b: (a.double(), b, 1), TypeError, "lora_up_a must be .*, got float64"),
        (lambda a, b: (a[..., :0], b[:, :0], 1), ValueError, "lora_up_a must have a rank from 1 to 256"),
        (lambda a, b: (a.repeat(1, 1, 65), b.repeat(1, 65, 1), 1), ValueError, "a rank from 1 to 256"),
    ],
)
def test_bad_adapters_are_refused(device, change, error, message):
    layer = random_layer(device, tokens=4, d=64, n=32)
    layer["x"].requires_grad_()
    with pytest.raises(error, match=message):
        experts(**layer, lora_up=change(*random_adapters(layer, 4, halves=["up"]).values()))


def test_a_recipe_is_refused(device):
    layer = random_layer(device, tokens=4, d=64, n=32)
    with pytest.raises(ValueError, match="recipe must be left out beside lora_down_a, got mxfp8"):
        adapted(**layer, **random_adapters(layer, 4, halves=["down"]), recipe="mxfp8")
