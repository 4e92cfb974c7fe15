"""What the C API's callers can do about memory: overwrite the pre-activations, and lend rows of scratch."""

import pytest
import torch

from turnout import _C
from turnout.torch import _experts_ops, experts

from .experts_reference import differentiate, random_layer
from .quantized_reference import quantize_weight, relative_error


def assert_same_in_place(monkeypatch, layer, function=experts, **options):
    grad_out = torch.randn_like(layer["x"])
    want = differentiate(function, layer, grad_out, **options)
    call, overwritten = _experts_ops._call, []

    def in_place(library, operation, fields, options, outputs):
        grad = outputs.get("grad_preactivation")
        if grad is not None:
            fields = fields | {"preactivation": grad.copy_(fields["preactivation"])}
            overwritten.append(grad)
        call(library, operation, fields, options, outputs)

    monkeypatch.setattr(_experts_ops, "_call", in_place)
    got = differentiate(function, layer, grad_out, **options)
    assert len(overwritten) == 1
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"tokens": 3}, {}),
        ({"tokens": 1500, "n": 648, "bias": True}, {"activation": "swiglu_oai", "interleaved": True}),
        ({"tokens": 700, "n": 328, "pair": True}, {"weight_inputs": True}),
        ({"d": 70, "n": 131, "gated": False}, {"activation": "gelu"}),
        ({"n": 133, "dtype": torch.float32}, {"expert_offset": 2}),
    ],
    ids=str,
)
def test_the_gradient_may_overwrite_the_preactivations(device, monkeypatch, sizes, options):
    assert_same_in_place(monkeypatch, random_layer(device, **{"d": 64, "experts": 4} | sizes), **options)


@pytest.mark.parametrize("tokens", [8, 700])
@pytest.mark.parametrize("format", [{"format": "mxfp4"}, {"format": "fp8", "block": (128, 128)}], ids=str)
def test_and_so_with_packed_weights(device, monkeypatch, format, tokens):
    layer = random_layer(device, tokens=tokens, d=128, n=256, experts=4)
    packed = {name: quantize_weight(layer.pop(name), **format) for name in ("w_up", "w_down")}
    assert_same_in_place(monkeypatch, layer, lambda **rest: experts(**rest, **packed))


def lend_rows(monkeypatch, columns):
    call = _experts_ops._call

    def with_rows(library, operation, fields, options, outputs):
        rows = fields["x"].new_full((fields["ids"].numel(), columns), torch.nan)
        call(library, operation, fields, options, outputs | {"row_scratch": rows})

    monkeypatch.setattr(_experts_ops, "_call", with_rows)


@pytest.mark.parametrize("columns", [520, 256, 37])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ({"tokens": 5}, {}),
        ({"bias": True, "pair": True, "out_in": False}, {"expert_offset": 1}),
        ({}, {"weight_inputs": True}),
        ({"n": 904, "experts": 2}, {}),  # Wide enough for sorted copies.
        ({"dtype": torch.float32}, {}),
    ],
    ids=str,
)
def test_rows_of_any_width_give_the_same_results(device, monkeypatch, sizes, options, columns):
    layer = random_layer(device, **{"tokens": 200, "d": 520, "n": 32, "experts": 4} | sizes)
    want = differentiate(experts, layer, layer["x"], **options)
    lend_rows(monkeypatch, columns)
    got = differentiate(experts, layer, layer["x"], **options)
    for (
        name
    ) in want:  # Rows that are not aligned get other kernels, which may round a few elements otherwise.
        assert relative_error(got[name], want[name]) < torch.finfo(layer["x"].dtype).eps * 4, name


def saved_bytes(operation, columns, n=256, **more):
    """By how much lent rows shrink the workspace on a GPU, for 4096 slots of 1024 bfloat16 columns."""

    def spec(*shape):
        return _C.TensorSpec(shape, 4, 16, True)

    shapes = {"x": (2048, 1024), "weights": (2048, 2), "w_up": (4, 1024, 2 * n), "w_down": (4, n, 1024)}
    shapes |= dict.fromkeys(("preactivation", "grad_preactivation"), (4096, 2 * n))
    shapes |= dict.fromkeys(("out", "grad_out", "grad_x"), shapes["x"])
    fields = {name: spec(*shape) for name, shape in shapes.items()} | more
    fields["ids"] = _C.TensorSpec((2048, 2), 0, 32, True)
    query = getattr(_C, operation).workspace_bytes
    return query(**fields) - query(**fields, row_scratch=spec(4096, columns))


def test_the_workspace_leaves_out_the_rows_that_are_lent():
    rows = 4096 * 1024 * 2
    for operation in ("experts", "experts_up_backward"):
        assert saved_bytes(operation, 1024) == saved_bytes(operation, 256) == rows
    assert saved_bytes("experts", 256, batch_invariant=True) == 0
    for operation in ("experts", "experts_down_backward"):  # These make a sorted copy of whole rows.
        assert (saved_bytes(operation, 1024, n=1024), saved_bytes(operation, 256, n=1024)) == (rows, 0)


@pytest.mark.parametrize("columns", [0, 1025])
def test_lent_rows_are_no_wider_than_the_tokens(columns):
    with pytest.raises(ValueError, match=f"row_scratch must have from 1 to 1024 columns, got {columns}"):
        saved_bytes("experts", columns)
