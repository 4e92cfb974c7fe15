"""Sweeps of the expert MLP through the sizes at which the library changes its kernels.

Every case is a plain eager call, so the host's time counts. A case that loses to PyTorch, or takes over 10%
longer than a larger one when the two take turns, is reported as a missed threshold.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch

from turnout.bench.runner import Bench, suite
from turnout.bench.sweeps import Case, sweep
from turnout.bench.training import Step
from turnout.bench.workloads import LAYERS, PACKED_FORMATS, Layer, normal, verify
from turnout.torch import batched_gemm

MANY_EXPERTS = Layer("512-experts", 8192, 2048, 512, 512, 10)
SHARD = Layer("8 of 256 DeepSeek experts", 32768, 7168, 2048, 8, 8)
# src/gemm/select.cpp changes course at these mean rows of an expert, and at these widths of a product. Each
# is measured, and so is the next size.
THRESHOLD_ROWS = (8, 16, 24, 32, 64, 128, 256)
THRESHOLD_WIDTHS = (512, 640, 1792)
_MIDDLING = Layer("", 8192, 1024, 512, 32, 8)
_MOST_SHARD_MIB = 1686


def _sized(bench: Bench, layer: Layer) -> Layer:
    return replace(layer.shrunk(), experts=4) if bench.tiny else layer


def _sizes(bench: Bench, sizes: Iterable[int]) -> list[int]:
    return [16, 24] if bench.tiny else sorted(set(sizes))


def _token_cases(bench: Bench, layer: Layer, total_experts: int | None = None) -> list[Case]:
    """Powers of two, and the counts on both sides of each threshold."""
    counts = [1, 4, *(2**power for power in range(4, 16)), layer.tokens]
    for rows in THRESHOLD_ROWS:
        last = rows * (total_experts or layer.experts) // layer.top_k
        counts += [last, last + 1]
    return [
        Case(f"T = {tokens}", replace(layer, tokens=tokens), total_experts=total_experts)
        for tokens in _sizes(bench, [count for count in counts if count <= layer.tokens])
    ]


def _tokens(bench: Bench) -> None:
    for layer in (*LAYERS.values(), MANY_EXPERTS):
        cases = _token_cases(bench, _sized(bench, layer))
        speeds = sweep(bench, layer.name, cases)["training"]
        speed, label = min(
            (speeds.get(case.label, 0.0), case.label) for case in cases if case.layer.tokens >= 16
        )
        name = f"{layer.name}, training from 16 tokens, lowest speed / PyTorch ({label})"
        bench.require(name, speed, at_least=1.1)


def _seconds_in_a_graph(bench: Bench, step: Step) -> float:
    """A forward pass that made the host wait could not be captured."""
    return bench.race_in_graphs({"": lambda _: step.infer()}, copies=1, rounds=3)[""]


def _shard(bench: Bench) -> None:
    layer = _sized(bench, SHARD)
    total = 32 * layer.experts
    columns = ["peak MiB beyond the inputs", "µs in a graph"]
    table = bench.table(f"{layer.name}, inference at T = {layer.tokens}", columns)
    for label, skew in (("usual routing", 0.0), ("every slot on this shard", 1.0)):
        step, peer = Case(label, layer, total_experts=total, skew=skew).steps(bench.device)
        verify(label, step.infer(), peer.infer(), tolerance=0.03)
        table.add(label, peak := step.inference_peak() / 2**20, 1e6 * _seconds_in_a_graph(bench, step))
        if not math.isnan(peak):
            bench.require(f"{layer.name}, {label}, peak MiB", peak, at_most=_MOST_SHARD_MIB)
    sweep(bench, layer.name, _token_cases(bench, layer, total))


def _types(bench: Bench) -> None:
    types = {
        "float16": (torch.float16, False),
        "TF32": (torch.float32, True),
        "float32": (torch.float32, False),
    }
    for name, (dtype, tf32) in types.items():
        layers = [
            replace(_sized(bench, _MIDDLING), tokens=count) for count in _sizes(bench, [16, 256, 257, 8192])
        ]
        speeds = sweep(bench, name, [Case(f"T = {layer.tokens}", layer, dtype, tf32) for layer in layers])
        if tf32:
            speed = speeds["training"].get(f"T = {layers[-1].tokens}", 0.0)
            bench.require(f"TF32, training at T = {layers[-1].tokens}, speed / PyTorch", speed, at_least=1.0)


def _short_batched_gemm(bench: Bench) -> None:
    rows, batches, fan_in, fan_out = (4, 2, 16, 8) if bench.tiny else (64, 16, 4096, 1024)
    x = normal(rows, batches, fan_in, device=bench.device)
    w = normal(batches, fan_out, fan_in, device=bench.device, std=fan_in**-0.5).mT
    batches_first = x.transpose(0, 1).contiguous()
    verify("batched_gemm", batched_gemm(x, w), torch.bmm(batches_first, w).transpose(0, 1))
    seconds = bench.race({"turnout": lambda: batched_gemm(x, w), "bmm": lambda: torch.bmm(batches_first, w)})
    table = bench.table("An eager batched GEMM by T, G, D, R, µs", ["turnout", "torch.bmm"])
    table.add(f"{rows}, {batches}, {fan_in}, {fan_out}", 1e6 * seconds["turnout"], 1e6 * seconds["bmm"])
    bench.require("eager batched_gemm, time / torch.bmm", seconds["turnout"] / seconds["bmm"], at_most=1.05)


def _shapes(bench: Bench) -> None:
    # A width is that of one product, and half that of the gated one. Some are off the tiles.
    edges = [width // part + more for width in THRESHOLD_WIDTHS for part in (1, 2) for more in (0, 8)]
    series = {
        "experts": [2**power for power in range(3, 10)],  # PyTorch takes fewer than 1024.
        "width": [64, 120, 128, 360, 1024, *edges],
        "hidden": [256, 1024, 2880, 4096, *(width + more for width in THRESHOLD_WIDTHS for more in (0, 8))],
    }
    for tokens in _sizes(bench, [256, 8192]):
        layer = replace(_sized(bench, _MIDDLING), tokens=tokens)
        for name, sizes in series.items():
            cases = [
                Case(f"{name} = {size}", replace(layer, **dict[str, Any]({name: size})))
                for size in _sizes(bench, sizes)
            ]
            sweep(bench, f"By {name} at T = {tokens}", cases)


def _skew(bench: Bench) -> None:
    (usual,) = bench.layers("qwen3-30b")
    for tokens in _sizes(bench, [256, 1024, 8192]):
        cases = [
            Case(f"{skew:.0%} alike", replace(usual, tokens=tokens), skew=skew) for skew in (0.25, 0.5, 1)
        ]
        sweep(bench, f"{usual.name} with skewed routing at T = {tokens}", cases, growing=False)


def _packed(bench: Bench) -> None:
    """The weights are frozen. PyTorch gets them dequantized."""
    layer = _sized(bench, replace(LAYERS["qwen3-30b"], tokens=8192))
    for name in PACKED_FORMATS:
        sweep(bench, f"{layer.name} in {name}", [replace(c, packed=name) for c in _token_cases(bench, layer)])
    layer = _sized(bench, replace(_MIDDLING, tokens=64))
    cases = [
        Case(f"width = {width}", replace(layer, width=width), packed="MXFP4")
        for width in _sizes(bench, [128, 256, 360, 384, 512, 1024])
    ]
    sweep(bench, f"By width in MXFP4 at T = {layer.tokens}", cases)


@suite("cliffs")
def cliffs(bench: Bench) -> None:
    for part in (_short_batched_gemm, _tokens, _shard, _types, _shapes, _skew, _packed):
        part(bench)
