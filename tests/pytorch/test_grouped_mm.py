from itertools import pairwise

import pytest
import torch

from tests.pytorch.checks import assert_close
from turnout.torch import grouped_mm

ENDS = [0, 40, 40, 56, 200]
GROUPS = [slice(begin, end) for begin, end in pairwise(ENDS)]

# The shapes of the two operands, and the loop.
MODES = {
    "2d-3d": ((200, 24), (4, 24, 16), lambda a, b: torch.cat([a[s] @ b[g] for g, s in enumerate(GROUPS)])),
    "2d-2d": ((24, 200), (200, 16), lambda a, b: torch.stack([a[:, s] @ b[s] for s in GROUPS])),
    "3d-2d": (
        (4, 16, 24),
        (24, 200),
        lambda a, b: torch.cat([a[g] @ b[:, s] for g, s in enumerate(GROUPS)], 1),
    ),
    "3d-3d": ((4, 40, 24), (4, 24, 16), torch.bmm),
}


def operands(mode, device, dtype, column_major=False):
    a, b = (torch.randn(shape, device=device).to(dtype) for shape in MODES[mode][:2])
    if column_major:
        a, b = a.mT.contiguous().mT, b.mT.contiguous().mT
    offs = None if mode == "3d-3d" else torch.tensor(ENDS[1:], dtype=torch.int32, device=device)
    return a.requires_grad_(), b.requires_grad_(), offs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_matches_the_loop(device, mode, column_major, dtype):
    a, b, offs = operands(mode, device, dtype, column_major)
    got = grouped_mm(a, b, offs=offs)
    wide = [operand.detach().double().requires_grad_() for operand in (a, b)]
    want = MODES[mode][2](*wide)
    assert got.dtype == dtype
    assert got.is_contiguous()
    assert_close(got, want)
    grad = torch.randn_like(got)
    grads = torch.autograd.grad(got, [a, b], grad), torch.autograd.grad(want, wide, grad.double())
    for got_grad, want_grad in zip(*grads, strict=True):
        assert_close(got_grad, want_grad)


@pytest.mark.parametrize("mode", MODES)
def test_each_mode_matches_pytorch_also_when_compiled(mode):
    a, b, offs = operands(mode, "cpu", torch.float32)
    want = torch.nn.functional.grouped_mm(a, b, offs=offs).double()
    compiled = torch.compile(grouped_mm, fullgraph=True, backend="aot_eager", dynamic=False)
    assert_close(compiled(a, b, offs=offs), want)


@pytest.mark.parametrize("mode", MODES)
def test_out_dtype_and_autocast(device, mode):
    a, b, offs = operands(mode, device, torch.float32)
    with torch.autocast(device.type, dtype=torch.bfloat16):
        assert grouped_mm(a, b, offs=offs).dtype == torch.bfloat16
        got = grouped_mm(a, b, offs=offs, out_dtype=torch.float32)
    assert got.dtype == torch.float32
    assert_close(got, MODES[mode][2](a.bfloat16().double(), b.bfloat16().double()))
    got.sum().backward()
    assert a.grad.dtype == b.grad.dtype == torch.float32


@pytest.mark.parametrize("compiled", [False, True])
def test_as_torchtitan_calls_it(device, compiled):
    """Float32 parameters [E, out, in] are cast and transposed for each call, and the rows end in padding."""

    def swiglu(multiply, rows, gate, up, down):
        return multiply(torch.nn.functional.silu(multiply(rows, gate)) * multiply(rows, up), down)

    def ours(counts, *tensors):
        offs = torch.cumsum(counts, 0, dtype=torch.int32)
        return swiglu(
            lambda a, w: grouped_mm(a.bfloat16(), w.bfloat16().transpose(-2, -1), offs=offs), *tensors
        )

    def loop(a, w):
        return torch.cat([*(a[s] @ w[g].T for g, s in enumerate(GROUPS)), a.new_zeros(8, w.shape[1])])

    shapes = [(208, 32), (4, 48, 32), (4, 48, 32), (4, 32, 48)]
    tensors = [(0.3 * torch.randn(s, device=device)).bfloat16().float().requires_grad_() for s in shapes]
    wide = [tensor.detach().double().requires_grad_() for tensor in tensors]
    tensors[0].data[200:] = torch.nan
    function = torch.compile(ours, fullgraph=True, backend="aot_eager") if compiled else ours
    got, want = function(torch.tensor(ENDS, device=device).diff(), *tensors), swiglu(loop, *wide)
    grad = torch.randn_like(got)
    grads = torch.autograd.grad(got, tensors, grad), torch.autograd.grad(want, wide, grad.double())
    for got_each, want_each in [(got, want), *zip(*grads, strict=True)]:
        assert_close(got_each, want_each, roundings=4, dtype=torch.bfloat16)


def test_bias_and_rows_past_the_last_end(device):
    a, b, offs = operands("2d-3d", device, torch.float32)
    bias = torch.randn(4, 16, device=device)
    got = grouped_mm(torch.cat([a, torch.full_like(a, torch.nan)]), b, offs=offs, bias=bias)
    want = torch.cat([a[s].double() @ b[g].double() + bias[g] for g, s in enumerate(GROUPS)])
    assert_close(got, torch.cat([want, torch.zeros_like(want)]))


@pytest.mark.parametrize(
    ("mode", "change", "error", "message"),
    [
        ("2d-3d", {"offs": None}, ValueError, "offs is required"),
        ("2d-3d", {"offs": torch.tensor([1, 2, 3, 4, 5])}, ValueError, "one end for each group"),
        ("2d-3d", {"offs": [1, 2, 3, 4]}, TypeError, "offs must be a tensor, got list"),
        ("2d-3d", {"offs": torch.ones(4)}, TypeError, "offs must be int32 or int64"),
        ("2d-3d", {"offs": torch.tensor([9, 5, 9, 9])}, ValueError, "must not be negative"),
        ("2d-3d", {"mat_a": torch.zeros(24)}, ValueError, "must have 2 or 3 axes"),
        ("2d-3d", {"bias": torch.zeros(4, 16).long()}, TypeError, "grouped_mm: bias must be bfloat16"),
        ("2d-3d", {"bias": torch.zeros(16)}, ValueError, r"grouped_mm: bias must have shape \[4, 16\]"),
        ("2d-3d", {"mat_b": torch.zeros(4, 24, 16, device="meta")}, ValueError, "on the device of mat_a"),
        ("2d-2d", {"mat_b": torch.zeros(199, 16)}, ValueError, "one inner length"),
        ("2d-2d", {"bias": torch.zeros(4, 16)}, ValueError, "bias must be None"),
        ("3d-2d", {"bias": torch.zeros(4, 16)}, ValueError, "bias must be None"),
        ("3d-3d", {"offs": torch.tensor([1])}, ValueError, "offs must be None"),
        ("3d-3d", {"mat_b": torch.zeros(3, 24, 16)}, ValueError, "the 4 groups of mat_a"),
    ],
)
def test_bad_arguments(mode, change, error, message):
    arguments = dict(zip(["mat_a", "mat_b", "offs"], operands(mode, "cpu", torch.float32), strict=True))
    with pytest.raises(error, match=message):
        grouped_mm(**arguments | change)


@pytest.mark.parametrize("mode", MODES)
def test_type_errors_name_its_own_arguments(mode):
    a, b, offs = operands(mode, "cpu", torch.float32)
    with pytest.raises(TypeError, match=r"^grouped_mm: mat_a must be bfloat16, .* got torch.float64"):
        grouped_mm(a.double(), b.double(), offs=offs)
    with pytest.raises(TypeError, match=r"^grouped_mm: mat_b must have the type of mat_a, .* torch.float16"):
        grouped_mm(a, b.half(), offs=offs)
    with pytest.raises(TypeError, match=r"^grouped_mm: out_dtype must be bfloat16, .* got torch.int32"):
        grouped_mm(a, b, offs=offs, out_dtype=torch.int32)
