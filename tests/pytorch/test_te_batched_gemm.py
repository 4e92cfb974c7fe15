import pytest
import torch

from tests.pytorch.checks import assert_close
from tests.pytorch.test_batched_gemm import matrices, reference
from tests.pytorch.test_batched_linear import attach_main_grad, data_for
from tests.pytorch.test_te_grouped_linear import each_write
from turnout.te import pytorch as te
from turnout.te.common.recipe import MXFP8BlockScaling, NVFP4BlockScaling


def layer_on(device, **options):
    return te.BatchedGEMM(3, 64, 32, device=device, dtype=torch.bfloat16, **options)


@pytest.mark.parametrize("batch_dim", [-2, 0])
@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_both_passes_follow_autocast(device, batch_dim, recipe):
    layer = layer_on(device, batch_dim=batch_dim)
    assert {name: t.shape for name, t in layer.state_dict().items()} == {"weight": (3, 32, 64)}
    x, grad = data_for(device, batch_dim)
    with te.autocast(enabled=recipe is not None, recipe=MXFP8BlockScaling()):
        out = layer(x.requires_grad_())
    out.backward(grad)
    want = reference(x, layer.weight.mT, None, grad, batch_dim, recipe)
    assert_close(matrices(out, batch_dim), want[0], dtype=x.dtype)
    assert_close(matrices(x.grad, batch_dim), want[1], dtype=x.dtype)
    assert_close(layer.weight.grad, want[2].mT)


@pytest.mark.parametrize("into_main_grad", [False, True])
def test_a_weight_in_mxfp8_alone(device, into_main_grad):
    with te.quantized_model_init(preserve_high_precision_init_val=True):
        layer = layer_on(device)
    master = layer.weight.get_high_precision_init_val().to(device, torch.float32)
    x, grad = data_for(device)
    for _ in range(2):
        layer.zero_grad()
        main_grad = attach_main_grad(layer) if into_main_grad else None
        with te.autocast():
            out = layer(x)
        out.backward(grad)
        want = reference(x, master.mT, None, grad, recipe="mxfp8")
        assert_close(matrices(out, -2), want[0], dtype=x.dtype)
        assert_close(main_grad if into_main_grad else layer.weight.grad, want[2].mT)
        assert (layer.weight.grad is None) == into_main_grad
        master += torch.randn_like(master)
        layer.weight.quantize_(master)


@each_write
def test_requantizing_between_the_passes_is_noticed(write):
    with te.quantized_model_init():
        layer = layer_on("cpu")
    x, grad = data_for("cpu")
    out = layer(x.requires_grad_())
    with torch.no_grad():
        write(layer.weight, torch.ones(32, 64))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.backward(grad)


def test_checkpoints_hold_plain_values(device):
    with te.quantized_model_init():
        packed, other = layer_on(device), layer_on(device)
    plain = layer_on(device)
    state = packed.state_dict()
    assert type(state["weight"]) is torch.Tensor
    plain.load_state_dict(state)
    other.load_state_dict(plain.state_dict())
    assert torch.equal(other.weight.dequantize(), plain.weight)
    other.reset_parameters()
    assert not torch.equal(other.weight.dequantize(), plain.weight)


def test_what_is_not_supported_is_refused_by_name():
    x, _ = data_for("cpu")
    with te.autocast(recipe=NVFP4BlockScaling()), pytest.raises(NotImplementedError, match="got 'nvfp4'"):
        layer_on("cpu")(x)
    with (
        te.quantized_model_init(recipe=NVFP4BlockScaling()),
        pytest.raises(NotImplementedError, match="nvfp4"),
    ):
        layer_on("cpu")
    with pytest.raises(ValueError, match="BatchedGEMM: batch_dim must be 0 or -2, got 1"):
        layer_on("cpu", batch_dim=1)
    with pytest.raises(TypeError, match="must be a tensor, got list"):
        layer_on("cpu")([1.0])


@pytest.mark.parametrize("buffer_type", [None, torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("batch_dim", "quantized"), [(-2, False), (0, True)])
def test_batched_linear_has_a_bias_and_follows_megatrons_main_grad(device, batch_dim, quantized, buffer_type):
    options = {
        "device": device,
        "dtype": torch.bfloat16,
        "accumulate_into_main_grad": buffer_type is not None,
    }
    with te.quantized_model_init(quantized, preserve_high_precision_init_val=True):
        layer = te.ops.BatchedLinear(
            3, 64, 32, input_batch_dim=batch_dim, init_method=torch.Tensor.normal_, **options
        )
    weight = layer.weight.get_high_precision_init_val().to(device) if quantized else layer.weight
    assert weight.std() > 0.9
    assert not layer.bias.any()
    torch.nn.init.normal_(layer.bias)
    vars(layer.weight).update(
        main_grad=torch.zeros_like(weight, dtype=buffer_type), grad_added_to_main_grad=False
    )
    x, grad = data_for(device, batch_dim)
    with te.autocast():
        out = layer(x)
    out.backward(grad)
    want = reference(x, weight.mT, layer.bias, grad, batch_dim, "mxfp8")
    assert_close(matrices(out, batch_dim), want[0], dtype=x.dtype)
    assert_close(layer.weight.main_grad if buffer_type else layer.weight.grad, want[2].mT)
    assert_close(layer.bias.grad, matrices(grad, batch_dim).double().sum(1))
    assert layer.weight.grad is not None
    assert layer.weight.grad_added_to_main_grad == (buffer_type is not None)
