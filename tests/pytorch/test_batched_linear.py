import copy
import io

import pytest
import torch
from torch import nn

from tests.pytorch.checks import assert_close
from tests.pytorch.test_batched_gemm import matrices, reference
from turnout.torch import BatchedLinear, Quantized, quantize


def layer_on(device, **options):
    return BatchedLinear(3, 64, 32, device=device, dtype=torch.bfloat16, **options)


def data_for(device, batch_dim=-2):
    shape = (3, 48) if batch_dim == 0 else (48, 3)
    return (torch.randn(*shape, width, device=device, dtype=torch.bfloat16) for width in (64, 32))


def attach_main_grad(layer):
    layer.weight.main_grad = torch.zeros(layer.weight.shape, device=layer.weight.device)
    return layer.weight.main_grad


@pytest.mark.parametrize("batch_dim", [-2, 0])
@pytest.mark.parametrize("recipe", [None, "mxfp8"])
@pytest.mark.parametrize("use_main_grad", [False, True])
def test_layer(device, batch_dim, recipe, use_main_grad):
    layer = layer_on(device, batch_dim=batch_dim, recipe=recipe, use_main_grad=use_main_grad)
    assert list(layer.state_dict()) == ["weight", "bias"]
    assert 0.1 < layer.weight.abs().max() <= 0.125
    x, grad = data_for(device, batch_dim)
    main_grad = attach_main_grad(layer)
    out = layer(x)
    out.backward(grad)
    want = reference(x, layer.weight.mT, layer.bias, grad, batch_dim, recipe)
    assert_close(matrices(out, batch_dim), want[0], dtype=out.dtype)
    assert_close(main_grad if use_main_grad else layer.weight.grad, want[2].mT)
    assert (layer.weight.grad is None) == use_main_grad
    assert_close(layer.bias.grad, want[3])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_quantized_weight_trains_through_its_master_copy(device, compiled):
    layer = layer_on(device, bias=False, recipe="mxfp8", quantized_weight=True)
    assert not any(parameter.numel() for parameter in layer.parameters())
    assert {buffer.dtype for buffer in layer.buffers()} == {torch.uint8}
    addresses = [buffer.data_ptr() for buffer in layer.buffers()]
    call = torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer
    master = nn.Parameter(layer.weight.dequantize(torch.float32))
    master.grad = attach_main_grad(layer)
    optimizer = torch.optim.SGD([master], lr=0.01)
    for needs_x in (False, True, True):
        layer.weight.requantize(master)
        x, grad = data_for(device)
        want = reference(x, master.mT, None, grad, recipe="mxfp8")
        x.requires_grad_(needs_x)
        for _ in range(2):
            out = call(x)
            out.backward(grad)
        assert_close(matrices(out, -2), want[0], dtype=out.dtype)
        assert_close(master.grad, 2 * want[2].mT)
        if needs_x:
            assert_close(matrices(x.grad, -2), 2 * want[1], dtype=x.dtype)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    assert addresses == [buffer.data_ptr() for buffer in layer.buffers()]


def test_a_quantized_weight_needs_main_grad_unless_frozen(device):
    layer = layer_on(device, quantized_weight=True)
    x, grad = data_for(device)
    with pytest.raises(ValueError, match=r"weight\.main_grad"):
        layer(x)
    with torch.no_grad():
        want = layer(x)
    out = layer.requires_grad_(False)(x.requires_grad_())
    assert torch.equal(out, want)
    out.backward(grad)
    assert_close(matrices(x.grad, -2), matrices(grad, -2) @ layer.weight.dequantize().double(), dtype=x.dtype)


def test_a_parent_freezes_and_thaws_a_quantized_weight(device):
    model = nn.Sequential(layer_on("cpu", quantized_weight=True)).requires_grad_(False).to(device)
    model.load_state_dict(model.state_dict(), assign=True)
    main_grad = attach_main_grad(model[0])
    x, grad = data_for(device)
    model(x.requires_grad_()).backward(grad)
    assert not main_grad.any()
    model.requires_grad_(True)(x).backward(grad)
    assert_close(main_grad, matrices(grad, -2).mT @ matrices(x, -2))


def test_requantizing_between_the_passes_is_noticed(device):
    layer = layer_on(device, recipe="mxfp8", quantized_weight=True)
    attach_main_grad(layer)
    x, grad = data_for(device)
    out = layer(x.requires_grad_())
    layer.weight.requantize(torch.ones(layer.weight.shape))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(grad)


def reloaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, **options)


def same_state(a, b):
    a, b = a.state_dict(), b.state_dict()
    return a.keys() == b.keys() and all(torch.equal(a[name].cpu(), b[name].cpu()) for name in a)


def test_a_quantized_weight_is_saved_as_a_quantized_tensor(device):
    model = nn.Sequential(layer_on(device, quantized_weight=True))
    state = reloaded(model.state_dict())
    names = ["turnout_header", "row_data", "row_scale", "col_data", "col_scale"]
    assert list(state) == ["0.bias", *(f"0.weight.{name}" for name in names)]
    saved = Quantized.from_state_dict(state, "0.weight.")
    assert torch.equal(saved.dequantize(), model[0].weight.dequantize())
    for given in (state, state | saved.swizzle().state_dict("0.weight.")):
        other = nn.Sequential(layer_on(device, quantized_weight=True))
        other.load_state_dict(given)
        assert same_state(other, model)
    assert len(state) == 6
    assert same_state(copy.deepcopy(model), model)
    assert same_state(reloaded(model, weights_only=False), model)


def test_either_kind_of_weight_loads_the_other(device):
    plain, packed = layer_on(device, recipe="mxfp8"), layer_on(device, recipe="mxfp8", quantized_weight=True)
    packed.load_state_dict(plain.state_dict())
    x, _ = data_for(device)
    with torch.no_grad():
        assert torch.equal(packed(x), plain(x))
    plain.load_state_dict(packed.state_dict())
    assert torch.equal(plain.weight, packed.weight.dequantize())


def test_a_state_that_does_not_fit_is_refused():
    layer = layer_on("cpu", bias=False, quantized_weight=True)
    state = layer.state_dict()
    values = layer.weight.dequantize()
    for bad, message in [
        ({name: t for name, t in state.items() if "col_scale" not in name}, r"weight\.col_scale is missing"),
        (
            {name: t for name, t in state.items() if "header" not in name},
            r"weight\.turnout_header is missing",
        ),
        (quantize(values, "mxfp8_e5m2", columnwise=True, batch_dim=0).state_dict("weight."), "got .*e5m2"),
        (quantize(values, "mxfp8", batch_dim=0).state_dict("weight."), "got .*copies=row,"),
        ({"weight": values.mT}, r"weight must have shape \[3, 32, 64\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            layer.load_state_dict(bad, strict=False)
    assert "weight.row_data" in layer.load_state_dict({}, strict=False).missing_keys


def test_a_quantized_weight_follows_its_module(device):
    source = layer_on("cpu", recipe="mxfp8", quantized_weight=True)
    assigned, moved, drawn = (layer_on("meta", recipe="mxfp8", quantized_weight=True) for _ in range(3))
    assigned.load_state_dict(copy.deepcopy(source).to(device).state_dict(), assign=True)
    moved.to_empty(device=device).load_state_dict(source.state_dict())
    x, grad = data_for(device)
    for layer in (assigned, moved):
        assert same_state(layer, source)
        main_grad = attach_main_grad(layer)
        layer(x).backward(grad)
        assert main_grad.any()
    drawn.to_empty(device=device).float().reset_parameters()
    assert drawn.weight.dequantize().dtype == torch.float32
    assert 0.1 < drawn.weight.dequantize().abs().max() <= 0.125


@pytest.mark.parametrize(
    ("options", "message"),
    [({"recipe": "fp8"}, "got 'fp8'"), ({"batch_dim": -1}, "batch_dim must be 0 or -2")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=f"BatchedLinear: .*{message}"):
        layer_on("cpu", **options)
