import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.pytorch import router_reference as reference
from tests.pytorch.checks import FLOAT_TYPES, assert_close
from tests.pytorch.router_reference import SCORES
from turnout.torch import route

WEIGHTING = ("score", "normalize", "scale")
CHOOSING = ("score", "bias", "num_groups", "group_topk", "group_score_top")
DEEPSEEK = {"score": "sigmoid", "normalize": True, "num_groups": 8, "group_topk": 4, "scale": 2.5}


def only(options, names):
    return {name: value for name, value in options.items() if name in names}


def check(logits, k, **options):
    """Ids, counts, weights and the gradient, against the reference."""
    logits = logits.detach().requires_grad_()
    ids, weights, counts = route(logits, k, **options)
    want = options.get("ids")
    want = reference.choose(logits, k, **only(options, CHOOSING)) if want is None else want.cpu()
    real = options.get("mask", torch.ones(logits.shape[:-1], dtype=torch.bool)).cpu()[..., None]
    want = want.where(real & (want >= 0) & (want < logits.shape[-1]), -1)
    torch.testing.assert_close(ids.cpu(), want.int())
    assert (ids.dtype, weights.dtype, counts.dtype) == (torch.int32, torch.float32, torch.int32)
    assert torch.equal(counts.cpu(), reference.count(want, logits.shape[-1]))

    upstream = torch.randn_like(weights)
    want_weights, want_gradient = reference.with_gradient(
        lambda x: reference.weigh(x.where(real, 0), want, **only(options, WEIGHTING)), logits, upstream
    )
    assert_close(weights, want_weights)
    (gradient,) = torch.autograd.grad(weights, logits, upstream)
    if want_gradient.abs().sum() > 1e-12:
        assert_close(gradient, want_gradient, roundings=2)
    else:  # One normalized weight is a constant.
        assert (gradient.abs() < 1e-6).all()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("score", SCORES)
def test_scores(device, score, normalize, dtype):
    logits = torch.randn(77, 60).to(device, dtype)
    check(logits, 4, score=score, normalize=normalize, scale=1.5)
    check(logits, 4, score=score, normalize=normalize, bias=torch.randn(60).to(device) / 50)


@pytest.mark.parametrize(
    ("experts", "k"),
    [
        *[(1, 1), (3, 3), (8, 2), (8, 8), (33, 1), (64, 8), (65, 7), (128, 8), (160, 6), (255, 8), (256, 8)],
        *[(32, 32), (64, 9), (256, 17), (384, 8), (512, 10), (512, 32), (1000, 16), (1024, 32)],
        *[(40, 33), (1025, 3), (2304, 32), (4096, 8)],
    ],
)
def test_shapes(device, experts, k):
    for tokens, dtype in [(4, torch.float32), (31, torch.float16), (133, torch.bfloat16)]:
        check(torch.randn(tokens, experts).to(device, dtype), k)
    check(torch.randn(45, experts).to(device), k, score="softmax")


@pytest.mark.parametrize("tokens", [0, 1, 77])
def test_call_without_gradient_or_deterministic_mode(device, tokens):
    logits = torch.randn(tokens, 60).to(device)
    want = route(logits.clone().requires_grad_(), 4)
    torch._C._set_deterministic_algorithms(False)
    torch.testing.assert_close(route(logits, 4), want, rtol=0, atol=0, check_stride=True)


def test_every_expert_of_the_most(device):
    logits = torch.randn(1, 4096).to(device)
    assert torch.equal(route(logits, 4096).ids.cpu(), reference.choose(logits, 4096).int())


@pytest.mark.parametrize(
    ("experts", "k", "num_groups", "group_topk", "group_score_top"),
    [
        *[(256, 8, 8, 4, None), (160, 6, 8, 3, 1), (64, 8, 8, 1, 2), (96, 8, 3, 2, 2), (128, 4, 32, 2, None)],
        *[
            (512, 12, 16, 5, 2),
            (1024, 8, 4, 3, 1),
            (64, 6, 4, 2, None),
            (30, 4, 10, 2, 2),
            (256, 8, 64, 8, 1),
        ],
        (64, 4, 4, 4, None),
    ],
)
@pytest.mark.parametrize("score", SCORES)
def test_groups(device, score, experts, k, num_groups, group_topk, group_score_top):
    options = {"num_groups": num_groups, "group_topk": group_topk, "group_score_top": group_score_top}
    logits = torch.randn(41, experts).to(device)
    check(logits, k, score=score, **options)
    check(logits, k, score=score, bias=(torch.randn(experts) / 10 - 1).to(device), **options)


@pytest.mark.parametrize(
    ("tokens", "experts", "k"), [(9001, 64, 8), (20011, 256, 8), (9001, 512, 10), (9001, 40, 33)]
)
def test_many_tokens(gpu, tokens, experts, k):
    logits = torch.randn(tokens, experts).to(gpu)
    check(logits, k, mask=torch.rand(tokens).to(gpu) < 0.9)
    check(logits.bfloat16(), k, score="sigmoid")


@pytest.mark.parametrize(("experts", "k"), [(64, 6), (96, 8), (256, 8), (384, 8), (512, 12)])
@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_routers_of_the_deepseek_kind(device, experts, k, dtype):
    tokens = 300
    logits, bias = torch.randn(tokens, experts).to(device, dtype), torch.randn(experts).to(device) / 10
    options = DEEPSEEK | {"bias": bias, "group_score_top": 2}
    # Keys are float32, so a token whose best keys differ by a few of its last bits has no one right order.
    keys = logits.cpu().double().sigmoid() + bias.cpu()
    gaps = -keys.gather(-1, reference.choose(logits, k + 1, **only(options, CHOOSING))).diff()
    decided = gaps.amin(-1) > 4 * torch.finfo(torch.float32).eps
    assert (~decided).sum() <= 2
    check(logits, k, mask=(decided & (torch.rand(tokens) < 0.9)).to(device), **options)
    check(logits[:3], k, bias=bias, score="sigmoid", normalize=True)


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("k", [4, 40])
def test_mask_hides_what_padding_holds(device, score, k):
    mask = torch.rand(3, 20) < 0.6
    logits = torch.randn(3, 20, 48).where(mask[..., None], math.nan).to(device)
    check(logits, k, score=score, mask=mask.to(device))
    check(logits, k, score=score, mask=torch.zeros_like(mask, device=device))


@pytest.mark.parametrize("score", SCORES)
@pytest.mark.parametrize("normalize", [False, True])
def test_given_ids_may_repeat_and_be_dropped(device, score, normalize):
    logits = torch.randn(70, 12).to(device)
    ids = torch.randint(-2, 14, (70, 9)).to(device)
    ids[3] = -1
    ids[4, 0] = 2**32
    check(logits, 5, ids=ids[:, :5], score=score, normalize=normalize, scale=2.0)
    check(logits, 9, ids=ids.int(), score=score, normalize=normalize, mask=torch.rand(70).to(device) < 0.8)


def test_strides_and_leading_axes(device):
    base = torch.randn(50, 130).to(device)
    for logits in [base[:, :64], base[:, 1:65], base[::2, ::2], base.mT, base[0], base[:1].expand(9, -1)]:
        check(logits, 4, score="sigmoid", bias=torch.randn(logits.shape[-1], 2).to(device)[:, 0])
    check(base.bfloat16()[:, 2:66].unflatten(0, (5, 10)), 4)


def test_no_tokens(device):
    for shape in [(0, 8), (2, 0, 8)]:
        logits = torch.empty(shape, device=device, requires_grad=True)
        ids, weights, counts = route(logits, 2)
        assert ids.shape == weights.shape == (*shape[:-1], 2)
        assert counts.tolist() == [0] * 8
        assert torch.autograd.grad(weights.sum(), logits)[0].shape == shape


def test_scale_of_zero(device):
    assert not route(torch.randn(3, 8).to(device), 2, scale=0.0).weights.any()


@pytest.mark.parametrize(("experts", "k"), [(8, 4), (64, 8), (250, 8), (512, 10), (1024, 32), (1100, 5)])
def test_ties_and_special_values_rank_exactly(device, experts, k):
    values = torch.tensor(
        [math.nan, -math.nan, -math.inf, -1.0, -1e-45, -0.0, 0.0, 1e-45, 1.0, 1 + 2**-23, math.inf]
    )
    draws = [torch.randint(high, (12, experts)) for high in range(1, len(values) + 1)]
    rare = [torch.randint(len(values), (24, experts)) * (torch.rand(24, experts) < 2 * k / experts)]
    logits = values[torch.cat(draws + rare)]
    assert torch.equal(route(logits.to(device), k).ids.cpu(), reference.best(logits, k).int())


@pytest.mark.parametrize("score", SCORES)
def test_equal_logits_go_to_the_first_experts_on_recomputation_too(device, score):
    chosen = []

    def weights(logits):
        chosen.append(route(logits, 4, score=score))
        return chosen[-1].weights.square()

    logits = torch.ones(4, 64, device=device, requires_grad=True)
    checkpoint(weights, logits, use_reentrant=False, early_stop=False).sum().backward()
    assert [routing.ids.tolist() for routing in chosen] == [[[0, 1, 2, 3]] * 4] * 2


def test_rows_of_nan_and_infinity_leave_others_alone(device):
    logits = torch.tensor([[math.nan] * 8, [math.inf] * 8, [3.0, 1, 4, 0, 5, 9, 2, 6]], device=device)
    for score in SCORES:
        for options in [{}, {"num_groups": 2, "group_topk": 1, "group_score_top": 2}]:
            ids, weights, _ = route(logits, 4, score=score, **options)
            assert ids[:2].tolist() == [[0, 1, 2, 3]] * 2
            assert torch.equal(weights[2:], route(logits[2:], 4, score=score, **options).weights)


def test_an_excluded_group_never_wins(device):
    bias = torch.tensor([-1, -1.1, -1.2, -1.3, -2, -2, -2, -2], device=device)
    options = {"score": "sigmoid", "num_groups": 2, "group_topk": 1, "normalize": True}
    ids, weights, _ = route(torch.zeros(1, 8, device=device), 2, bias=bias, **options)
    assert (ids.tolist(), weights.tolist()) == ([[0, 1]], [[0.5, 0.5]])
    logits = torch.tensor([[1.0, 1, 1, 1, 2, 2, math.nan, -math.inf]], device=device)
    assert route(logits, 4, num_groups=2, group_topk=1, group_score_top=2).ids.tolist() == [[4, 5, 7, 6]]


def test_equal_groups_of_equal_keys(device):
    logits = torch.zeros(5, 256, device=device)
    logits[:, [100, 101, 200, 201]] = 1
    assert route(logits, 8, **DEEPSEEK).ids.tolist() == [[100, 101, 200, 201, 0, 1, 2, 3]] * 5


@pytest.mark.parametrize("score", ["sigmoid", "sqrtsoftplus"])
def test_scores_that_vanish(device, score):
    logits = torch.full((1, 8), -200.0, device=device, requires_grad=True)
    weights = route(logits, 2, score=score, normalize=True).weights
    assert weights.tolist() == [[0.0, 0.0]]
    assert torch.autograd.grad(weights.sum(), logits)[0].isfinite().all()


def test_bias_is_added_in_float32(device):
    bias = torch.nn.Parameter(7 + 0.001 * torch.arange(8.0, device=device))
    logits = torch.zeros(1, 8, dtype=torch.bfloat16, device=device)
    ids, weights, _ = route(logits, 2, score="sigmoid", bias=bias)
    assert ids.tolist() == [[7, 6]]
    assert not weights.requires_grad


def test_saturated_sigmoids_do_not_tie(device):
    assert route(torch.tensor([[20.0, 40, 30]], device=device), 1, score="sigmoid").ids.item() == 1


def test_same_bits_every_time(device):
    logits = torch.randn(512, 256).to(device, torch.bfloat16)
    first = route(logits, 8, **DEEPSEEK)
    for _ in range(3 if device.type == "cpu" else 100):
        assert all(map(torch.equal, first, route(logits, 8, **DEEPSEEK)))


@pytest.mark.parametrize("k", [8, 33])
def test_graph_replays_with_new_logits(gpu, k):
    logits = torch.randn(5000, 64, device=gpu)
    route(logits, k)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        ids, _, counts = route(logits, k)
    for _ in range(5):
        logits.normal_()
        graph.replay()
        assert torch.equal(ids.cpu(), reference.choose(logits, k).int())
        assert torch.equal(counts.cpu(), reference.count(ids.cpu(), 64))


def test_stored_cases(device, vectors):
    for case, tensors in reference.stored_cases(vectors, "topk", device):
        post = case["score_function"] == "softmax" and not case["use_pre_softmax"]
        logits = tensors["logits"].requires_grad_()
        groups = only(case, ("num_groups", "group_topk", "group_score_top")) if case["group_topk"] else {}
        ids, weights, _ = route(
            logits,
            case["topk"],
            score="softmax_topk" if post else case["score_function"],
            normalize=case["normalize"],
            bias=tensors.get("expert_bias"),
            scale=case["scaling_factor"] or 1.0,
            **groups,
        )
        assert torch.equal(ids, tensors["topk_indices"])
        probs = torch.zeros_like(logits).scatter(1, ids.long(), weights.to(logits.dtype))
        reference.assert_matches_stored(probs, tensors["probs"])
        probs.backward(tensors["grad_probs"])
        reference.assert_matches_stored(logits.grad, tensors["grad_logits"])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"k": 13}, ValueError, r"k must be between 1 and the number of experts \(12\), got 13"),
        ({"k": 0}, ValueError, "k must be between 1 .* got 0"),
        ({"k": -1}, ValueError, "k must be between 1 .* got -1"),
        ({"score": "tanh"}, ValueError, "score must be one of .* got 'tanh'"),
        ({"num_groups": 5, "group_topk": 1}, ValueError, r"num_groups must divide .* \(12\), got 5"),
        ({"num_groups": 6, "group_topk": 1}, ValueError, "k must be at most the 2 experts .* got 4"),
        ({"num_groups": 2, "group_topk": 3}, ValueError, "group_topk must be between 1 and .* got 3"),
        ({"num_groups": 2}, ValueError, "group_topk must be between"),
        ({"group_topk": 2}, ValueError, "group_topk needs num_groups"),
        ({"group_score_top": 2}, ValueError, "group_score_top needs num_groups"),
        ({"num_groups": 2, "group_topk": 1, "group_score_top": 7}, ValueError, "group_score_top .* got 7"),
        ({"bias": torch.zeros(11)}, ValueError, r"bias must have shape \[12\], got \[11\]"),
        ({"mask": torch.ones(4, dtype=torch.bool)}, ValueError, r"mask must have shape \[3\], got \[4\]"),
        ({"mask": torch.ones(3)}, TypeError, "mask must be bool or uint8, got float32"),
        ({"ids": torch.zeros(3, 2, dtype=torch.int32)}, ValueError, r"ids must have shape \[3, 4\]"),
        ({"ids": torch.zeros(3, 4)}, TypeError, "ids must be int32 or int64"),
        ({"logits": torch.zeros(3, 12).double()}, TypeError, "logits must be .* got float64"),
        ({"logits": torch.zeros(1, 4097)}, ValueError, "between 1 and 4096 experts, got 4097"),
        ({"logits": torch.zeros(())}, ValueError, "logits must have shape"),
        ({"logits": [1.0]}, TypeError, "logits must be a tensor, got list"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=f"route: .*{message}"):
        route(**{"logits": torch.zeros(3, 12), "k": 4} | options)


def test_compiles_whole_for_any_number_of_tokens():
    def total(logits):
        return route(logits, 8, **DEEPSEEK).weights.square().sum()

    compiled = torch.compile(total, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in [5, 9]:
        logits = torch.randn(2, tokens, 64, requires_grad=True)
        assert torch.equal(*(torch.autograd.grad(f(logits), logits)[0] for f in (compiled, total)))
