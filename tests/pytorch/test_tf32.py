"""Float32 products use TF32 exactly when PyTorch's own may."""

import contextlib

import pytest
import torch

from turnout import _C

from .test_partial_backward import PRODUCTS, each_product, leaves

MATMUL = torch.backends.cuda.matmul
SETTINGS = {
    "default": (lambda: None, False),
    "allow_tf32": (lambda: setattr(MATMUL, "allow_tf32", True), True),
    "allow_tf32 off": (lambda: setattr(MATMUL, "allow_tf32", False), False),
    "high": (lambda: torch.set_float32_matmul_precision("high"), True),
    "fp32_precision": (lambda: setattr(MATMUL, "fp32_precision", "tf32"), True),
    "for all backends": (lambda: setattr(torch.backends, "fp32_precision", "tf32"), True),
    "ieee": (lambda: setattr(MATMUL, "fp32_precision", "ieee"), False),
}


@contextlib.contextmanager
def setting(name):
    holders = (torch.backends, MATMUL, torch.backends.mkldnn.matmul)
    before = [holder.fp32_precision for holder in holders]
    SETTINGS[name][0]()
    try:
        yield SETTINGS[name][1]
    finally:
        torch.set_float32_matmul_precision("highest")
        for holder, precision in zip(holders, before, strict=True):
            holder.fp32_precision = precision


@pytest.fixture
def flags(monkeypatch):
    """The `allow_tf32` of each call of the library."""
    seen = []

    class Witness:
        def __getattr__(self, name):
            def call(*more, **keywords):
                seen.append(any(fields.get("allow_tf32") for fields in (keywords, *more)))
                getattr(_C, name)(*more, **keywords)

            return call

    monkeypatch.setattr("turnout.torch._operator._LIBRARY", Witness())
    return seen


def step(product, x, w):
    y = product(x, w, main_grad=None)
    return y, *torch.autograd.grad(y, (x, w), torch.ones_like(y))


@each_product
@pytest.mark.parametrize("name", SETTINGS)
def test_every_pass_follows_the_setting(flags, product, name):
    x, w = leaves("cpu")
    with setting(name) as allowed:
        step(product, x, w)
        product(x, w, main_grad=torch.zeros(w.shape)).sum().backward()
        product(x.detach(), w.detach(), main_grad=None)
    assert set(flags) == {allowed}


def test_compiled_code_follows_a_change_of_the_setting(flags):
    compiled = torch.compile(PRODUCTS["experts"], fullgraph=True, backend="aot_eager")
    for name in ("default", "fp32_precision", "default"):
        flags.clear()
        with setting(name) as allowed:
            step(compiled, *leaves("cpu"))
        assert set(flags) == {allowed}


@each_product
def test_the_cpu_keeps_float32(product):
    x, w = leaves("cpu")
    want = step(product, x, w)
    with setting("allow_tf32"):
        assert all(map(torch.equal, step(product, x, w), want))


@each_product
def test_the_gpu_is_as_exact_as_the_setting_asks(gpu, product):
    x, w = leaves("cpu")
    want = step(product, x, w)
    for name, tolerance in (("default", 1e-5), ("allow_tf32", 5e-3)):
        with setting(name):
            got = step(product, *(t.detach().to(gpu).requires_grad_() for t in (x, w)))
        for result, expected in zip(got, want, strict=True):
            assert (result.cpu() - expected).norm() <= tolerance * expected.norm()
