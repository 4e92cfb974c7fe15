"""The table's entries for the batched products."""

from dataclasses import replace

import torch

from tests.pytorch.contract.problem import Operation
from tests.pytorch.contract.quantized_products import RecipeProduct, with_recipe
from tests.pytorch.contract.values import coarse, weight
from tests.pytorch.quantized_reference import Recipe
from turnout.torch import batched_gemm, strided_batched_gemm


def build_batched(case):
    batch_dim = case.pick("batch_dim", [-2, 0])
    leading = (case.experts, case.tokens) if batch_dim == 0 else (case.tokens, case.experts)
    bias_case = replace(case, dtype=case.pick("bias_dtype", [case.dtype, torch.float32]))
    return {
        "x": coarse(case, *leading, case.width),
        "w": weight(case, case.experts, case.width, case.inner),
        **({"bias": coarse(bias_case, case.experts, case.inner)} if case.pick("bias", [True, False]) else {}),
        "batch_dim": batch_dim,
        "out_dtype": case.pick("out_dtype", [None, None, torch.float32]),
        "grad_out": coarse(case, *leading, case.inner),
    }


def batched_reference(case, x, w, batch_dim, out_dtype, bias=None, recipe=None):
    x = x.movedim(batch_dim, 0)
    if recipe is None:
        out = x @ w
    else:
        rows = RecipeProduct.apply(x.flatten(0, 1), w, [x.shape[1]] * len(w), Recipe(recipe), case.dtype)
        out = rows.unflatten(0, x.shape[:2])
    return (out if bias is None else out + bias[:, None]).movedim(0, batch_dim)


def build_strided(case):
    return {
        "a": weight(case, case.experts, case.width, case.inner),
        "b": coarse(case, case.experts, case.tokens, case.width),
        "c": coarse(replace(case, dtype=torch.float32), case.experts, case.tokens, case.inner),
    }


def call_strided(a, b, c):
    """A row-major `b @ a` is the column-major `a @ b`, so each matrix goes in as it lies."""
    transpose_a = a.stride(2) != 1
    stored = {"a": a.mT if transpose_a else a, "b": b, "c": c, "d": b.new_empty(c.shape)}
    stored = {
        name: tensor if tensor.stride(2) == 1 else tensor.contiguous() for name, tensor in stored.items()
    }
    steps = {f"ld{name}": max(tensor.stride(1), tensor.shape[2], 1) for name, tensor in stored.items()}
    steps |= {f"stride_{name}": tensor.stride(0) for name, tensor in stored.items()}
    sizes = {"batch_count": len(a), "m": a.shape[2], "n": b.shape[1], "k": a.shape[1]}
    return strided_batched_gemm(**stored, **steps, **sizes, transpose_a=transpose_a, alpha=0.5, beta=-2.0)


OPERATIONS = [
    Operation("batched_gemm", build_batched, batched_gemm, batched_reference, is_product=True),
    Operation(
        "batched_gemm-recipe",
        with_recipe(build_batched, "mxfp8"),
        batched_gemm,
        batched_reference,
        roundings=2,
        quantizes=True,
        is_product=True,
    ),
    Operation(
        "strided_batched_gemm",
        build_strided,
        call_strided,
        lambda case, a, b, c: 0.5 * b @ a - 2 * c,
        is_product=True,
        is_adapter=True,
    ),
]
