"""Tensors of more than 2^31 elements, for every operation that can have them.

A small case is repeated side by side, with its indices shifted so that each copy is a problem of its own.
Sampled copies, the last included, must then match the small case's reference. No copy has a power of two as
its size, so an offset that wraps lands on other values. The CPU runs three copies, which tests the tests.
"""

import pytest
import torch

from tests.pytorch.contract.problem import Case, noting, place, tensors_of
from tests.pytorch.contract.quant import decoded
from tests.pytorch.contract.table import OPERATIONS
from turnout.torch import quantize, split_quantize

pytestmark = [pytest.mark.filterwarnings("ignore:turnout quantizes"), pytest.mark.usefixtures("fixed_seed")]


@pytest.fixture(autouse=True)
def released_memory():
    yield
    torch.cuda.empty_cache()


def count_copies(device, elements):
    """Of a tensor with this many elements, so that several whole copies lie past element 2^31."""
    return 2**31 // elements + 4 if device.type == "cuda" else 3


def repeated(tensor, copies, shift=0):
    """Along the first axis, with each copy `shift` more than the one before."""
    whole = tensor.expand(copies, *tensor.shape)
    if shift:
        steps = shift * torch.arange(copies, device=tensor.device, dtype=tensor.dtype)
        whole = whole + steps.view(-1, *[1] * tensor.dim())
    return whole.flatten(0, 1)


def side_by_side(arguments, device, copies, shifts=None):
    arguments = place(arguments, device)
    return arguments | {
        name: repeated(tensor, copies, (shifts or {}).get(name, 0))
        for name, tensor in tensors_of(arguments).items()
        if tensor.dim() > 0
    }


def check_copies(operation, case, got, want, copies):
    for copy in (0, copies // 2, copies - 2, copies - 1):
        with noting(f"in copy {copy} of {copies}"):
            sample = {name: got[name].unflatten(0, (copies, -1))[copy] for name in want}
            operation.compare(case, sample, want)


def small(name, **changes):
    operation, case = OPERATIONS[name], Case(**{"outsiders": False} | changes)
    arguments = operation.arguments(case)
    return operation, case, arguments, operation.expected(case, arguments)


@pytest.mark.parametrize(
    ("name", "experts", "k"),
    [
        ("route", 1024, 8),
        ("route", 4096, 2),
        ("route-given", 1024, 2),
        ("fused_topk_with_score_function", 1024, 2),
        ("update_bias", 1024, 0),
    ],
)
def test_routing(cpu_or_gpu, name, experts, k):
    operation, case, arguments, want = small(name, experts=experts, k=k, options={"bias": False})
    copies = count_copies(cpu_or_gpu, case.tokens * experts)
    got = operation.run(side_by_side(arguments, cpu_or_gpu, copies))
    if "counts" in want:
        assert torch.equal(got["counts"].cpu(), copies * want.pop("counts"))
    check_copies(operation, case, got, want, copies)


@pytest.mark.parametrize("name", ["balance_loss", "z_loss"])
def test_losses(cpu_or_gpu, name):
    """Only the last copy's tokens are real."""
    operation, case, arguments, want = small(name, experts=1024, outsiders=True)
    copies = count_copies(cpu_or_gpu, case.tokens * case.experts)
    arguments = side_by_side(arguments, cpu_or_gpu, copies)
    arguments["mask"][: -case.tokens] = False
    got = operation.run(arguments)
    assert not got["grad_logits"][: -case.tokens].any()
    operation.compare(case, got | {"grad_logits": got["grad_logits"][-case.tokens :]}, want)


@pytest.mark.parametrize(
    ("name", "width", "k"),
    [
        *[(name, 2048, 8) for name in ("dispatch", "combine")],
        *[(name, 2048, 1) for name in ("dispatch", "combine", "ragged_gather", "ragged_gather_reduce")],
        *[(name, 2047, 1) for name in ("dispatch", "ragged_gather_reduce")],
    ],
)
def test_rows(cpu_or_gpu, name, width, k):
    operation, case, arguments, want = small(name, width=width, k=k)
    slots = case.tokens * k
    copies = count_copies(cpu_or_gpu, slots * width)
    shifts = {"order": slots, "position": slots, "indices": case.tokens + 1}
    arguments = side_by_side(arguments, cpu_or_gpu, copies, shifts)
    if "end" in arguments:
        arguments["end"] *= copies
    check_copies(operation, case, operation.run(arguments), want, copies)


@pytest.mark.parametrize(
    ("large", "shape"),
    [
        ("x", {"tokens": 601, "width": 2048, "inner": 64}),
        ("out", {"tokens": 601, "width": 64, "inner": 2048}),
        ("w", {"tokens": 9, "width": 1032, "inner": 1024}),
    ],
)
@pytest.mark.parametrize(
    "name", ["grouped_gemm", "grouped_gemm-weight", "grouped_gemm-recipe", "grouped_gemm-fp8"]
)
def test_grouped_gemm(device, name, large, shape):
    # Stochastic rounding is left out, to keep the copies alike.
    options = {"recipe": "mxfp8"} if name == "grouped_gemm-recipe" else {}
    operation, case, arguments, want = small(name, experts=2, options=options, **shape)
    copies = count_copies(device, (arguments | want)[large].numel())
    check_copies(operation, case, operation.run(side_by_side(arguments, device, copies)), want, copies)


@pytest.mark.parametrize(
    ("elements", "shape"),
    [
        pytest.param(135 * 8 * 2048, {"tokens": 135, "k": 8, "width": 2048, "inner": 64}, id="sorted-rows"),
        pytest.param(
            135 * 8 * 2048, {"tokens": 135, "k": 8, "width": 64, "inner": 1024}, id="preactivations"
        ),
        pytest.param(2 * 1032 * 1024, {"tokens": 9, "k": 2, "width": 1032, "inner": 512}, id="weights"),
    ],
)
@pytest.mark.parametrize("name", ["experts", "experts-weights"])
def test_experts(device, name, elements, shape):
    operation, case, arguments, want = small(name, experts=2, **shape)
    copies = count_copies(device, elements)
    arguments = side_by_side(arguments, device, copies, {"ids": case.experts})
    check_copies(operation, case, operation.run(arguments), want, copies)


@pytest.mark.parametrize("name", ["batched_gemm", "batched_gemm-recipe", "strided_batched_gemm"])
def test_many_batches(cpu_or_gpu, name):
    operation, case, arguments, want = small(
        name, tokens=601, width=2048, experts=1, options={"batch_dim": 0}
    )
    copies = count_copies(cpu_or_gpu, case.tokens * case.width)
    check_copies(operation, case, operation.run(side_by_side(arguments, cpu_or_gpu, copies)), want, copies)


@pytest.mark.parametrize("name", ["batched_gemm", "batched_gemm-recipe"])
def test_long_interleaved_batches(cpu_or_gpu, name):
    operation, case, arguments, want = small(name, width=1024, experts=2)
    copies = count_copies(cpu_or_gpu, arguments["x"].numel())
    rows = side_by_side({field: arguments[field] for field in ("x", "grad_out")}, cpu_or_gpu, copies)
    got = operation.run(place(arguments, cpu_or_gpu) | rows, trained=["x"])
    check_copies(operation, case, got, {field: want[field] for field in got}, copies)


@pytest.mark.parametrize("scheme", ["mxfp8-swizzled", "nvfp4", "fp8-1x128"])
@pytest.mark.parametrize("name", ["quantize", "split_quantize"])
def test_quantizing_and_decoding(cpu_or_gpu, name, scheme):
    operation, case, arguments, want = small(
        name, tokens=384, width=2048, experts=2, options={"scheme": scheme}
    )
    copies = count_copies(cpu_or_gpu, case.tokens * case.width)
    function = quantize if name == "quantize" else split_quantize
    got = decoded(function(**side_by_side(arguments, cpu_or_gpu, copies), columnwise=True))
    check_copies(operation, case, got, {side: want[side] for side in got}, copies)
