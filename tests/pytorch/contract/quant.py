"""The table's entries for quantizing. Each also decodes both copies, which covers `dequantize`."""

import torch

from tests.pytorch.contract.problem import Operation
from tests.pytorch.contract.values import corrupt_sizes, group_sizes, hide
from tests.pytorch.quant_reference import RECIPES, buffers_of, reference, uneven
from turnout.torch import dequantize, quantize, split_quantize

SIDES = {"row": False, "col": True}
# Undoing the Hadamard transform takes a sum, whose last bit the reference does not fix.
SCHEMES = [name for name, (_, options) in RECIPES.items() if "rht" not in options]


def scheme(case, first):
    format, options = RECIPES[case.pick("scheme", [first, *SCHEMES])]
    return {"format": format, **options}


def values(case, rows):
    return uneven(rows, max(case.width, 1), dtype=case.dtype)


def decoded(quantized):
    return {side: dequantize(quantized, columnwise=columnwise) for side, columnwise in SIDES.items()}


def build_quantize(case):
    return {"x": values(case, max(case.tokens, 1)), **scheme(case, "mxfp8-swizzled")}


def call_quantize(x, format, **options):
    quantized = quantize(x, format, columnwise=True, **options)
    return decoded(quantized) | buffers_of(quantized)


def quantize_reference(case, x, format, **options):
    results = {}
    for side, columnwise in SIDES.items():
        buffers, results[side] = reference(x, format, columnwise, **options)
        results |= {f"{side}_{name}": buffer for name, buffer in buffers.items()}
    return results


def build_split(case):
    sizes = group_sizes(case, case.experts, case.tokens - case.tokens // 8 * case.outsiders)
    x = hide(values(case, case.tokens), torch.arange(case.tokens) < sizes.sum())
    on_device = case.pick("sizes_on_device", [True, False])
    return {"x": x, "sizes": sizes if on_device else sizes.tolist(), **scheme(case, "nvfp4")}


def call_split(x, sizes, format, **options):
    """The counts of codes that are not zero show whether the gaps between the splits were written."""
    splits = split_quantize(x, sizes, format, columnwise=True, **options)
    return decoded(splits) | {f"{side}_codes": getattr(splits, side).data.count_nonzero() for side in SIDES}


def split_reference(case, x, sizes, format, **options):
    results = {side: torch.zeros_like(x) for side in SIDES} | {
        f"{side}_codes": torch.tensor(0) for side in SIDES
    }
    begin = 0
    for size in filter(None, map(int, sizes)):
        alone = quantize_reference(case, x[begin : begin + size], format, **options)
        for side in SIDES:
            results[side][begin : begin + size] = alone[side]
            results[f"{side}_codes"] += alone[f"{side}_data"].count_nonzero()
        begin += size
    return results


def corrupt_split(arguments):
    bad, clamped = corrupt_sizes(arguments["sizes"], len(arguments["x"]))
    return {"x": arguments["x"].nan_to_num(0), "sizes": bad}, {"sizes": clamped}


OPERATIONS = [
    Operation("quantize", build_quantize, call_quantize, quantize_reference, roundings=0),
    Operation(
        "split_quantize",
        build_split,
        call_split,
        split_reference,
        roundings=0,
        corrupt=corrupt_split,
        past_limit=({"experts": 8193}, "at most 8192 splits, got 8193"),
    ),
]
