"""Backward passes for chosen inputs, as zero-bubble pipelines run them, and results that are written to."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from turnout.torch import (
    BatchedLinear,
    batched_gemm,
    combine,
    dispatch,
    experts,
    grouped_gemm,
    grouped_mm,
    plan,
    quantize,
    route,
    sorted_experts,
)

from .checks import assert_close


def ids_for(x):
    return torch.arange(x.numel() // 16, device=x.device).view(*x.shape[:-1], 2) % 3


def sizes_for(x):
    return torch.tensor([1, 3, 2], device=x.device)


def down(w):
    return torch.ones_like(w).mT.detach() / 8


# Each takes x [6, 32] and w [3, 32, 16].
PRODUCTS = {
    "experts": lambda x, w, main_grad, **options: experts(
        x, ids_for(x), x.new_ones(6, 2), w, down(w), activation="silu", main_grad_up=main_grad, **options
    ),
    "experts, down": lambda x, w, main_grad, **options: experts(
        x,
        ids_for(x),
        x.new_ones(6, 2),
        down(w).mT,
        w.mT,
        activation="silu",
        main_grad_down=None if main_grad is None else main_grad.mT,
        **options,
    ),
    "sorted_experts": lambda x, w, main_grad, **options: sorted_experts(
        x, sizes_for(x), w, down(w), activation="silu", main_grad_up=main_grad, **options
    ),
    "grouped_gemm": lambda x, w, **options: grouped_gemm(x, w, sizes_for(x), **options),
    "batched_gemm": lambda x, w, **options: batched_gemm(x.view(2, 3, 32), w, **options),
}
each_product = pytest.mark.parametrize("product", PRODUCTS.values(), ids=PRODUCTS)


def leaves(device):
    return [torch.randn(shape, device=device, requires_grad=True) for shape in ((6, 32), (3, 32, 16))]


class Results(TorchDispatchMode):
    """The sorted shapes of what turnout's operators return."""

    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        if function.namespace == "turnout":
            self.shapes += [sorted(t.shape) for t in tree_leaves(results) if t is not None]
        return results


@each_product
@pytest.mark.parametrize("is_leaf", [True, False])
def test_a_pass_for_the_input_computes_no_weight_gradient(device, product, is_leaf):
    x, w = leaves(device)
    loss = product(x, w if is_leaf else 1 * w, main_grad=None).square().sum()
    with Results() as whole:
        want = torch.autograd.grad(loss, (x, w), retain_graph=True)
    with Results() as partial:
        (got,) = torch.autograd.grad(loss, x, retain_graph=True)
        loss.backward(inputs=[x], retain_graph=True)
    assert sorted(w.shape) in whole.shapes
    assert sorted(w.shape) not in partial.shapes
    loss.backward(inputs=[w])
    assert all(map(torch.equal, (got, x.grad, w.grad), (want[0], *want)))


@each_product
@pytest.mark.parametrize("recipe", [None, "mxfp8"])
@pytest.mark.parametrize("second", ["inputs", "grad", "everything"])
def test_main_grad_is_counted_once_when_the_weights_pass_comes_later(device, product, recipe, second):
    x, w = leaves(device)
    want, got = torch.zeros(2, *w.shape, device=device).unbind()
    product(x, w, main_grad=want, recipe=recipe).square().sum().backward()
    loss = product(x, w, main_grad=got, recipe=recipe).square().sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    assert not got.any()
    if second == "grad":
        torch.autograd.grad(loss, w, allow_unused=True)
    else:
        loss.backward(inputs=[w] if second == "inputs" else None)
    assert want.any()
    assert torch.equal(got, want)
    assert w.grad is None


@pytest.mark.parametrize("as_module", [False, True])
def test_a_quantized_weights_main_grad_is_counted_once(device, as_module):
    x = torch.randn(2, 3, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    layer = BatchedLinear(3, 32, 16, False, quantized_weight=True, device=device, dtype=torch.bfloat16)
    main_grad = layer.weight.main_grad = torch.zeros(3, 16, 32, device=device)
    w = quantize(layer.weight.dequantize(), "mxfp8", batch_dim=0).mT
    loss = (layer(x) if as_module else batched_gemm(x, w, main_grad=main_grad.mT)).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    assert not main_grad.any()
    loss.backward()
    assert_close(main_grad, x.detach().double().sum(0)[:, None].expand(3, 16, 32))


def test_compiled_code_refuses_to_add_to_main_grad_twice():
    x, w = leaves("cpu")
    compiled = torch.compile(PRODUCTS["grouped_gemm"], fullgraph=True, backend="aot_eager")
    loss = compiled(x, w, main_grad=torch.zeros(w.shape)).sum()
    torch.autograd.grad(loss, x, retain_graph=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward(inputs=[w])


def combined(x, w):
    sorting = plan(ids_for(x), 3)
    return combine(dispatch(x, sorting), sorting)


# Each takes x [3, 3, 32] and w [3, 32, 16].
WITH_LEADING_AXES = {
    "experts": lambda x, w: experts(x, ids_for(x), x.new_ones(3, 3, 2), w, w.mT, activation="silu"),
    "combine": combined,
    "route": lambda x, w: route(x, 2).weights,
    "batched_gemm": batched_gemm,
    "batched_gemm, four axes": lambda x, w: batched_gemm(x[:, None], w, batch_dim=0),
    "batched_gemm, packed": lambda x, w: batched_gemm(x.bfloat16(), quantize(w.mT, "mxfp4", batch_dim=0).mT),
    "grouped_mm": grouped_mm,
    "grouped_mm, columns": lambda x, w: grouped_mm(x[:, :1], w[0], offs=sizes_for(x).cumsum(0)),
}


@pytest.mark.filterwarnings("ignore:turnout quantizes")
@pytest.mark.parametrize("function", WITH_LEADING_AXES.values(), ids=WITH_LEADING_AXES)
def test_a_write_to_a_result_keeps_its_hooks(device, function):
    """FSDP gathers the weights for the backward pass in such a hook, which a view would lose."""
    x, w = (torch.randn(shape, device=device, requires_grad=True) for shape in ((3, 3, 32), (3, 32, 16)))
    want = torch.autograd.grad(function(x, w).square().sum(), x)[0]
    y, seen = function(x, w), []
    y.register_hook(seen.append)
    y += 0
    assert torch.equal(torch.autograd.grad(y.square().sum(), x)[0], want)
    assert len(seen) == 1
