import pytest
import torch

from tests.pytorch import router_reference as reference
from tests.pytorch.checks import FLOAT_TYPES, assert_close
from turnout.te.pytorch import (
    RoutingMapFormat,
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)

SHAPES = [(7, 3), (60, 4), (256, 8), (300, 20), (1030, 5)]
PLAIN = dict.fromkeys(["use_pre_softmax", "num_groups", "group_topk", "scaling_factor", "expert_bias"])
QUANTILES = {
    "score_function": "sigmoid",
    "expert_bias": torch.zeros(8),
    "qb_histogram": torch.zeros(8, 4, dtype=torch.int32),
    "qb_bin_bounds": torch.tensor([-1.0, 1.0]),
    "qb_histogram_mode": "two_kernel",
}


def top_k(logits, topk, score_function="softmax", **options):
    return fused_topk_with_score_function(logits, topk, score_function=score_function, **PLAIN | options)


def map_of(ids, experts):
    return torch.zeros(*ids.shape[:-1], experts, dtype=torch.bool).scatter(-1, ids, True)


def packed(routing_map):
    bits = torch.nn.functional.pad(routing_map, (0, -routing_map.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (bits << torch.arange(8)).sum(-1).to(torch.uint8)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("experts", "k"), SHAPES)
def test_top_k_in_every_form(device, experts, k, dtype):
    logits = torch.randn(3, 15, experts).to(device, dtype).requires_grad_()
    ids = reference.choose(logits, k)
    probs, routing_map = top_k(logits, k, "sigmoid", scaling_factor=2.5, num_groups=3)
    upstream = torch.randn_like(probs)
    want, want_gradient = reference.with_gradient(
        lambda x: torch.zeros_like(x).scatter(-1, ids, reference.weigh(x, ids, "sigmoid", True, 2.5)),
        logits,
        upstream,
    )
    assert (probs.dtype, routing_map.dtype) == (dtype, torch.bool)
    assert_close(probs, want)
    assert_close(torch.autograd.grad(probs, logits, upstream)[0], want_gradient, roundings=2)
    assert torch.equal(routing_map.cpu().view(torch.uint8), map_of(ids, experts).view(torch.uint8))
    assert torch.equal(
        top_k(logits, k, routing_map_format="bitmap_u8")[1].cpu(), packed(map_of(ids, experts))
    )
    for index_type in [torch.int16, torch.int32, torch.int64]:
        indices = torch.empty(3, 15, k, dtype=index_type, device=device)
        assert top_k(logits, k, topk_indices=indices)[1] is indices
        assert torch.equal(indices.cpu(), ids.to(index_type))


@pytest.mark.parametrize("score", ["softmax", "sigmoid", "sqrtsoftplus"])
@pytest.mark.parametrize(("experts", "k"), SHAPES)
def test_aux_scores(device, experts, k, score):
    logits = torch.randn(3, 15, experts).to(device).requires_grad_()
    routing_map, scores = fused_compute_score_for_moe_aux_loss(logits, k, score)
    upstream = torch.randn_like(scores)
    want, want_gradient = reference.with_gradient(
        lambda x: reference.probabilities(x, score), logits, upstream
    )
    assert_close(scores, want)
    assert_close(torch.autograd.grad(scores, logits, upstream)[0], want_gradient)
    assert torch.equal(routing_map.cpu(), map_of(reference.choose(logits, k), experts))
    assert torch.equal(
        fused_compute_score_for_moe_aux_loss(logits, k, score, 1)[0].cpu(), packed(routing_map.cpu())
    )


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("rows", "sequences", "experts"), [(1, 1, 8), (21, 3, 10), (1003, 1, 256), (9, 80, 64)]
)
def test_aux_loss_of_sequences_side_by_side(device, rows, sequences, experts, dtype):
    probs = torch.rand(rows, sequences * experts).to(device, dtype).requires_grad_()
    counts = torch.randint(50, (sequences * experts,))
    want, want_gradient = reference.with_gradient(
        lambda p: 0.5 * experts / (2 * 99**2) * (p * counts).sum(), probs
    )
    for total in [99, torch.tensor(99, device=device)]:
        loss = fused_moe_aux_loss(probs, counts.to(device), total, experts, 2, 0.5)
        assert loss.dtype == dtype
        assert_close(loss, want)
        assert_close(torch.autograd.grad(loss, probs)[0], want_gradient)


def test_quantile_balancing_counts_each_margin_and_routes_as_before(device):
    scores, bias = torch.tensor([[0.9, 0.55, 0.2, 0.1], [0.1, 0.3, 0.7, 0.95]]), torch.tensor([0, 0, 0.5, 0])
    logits, histogram = scores.logit().to(device), torch.ones(4, 4, dtype=torch.int32, device=device)
    options = {"score_function": "sigmoid", "expert_bias": bias.to(device)}
    bins = {"qb_histogram": histogram, "qb_bin_bounds": torch.tensor([-0.5, 0.5], device=device)}
    got = top_k(logits, 2, **options, **bins, qb_histogram_mode="fused_atomic")
    assert all(map(torch.equal, got, top_k(logits, 2, **options)))
    # The cutoffs are 0.55 and 0.3, and the margins -0.35, 0, 0.35, 0.45 and 0.2, 0, -0.4, -0.65.
    assert (histogram - 1).tolist() == [[1, 0, 1, 0], [0, 0, 2, 0], [1, 0, 0, 1], [1, 0, 0, 1]]


def test_the_maps_format_may_be_the_enum_and_the_loss_deterministic():
    logits = torch.randn(5, 11)
    routing_map, scores = fused_compute_score_for_moe_aux_loss(logits, 2, "softmax", RoutingMapFormat.BYTEMAP)
    assert torch.equal(
        top_k(logits, 2, routing_map_format=RoutingMapFormat.BITMAP_U8)[1], packed(routing_map)
    )
    arguments = scores, routing_map.sum(0), 5, 11, 2, 0.1
    assert fused_moe_aux_loss(*arguments, deterministic=True) == fused_moe_aux_loss(*arguments)


def test_stored_cases(device, vectors):
    def compare(result, tensors, name, source):
        reference.assert_matches_stored(result, tensors[name])
        result.backward(tensors[f"grad_{name}"])
        reference.assert_matches_stored(tensors[source].grad, tensors[f"grad_{source}"])

    for case, tensors in reference.stored_cases(vectors, "topk", device):
        if case["te_options"]:
            options = {name: case.get(name, tensors.get(name)) for name in PLAIN}
            probs, routing_map = top_k(
                tensors["logits"].requires_grad_(), case["topk"], case["score_function"], **options
            )
            assert torch.equal(routing_map, tensors["routing_map"])
            compare(probs, tensors, "probs", "logits")
    for case, tensors in reference.stored_cases(vectors, "qb_topk", device):
        state = {"expert_bias": "expert_bias", "qb_histogram": "histogram_in", "qb_bin_bounds": "bin_bounds"}
        options = QUANTILES | {argument: tensors[name] for argument, name in state.items()}
        probs, routing_map = top_k(tensors["logits"].requires_grad_(), case["topk"], **options)
        assert torch.equal(routing_map, tensors["routing_map"])
        assert torch.equal(tensors["histogram_in"], tensors["histogram"])
        compare(probs, tensors, "probs", "logits")
    for case, tensors in reference.stored_cases(vectors, "aux_scores", device):
        logits = tensors["logits"].requires_grad_()
        routing_map, scores = fused_compute_score_for_moe_aux_loss(
            logits, case["topk"], case["score_function"]
        )
        assert torch.equal(routing_map, tensors["routing_map"])
        compare(scores, tensors, "scores", "logits")
    for case, tensors in reference.stored_cases(vectors, "aux_loss", device):
        options = {name: case[name] for name in ["total_num_tokens", "num_experts", "topk", "coeff"]}
        loss = fused_moe_aux_loss(tensors["probs"].requires_grad_(), tensors["tokens_per_expert"], **options)
        compare(loss, tensors, "loss", "probs")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"qb_histogram": torch.zeros(8, 4)}, ValueError, "quantile balancing needs 'sigmoid'"),
        (QUANTILES | {"qb_histogram_mode": None}, ValueError, "and a qb_histogram_mode"),
        (QUANTILES | {"qb_histogram": torch.zeros(8, 4)}, ValueError, "qb_histogram must be torch.int32"),
        (QUANTILES | {"qb_bin_bounds": torch.ones(2)}, ValueError, "finite and rising"),
        ({"score_function": "softmax_topk"}, ValueError, "score_function must be one of"),
        ({"expert_bias": torch.zeros(8)}, ValueError, "expert_bias needs 'sigmoid'"),
        ({"routing_map_format": 2}, ValueError, "routing_map_format must be"),
        ({"group_topk": 2}, ValueError, "group_topk needs num_groups"),
        ({"topk_indices": torch.zeros(4, 2)}, TypeError, "topk_indices must be int16"),
        ({"topk_indices": torch.zeros(4, 3).int()}, ValueError, r"topk_indices must have shape \[4, 2\]"),
        ({"topk_indices": torch.zeros(4, 2).int(), "routing_map_format": 1}, ValueError, "place of the map"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        top_k(torch.zeros(4, 8), 2, **options)


def test_bad_aux_loss_arguments():
    probs, counts = torch.zeros(4, 8), torch.ones(8)
    with pytest.raises(ValueError, match="total_num_tokens must be positive, got 0"):
        fused_moe_aux_loss(probs, counts, 0, 8, 2, 1.0)
    with pytest.raises(ValueError, match="num_experts must divide the 8 counts, got 3"):
        fused_moe_aux_loss(probs, counts, 4, 3, 2, 1.0)


def test_a_router_step_compiles_whole():
    def step(logits):
        probs, _ = top_k(logits, 2, use_pre_softmax=True)
        routing_map, scores = fused_compute_score_for_moe_aux_loss(logits, 2, "softmax")
        return probs.square().sum() + fused_moe_aux_loss(scores, routing_map.sum(0), 6, 8, 2, 0.1)

    logits = torch.randn(6, 8, requires_grad=True)
    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(f(logits), logits)[0] for f in (compiled, step)))
