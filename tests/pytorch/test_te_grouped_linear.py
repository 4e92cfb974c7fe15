import contextlib
import copy
from types import SimpleNamespace

import pytest
import torch

import turnout.te.pytorch as te
from tests.pytorch.checks import assert_close
from turnout.te.common import recipe as recipes
from turnout.torch import grouped_gemm

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes")

SPLITS, ROWS, K, N = [19, 0, 45], 70, 64, 48
RECIPES = [
    recipes.MXFP8BlockScaling(),
    recipes.NVFP4BlockScaling(),
    recipes.Float8CurrentScaling(),
    recipes.Float8BlockScaling(),
]
each_recipe = pytest.mark.parametrize("recipe", RECIPES, ids=lambda recipe: recipe.name)
each_form = pytest.mark.parametrize("single", [False, True], ids=["separate", "single"])


def make(device="cpu", single=False, **options):
    torch.manual_seed(1)
    options = {"params_dtype": torch.bfloat16, "single_grouped_weight": single} | options
    layer = te.GroupedLinear(len(SPLITS), K, N, device=device, single_grouped_bias=single, **options)
    for bias in of_kind(layer, "bias"):
        torch.nn.init.normal_(bias, std=0.1)
    return layer


def of_kind(layer, kind):
    return [parameter for name, parameter in layer.named_parameters() if name.startswith(kind)]


def joined(layer, kind, read=lambda parameter: parameter):
    values = [read(parameter).detach().clone() for parameter in of_kind(layer, kind)]
    return values[0] if hasattr(layer, kind) else torch.stack(values)


def step(function, device="cpu", seed=2):
    """The result and the input's gradient, for the same random numbers each time."""
    torch.manual_seed(seed)
    x, grad = (torch.randn(ROWS, width, device=device).bfloat16() for width in (K, N))
    y = function(x.requires_grad_())
    y.backward(grad)
    return y, x.grad


def all_results(layer, device="cpu", **options):
    y, grad_x = step(lambda x: layer(x, SPLITS, **options), device)
    return y, grad_x, *(joined(layer, kind, lambda parameter: parameter.grad) for kind in ("weight", "bias"))


def assert_same(got, want):
    for index, (ours, theirs) in enumerate(zip(got, want, strict=True)):
        assert torch.equal(ours, theirs), index


@each_form
def test_both_passes_match_the_loop(device, single):
    layer = make(device, single)
    w, bias = (joined(layer, kind).double().requires_grad_() for kind in ("weight", "bias"))

    def loop(x):
        *groups, rest = x.double().split([*SPLITS, ROWS - sum(SPLITS)])
        return torch.cat([*(rows @ w[g].T + bias[g] for g, rows in enumerate(groups)), 0 * rest[:, :N]])

    for got, want in zip(all_results(layer, device), (*step(loop, device), w.grad, bias.grad), strict=True):
        assert_close(got, want, roundings=2)


@each_recipe
@pytest.mark.parametrize("first", [None, True])
def test_autocast_selects_turnouts_recipe(device, recipe, first):
    layer, sizes = make(device), torch.tensor(SPLITS, device=device)
    w, bias = (joined(layer, kind).requires_grad_() for kind in ("weight", "bias"))
    want = step(lambda x: grouped_gemm(x, w.mT, sizes, bias=bias, recipe=recipe.name), device)
    with te.autocast(recipe=recipe):
        assert_same(all_results(layer, device, is_first_microbatch=first), (*want, w.grad, bias.grad))
        with te.autocast(enabled=False):
            assert not torch.equal(all_results(layer, device)[0], want[0])


def test_one_autocast_serves_many_times_and_takes_megatrons_group():
    layer, context = make(), te.fp8_autocast(fp8_recipe=RECIPES[2], fp8_group=object())
    x = torch.randn(ROWS, K).bfloat16()
    plain, quantized = layer(x, SPLITS), context(layer)(x, SPLITS)
    assert not torch.equal(plain, quantized)
    for _ in range(2):
        with context:
            with te.fp8_autocast(enabled=False, fp8_group=object()):
                with context:
                    assert torch.equal(layer(x, SPLITS), quantized)
                assert torch.equal(layer(x, SPLITS), plain)
            assert torch.equal(layer(x, SPLITS), quantized)
        assert torch.equal(layer(x, SPLITS), plain)


def test_a_deferred_reset_draws_nothing():
    layer = make()
    before = joined(layer, "weight")
    layer.reset_parameters(defer_init=True)
    assert torch.equal(joined(layer, "weight"), before)
    layer.reset_parameters(defer_init=False)
    assert not torch.equal(joined(layer, "weight"), before)


def test_later_microbatches_follow_a_change_of_the_weights():
    layer, x = make(bias=False), torch.randn(ROWS, K).bfloat16()
    with te.autocast(), torch.no_grad():
        first = layer(x, SPLITS, True)
        for weight in layer.parameters():
            weight *= 2
        assert torch.equal(layer(x, SPLITS, False), 2 * first)
        assert torch.equal(layer(x, SPLITS, True), 2 * first)


@pytest.mark.parametrize("change", ["reset", "load", "convert"])
def test_new_weights_replace_the_kept_ones(change):
    layer, x = make(bias=False), torch.randn(ROWS, K).bfloat16()
    with te.autocast(), torch.no_grad():
        old = layer(x, SPLITS, True)
        if change == "reset":
            layer.reset_parameters()
        elif change == "load":
            torch.nn.Sequential(layer).load_state_dict({"0.weight": -joined(layer, "weight")}, strict=False)
        else:
            layer.to(torch.float8_e5m2).bfloat16()
        new = layer(x, SPLITS, False)
        assert torch.equal(new, layer(x, SPLITS))
        assert not torch.equal(new, old)


@each_recipe
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("quantized", [False, True], ids=["kept", "quantized"])
def test_a_weight_that_is_not_finite_reaches_its_groups_results(device, recipe, value, quantized):
    with te.quantized_model_init(quantized, recipe):
        layer = make(device)
    values = torch.randn(N, K)
    values[3, 5] = value
    for weight in (layer.weight1, layer.weight2):
        weight.data.copy_(values)
    with te.autocast(recipe=recipe):
        results = step(lambda x: layer(x, SPLITS, True), device)
    for result in results:
        assert result.isfinite().all(1).tolist() == [True] * 19 + [False] * 45 + [True] * 6


each_write = pytest.mark.parametrize(
    "write",
    [lambda w, new: w.quantize_(new), lambda w, new: w.copy_(new), lambda w, new: w.data.copy_(new)],
    ids=["quantize_", "copy_", "data.copy_"],
)


@each_form
@each_write
def test_requantizing_between_the_passes_is_noticed(single, write):
    with te.quantized_model_init():
        layer = make(single=single)
    y = layer(torch.randn(ROWS, K).bfloat16().requires_grad_(), SPLITS)
    with torch.no_grad():
        write(of_kind(layer, "weight")[-1], torch.ones(N, K))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_second_derivative_is_refused():
    x = torch.randn(ROWS, K).bfloat16().requires_grad_()
    with pytest.raises(RuntimeError, match="GroupedLinear: there is no second derivative"):
        torch.autograd.grad(make()(x, SPLITS).sum(), x, create_graph=True)


def attach_main_grads(layer, arrangement):
    weights = of_kind(layer, "weight")
    whole = torch.ones(len(weights), *weights[0].shape, device=weights[0].device)
    for weight, buffer in zip(
        weights, whole.unbind()[:: -1 if arrangement == "reversed" else 1], strict=True
    ):
        weight.main_grad = buffer.bfloat16() if arrangement == "bfloat16" else buffer


@each_form
@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("arrangement", ["consecutive", "reversed", "bfloat16"])
def test_main_grad(device, single, arrangement, delayed):
    want = all_results(make(device, single), device)[2].double()
    layer = make(device, single, fuse_wgrad_accumulation=True, delay_wgrad_compute=delayed)
    attach_main_grads(layer, arrangement)
    for first, expected in ((None, 1 + want), (True, want), (False, 2 * want)):
        step(lambda x, first=first: layer(x, SPLITS, first), device)
        layer.backward_dw()
        got = joined(layer, "weight", lambda weight: weight.main_grad)
        assert_close(got, expected, roundings=3, dtype=torch.bfloat16)
    assert all(weight.grad is None for weight in of_kind(layer, "weight"))
    assert all(bias.grad is not None for bias in of_kind(layer, "bias"))


@each_form
def test_a_backward_pass_in_two_halves_adds_to_main_grad_once(device, single):
    whole, halved = (make(device, single, fuse_wgrad_accumulation=True) for _ in range(2))
    for layer in (whole, halved):
        for weight in of_kind(layer, "weight"):
            weight.main_grad = torch.zeros_like(weight, dtype=torch.float32)
    x = torch.randn(ROWS, K, device=device).bfloat16().requires_grad_()
    whole(x, SPLITS).sum().backward()
    loss = halved(x, SPLITS).sum()
    assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], x.grad)
    assert not joined(halved, "weight", lambda weight: weight.main_grad).any()
    loss.backward(inputs=list(halved.parameters()))
    assert_same(
        *(
            [joined(layer, "weight", lambda w: w.main_grad), joined(layer, "bias", lambda b: b.grad)]
            for layer in (halved, whole)
        )
    )


def test_megatrons_attributes():
    layer = make(fuse_wgrad_accumulation=True)
    attach_main_grads(layer, "consecutive")
    layer.weight1.overwrite_main_grad = True
    layer.weight2.grad_added_to_main_grad, layer.weight2.zero_out_wgrad = False, True
    step(lambda x: layer(x, SPLITS))
    assert not layer.weight1.main_grad.any()
    assert layer.weight2.grad_added_to_main_grad
    assert not layer.weight2.grad.any()
    assert_close(layer.weight2.main_grad, 1 + all_results(make())[2][2].double(), dtype=torch.bfloat16)


@each_form
def test_weight_gradients_wait_for_backward_dw_in_order(device, single):
    layer, calls = make(device, single, delay_wgrad_compute=True), []
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append(None))
    plain = make(device, single)
    for seed in (2, 3):
        step(lambda x: layer(x, SPLITS), device, seed)
    assert all(weight.grad is None for weight in of_kind(layer, "weight"))
    for seed in (2, 3):
        step(lambda x: plain(x, SPLITS), device, seed)
        layer.backward_dw()
        assert_same(*([w.grad for w in of_kind(each, "weight")] for each in (layer, plain)))
    layer.backward_dw()
    assert len(calls) == 2


def test_out_and_dgrad_out_are_the_results(device):
    out, dgrad_out = (torch.empty(ROWS, width, device=device, dtype=torch.bfloat16) for width in (N, K))
    got = all_results(make(device), device, out=out, dgrad_out=dgrad_out)
    assert_same(got, all_results(make(device), device))
    assert (got[0].data_ptr(), got[1].data_ptr()) == (out.data_ptr(), dgrad_out.data_ptr())


def test_device_sizes_leading_axes_return_bias_and_torch_autocast(device):
    layer, x = (
        make(device, params_dtype=torch.float32, return_bias=True),
        torch.randn(7, 10, K, device=device),
    )
    with torch.autocast(device.type, torch.bfloat16):
        y, biases = layer(x, torch.tensor(SPLITS, device=device))
    w = joined(layer, "weight").bfloat16()
    want = grouped_gemm(x.view(ROWS, K).bfloat16(), w.mT, torch.tensor(SPLITS, device=device))
    assert_same([y, torch.stack(biases)], [want.view(7, 10, N), joined(layer, "bias").bfloat16()])
    y.sum().backward()
    assert (layer.weight0.grad.dtype, layer.bias0.grad) == (torch.float32, None)


def test_a_cuda_graph_follows_new_sizes(gpu):
    layer, x = make(gpu), torch.randn(ROWS, K, device=gpu).bfloat16()
    sizes, graph = torch.tensor(SPLITS, device=gpu), torch.cuda.CUDAGraph()
    with torch.no_grad(), te.autocast():
        want = layer(x, SPLITS[::-1])
        with torch.cuda.graph(graph):
            y = layer(x, sizes)
    sizes.copy_(sizes.flip(0))
    graph.replay()
    assert torch.equal(y, want)


def test_weights_are_read_in_place_and_may_be_moved_apart():
    layer, saved = make(params_dtype=torch.float32).bfloat16(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        want = all_results(layer)
    assert [t.data_ptr() for t in saved if t.ndim == 3] == [layer.weight0.data_ptr()]
    layer.zero_grad()
    layer.weight1.data = layer.weight1.data.clone()
    assert_same(all_results(layer), want)
    compiled = torch.compile(lambda x: layer(x, SPLITS) + 0, backend="aot_eager")
    assert_same(step(compiled), want[:2])


def test_checkpoint_keys_in_both_forms():
    separate, single = make(), make(single=True)
    assert set(separate.state_dict()) == {
        "_extra_state",
        *(f"{k}{g}" for k in ("weight", "bias") for g in range(3)),
    }
    assert set(single.state_dict()) == {"_extra_state", "weight", "bias"}
    assert set(make(bias=False).state_dict()) == {"_extra_state", "weight0", "weight1", "weight2"}
    for source, target in ((separate, single), (single, separate)):
        source.reset_parameters()
        state = torch.nn.Sequential(source).state_dict()
        keys = list(state)
        torch.nn.Sequential(target).load_state_dict(state)
        assert list(state) == keys
        assert_same(all_results(target)[:2], all_results(source)[:2])
    with pytest.raises(RuntimeError, match=r'Missing key.*"weight0"'):
        separate.load_state_dict(single.state_dict() | {"weight": torch.zeros(2, N, K)})


def test_initialization_and_tensor_parallel_shapes():
    forks = []
    tracker = SimpleNamespace(fork=lambda name: forks.append(name) or contextlib.nullcontext())
    options = {
        "bias": False,
        "tp_size": 2,
        "get_rng_state_tracker": lambda: tracker,
        "rng_tracker_name": "experts",
    }
    column, row = (make(parallel_mode=mode, **options) for mode in ("column", "row"))
    assert (column.weight2.shape, row.weight2.shape) == ((N // 2, K), (N, K // 2))
    assert (column.weight0.partition_dim, row.weight0.partition_dim, forks) == (0, 1, ["experts"] * 6)
    assert float(joined(row, "weight").float().std()) == pytest.approx(0.023, rel=0.05)
    assert (joined(make(init_method=torch.nn.init.ones_), "weight") == 1).all()


@each_form
@each_recipe
def test_quantized_model_init_holds_the_recipes_weights(device, recipe, single):
    with te.quantized_model_init(recipe=recipe, preserve_high_precision_init_val=True):
        layer = make(device, single)
    plain = make(device, single)
    initial = joined(layer, "weight", lambda weight: weight.get_high_precision_init_val())
    assert torch.equal(initial, joined(plain, "weight").cpu())
    with te.autocast(recipe=recipe):
        assert_same(all_results(layer, device), all_results(plain, device))
        with torch.no_grad():
            for weight, master in zip(of_kind(layer, "weight"), of_kind(plain, "weight"), strict=True):
                weight.data.copy_(master.sub_(0.01 * master.grad))
        assert_same(all_results(copy.deepcopy(layer), device)[:2], all_results(plain, device)[:2])


def test_moving_quantized_weights_keeps_their_attributes():
    with te.quantized_model_init(preserve_high_precision_init_val=True):
        layer = make()
    weight = layer.weight1
    for place in ("cpu", "meta"):
        assert layer.to(place).weight1 is weight
        assert (weight.device.type, weight.row_data.device.type, weight.partition_dim) == (place, place, 0)
        assert weight.get_high_precision_init_val().shape == (N, K)


def test_quantized_weights_train_move_and_save(device):
    with te.quantized_model_init():
        layer = make().to(device)
    before, optimizer = joined(layer, "weight"), torch.optim.SGD(layer.parameters(), lr=0.01)
    y, _, grad, _ = all_results(layer, device)
    optimizer.step()
    want = before - 0.01 * grad
    assert 0 < (joined(layer, "weight") - want).norm() < 0.04 * want.norm() < (before - want).norm()
    with te.quantized_model_init():
        again = make(device)
    again.load_state_dict(layer.state_dict())
    assert type(layer.state_dict()["weight0"]) is torch.Tensor
    assert torch.equal(all_results(again, device)[0], all_results(layer, device)[0])
    assert not torch.equal(all_results(again, device)[0], y)
    with pytest.raises(NotImplementedError, match="has no views"):
        layer.weight0.data[0].zero_()
    with pytest.raises(NotImplementedError, match="data cannot be replaced"):
        layer.weight0.data = before[0]
    with pytest.raises(NotImplementedError, match="can change their device"):
        layer.float()
    with (
        te.autocast(recipe=RECIPES[1]),
        pytest.raises(ValueError, match="that of the weights, mxfp8, got nvfp4"),
    ):
        all_results(layer, device)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: make(ub_overlap_ag=True), NotImplementedError, "ub_overlap_ag=False, got True"),
        (lambda: make(tp_size=2), NotImplementedError, "bias=False"),
        (lambda: make(parallel_mode="diagonal"), NotImplementedError, "parallel_mode"),
        (lambda: make(tp_size=5, bias=False, parallel_mode="row"), ValueError, "in_features .* 5 ranks"),
        (lambda: make()(torch.zeros(4, K), [1, 2]), ValueError, "m_splits must have 3 counts"),
        (lambda: make()(torch.zeros(4, K), SPLITS), ValueError, "m_splits must count rows"),
        (lambda: make()(torch.zeros(ROWS, N), SPLITS), ValueError, r"inp must have shape \[\.\.\., 64\]"),
        (lambda: make()(torch.zeros(ROWS, K), SPLITS), TypeError, "bfloat16"),
        (lambda: all_results(make(), out=torch.zeros(ROWS, N)), ValueError, "out must be torch.bfloat16"),
        (lambda: all_results(make(fuse_wgrad_accumulation=True)), ValueError, "main_grad to be a tensor"),
        (lambda: te.autocast(calibrating=True), NotImplementedError, "calibrating"),
        (lambda: te.autocast(recipe="mxfp8"), TypeError, "recipe must be one of turnout.te.common.recipe"),
        (
            lambda: recipes.MXFP8BlockScaling(fp8_format=recipes.Format.E5M2),
            NotImplementedError,
            "fp8_format",
        ),
        (lambda: recipes.NVFP4BlockScaling(nvfp4_4over6="all"), NotImplementedError, "nvfp4_4over6"),
        (recipes.DelayedScaling, NotImplementedError, "DelayedScaling"),
    ],
)
def test_what_is_unsupported_or_wrong_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("origin", ["built", "converted", "loaded"])
def test_a_state_dict_outlives_share_memory(origin):
    layer = make().float() if origin == "converted" else make()
    if origin == "loaded":
        layer.load_state_dict(make(single=True).state_dict(), assign=True)
    want, state = copy.deepcopy(layer.state_dict()), layer.state_dict()
    assert state["weight1"].data_ptr() == layer.weight1.data_ptr()
    layer.share_memory()
    # These would take the place of freed memory.
    fillers = [torch.full((3, N, width), 7.0).to(layer.weight0.dtype) for width in (K, 1) * 50]
    assert all(torch.equal(state[key], want[key]) for key in want)
    assert state["weight0"].data_ptr() not in [filler.data_ptr() for filler in fillers]
    assert layer.weight1.is_shared()
    assert layer.state_dict()["weight1"].data_ptr() == layer.weight1.data_ptr()
