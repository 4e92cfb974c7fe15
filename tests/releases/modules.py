"""Modules of every kind, and a training step that shows whether one came back whole."""

import torch

import turnout.te.pytorch as te
from tests.releases.tensors import waves
from turnout.te.common import recipe
from turnout.torch import BatchedLinear, GroupedLinear, MoE, MXFP8Weight

RECIPES = ["MXFP8BlockScaling", "NVFP4BlockScaling", "Float8CurrentScaling", "Float8BlockScaling"]
WIDTH = 16
BFLOAT16 = {"dtype": torch.bfloat16}
EVERY_PARAMETER = {
    **dict.fromkeys(["router_bias", "selection_bias", "expert_bias", "shared_gate", "float32_router"], True),
    **{"score": "sigmoid", "normalize": True, "scale": 2.5, "num_groups": 2, "group_topk": 1},
    **{"activation": "swiglu_oai", "alpha": 1.5, "limit": 0.5, "interleaved": True},
    **{"shared_size": 2, "balance_coeff": 0.5, "z_coeff": 0.25},
}


def _te_linear(**options):
    return te.GroupedLinear(2, WIDTH, 4, device="cpu", **options)


def _quantized(name, make):
    with te.quantized_model_init(recipe=getattr(recipe, name)()):
        return make()


# A release's files are named after these keys, so an entry never changes.
MODULES = {
    "moe": lambda: MoE(WIDTH, 2, 4, 2),
    "moe_every_parameter": lambda: MoE(WIDTH, 2, 4, 2, **EVERY_PARAMETER),
    "moe_recipe": lambda: MoE(
        WIDTH, 4, 2, 2, activation="relu2", weight_inputs=True, recipe="mxfp8", **BFLOAT16
    ),
    "grouped_linear": lambda: GroupedLinear(2, WIDTH, 4),
    "grouped_linear_recipe": lambda: GroupedLinear(2, WIDTH, 4, bias=False, recipe="fp8", **BFLOAT16),
    "batched_linear": lambda: BatchedLinear(2, WIDTH, 4),
    "batched_linear_quantized": lambda: BatchedLinear(2, WIDTH, 4, quantized_weight=True, **BFLOAT16),
    "te_grouped_linear": _te_linear,
    "te_grouped_linear_single": lambda: _te_linear(single_grouped_weight=True, single_grouped_bias=True),
    "te_grouped_linear_delayed": lambda: _te_linear(bias=False, delay_wgrad_compute=True),
    **{
        f"te_grouped_linear_{name}": lambda name=name: _quantized(
            name, lambda: _te_linear(params_dtype=torch.bfloat16)
        )
        for name in RECIPES
    },
    "te_batched_gemm": lambda: te.BatchedGEMM(2, WIDTH, 4),
    "te_batched_gemm_quantized": lambda: _quantized(
        RECIPES[0], lambda: te.BatchedGEMM(2, WIDTH, 4, **BFLOAT16)
    ),
}


def settings(module):
    """The public attributes that are plain values, and the parameters in an optimizer's order."""
    plain = {name: v for name, v in vars(module).items() if isinstance(v, int | float | str | None)}
    public = {name: v for name, v in plain.items() if not name.startswith("_")}
    return {"attributes": public, "parameters": [name for name, _ in module.named_parameters()]}


def step(module):
    """The result and the gradients of one forward and backward pass."""
    x = torch.tensor(waves(6, 2, WIDTH), dtype=next(module.parameters()).dtype, requires_grad=True)
    results = {}
    if isinstance(getattr(module, "weight", None), MXFP8Weight):
        results["main_grad"] = module.weight.main_grad = torch.zeros(module.weight.shape)
    if isinstance(module, MoE):
        y, loss = module(x, full_output=True)[:2]
    elif isinstance(module, GroupedLinear | te.GroupedLinear):
        y, loss = module(x.view(12, WIDTH), torch.tensor([5, 7])), 0
    else:
        y, loss = module(x), 0
    (y.float().square().sum() + loss).backward()
    if isinstance(module, te.GroupedLinear):
        module.backward_dw()
    if isinstance(module, MoE) and module.selection_bias is not None:
        module.update_bias(0.125)
        results["selection_bias"] = module.selection_bias
    results |= {"y": y, "grad x": x.grad}
    results |= {f"grad {name}": p.grad for name, p in module.named_parameters() if p.grad is not None}
    return {name: value.detach().clone() for name, value in results.items()}


def te_objects():
    """What a training script's configuration may hold, by name."""
    quantizers = {
        "MXFP8Quantizer": te.MXFP8Quantizer(te.DType.kFloat8E5M2),
        "NVFP4Quantizer": te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
    }
    return {name: getattr(recipe, name)() for name in RECIPES} | quantizers


def use(te_object):
    """What a recipe or a quantizer makes of fixed values."""
    x = torch.tensor(waves(12, WIDTH), dtype=torch.bfloat16)
    if isinstance(te_object, te.Quantizer):
        return te_object(x).dequantize(columnwise=True)
    layer = _te_linear(params_dtype=x.dtype, init_method=lambda w: w.copy_(x[:4]))
    with te.autocast(recipe=te_object):
        return layer(x, [5, 7]).detach()
