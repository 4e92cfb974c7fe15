import pytest
import torch

from tests.pytorch.checks import FLOAT_TYPES, assert_close
from tests.pytorch.rows_reference import reference_combine, reference_plan
from turnout.torch import Plan, combine, dispatch, plan


def assert_plan(got, ids, experts, offset=0):
    for tensor, want in zip(got, reference_plan(ids, experts, offset), strict=True):
        assert tensor.dtype == torch.int32
        assert torch.equal(tensor.cpu(), want)


def random_plan(tokens, k, device):
    return plan(torch.randint(-1, 9, (tokens, k), device=device), 8)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize(
    ("tokens", "k", "experts"),
    [
        (0, 8, 4),
        (3, 0, 4),
        (5, 2, 0),
        (1, 1, 1),
        (1, 8, 128),
        (33, 3, 7),
        (256, 8, 256),
        (512, 8, 64),
        (4097, 1, 2),
        (700, 4, 1500),
        (9001, 10, 512),
        (3000, 7, 8192),
        (70001, 8, 255),
    ],
)
def test_plan_is_a_stable_sort(device, tokens, k, experts, dtype):
    ids = torch.randint(-1, experts + 2, (tokens, k), device=device, dtype=dtype)
    assert_plan(plan(ids, experts), ids, experts)


@pytest.mark.parametrize("only", [-1, 0, 15])
def test_plan_with_one_id_everywhere(device, only):
    ids = torch.full((5000, 4), only, device=device)
    assert_plan(plan(ids, 16), ids, 16)


@pytest.mark.parametrize("kind", [int, torch.int32, torch.int64])
def test_plan_keeps_the_local_experts(device, kind):
    ids = torch.randint(0, 64, (1500, 6), device=device)
    ids[0] = torch.tensor([2**32 + 17, -(2**32) + 17, 2**63 - 1, -(2**63), 15, 24])
    offset = 16 if kind is int else torch.tensor(16, dtype=kind, device=device)
    assert_plan(plan(ids, 8, expert_offset=offset), ids, 8, 16)


@pytest.mark.parametrize(
    "view", [lambda t: t[:, :2], lambda t: t.T, lambda t: t[:, ::2], lambda t: t[:1].expand(9, 6)]
)
def test_plan_takes_any_strides(device, view):
    ids = view(torch.randint(0, 5, (3000, 6), device=device))
    assert_plan(plan(ids, 5), ids, 5)


def test_dropped_slots_add_nothing(device):
    x = torch.randn(3, 8, device=device)
    routes = plan(torch.tensor([[0, -1], [-1, -1], [1, 0]], device=device), 2)
    assert routes.group_sizes.tolist() == [2, 1]
    y = combine(dispatch(x, routes), routes, torch.full((3, 2), 0.5, device=device))
    assert torch.equal(y, torch.stack([0.5 * x[0], 0 * x[1], x[2]]))


def test_gradient_of_the_weights(device):
    rows = torch.tensor([[1.0, 2, 3, 4], [10, 20, 30, 40]], device=device)
    weights = torch.full((1, 2), 0.5, device=device, requires_grad=True)
    combine(rows, plan(torch.tensor([[0, 1]], device=device), 2), weights).sum().backward()
    assert weights.grad.tolist() == [[10, 100]]


SHAPES = [(0, 2, 8), (4, 0, 8), (4, 2, 0), (1, 8, 2048), (37, 3, 43), (9, 40, 1032), (1200, 2, 1160)]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("tokens", "k", "width"), SHAPES)
def test_dispatch(device, tokens, k, width, dtype):
    routes = random_plan(tokens, k, device)
    kept = int(routes.group_sizes.sum())
    x = torch.randn(tokens, width, device=device, dtype=dtype, requires_grad=True)
    rows = dispatch(x, routes)
    assert rows.shape == (tokens * k, width)
    assert torch.equal(rows[:kept], x[routes.order[:kept] // max(k, 1)])
    assert not rows[kept:].any()

    grad = torch.randn_like(rows)
    grad[kept:] = torch.nan
    rows.backward(grad)
    assert_close(x.grad, reference_combine(grad, routes.position, torch.ones_like(routes.position)))


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("tokens", "k", "width"), SHAPES)
def test_combine(device, tokens, k, width, dtype):
    routes = random_plan(tokens, k, device)
    rows = torch.randn(tokens * k, width, device=device, dtype=dtype)
    rows[int(routes.group_sizes.sum()) :] = torch.nan
    weights = (torch.rand(tokens, k, device=device) + 0.5).where(routes.position >= 0, torch.nan)
    inputs = rows.requires_grad_(), weights.requires_grad_()
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]

    got, want = combine(rows, routes, weights), reference_combine(exact[0], routes.position, exact[1])
    assert got.dtype == dtype
    assert_close(got, want)
    grad = torch.randn_like(got)
    for ours, theirs in zip(
        torch.autograd.grad(got, inputs, grad), torch.autograd.grad(want, exact, grad.double()), strict=True
    ):
        assert_close(ours, theirs)


@pytest.mark.parametrize("weight_type", [*FLOAT_TYPES, torch.float64])
def test_strides_and_weight_types_do_not_change_the_result(device, weight_type):
    routes = random_plan(4, 2, device)
    rows = torch.randn(64, 8, device=device).bfloat16().T
    weights = torch.rand(4, 6, device=device).to(weight_type)[:, :2].requires_grad_()
    got = combine(rows, routes, weights)
    assert torch.equal(got, combine(rows.contiguous(), routes, weights.float().contiguous()))
    assert torch.equal(dispatch(rows[::2], routes), dispatch(rows[::2].contiguous(), routes))
    (grad,) = torch.autograd.grad(got.sum(), weights)
    want = rows.double().sum(1)[routes.position].where(routes.position >= 0, 0)
    assert_close(grad, want, dtype=torch.float32 if weight_type == torch.float64 else weight_type)


def test_a_token_has_the_same_bits_in_any_batch(device):
    routes = random_plan(1500, 8, device)
    rows = torch.randn(12000, 520, device=device)
    weights = torch.rand(1500, 8, device=device)
    batch = combine(rows, routes, weights)
    for token in (0, 777, 1499):
        alone = routes._replace(position=routes.position[token, None])
        assert torch.equal(combine(rows, alone, weights[token, None])[0], batch[token])


def test_tokens_may_span_several_axes(device):
    ids = torch.randint(0, 4, (2, 5, 3), device=device)
    x, weights = torch.randn(2, 5, 8, device=device), torch.rand(2, 5, 3, device=device)
    routes = plan(ids, 4)
    assert_plan(routes, ids, 4)
    assert_close(combine(dispatch(x, routes), routes, weights), x.double() * weights.double().sum(-1, True))


def test_bad_plan_reads_as_zeros_on_the_gpu(gpu):
    x = torch.ones(2, 8, device=gpu)
    bad = Plan(torch.tensor([0, 7], device=gpu), torch.tensor([[0], [2]], device=gpu), None)
    assert dispatch(x, bad)[:, 0].tolist() == [1, 0]
    assert combine(x, bad)[:, 0].tolist() == [1, 0]


IDS = torch.tensor([[0, 1], [1, 0], [0, 1]])


def altered(**fields):
    return plan(IDS, 2)._replace(**fields)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: plan(IDS.float(), 2), TypeError, "turnout_plan: ids must be int32 or int64, got float32"),
        (lambda: plan(IDS[0], 2), ValueError, r"ids must have shape \[any, any\], got \[2\]"),
        (lambda: plan(IDS, 8193), ValueError, "num_experts.* at most 8192, got 8193"),
        (lambda: plan(IDS, -1), ValueError, "num_experts must not be negative, got -1"),
        (lambda: plan(IDS, 2, expert_offset=IDS), ValueError, "expert_offset must have one element"),
        (lambda: dispatch(torch.ones(4, 8), altered()), ValueError, r"x must have one row .* \[3\] tokens"),
        (lambda: dispatch(torch.ones(3, 8), altered(order=torch.arange(1, 7))), ValueError, "6 slots, got 6"),
        (
            lambda: dispatch(torch.ones(3, 8), altered(order=torch.arange(6))),
            ValueError,
            "inverse of position",
        ),
        (lambda: combine(torch.ones(6, 8), IDS), TypeError, "combine: plan must be a Plan, got Tensor"),
        (lambda: combine(torch.ones(5, 8), altered()), ValueError, r"rows must have shape \[6, any\]"),
        (lambda: combine(torch.ones(6, 8).int(), altered()), TypeError, "rows must be float32"),
        (
            lambda: combine(torch.ones(6, 8), altered(), torch.ones(3, 1)),
            ValueError,
            "weights must have the shape",
        ),
        (
            lambda: combine(torch.ones(6, 8), altered(position=IDS + 5)),
            ValueError,
            "6 rows, got 6 for slot 1",
        ),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
