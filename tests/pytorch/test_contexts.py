"""A call leaves the CUDA context that it found, and runs in it."""

import ctypes

import pytest
import torch

from turnout.torch import grouped_gemm


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_green_context_stays_current(gpu):
    x = torch.randn(300, 64, device=gpu, dtype=torch.bfloat16)
    w = torch.randn(2, 64, 256, device=gpu, dtype=torch.bfloat16)
    sizes = torch.tensor([100, 200], device=gpu)
    want = grouped_gemm(x, w, sizes)
    torch.cuda.synchronize()
    primary = current_context()
    contexts = pytest.importorskip("torch.cuda.green_contexts")
    green = contexts.GreenContext.create(num_sms=16, device_id=torch.cuda.current_device())
    green.set_context()
    try:
        before = current_context()
        got = grouped_gemm(x, w, sizes)
        after = current_context()
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert after == before != primary
    assert torch.equal(got, want)
