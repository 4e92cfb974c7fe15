import math

import pytest
import torch

import turnout
from tests.pytorch import router_reference as reference
from tests.pytorch.checks import FLOAT_TYPES, assert_close
from turnout.torch import balance_loss, update_bias, z_loss


def check(ours, exact, logits):
    logits = logits.detach().requires_grad_()
    upstream = torch.tensor(3.0, device=logits.device)
    want, want_gradient = reference.with_gradient(exact, logits, upstream)
    loss = ours(logits)
    assert (loss.shape, loss.dtype) == ((), torch.float32)
    assert_close(loss, want)
    # Counts near their mean cancel in the gradient.
    assert_close(torch.autograd.grad(loss, logits, upstream)[0], want_gradient, roundings=2)


def padded(*shape, device):
    """Logits whose padding is NaN, and their mask. The first sequence is all padding."""
    mask = torch.rand(shape[:-1]) < 0.7
    mask[0] = False
    return torch.randn(shape).where(mask[..., None], math.nan).to(device), mask


@pytest.mark.parametrize("score", reference.SCORES)
@pytest.mark.parametrize(
    ("tokens", "experts", "k"),
    [(5, 8, 2), (300, 61, 4), (70, 256, 8), (70, 512, 10), (40, 48, 33), (40, 1100, 3)],
)
def test_balance_loss(device, score, tokens, experts, k):
    check(
        lambda x: balance_loss(x, k, score=score, coeff=0.01),
        lambda x: 0.01 * reference.balance(x, k, score),
        torch.randn(tokens, experts).to(device),
    )


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_types_and_strides(device, dtype):
    for logits in [torch.randn(50, 32).to(device, dtype), torch.randn(32, 50).to(device, dtype).mT]:
        check(lambda x: balance_loss(x, 2, coeff=100), lambda x: 100 * reference.balance(x, 2), logits)
        check(lambda x: z_loss(x, coeff=10), lambda x: 10 * x.logsumexp(-1).square().mean(), logits)


@pytest.mark.parametrize(("sequences", "length", "experts"), [(1, 20011, 128), (3, 5000, 512), (700, 40, 30)])
def test_many_tokens(gpu, sequences, length, experts):
    logits = (torch.randn(sequences, length, experts) + torch.randn(experts)).to(gpu)
    check(lambda x: balance_loss(x, 8), lambda x: reference.balance(x.flatten(0, 1), 8), logits)
    check(
        lambda x: balance_loss(x, 8, per_sequence=True),
        lambda x: sum(reference.balance(rows, 8) for rows in x) / sequences,
        logits,
    )
    check(z_loss, lambda x: x.logsumexp(-1).square().mean(), logits)


@pytest.mark.parametrize("experts", [24, 1028])
def test_mask_sets_the_tokens_and_hides_the_rest(device, experts):
    logits, mask = padded(3, 45, experts, device=device)
    options = {"mask": mask.to(device)}
    check(lambda x: balance_loss(x, 3, **options), lambda x: reference.balance(x[mask], 3), logits)
    check(lambda x: z_loss(x, **options), lambda x: x[mask].logsumexp(-1).square().mean(), logits)
    check(
        lambda x: balance_loss(x, 3, score="sigmoid", per_sequence=True, **options),
        lambda x: sum(reference.balance(x[b][mask[b]], 3, "sigmoid") for b in range(3)) / 3,
        logits,
    )


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64, torch.float32, torch.bfloat16])
def test_counts_and_tokens_of_other_ranks(device, dtype):
    logits, counts = torch.randn(2, 40, 16).to(device), torch.randint(100, (2, 16)).to(device, dtype)
    for total in [
        321,
        torch.tensor(321, device=device),
        torch.tensor([321], dtype=torch.int32, device=device),
    ]:
        check(
            lambda x, total=total: balance_loss(x, 2, counts=counts[1], total_tokens=total),
            lambda x: reference.balance(x.flatten(0, 1), 2, counts=counts[1], total_tokens=321),
            logits,
        )
    check(
        lambda x: balance_loss(x, 2, counts=counts, per_sequence=True),
        lambda x: sum(reference.balance(x[b], 2, counts=counts[b]) for b in range(2)) / 2,
        logits,
    )


def test_even_routing_costs_the_coefficient(device):
    assert balance_loss(torch.eye(8, device=device).repeat(9, 1), 1, coeff=0.5).item() == pytest.approx(0.5)


def test_no_real_tokens_cost_nothing(device):
    nothing = torch.zeros(2, 3, dtype=torch.bool, device=device)
    for shape, mask in [
        ((2, 0, 8), None),
        ((0, 3, 8), None),
        ((2, 0, 8), nothing[:, :0]),
        ((2, 3, 8), nothing),
    ]:
        logits = torch.full(shape, math.nan, device=device, requires_grad=True)
        loss = z_loss(logits, mask=mask) + balance_loss(logits, 2, mask=mask)
        loss = loss + balance_loss(logits, 2, mask=mask, per_sequence=True)
        assert loss.item() == 0
        assert not torch.autograd.grad(loss, logits)[0].any()


def test_nan_in_a_real_token_shows(device):
    logits = torch.randn(100, 16).to(device)
    logits[70, 3] = math.nan
    assert balance_loss(logits, 2).isnan()
    assert z_loss(logits).isnan()


def test_same_bits_whatever_the_threads_and_sms(device):
    logits = torch.randn(500 if device.type == "cpu" else 30000, 64).to(device)
    first = balance_loss(logits, 8), z_loss(logits)
    try:
        for limit in [1, 3, 100]:
            turnout.set_num_threads(min(limit, 4))
            turnout.set_sm_limit(limit)
            assert (balance_loss(logits, 8), z_loss(logits)) == first
    finally:
        turnout.set_num_threads(None)
        turnout.set_sm_limit(None)


def test_update_bias(device):
    bias = torch.ones(2, 4, device=device)
    counts = torch.tensor([[1, 2, 3, 2], [2**30, 2**30, 2**30, 2**30 + 1]], device=device)
    assert update_bias(bias, counts, 0.25).tolist() == [[1.25, 1, 0.75, 1], [1.25, 1.25, 1.25, 0.75]]
    assert update_bias(bias[0], counts[0].float(), 0.25).tolist() == [1.25, 1, 0.75, 1]
    assert (bias == 1).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_update_bias_keeps_small_steps(device, dtype):
    bias = update_bias(torch.ones(2, device=device, dtype=dtype), torch.tensor([1, 3], device=device), 1e-4)
    torch.testing.assert_close(bias, torch.tensor([1.0001, 0.9999], device=device))


def test_stored_cases(device, vectors):
    losses = {
        "seq_aux_loss": lambda case, x, _: balance_loss(
            x, case["topk"], score=case["score_function"], coeff=case["coeff"], per_sequence=True
        ),
        "z_loss": lambda case, x, tensors: z_loss(x, coeff=case["coeff"], mask=~tensors["padding_mask"]),
    }
    for op, function in losses.items():
        for case, tensors in reference.stored_cases(vectors, op, device):
            loss = function(case, tensors["logits"].requires_grad_(), tensors)
            loss.backward(tensors["grad_loss"])
            reference.assert_matches_stored(loss, tensors["loss"])
            reference.assert_matches_stored(tensors["logits"].grad, tensors["grad_logits"])
    for case, tensors in reference.stored_cases(vectors, "bias_update", device):
        new_bias = update_bias(tensors["expert_bias"], tensors["tokens_per_expert"], case["rate"])
        reference.assert_matches_stored(new_bias, tensors["new_expert_bias"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: balance_loss(x, 9), r"k must be between 1 and the number of experts \(8\), got 9"),
        (lambda x: balance_loss(x, 2, per_sequence=True), r"logits of shape \[B, Q, E\], got \[4, 8\]"),
        (lambda x: balance_loss(x, 2, counts=torch.ones(7)), r"counts must have shape \[8\], got \[7\]"),
        (
            lambda x: balance_loss(x[None], 2, counts=x[0], per_sequence=True),
            r"counts must have shape \[1, 8\]",
        ),
        (lambda x: balance_loss(x, 2, total_tokens=0), "total_tokens must be positive, got 0"),
        (lambda x: balance_loss(x, 2, total_tokens=torch.tensor(-4)), "must not be negative, got -4"),
        (lambda x: z_loss(x, mask=x > 0), r"mask must have shape \[4\], got \[4, 8\]"),
        (lambda x: update_bias(x[0], x[0, :7], 0.1), "counts must have the shape of bias"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(4, 8))


def test_opcheck():
    logits, mask = torch.randn(6, 8, requires_grad=True), torch.rand(6) < 0.7
    operators = torch.ops.turnout
    torch.library.opcheck(operators.balance_loss.default, (logits, None, mask, None, 0, 2, "sigmoid", 0.1, 2))
    torch.library.opcheck(operators.z_loss.default, (logits, mask, 0.1))
    torch.library.opcheck(operators.update_bias.default, (torch.randn(8), torch.arange(8), 0.1))
