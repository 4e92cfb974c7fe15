"""A call's record crosses a registered operator whole, whichever tool traces it."""

import inspect
import io
import math

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from turnout._rules.experts import ExpertOptions
from turnout.torch import batched_gemm, experts, grouped_gemm, quantize

BF16 = torch.bfloat16


class Layer(torch.nn.Module):
    """Has options of every type, and a quantized weight."""

    def forward(self, x, ids, weights, up, down):
        packed = quantize(down.mT.contiguous(), "mxfp4", batch_dim=0).mT
        options = {"activation": "swiglu_oai", "alpha": 1.5, "limit": math.inf, "interleaved": True}
        y = experts(x, ids, weights, up, packed, expert_offset=1, **options)
        y = grouped_gemm(y, down, ids.new_full((2,), 2), recipe="mxfp8")
        return batched_gemm(torch.stack([x, y], 1), down)


def arguments(tokens):
    values = [torch.randn(shape, dtype=BF16) for shape in ((tokens, 32), (2, 32, 64), (2, 32, 32))]
    return values[0].requires_grad_(), torch.randint(4, (tokens, 2)), torch.rand(tokens, 2), *values[1:]


def exported(module, example):
    tokens = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(module, example, dynamic_shapes=(tokens, tokens, tokens, None, None))
    torch.export.save(program, file := io.BytesIO())
    return torch.export.load(file).module()


TRACERS = {
    "export": exported,
    "make_fx": lambda module, example: make_fx(module, tracing_mode="symbolic")(*example),
    "compile": lambda module, _: torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager"),
}


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_layer_gives_the_same_bits_for_other_lengths(tracer):
    traced = TRACERS[tracer](Layer(), arguments(7))
    for tokens in (7, 11):
        given = arguments(tokens)
        got, want = traced(*given), Layer()(*given)
        assert torch.equal(got, want)
        assert torch.equal(*(torch.autograd.grad(y.sum(), given[0])[0] for y in (got, want)))


def test_fake_tensors_give_the_shape():
    with FakeTensorMode():
        assert Layer()(*arguments(7)).shape == (7, 2, 32)


def test_the_defaults_in_the_signature_are_the_librarys():
    parameters = inspect.signature(experts).parameters
    defaults = {name: parameters[name].default for name in ExpertOptions.__annotations__}
    assert torch.equal(experts(*(given := arguments(7)), **defaults), experts(*given))
    assert [name for name in defaults if f"{name}: " not in experts.__doc__] == []


def test_a_field_that_is_no_option_is_refused():
    with pytest.raises(TypeError, match="unexpected keyword argument 'accumulate'"):
        experts(*arguments(7), accumulate=True)
