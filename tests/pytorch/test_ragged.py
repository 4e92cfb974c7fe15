import pytest
import torch

from tests.pytorch.checks import FLOAT_TYPES, assert_close
from tests.pytorch.rows_reference import reference_gather_reduce
from turnout import _C
from turnout.torch import ragged_gather, ragged_gather_reduce


def check_with_gradients(function, rows, width, dtype, valid, group_size):
    """`function(x, indices, weights)` against the reference, with rubbish wherever `valid` is false."""
    device = valid.device
    x = torch.randn(rows, width, device=device, dtype=dtype, requires_grad=True)
    indices = torch.randint(0, rows, valid.shape, device=device).where(valid, 2**40)
    weights = (torch.rand(valid.shape, device=device) + 0.5).where(valid, torch.nan).requires_grad_()
    exact = [tensor.detach().double().requires_grad_() for tensor in (x, weights)]
    got = function(x, indices, weights)
    want = reference_gather_reduce(exact[0], indices, exact[1], valid, group_size)
    assert got.dtype == dtype
    assert_close(got, want)

    grad = torch.randn_like(got).where(valid.view(len(got), group_size).any(1, True), torch.nan)
    grad_x, grad_weights = torch.autograd.grad(got, (x, weights), grad)
    want_x, want_weights = torch.autograd.grad(want, exact, grad.double())
    assert_close(grad_x, want_x)
    assert_close(grad_weights, want_weights)


@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.float8_e4m3fn, torch.bfloat16, torch.float32, torch.int64]
)
@pytest.mark.parametrize("width", [1, 6, 43, 48, 2056])
@pytest.mark.parametrize("step", [1, 2])
def test_gather_copies_every_bit(device, dtype, width, step):
    raw = torch.randint(0, 256, (19, width * step * dtype.itemsize), device=device, dtype=torch.uint8)
    indices = torch.randint(0, 19, (75,), device=device, dtype=torch.int32)
    got = ragged_gather(raw.view(dtype)[:, ::step], indices)
    assert torch.equal(got.view(torch.uint8), raw.view(19, width, step, -1)[indices, :, 0].flatten(1))


@pytest.mark.parametrize("rows", [3000, 6000, 12000, 24000])
def test_gather_from_sources_larger_than_the_cache(gpu, rows):
    x = torch.randn(rows, 1100, device=gpu)
    indices = torch.randint(0, rows, (2 * rows + 3,), device=gpu)
    assert torch.equal(ragged_gather(x, indices), x[indices])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("rows", "width", "count", "start", "end"),
    [
        (5, 8, 0, 0, 0),
        (5, 8, 9, 0, 0),
        (5, 8, 9, 9, 9),
        (1, 43, 70, 3, 69),
        (40, 1160, 99, 17, 60),
        (700, 16, 9000, 1, 8500),
    ],
)
def test_gather_over_a_range(device, rows, width, count, start, end, dtype):
    entries = torch.arange(count, device=device)
    bounds = torch.tensor(start, device=device), torch.tensor([end], device=device, dtype=torch.int32)
    for first, last in ((start, end), bounds):
        check_with_gradients(
            lambda x, indices, weights, first=first, last=last: ragged_gather(
                x, indices, first, last, weights=weights
            ),
            rows,
            width,
            dtype,
            (entries >= start) & (entries < end),
            1,
        )


def test_gather_can_leave_other_rows_unwritten(device):
    x, indices = torch.randn(4, 24, device=device), torch.randint(0, 4, (30,), device=device)
    out = torch.full((30, 24), 7.0, device=device)
    _C.ragged_gather(x=x, indices=indices, start=3, end=14, skip_zero_fill=True, out=out)
    assert torch.equal(out[3:14], x[indices[3:14]])
    assert (out[:3] == 7).all()
    assert (out[14:] == 7).all()
    assert torch.equal(ragged_gather(x, indices, 3, 14, zero_fill=False)[3:14], out[3:14])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("rows", "width", "tokens", "group_size"),
    [(5, 8, 0, 2), (5, 0, 3, 2), (7, 43, 30, 1), (512, 1160, 21, 8), (60, 24, 5, 70), (300_000, 8, 3000, 3)],
)
def test_gather_reduce(device, rows, width, tokens, group_size, dtype):
    valid = torch.rand(tokens * group_size, device=device) < 0.6
    check_with_gradients(
        lambda *inputs: ragged_gather_reduce(*inputs, valid, group_size),
        rows,
        width,
        dtype,
        valid,
        group_size,
    )


def test_invalid_rows_may_hold_nan(device):
    x = torch.tensor([[1.0, 2], [torch.nan, torch.inf]], device=device)
    indices = torch.tensor([0, 9, 1, 9, 1, 9, 1, 9], device=device)[::2]
    assert ragged_gather_reduce(x, indices, None, indices == 0, 2).tolist() == [[1, 2], [0, 0]]


@pytest.mark.parametrize("frozen", [0, 1])
def test_either_gradient_alone(device, frozen):
    inputs = [
        torch.tensor([[1.0, 2], [3, 4], [5, 6]], device=device),
        torch.tensor([1.0, 2, 4, 8], device=device),
    ]
    wanted = inputs[1 - frozen].requires_grad_()
    ragged_gather_reduce(
        inputs[0], torch.tensor([2, 0, 2, 2], device=device), inputs[1], None, 2
    ).sum().backward()
    assert wanted.grad.tolist() == [[11, 3, 11, 11], [[2, 2], [0, 0], [13, 13]]][frozen]


def test_gradient_has_the_same_bits_every_time(device):
    x = torch.randn(50, 64, device=device, requires_grad=True)
    out = ragged_gather(x, torch.randint(0, 50, (6000,), device=device))
    grad = torch.randn_like(out)
    first, *others = (torch.autograd.grad(out, x, grad, retain_graph=True)[0] for _ in range(10))
    assert all(torch.equal(first, other) for other in others)


def test_bad_values_read_as_zeros_on_the_gpu(gpu):
    x = torch.ones(2, 8, device=gpu, requires_grad=True)
    indices = torch.tensor([1, -1, 2, 2**32], device=gpu)
    low, high = torch.tensor([-5, 2**40], device=gpu)
    gathered, reduced = ragged_gather(x, indices, low, high), ragged_gather_reduce(x, indices, None, None, 2)
    assert gathered[:, 0].tolist() == [1, 0, 0, 0]
    assert reduced[:, 0].tolist() == [1, 0]
    assert not ragged_gather(x, indices, high, low).any()
    (gathered.sum() + reduced.sum()).backward()
    assert x.grad[:, 0].tolist() == [0, 2]


X, INDICES = torch.ones(3, 8), torch.tensor([0, 2, 1, 1])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ragged_gather(X, INDICES.view(2, 2)), ValueError, r"indices must have shape \[any\]"),
        (lambda: ragged_gather(X[0], INDICES), ValueError, r"x must have shape \[any, any\], got \[8\]"),
        (lambda: ragged_gather(X, INDICES.float()), TypeError, "indices must be int32 or int64"),
        (lambda: ragged_gather(X, INDICES + 1), ValueError, "3 rows of x, got 3 at entry 1"),
        (lambda: ragged_gather(X, INDICES, -1), ValueError, r"start must be between 0 and end \(4\), got -1"),
        (lambda: ragged_gather(X, INDICES, 3, torch.tensor(2)), ValueError, r"and end \(2\), got 3"),
        (lambda: ragged_gather(X, INDICES, 0, 5), ValueError, r"number of indices \(4\), got 5"),
        (lambda: ragged_gather(X.int(), INDICES, weights=X[0, :4]), TypeError, "x must be float32"),
        (
            lambda: ragged_gather(X, INDICES, weights=X[0]),
            ValueError,
            "weights must have the shape of indices",
        ),
        (lambda: ragged_gather_reduce(X, INDICES, None, None, 3), ValueError, "divide the 4 indices, got 3"),
        (lambda: ragged_gather_reduce(X, INDICES, None, None, 0), ValueError, "must be positive"),
        (
            lambda: ragged_gather_reduce(X, INDICES, None, INDICES, 2),
            TypeError,
            "valid must be bool or uint8",
        ),
        (lambda: ragged_gather_reduce(X, -INDICES, None, INDICES < 2, 2), ValueError, "got -1 at entry 2"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
