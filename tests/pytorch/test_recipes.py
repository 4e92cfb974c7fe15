"""Quantized training: `recipe=` on the products, the expert MLP and the modules."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from turnout import _C
from turnout.torch import GroupedLinear, MoE, experts, grouped_gemm, plan, quantize, split_quantize

from .checks import TOLERANCE, assert_close, assert_same_bits, opcheck_calls
from .experts_reference import activate, differentiate, random_ids, random_layer
from .quantized_reference import (
    RECIPES,
    Recipe,
    exact,
    grouped_product,
    next_seed,
    quantize_weight,
    relative_error,
    uneven,
)

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes x")

BF16, FP32 = torch.bfloat16, torch.float32
SHAPES = {"aligned": ([200, 0, 129, 7], 272, 136), "odd": ([0, 133, 18], 131, 45)}


def leaves(sizes, width, outputs, device, out_in=True):
    x, grad = uneven(sum(sizes), width, device=device), uneven(sum(sizes), outputs, device=device)
    w = uneven(len(sizes), width, outputs, device=device)
    return x.requires_grad_(), (w.mT.contiguous().mT if out_in else w).requires_grad_(), grad


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    return function(*arguments, **options)


@pytest.mark.parametrize("fault", [torch.inf, torch.nan])
@pytest.mark.parametrize("name", RECIPES)
def test_a_value_that_is_not_finite_reaches_every_result_of_its_group(device, name, fault):
    """Loss scaling relies on it. Saturating codes alone would turn an overflow into a plausible number."""
    sizes = [140, 20]
    for spoiled, reached in enumerate([("out", "grad_w"), ("out", "grad_x"), ("grad_x", "grad_w")]):
        x, w, grad = operands = leaves(sizes, 144, 160, device)
        with torch.no_grad():
            operands[spoiled][(0, 130, 5) if spoiled == 1 else (130, 5)] = fault
        out = grouped_gemm(x, w, torch.tensor(sizes, device=device), recipe=name)
        grad_x, grad_w = torch.autograd.grad(out, (x, w), grad)
        results = {"out": out.split(sizes), "grad_x": grad_x.split(sizes), "grad_w": grad_w}
        assert [key for key, (own, _) in results.items() if not own.isfinite().all()] == list(reached)
        assert all(other.isfinite().all() for _, other in results.values())


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("out_in", [True, False])
@pytest.mark.parametrize("name", RECIPES)
def test_three_passes(device, name, out_in, shape):
    sizes = SHAPES[shape][0]
    x, w, grad = leaves(*SHAPES[shape], device, out_in)
    bias = torch.randn(len(sizes), w.shape[2], device=device, requires_grad=True)
    recipe, main_grad = Recipe(name, next_seed(device)), torch.ones_like(w, dtype=FP32)
    device_sizes = torch.tensor(sizes, device=device)
    out = grouped_gemm(x, w, device_sizes, bias=bias, recipe=name, out_dtype=FP32, main_grad=main_grad)
    out.backward(grad.float())

    biases = bias.double().repeat_interleave(device_sizes, dim=0)
    assert_close(out, recipe.forward(x, w, sizes) + biases, fp8=recipe.fp8)
    assert_close(x.grad, recipe.input_gradient(grad, w, sizes), fp8=recipe.fp8)
    assert_close(main_grad, 1 + recipe.weight_gradient(x, grad, sizes), fp8=recipe.fp8)
    assert_close(bias.grad, torch.stack([rows.sum(0) for rows in grad.double().split(sizes)]))

    plain = grouped_gemm(x, w, device_sizes, bias=bias)
    for got, want in zip(
        (out, x.grad, main_grad - 1), (plain, *torch.autograd.grad(plain, (x, w), grad)), strict=True
    ):
        assert 0.01 < relative_error(got, want) < 0.25


@pytest.mark.parametrize("name", RECIPES)
def test_rows_of_other_groups_reach_no_scale(device, name):
    sizes = [70, 0, 140]
    x, w, grad = leaves(sizes, 144, 72, device)
    padded_x, padded_grad = (
        torch.nn.functional.pad(t.detach(), (0, 0, 37, 5), value=torch.inf) for t in (x, grad)
    )
    all_sizes, offset = torch.tensor([30, 7, *sizes, 2], device=device), torch.tensor(2, device=device)
    recipe = Recipe(name, next_seed(device))
    out = grouped_gemm(padded_x.requires_grad_(), w, all_sizes, group_offset=offset, recipe=name)
    out.backward(padded_grad)
    for got, want in (
        (out, recipe.forward(x, w, sizes)),
        (padded_x.grad, recipe.input_gradient(grad, w, sizes)),
    ):
        assert_close(got, torch.nn.functional.pad(want, (0, 0, 37, 5)), fp8=recipe.fp8)
    assert_close(w.grad, recipe.weight_gradient(x, grad, sizes), fp8=recipe.fp8)


@pytest.mark.parametrize("dtype", [torch.float16, FP32])
@pytest.mark.parametrize("name", RECIPES)
def test_other_types(device, name, dtype):
    sizes = [150, 0, 20]
    x, w, grad = (t.detach().to(dtype).bfloat16().to(dtype) for t in leaves(sizes, 72, 136, device))
    recipe = Recipe(name, next_seed(device))
    out = grouped_gemm(
        x.requires_grad_(), w.requires_grad_(), torch.tensor(sizes, device=device), recipe=name
    )
    out.backward(grad)
    assert_close(out, recipe.forward(x, w, sizes), fp8=recipe.fp8)
    assert_close(x.grad, recipe.input_gradient(grad, w, sizes), fp8=recipe.fp8)
    assert_close(w.grad, recipe.weight_gradient(x, grad, sizes), fp8=recipe.fp8)


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("shape", [([0, 0], 32, 16), ([], 32, 16), ([5, 0], 0, 16), ([5, 0], 32, 0)])
def test_empty_dimensions(device, name, shape):
    x, w, grad = leaves(*shape, device)
    out = grouped_gemm(x, w, torch.tensor(shape[0], dtype=torch.int32, device=device), recipe=name)
    assert not any(result.any() for result in (out, *torch.autograd.grad(out, (x, w), grad)))


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_takes_operands_that_are_quantized_already(device, name):
    sizes = [140, 0, 20]
    x, w, grad = leaves(sizes, 144, 160, device)
    device_sizes, recipe = torch.tensor(sizes, device=device), Recipe(name)
    weight = quantize_weight(w, columnwise=True, **recipe._options("weight"))
    want = seeded(grouped_gemm, x, w, device_sizes, recipe=name)
    assert torch.equal(
        grouped_gemm(split_quantize(x, sizes, **recipe._options("activation")), w, device_sizes, recipe=name),
        want,
    )
    torch.manual_seed(1)
    recipe.seed = next_seed(device)
    got = grouped_gemm(x, weight, device_sizes, recipe=name)
    assert torch.equal(got, want)

    # PyTorch's backward pass reads a frozen weight's row-wise copy, and the C API a column-wise one.
    rows = torch.cat([exact(quantize(piece, **recipe._options("gradient"))) for piece in grad.split(sizes)])
    assert_close(torch.autograd.grad(got, x, grad)[0], grouped_product(rows, exact(weight).mT, sizes))
    fields = weight._layout.descriptor("quantized_w", weight._buffers) | {"out": torch.empty_like(x)}
    _C.grouped_gemm(
        x=grad, group_sizes=device_sizes, recipe=name, input_gradient=1, seed_tensor=recipe.seed, **fields
    )
    assert torch.equal(fields["out"], torch.autograd.grad(want, x, grad)[0])


def intermediates(layer, grad_out, activation, name, seed):
    """The library's own pre-activations and their gradient, in sorted rows."""
    tensors = {field: tensor.detach() for field, tensor in layer.items()} | {"seed_tensor": seed}
    options = {"activation": activation, "recipe": name}
    h = layer["x"].new_empty(layer["ids"].numel(), layer["w_up"].shape[2])
    grad_h = torch.empty_like(h)
    _C.experts(tensors, options, preactivation=h, out=torch.empty_like(grad_out))
    _C.experts_down_backward(tensors, options, preactivation=h, grad_out=grad_out, grad_preactivation=grad_h)
    return h, grad_h


@pytest.mark.parametrize(
    ("activation", "dtype", "d", "n"),
    [("relu2", BF16, 136, 144), ("relu2", BF16, 45, 131), ("swiglu", BF16, 136, 72)],
)
@pytest.mark.parametrize("name", RECIPES)
def test_experts_product_by_product(device, name, activation, dtype, d, n):
    """A last bit in a product's input can move a code by a whole step, so each starts from the library's."""
    layer = random_layer(
        device, dtype, tokens=230, d=d, n=n, experts=4, gated=activation == "swiglu", bias=True
    )
    layer["ids"][layer["ids"] == 1] = -1
    x, ids, weights, w_up, w_down, b_up, b_down = layer.values()
    grad_out, seed = torch.randn_like(x), next_seed(device)
    down, up = Recipe(name, seed), Recipe(name, seed + 1)
    got = differentiate(experts, layer, grad_out, activation=activation, recipe=name)

    order, _, sizes = plan(ids, 4)
    sizes = sizes.tolist()
    slots = order[: sum(sizes)].long()
    tokens, expert, s = slots // 2, ids.flatten()[slots], weights.flatten()[slots, None].double()
    h, grad_h = (t[: len(slots)] for t in intermediates(layer, grad_out, activation, name, seed))
    h64 = h.double().requires_grad_()
    a = activate(h64, activation, None, None, False)
    g = down.input_gradient(grad_out[tokens], w_down, sizes)

    def by_token(rows):
        return rows.new_zeros(x.shape).index_add(0, tokens, rows)

    def by_expert(rows):
        return torch.stack([piece.sum(0) for piece in rows.split(sizes)])

    dots = (g * a).sum(1) + (grad_out[tokens].double() * b_down[expert]).sum(1)
    got |= {"h": h, "grad_h": grad_h}
    want = {
        "h": up.forward(x[tokens], w_up, sizes) + b_up[expert],
        "out": by_token(s * (down.forward(a.to(dtype), w_down, sizes) + b_down[expert])),
        "grad_h": torch.autograd.grad(a, h64, s * g)[0],
        "weights": dots.new_zeros(ids.numel()).index_copy(0, slots, dots).view(ids.shape),
        "w_down": down.weight_gradient((s * a).to(dtype), grad_out[tokens], sizes),
        "b_down": by_expert(s * grad_out[tokens]),
        "x": by_token(up.input_gradient(grad_h, w_up, sizes)),
        "w_up": up.weight_gradient(x[tokens], grad_h, sizes),
        "b_up": by_expert(grad_h.double()),
    }
    for field in want:
        if activation == "swiglu" and field in ("out", "w_down"):  # Its last bits differ from float64's.
            assert relative_error(got[field], want[field]) < 2 * TOLERANCE[dtype], field
        else:
            assert_close(got[field], want[field], roundings=2, dtype=dtype, fp8=up.fp8)


@pytest.mark.parametrize(
    ("dtype", "d", "n", "weight_inputs"),
    [(BF16, 264, 72, False), (BF16, 64, 544, False), (BF16, 45, 131, True), (FP32, 136, 40, False)],
)
@pytest.mark.parametrize("name", RECIPES)
def test_gradients_that_share_a_pass_are_those_that_do_not(device, name, dtype, d, n, weight_inputs):
    layer = random_layer(device, dtype, tokens=300, d=d, n=n, experts=4)
    layer["ids"][layer["ids"] == 1] = -1
    options = {"recipe": name, "seed": 7, "weight_inputs": weight_inputs}
    h, grad_out = uneven(600, 2 * n, device=device).to(dtype), uneven(300, d, device=device).to(dtype)
    halves = [
        (_C.experts_down_backward, {"preactivation": h, "grad_out": grad_out}, ("preactivation", "w_down")),
        (_C.experts_up_backward, {"grad_preactivation": h}, ("x", "w_up")),
    ]
    for half, inputs, fields in halves:
        together, apart = (
            {f"grad_{field}": torch.zeros_like((layer | inputs)[field]) for field in fields} for _ in range(2)
        )
        half(layer, options, inputs, together)
        for field, grad in apart.items():
            half(layer, options, inputs, {field: grad})
            assert grad.any()
        assert_same_bits(together, apart)


@pytest.mark.parametrize("name", ["mxfp8", "mxfp8_hybrid"])
@pytest.mark.parametrize("weights", ["trained", "frozen", "fp8"])
@pytest.mark.parametrize(("d", "n"), [(264, 72), (45, 131), (200, 912)])
def test_tokens_are_rounded_as_their_slots_would_be(device, name, weights, d, n):
    """Narrow products gather the rounded tokens. Wide ones, and those with FP8 weights, get them in rows."""
    layer = random_layer(device, tokens=150, d=d, n=n, experts=4, k=3, bias=True)
    layer["ids"][layer["ids"] == 1] = -1
    del layer["b_down"]
    layer["ids"][5], layer["x"][5] = -1, torch.nan
    grad_out = uneven(150, d, device=device)
    options = {"recipe": name, "frozen": ["x"] if weights == "trained" else ["x", "w_up", "w_down"]}
    for field in ("w_up", "w_down") if weights == "fp8" else ():
        options[field] = quantize_weight(layer.pop(field), format="fp8", block=(128, 128))
    slots = {field: layer[field].reshape(-1, 1) for field in ("ids", "weights")}
    slots["x"] = layer["x"].repeat_interleave(3, dim=0)
    got = differentiate(experts, layer, grad_out, **options)
    want = differentiate(experts, layer | slots, grad_out.repeat_interleave(3, dim=0), **options)
    assert_close(got.pop("out"), want.pop("out").double().view(150, 3, d).sum(1), roundings=2)
    assert_same_bits(got, want | {"weights": want["weights"].view(150, 3)})


def test_mxfp8_takes_no_room_for_sorted_tokens_or_a_joined_pair():
    layer = random_layer("cpu", tokens=512, d=1024, n=32, experts=8, k=8, pair=True)
    layer["w_gate"], layer["w_up"] = layer["w_up"]
    plain, rounded = (
        _C.experts_down_backward.workspace_bytes(
            layer,
            recipe=recipe,
            preactivation=torch.empty(4096, 64, dtype=BF16),
            grad_out=layer["x"],
            grad_weights=torch.empty_like(layer["weights"]),
        )
        for recipe in ("none", "mxfp8")
    )
    assert rounded - plain < 1.1 * (layer["x"].nbytes + layer["w_down"].nbytes)
    layer |= {field: layer[field][:1] for field in ("x", "ids", "weights")}
    forward = _C.experts.workspace_bytes(layer, recipe="mxfp8", out=torch.empty_like(layer["x"]))
    assert forward < 1.2 * (layer["w_gate"].nbytes + layer["w_up"].nbytes)


@pytest.mark.parametrize("dtype", [BF16, torch.float16, FP32])
@pytest.mark.parametrize("name", RECIPES)
def test_experts_stay_near_the_unquantized_ones(device, name, dtype):
    layer = random_layer(device, dtype, tokens=100, d=72, n=40, experts=3, bias=True)
    options = {"activation": "swiglu_oai", "interleaved": True, "weight_inputs": True}
    got, plain = (
        differentiate(experts, layer, layer["x"], recipe=recipe, **options) for recipe in (name, None)
    )
    for field in ("out", "x", "weights", "w_up", "w_down"):
        assert 0.005 < relative_error(got[field], plain[field]) < (0.35 if name == "nvfp4" else 0.12), field


@pytest.mark.parametrize("out_in", [True, False])
@pytest.mark.parametrize("n", [64, 37, 256])
@pytest.mark.parametrize("name", RECIPES)
def test_gate_and_up_are_quantized_as_one_weight(device, name, n, out_in):
    layer = random_layer(device, tokens=90, d=72, n=n, experts=3, out_in=out_in)
    want = seeded(differentiate, experts, layer, layer["x"], recipe=name)
    got = seeded(
        differentiate, experts, layer | {"w_up": layer["w_up"].chunk(2, dim=2)}, layer["x"], recipe=name
    )
    halves = torch.cat([got.pop("w_gate"), got.pop("w_up")], dim=2)
    assert_close(halves, want.pop("w_up").double(), fp8=name.startswith("fp8"))
    assert_same_bits(got, want)


@pytest.mark.parametrize("name", ["mxfp8", "fp8_block"])
def test_batch_invariance(device, name):
    layer = random_layer(device, tokens=500, d=264, n=136, experts=3, bias=True)
    whole = differentiate(experts, layer, layer["x"], recipe=name, batch_invariant=True)["out"]
    for tokens in (slice(0, 1), slice(300, 337)):
        part = layer | {field: layer[field][tokens] for field in ("x", "ids", "weights")}
        assert torch.equal(experts(**part, recipe=name, batch_invariant=True), whole[tokens])


def test_bad_options_are_refused():
    layer = random_layer("cpu", tokens=4, d=16, n=16)
    for name in ("fp8", "nvfp4"):
        with pytest.raises(
            ValueError, match=f"batch_invariant needs a recipe whose scales do not span tokens, got {name}"
        ):
            experts(**layer, recipe=name, batch_invariant=True)
    x, w, _ = leaves([3], 16, 16, "cpu")
    for call in (
        lambda recipe: experts(**layer, recipe=recipe),
        lambda recipe: grouped_gemm(x, w, torch.tensor([3]), recipe=recipe),
        lambda recipe: GroupedLinear(1, 4, 4, recipe=recipe),
        lambda recipe: MoE(4, 4, 2, 1, recipe=recipe),
    ):
        with pytest.raises(ValueError, match=r"recipe must be None or one of 'mxfp8'.*got 'mxfp4'"):
            call("mxfp4")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(grouped_gemm(x, w, torch.tensor([3]), recipe="fp8").sum(), x, create_graph=True)


def test_nvfp4_follows_the_generator(device):
    layer = random_layer(device, tokens=40, d=32, n=32)
    first = seeded(differentiate, experts, layer, layer["x"], recipe="nvfp4")
    second = differentiate(experts, layer, layer["x"], recipe="nvfp4")
    assert torch.equal(first["out"], second["out"])
    assert not any(torch.equal(first[field], second[field]) for field in ("x", "w_up", "w_down"))

    def checkpointed(x, **arguments):  # It saves the generators of its positional tensors' devices.
        return checkpoint(experts, x, use_reentrant=False, **arguments)

    assert_same_bits(seeded(differentiate, checkpointed, layer, layer["x"], recipe="nvfp4"), first)


@pytest.mark.parametrize("name", RECIPES)
def test_modules(device, name):
    linear = GroupedLinear(2, 40, 24, recipe=name, device=device, dtype=BF16)
    x, sizes = uneven(30, 40, device=device), torch.tensor([11, 19], device=device)
    assert torch.equal(
        linear(x, sizes), grouped_gemm(x, linear.weight.mT, sizes, bias=linear.bias, recipe=name)
    )

    options = {"shared_size": 16, "device": device, "dtype": BF16}
    plain, layer = MoE(40, 24, 4, 2, **options), MoE(40, 24, 4, 2, recipe=name, use_main_grad=True, **options)
    layer.load_state_dict(plain.state_dict())
    assert layer.state_dict()._metadata[""]["version"] == 1
    weights = [field for field, _ in layer.named_parameters() if field != "router_weight"]
    for field in weights:
        getattr(layer, field).main_grad = torch.zeros_like(getattr(layer, field), dtype=FP32)
    assert relative_error(layer(x), plain(x)) > 0.01
    plain.recipe = name
    for module in (plain, layer):
        seeded(module, x).backward(x)
    for field in weights:
        assert_close(getattr(plain, field).grad, getattr(layer, field).main_grad.double())


@pytest.mark.parametrize("name", ["nvfp4", "fp8_block"])
def test_compiles_as_one_graph(device, name):
    def step(x, ids, weights, w_up, w_down):
        y = experts(x, ids, weights, w_up, w_down, recipe=name)
        return grouped_gemm(y, w_up, torch.full((8,), 3, device=x.device), recipe=name)

    torch._dynamo.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (24, 40):
        layer = random_layer(device, tokens=tokens, d=64, n=32)
        assert_same_bits(
            *(seeded(differentiate, function, layer, layer["x"]) for function in (compiled, step))
        )


def test_opcheck():
    x, w, grad = leaves([3, 5], 16, 16, "cpu")
    layer = random_layer("cpu", tokens=8, d=16, n=8)
    layer["x"].requires_grad_()

    def steps():
        for main_grad in (None, torch.zeros(w.shape)):
            grouped_gemm(x, w, torch.tensor([3, 5]), recipe="nvfp4", main_grad=main_grad).backward(grad)
        experts(**layer, recipe="nvfp4")

    assert len(opcheck_calls(steps)) == 4


@pytest.mark.parametrize("name", RECIPES)
def test_a_captured_step_follows_new_routing_and_draws_new_bits(gpu, name):
    layer = random_layer(gpu, tokens=700, d=256, n=128, experts=8, bias=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        differentiate(experts, layer, layer["x"], recipe=name)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = differentiate(experts, layer, layer["x"], recipe=name)
    for ids in (torch.tensor(-1), random_ids(700, 5, 2, gpu) - 1):
        layer["ids"].copy_(ids)
        seeded(graph.replay)
        assert_same_bits(captured, seeded(differentiate, experts, layer, layer["x"], recipe=name))
    before = captured["x"].clone()
    graph.replay()
    assert torch.equal(captured["x"], before) == (name != "nvfp4")
