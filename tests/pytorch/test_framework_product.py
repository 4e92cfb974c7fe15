"""PyTorch's grouped product, as the hosts use it on a Blackwell card with no usable cuBLASLt."""

import pytest
import torch

from tests.pytorch.checks import assert_close
from turnout._cards import BATCHED_MXFP8, GROUPED, Verdict
from turnout.torch import _framework_product, grouped_gemm
from turnout.torch._framework_product import framework_grouped_gemm, prefers_framework


@pytest.mark.parametrize("compiled", [False, True])
def test_it_is_grouped_gemm_with_empty_groups_and_rows_outside_them(cpu_or_gpu, compiled):
    sizes = torch.tensor([0, 70, 0, 33], device=cpu_or_gpu)
    shapes = (110, 32), (4, 48, 32), (4, 48), (110, 48)
    *operands, grad = (torch.randn(shape, device=cpu_or_gpu).bfloat16() for shape in shapes)
    operands[0][103:] = grad[103:] = torch.nan

    def both_passes(product, dtype):
        x, w, bias = leaves = [operand.to(dtype).requires_grad_() for operand in operands]
        y = product(x, w.mT, sizes, bias=bias)
        return y, *torch.autograd.grad(y, leaves, grad.to(dtype))

    product = framework_grouped_gemm
    if compiled:
        product = torch.compile(product, fullgraph=True, backend="aot_eager")
    want = both_passes(grouped_gemm, torch.float32)
    for got, wanted in zip(both_passes(product, torch.bfloat16), want, strict=True):
        assert_close(got, wanted, roundings=2)


@pytest.mark.parametrize(
    ("verdict", "preferred"),
    [
        (Verdict(), False),
        (Verdict(7, 7), False),
        (Verdict(7, GROUPED), False),
        (Verdict(7, BATCHED_MXFP8), True),
    ],
)
def test_it_is_only_for_large_bfloat16_batches_where_cublaslt_is_wanted_and_unusable(
    verdict, preferred, monkeypatch
):
    monkeypatch.setattr(_framework_product, "verdict_on", lambda device: verdict)
    x, w = torch.ones(1, 16, dtype=torch.bfloat16), torch.ones(2, 16, 16, dtype=torch.bfloat16)
    assert prefers_framework(x, 256, w, w.mT) == preferred
    traced = torch.compile(lambda x: x + prefers_framework(x, 256, w, w), fullgraph=True, backend="eager")
    assert torch.equal(traced(x), x + preferred)
    torch.compiler.reset()
    with torch.autocast("cpu"):
        assert prefers_framework(x.float(), 256, w.float(), w.float()) == preferred
    assert not prefers_framework(x, 255, w, w)
    assert not prefers_framework(x.half(), 256, w.half(), w.half())
    assert not prefers_framework(x, 256, (w, w), w)
    assert not prefers_framework(x, 256, w, w[..., :12].contiguous())
