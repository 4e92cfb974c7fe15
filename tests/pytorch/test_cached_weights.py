"""`cached_weights()`: one copy of a weight for many calls, the same results, and nothing stale."""

import contextlib
import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import turnout.te.pytorch as te
from turnout import _C
from turnout.te.common.recipe import Float8BlockScaling
from turnout.torch import MoE, _weight_cache, cached_weights, experts, grouped_gemm

from .checks import assert_same_bits
from .experts_reference import differentiate, random_layer
from .quantized_reference import RECIPES, quantize_weight, recorded_weights

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes x")

BF16 = torch.bfloat16


@pytest.fixture
def made():
    with recorded_weights() as codes:
        yield codes


@pytest.fixture
def sampled(monkeypatch):
    """The CPU sees no more of a weight than a GPU does, so the host has to notice a sparse write."""
    monkeypatch.setattr(_weight_cache, "_checksum", _weight_cache._sample)


def module(device="cpu", dtype=BF16, **options):
    layer = MoE(64, 32, 4, 2, device=device, dtype=dtype, **{"recipe": "fp8_block"} | options)
    return layer, torch.randn(40, 64, device=device, dtype=dtype, requires_grad=True)


def results(layer, x, run=None):
    torch.manual_seed(1)
    y = (run or layer)(x)
    named = {"x": x, **dict(layer.named_parameters())}
    return {"y": y} | dict(
        zip(named, torch.autograd.grad(y, list(named.values()), x.to(y.dtype)), strict=True)
    )


@pytest.mark.parametrize(("n", "pair"), [(128, False), (48, True), (37, False)])
@pytest.mark.parametrize("recipe", RECIPES)
def test_microbatches_share_one_copy_and_get_the_same_bits(device, made, recipe, n, pair):
    layer = random_layer(device, tokens=50, d=144, n=n, experts=3, bias=True, pair=pair, out_in=not pair)
    layer = {name: value.requires_grad_() if name == "w_down" else value for name, value in layer.items()}
    sizes = torch.tensor([20, 0, 30], device=device)

    def both(x, w_down, **rest):
        torch.manual_seed(1)
        y = experts(x, w_down=w_down, **rest, recipe=recipe)
        return torch.cat([y, grouped_gemm(y, w_down.mT, sizes, recipe=recipe)], dim=1)

    grad = torch.randn(50, 144 + n, device=device)
    want = differentiate(both, layer, grad)
    with cached_weights():
        assert_same_bits(differentiate(both, layer, grad), want)
        made.clear()
        for _ in range(3):
            y = both(**layer)
            assert_same_bits(
                {"out": y, "w_down": torch.autograd.grad(y, layer["w_down"], grad.to(BF16))[0]}, want
            )
        assert len(made) == (0 if n % 16 else 3)
    assert not any(codes() is not None for codes in made)


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_autocast_converts_a_weight_once(device, recipe):
    layer, x = module(device, torch.float32, recipe=recipe)

    def converted():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
            layer(x)
        return [tensor for tensor in saved if tensor.ndim == 3]

    with torch.autocast(device.type, BF16):
        want = results(layer, x)
        with cached_weights():
            with torch.inference_mode():
                layer(x.detach())
            first, second = converted(), converted()
            assert_same_bits(results(layer, x), want)
    assert [w.dtype for w in first] == [BF16] * 2
    assert [w.data_ptr() for w in first] == [w.data_ptr() for w in second]


def step(layer, **options):
    for parameter in layer.parameters():
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(layer.parameters(), lr=0.1, **options).step()


CHANGES = {
    "a few elements": lambda layer: layer.up_weight.detach()[:, 7, 3].fill_(5),
    "optimizer": step,
    "fused optimizer": lambda layer: step(layer, fused=True),
    "load": lambda layer: layer.load_state_dict({n: t.flip(-1) for n, t in layer.state_dict().items()}),
    "new data": lambda layer: setattr(layer.down_weight, "data", layer.down_weight.data.flip(0)),
    "through data": lambda layer: layer.up_weight.data[:, 7, 3].fill_(5),
    "recipe": lambda layer: setattr(layer, "recipe", "nvfp4"),
}


@pytest.mark.parametrize("dtype", [BF16, torch.float32])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.usefixtures("sampled")
def test_a_changed_weight_is_never_served_stale(cpu_or_gpu, change, dtype):
    layer, x = module(cpu_or_gpu, dtype)
    with torch.autocast(cpu_or_gpu.type, BF16):
        with cached_weights():
            before = results(layer, x)
            CHANGES[change](layer)
            torch.clear_autocast_cache()
            after = results(layer, x)
        assert not torch.equal(before["y"], after["y"])
        assert_same_bits(after, results(layer, x))


@pytest.mark.parametrize("way", ["held", "freed", "unversioned"])
@pytest.mark.usefixtures("sampled")
def test_an_alias_from_data_is_followed(made, way):
    layer, x = module()
    with torch.no_grad():
        with cached_weights():
            layer(x)
        alias = layer.up_weight.data[:, 7]
        with cached_weights():
            before = layer(x)
            made.clear()
            if way == "unversioned":
                layer.up_weight.data.view(torch.int16).numpy()[:, 7, 3] = 0x40A0
            else:
                alias[:, 3] = 5
            if way == "freed":
                del alias
            after, _ = layer(x), layer(x)
            assert len(made) == 1
        assert not torch.equal(after, before)
        assert torch.equal(after, layer(x))


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "derive", [torch.detach, lambda t: t.view(torch.int16), lambda t: torch.nn.Parameter(t, False)]
)
@pytest.mark.usefixtures("sampled")
def test_a_tensor_that_outlives_its_alias_is_followed(derive, inference):
    layer, x = module()
    with torch.no_grad():
        with cached_weights():
            layer(x)
            with torch.inference_mode(inference):
                alias = layer.up_weight.data
            derived = derive(alias)
            del alias
            before = layer(x)
            derived[:, 7, 3] = 5
            after = layer(x)
        assert not torch.equal(after, before)
        assert torch.equal(after, layer(x))


def test_another_base_keeps_its_own_data():
    assigned = []

    class Wrapped(torch.Tensor):
        data = property(lambda self: "its own", lambda self, value: assigned.append(value))

    class Both(torch.nn.Parameter, Wrapped):
        pass

    layer, x = module()
    with cached_weights():
        layer(x)
    both = Both(torch.ones(1))
    both.data = 3
    assert (both.data, assigned) == ("its own", [3])


@pytest.mark.usefixtures("sampled")
def test_samples_notice_a_step_that_pytorch_does_not_record():
    layer, x = module()
    bits = layer.down_weight.detach().view(torch.int16).numpy()
    with torch.no_grad():
        with cached_weights():
            before = layer(x)
            bits[2] += 128
            after = layer(x)
        assert not torch.equal(after, before)
        assert torch.equal(after, layer(x))


@pytest.mark.parametrize("place", [(0, 0, 0), (1, 7, 3), (2, 31, 47)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [BF16, torch.float32])
def test_the_cpu_notices_any_element_written_through_a_flat_buffer(
    made, monkeypatch, dtype, transposed, place
):
    monkeypatch.setattr(_weight_cache, "_PART_BYTES", 5000)
    flat, w = torch.randn(5, 32, 64, dtype=dtype), torch.nn.Parameter(torch.empty(0, dtype=dtype))
    w.data = part = flat[1:4, :, 16:]
    x, sizes = torch.randn(6, 48 if transposed else 32, dtype=dtype), torch.tensor([2, 2, 2])

    def product():
        return grouped_gemm(x, w.mT if transposed else w, sizes, recipe="fp8_block")

    with torch.no_grad(), torch.autocast("cpu", BF16):
        with cached_weights():
            before = product()
            flat[0], flat[4] = 1, 2
            assert torch.equal(product(), before)
            assert len(made) == 1
            part[place] = 50
            after = product()
        torch.clear_autocast_cache()
        assert not torch.equal(after, before)
        assert torch.equal(after, product())


def test_data_stays_what_it_was():
    layer, x = module()
    with cached_weights():
        y = layer(x).sum() + (x * layer.up_weight.data[0, 0]).sum()
        layer.up_weight.data.mul_(2)
        y.backward()  # Autograd would refuse if either version had changed.
    want = 2 * layer.up_weight.detach()
    doubled = torch.compile(lambda: layer.up_weight.data.mul_(2), fullgraph=True, backend="eager")()
    assert torch.equal(doubled, want)
    assert doubled.data_ptr() == layer.up_weight.data_ptr()
    assert torch.nn.Parameter(torch.eye(2).to_sparse()).data.is_sparse


def test_a_copy_goes_with_its_weight_and_blocks_nest(made):
    layer, x = module()
    with cached_weights(), torch.no_grad():
        with cached_weights():
            layer(x)
        layer(x)
        assert [codes() is not None for codes in made] == [True] * 2
        layer.float()
        assert [codes() is not None for codes in made] == [False] * 2


PRODUCTS = {
    "experts": lambda layer, x: layer(x),
    "grouped_gemm": lambda layer, x: grouped_gemm(
        x, layer.up_weight.mT, torch.full((4,), 10, device=x.device), recipe=layer.recipe
    ),
}


@pytest.mark.parametrize("product", PRODUCTS)
@pytest.mark.parametrize("recipe", ["fp8_block", "mxfp8"])
def test_a_backward_pass_reads_the_copies_but_does_not_hold_them(made, recipe, product):
    layer, x = module(recipe=recipe)
    y = PRODUCTS[product](layer, x).sum()
    (want,) = torch.autograd.grad(y, x)
    with cached_weights():
        y = PRODUCTS[product](layer, x).sum()
        for entry in _weight_cache.open_cache()._entries.values():
            entry.copy._buffers["col_data"].zero_()
        del entry
        assert not torch.autograd.grad(y, x, retain_graph=True)[0].any()
    assert not any(codes() is not None for codes in made)
    assert torch.equal(torch.autograd.grad(y, x)[0], want)


def test_a_weight_of_another_type_is_refused_as_it_is_outside():
    x, w = torch.randn(4, 32, dtype=BF16), torch.randn(1, 32, 48)
    with cached_weights(), pytest.raises(TypeError, match="w must have the type of x"):
        grouped_gemm(x, w, torch.tensor([4]), recipe="fp8_block")


def test_parameters_can_be_swapped_beside_their_copies(monkeypatch):
    monkeypatch.setattr(torch.__future__, "get_swap_module_params_on_conversion", lambda: True)
    layer, x = module()
    with torch.no_grad():
        with cached_weights():
            layer(x)
            CHANGES["load"](layer)
            after = layer(x)
        assert torch.equal(after, layer(x))


@pytest.mark.usefixtures("sampled")
def test_a_new_alias_is_not_taken_for_an_old_one():
    """Each `.data` has a version of its own, which stays 0."""
    x, w, sizes = torch.randn(4, 64).to(BF16), torch.randn(1, 64, 64).to(BF16), torch.tensor([4])
    with cached_weights():
        before = grouped_gemm(x, w.data, sizes, recipe="fp8_block")
        w[0, 7, 3] = 9
        assert not torch.equal(grouped_gemm(x, w.data, sizes, recipe="fp8_block"), before)


def test_blocks_may_end_in_any_order(made):
    (layer, x), first, second = module(), cached_weights(), cached_weights()
    with torch.no_grad(), contextlib.ExitStack() as other_thread:
        with first:
            other_thread.enter_context(second)
            layer(x)
        layer(x)
    assert [codes() for codes in made] == [None] * 2


@pytest.mark.parametrize("change", ["fused optimizer", "through data"])
@pytest.mark.usefixtures("sampled")
def test_a_later_microbatch_follows_what_changes_no_version(cpu_or_gpu, change):
    layer = te.GroupedLinear(3, 32, 48, bias=False, params_dtype=BF16, device=cpu_or_gpu)
    x, sizes = torch.randn(20, 32, device=cpu_or_gpu, dtype=BF16), [5, 6, 9]
    with te.autocast(recipe=Float8BlockScaling()), torch.no_grad():
        first = layer(x, sizes, is_first_microbatch=True)
        if change == "through data":
            layer.weight1.data[7, 4] = 5
        else:
            step(layer, fused=True)
            assert not layer._cached._entries
        changed = layer(x, sizes, is_first_microbatch=False)
        assert not torch.equal(changed, first)
        assert torch.equal(changed, layer(x, sizes))


@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_checkpointing_may_cross_the_edge_of_the_block(device, inside):
    layer, x = module(device)
    want = results(layer, x)
    with cached_weights() if inside == "forward" else contextlib.nullcontext():
        y = checkpoint(layer, x, use_reentrant=False)
    with cached_weights() if inside == "backward" else contextlib.nullcontext():
        for _ in range(2):
            assert torch.equal(torch.autograd.grad(y, x, x, retain_graph=True)[0], want["x"])


def test_a_compiled_call_follows_its_weights():
    layer, x = module()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with cached_weights():
        for _ in range(2):
            assert_same_bits(results(layer, x, compiled), results(layer, x))
            step(layer)


def test_a_captured_call_follows_its_weights(gpu):
    layer, x = module(gpu)
    with cached_weights(), torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = layer(x)
        layer.up_weight.mul_(2)
        graph.replay()
        assert torch.equal(y, layer(x))


def test_it_serves_a_transformers_model(made):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("turnout.hf")
    sizes = {"hidden_size": 32, "moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe", vocab_size=16, num_hidden_layers=1, head_dim=8, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=BF16, experts_implementation="turnout_fp8_block"
    )
    tokens = torch.randint(16, (2, 8))
    want = model(tokens).logits
    with cached_weights():
        for _ in range(2):
            (logits := model(tokens).logits).sum().backward()
            assert torch.equal(logits, want)
    assert len(made) == 2


def test_is_first_microbatch_is_the_same_cache(device, made):
    layer = te.GroupedLinear(3, 32, 48, params_dtype=BF16, device=device)
    x, sizes = torch.randn(20, 32, device=device, dtype=BF16), [5, 0, 15]
    with te.autocast(recipe=Float8BlockScaling()), torch.no_grad():
        first = layer(x, sizes, is_first_microbatch=True)
        assert torch.equal(layer(x, sizes, is_first_microbatch=False), first)
        assert len(made) == 1
        assert torch.equal(copy.deepcopy(layer)(x, sizes, is_first_microbatch=False), first)
        layer.weight2.mul_(2)
        changed = layer(x, sizes, is_first_microbatch=False)
        assert not torch.equal(changed, first)
        assert torch.equal(changed, layer(x, sizes))
        made.clear()
        with cached_weights():
            assert all(torch.equal(layer(x, sizes), changed) for _ in range(2))
        assert len(made) == 1


@pytest.mark.parametrize(
    ("options", "rows", "message"),
    [
        ({"block": (128, 128)}, 32, "quantized_w_up must have both copies in the recipe's format"),
        ({"columnwise": True}, 32, "quantized_w_up must have both copies in the recipe's format"),
        ({"block": (128, 128), "columnwise": True}, 16, r"quantized_w_up must have shape \[8, 16, 32\]"),
    ],
)
def test_c_refuses_a_copy_that_is_not_the_recipes(options, rows, message):
    layer = random_layer("cpu", tokens=4, d=16, n=16)
    ready = quantize_weight(layer["w_up"][..., :rows], format="fp8", **options)
    fields = ready._layout.descriptor("quantized_w_up", ready._buffers) | {"quantized_w_up_transposed": True}
    with pytest.raises(ValueError, match=message):
        _C.experts(layer, fields, recipe="fp8_block", out=torch.empty_like(layer["x"]))
