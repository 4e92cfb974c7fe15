"""Recipes with other options, against products of operands that were quantized apart."""

import pytest
import torch

import turnout.te.pytorch as te
from tests.pytorch import quantized_reference as reference
from tests.pytorch.checks import assert_close
from turnout.te.common import recipe as recipes
from turnout.torch import experts, grouped_gemm, quantize

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes")

SIZES, IN, OUT = [150, 0, 42], 160, 96
HYBRID, E4M3, EVERY_ROLE = recipes.Format.HYBRID, recipes.Format.E4M3, ("activation", "weight", "gradient")
NEAREST = {"gradient": {"seed": None}}
# TransformerEngine's recipe, and what it changes in the options of `quantize` for each role.
CASES = {
    "mxfp8_hybrid": (recipes.MXFP8BlockScaling(fp8_format=HYBRID), {"gradient": {"format": "mxfp8_e5m2"}}),
    "fp8_block_hybrid": (recipes.Float8BlockScaling(fp8_format=HYBRID), {"gradient": {"format": "fp8_e5m2"}}),
    "fp8_e4m3": (recipes.Float8CurrentScaling(fp8_format=E4M3), {"gradient": {"format": "fp8"}}),
    "powers of two": (
        recipes.Float8CurrentScaling(use_power_2_scales=True),
        {role: {"pow2": True} for role in EVERY_ROLE},
    ),
    "float32 scales": (
        recipes.Float8BlockScaling(use_f32_scales=True),
        {role: {"pow2": False} for role in EVERY_ROLE},
    ),
    "to nearest": (recipes.NVFP4BlockScaling(disable_stochastic_rounding=True), NEAREST),
    "no transform": (recipes.NVFP4BlockScaling(disable_rht=True), {}),
    "1x16 weights": (
        recipes.NVFP4BlockScaling(disable_2d_quantization=True, disable_stochastic_rounding=True),
        NEAREST | {"weight": {"block": None}},
    ),
}
NAMED = ["mxfp8_hybrid", "fp8_block_hybrid", "fp8_e4m3"]


class Changed(reference.Recipe):
    def __init__(self, case, seed=None):
        self.recipe, self.changes = CASES[case]
        super().__init__(self.recipe.name, seed)

    def _options(self, role):
        return super()._options(role) | self.changes.get(role, {})

    def _down_columns(self, matrix, role):
        if not getattr(self.recipe, "disable_rht", False):
            return super()._down_columns(matrix, role)
        return reference.exact(quantize(matrix, rowwise=False, columnwise=True, **self._options(role)))

    def check(self, results, x, w, grad, sizes=SIZES):
        passes = (self.forward, x, w), (self.input_gradient, grad, w), (self.weight_gradient, x, grad)
        for got, (product, left, right) in zip(results, passes, strict=True):
            assert_close(got, product(left.detach(), right.detach(), sizes), fp8=self.fp8)


def operands(device):
    shapes = (sum(SIZES), IN), (len(SIZES), IN, OUT), (sum(SIZES), OUT)
    x, w, grad = (reference.uneven(*shape, device=device) for shape in shapes)
    return x.requires_grad_(), w.requires_grad_(), grad


@pytest.mark.parametrize("weights", ["fresh", "kept", "quantized"])
@pytest.mark.parametrize("case", CASES)
def test_grouped_linear_has_the_numerics_asked_for(device, case, weights):
    (x, w, grad), recipe = operands(device), CASES[case][0]
    with te.quantized_model_init(weights == "quantized", recipe):
        layer = te.GroupedLinear(
            3, IN, OUT, bias=False, params_dtype=x.dtype, device=device, single_grouped_weight=True
        )
    layer.weight.data.copy_(w.detach().mT)
    want = Changed(case, reference.next_seed(device))
    with te.autocast(recipe=recipe):
        y = layer(x, SIZES, is_first_microbatch=True if weights == "kept" else None)
    y.backward(grad)
    want.check((y, x.grad, layer.weight.grad.mT), x, w, grad)


@pytest.mark.parametrize("name", NAMED)
def test_turnouts_own_functions_take_them_by_name(device, name):
    x, w, grad = operands(device)
    y = grouped_gemm(x, w, torch.tensor(SIZES, device=device), recipe=name)
    Changed(name).check((y, *torch.autograd.grad(y, (x, w), grad)), x, w, grad)


@pytest.mark.parametrize("name", NAMED)
def test_experts_differ_from_the_default_in_their_gradients_alone(device, name):
    x, w, _ = operands(device)
    ids, grad = torch.randint(3, (len(x), 1), device=device), torch.randn_like(x)
    results = []
    for recipe in (name, CASES[name][0].name):
        y = experts(x, ids, torch.ones_like(ids).float(), w, w.mT, activation="silu", recipe=recipe)
        results.append((y, *torch.autograd.grad(y, (x, w), grad)))
    errors = [reference.relative_error(ours, default) for ours, default in zip(*results, strict=True)]
    assert errors[0] == 0
    assert all(0.02 < error < 0.15 for error in errors[1:])


@pytest.mark.parametrize("batch_dim", [0, -2])
def test_batched_linear_takes_hybrid_mxfp8(device, batch_dim):
    x, w, grad = operands(device)
    layer = te.BatchedLinear(3, IN, OUT, input_batch_dim=batch_dim, dtype=x.dtype, device=device)
    layer.weight.data.copy_(w.detach().mT)
    with te.autocast(recipe=CASES["mxfp8_hybrid"][0]):
        y = layer(x.view(3, 2, 32, IN).movedim(0, batch_dim))
    assert y.is_contiguous()
    y = y.movedim(batch_dim, 0).reshape(-1, OUT)
    y.backward(grad)
    Changed("mxfp8_hybrid").check((y, x.grad, layer.weight.grad.mT), x, w, grad, [64] * 3)


def test_weights_that_were_quantized_otherwise_are_refused():
    with te.quantized_model_init(recipe=recipes.NVFP4BlockScaling()):
        layer = te.GroupedLinear(3, IN, OUT, device="cpu")
    with te.autocast(recipe=CASES["1x16 weights"][0]), pytest.raises(ValueError, match="that of the weights"):
        layer(torch.zeros(sum(SIZES), IN), SIZES)
