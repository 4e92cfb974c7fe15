"""Quantized products beside our own BF16 ones: the 12 forward GEMMs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout.bench.report import Plot
from turnout.bench.runner import Bench, suite
from turnout.bench.workloads import group_sizes, normal, quantized_weight, routing, verify
from turnout.torch import _private, grouped_gemm, split_quantize

# How x and w are quantized, and the least speed beside BF16.
_OPERANDS: dict[str, tuple[dict[str, Any] | None, dict[str, Any], float | None]] = {
    "MXFP8": ({"format": "mxfp8"}, {"format": "mxfp8"}, 0.7),
    "NVFP4": ({"format": "nvfp4"}, {"format": "nvfp4"}, 0.7),
    "MXFP4 weights": (None, {"format": "mxfp4"}, 0.8),
    "NVFP4 weights": (None, {"format": "nvfp4"}, 0.8),
    "block FP8": ({"format": "fp8", "block": (1, 128)}, {"format": "fp8", "block": (128, 128)}, 1.4),
    "FP8": ({"format": "fp8"}, {"format": "fp8"}, None),
}


def _checked_products(label: str, x: Tensor, w: Tensor, sizes: Tensor) -> dict[str, partial[Tensor]]:
    products = {"BF16": partial(grouped_gemm, x, w, sizes)}
    products["BF16"]()
    for name, (x_options, w_options, _) in _OPERANDS.items():
        rows = x if x_options is None else split_quantize(x, sizes, **x_options)
        weight = quantized_weight(w, **w_options)
        products[name] = partial(grouped_gemm, rows, weight, sizes)
        values = rows if isinstance(rows, Tensor) else rows.dequantize()
        want = _private.grouped_mm(values, weight.dequantize(), sizes.cumsum(0, dtype=torch.int32))
        verify(f"{label}, {name}", products[name](), want, tolerance=0.008)
    return products


def _report_errors(bench: Bench) -> None:
    """The worst row of a float32 result, against the float64 product of the dequantized operands."""
    table = bench.table("Error of a product by its terms, millionths of a row's norm", list(_OPERANDS))
    rows, fan_out = 256, 256
    sizes = torch.tensor([rows], device=bench.device)
    for terms in (128,) if bench.tiny else (128, 2048, 14336):
        x, w = normal(rows, terms, device=bench.device), normal(1, fan_out, terms, device=bench.device).mT
        errors = []
        for x_options, w_options, _ in _OPERANDS.values():
            left = x if x_options is None else split_quantize(x, sizes, **x_options)
            right = quantized_weight(w, **w_options)
            values = left if isinstance(left, Tensor) else left.dequantize(torch.float32)
            want = values.double() @ right.dequantize(torch.float32)[0].double()
            error = grouped_gemm(left, right, sizes, out_dtype=torch.float32) - want
            errors.append(1e6 * float((error.norm(dim=1) / want.norm(dim=1)).max()))
        table.add(str(terms), *errors)


@suite("quantized")
def quantized_gemms(bench: Bench) -> None:
    table = bench.table(
        "Forward grouped GEMMs on operands that are already quantized, speed / BF16",
        [*_OPERANDS, "BF16 TFLOP/s"],
        Plot("bars", list(_OPERANDS), "speed / BF16"),
    )
    for layer in bench.layers():
        sizes = group_sizes(routing(layer, bench.device)[0], layer.experts)
        for side, (fan_in, fan_out) in layer.projections.items():
            label = f"{layer.name} {side}"
            x = normal(layer.slots, fan_in, device=bench.device)
            w = normal(layer.experts, fan_out, fan_in, device=bench.device, std=fan_in**-0.5).mT
            seconds = bench.race(_checked_products(label, x, w, sizes))
            teraflops = 2e-12 * layer.slots * fan_in * fan_out / seconds["BF16"]
            table.add(label, *(seconds["BF16"] / seconds[name] for name in _OPERANDS), teraflops)
    for name, (_, _, least) in _OPERANDS.items():
        if least is not None:
            bench.require(f"{name}, speed / BF16, geometric mean", table.geometric_mean(name), at_least=least)
    _report_errors(bench)
