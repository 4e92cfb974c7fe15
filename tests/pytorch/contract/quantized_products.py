"""The table's entries for products with quantized operands, and with recipes."""

from dataclasses import replace
from functools import partial

import torch

from tests.pytorch.conftest import SEED
from tests.pytorch.contract.problem import Operation
from tests.pytorch.contract.products import (
    build_experts,
    build_grouped,
    call_experts,
    corrupt_grouped,
    experts_loop,
    grouped_reference,
)
from tests.pytorch.quantized_reference import FORMATS, Recipe, exact, quantize_weight
from turnout.torch import grouped_gemm, split_quantize

WEIGHTS = ("w_up", "w_gate", "w_down")


def with_format(build, first):
    return lambda case: build(case) | {"format": case.pick("format", [first, *FORMATS])}


def with_recipe(build, *recipes):
    return lambda case: build(case) | {"recipe": case.pick("recipe", recipes)}


def values_of(case, quantized):
    """Only beside bfloat16 does a product apply the scales after its sum."""
    return exact(quantized) if case.dtype == torch.bfloat16 else quantized.dequantize(case.dtype).double()


def decoded(case, w, format):
    return values_of(case, quantize_weight(w.to(case.dtype), **FORMATS[format]))


def call_with_weight(w, format, **arguments):
    return grouped_gemm(w=quantize_weight(w, **FORMATS[format]), **arguments)


def weight_reference(case, w, format, **arguments):
    return grouped_reference(case, w=decoded(case, w, format), **arguments)


def call_with_splits(x, group_sizes, format, **arguments):
    return grouped_gemm(
        split_quantize(x, group_sizes, **FORMATS[format]), group_sizes=group_sizes, **arguments
    )


def splits_reference(case, x, group_sizes, format, **arguments):
    splits = split_quantize(x.to(case.dtype), group_sizes, **FORMATS[format])
    return grouped_reference(case, values_of(case, splits), group_sizes=group_sizes, **arguments)


class RecipeProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, sizes, recipe, dtype):
        ctx.rest = x.to(dtype), w.to(dtype), sizes, recipe
        return recipe.forward(*ctx.rest[:3])

    @staticmethod
    def backward(ctx, grad):
        x, w, sizes, recipe = ctx.rest
        grad = grad.to(x.dtype)
        return recipe.input_gradient(grad, w, sizes), recipe.weight_gradient(x, grad, sizes), None, None, None


def recipe_reference(case, x, w, group_sizes, group_offset, recipe, **rest):
    sizes = group_sizes[group_offset : group_offset + len(w)].tolist()
    first = int(group_sizes[:group_offset].sum())
    local = RecipeProduct.apply(x[first : first + sum(sizes)], w, sizes, Recipe(recipe, SEED), case.dtype)
    biases = grouped_reference(case, x[:, :0], w[:, :0], group_sizes, group_offset, **rest)
    return torch.nn.functional.pad(local, (0, 0, first, len(x) - first - len(local))) + biases


def build_smooth_experts(case):
    """Quantized sums are not exact, so they could fall on the other side of a kink than the reference's."""
    activation = case.pick("activation", ["swiglu", "geglu", "gelu", "silu"])
    return build_experts(replace(case, options=case.options | {"activation": activation}))


def call_with_weights(format, **arguments):
    weights = {
        name: quantize_weight(arguments[name], **FORMATS[format]) for name in WEIGHTS if name in arguments
    }
    return call_experts(**arguments | weights)


def weights_reference(case, format, **arguments):
    weights = {name: decoded(case, arguments[name], format) for name in WEIGHTS if name in arguments}
    return experts_loop(case, **arguments | weights)


def unquantized_experts(case, recipe, **arguments):
    """A last bit in one product can move the next one's codes by a step, so no reference is much closer.

    test_recipes.py compares product by product.
    """
    return experts_loop(case, **arguments)


# A weight's gradient reads x decoded to its type, and an inexact sum may round to the other neighbour.
product = partial(Operation, roundings=2, is_product=True, quantizes=True, corrupt=corrupt_grouped)
layer = partial(Operation, roundings=5, is_product=True, quantizes=True, has_ids=True)

OPERATIONS = [
    product(
        "grouped_gemm-weight",
        with_format(build_grouped, "nvfp4"),
        call_with_weight,
        weight_reference,
        quantized=("w",),
    ),
    product(
        "grouped_gemm-splits",
        with_format(build_grouped, "nvfp4"),
        call_with_splits,
        splits_reference,
        quantized=("x", "group_sizes"),
    ),
    product(
        "grouped_gemm-recipe", with_recipe(build_grouped, "nvfp4", "mxfp8"), grouped_gemm, recipe_reference
    ),
    product(
        "grouped_gemm-fp8",
        with_recipe(build_grouped, "fp8_block", "fp8"),
        grouped_gemm,
        recipe_reference,
        fp8=True,
    ),
    layer(
        "experts-weights",
        with_format(build_smooth_experts, "mxfp4"),
        call_with_weights,
        weights_reference,
        quantized=WEIGHTS,
    ),
    # The noise of three products in a row, whose operands have 4 significant bits, or 2.
    layer(
        "experts-recipe",
        with_recipe(build_smooth_experts, "fp8_block", "fp8", "mxfp8"),
        call_experts,
        unquantized_experts,
        noise=3 / 16,
    ),
    layer(
        "experts-nvfp4",
        with_recipe(build_smooth_experts, "nvfp4"),
        call_experts,
        unquantized_experts,
        noise=1 / 2,
    ),
]
