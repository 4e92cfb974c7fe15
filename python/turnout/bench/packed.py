"""Frozen packed experts at every batch size: both passes, FP16 activations and batch invariance."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout.bench import peers
from turnout.bench.report import Table
from turnout.bench.runner import Bench, suite
from turnout.bench.training import Step
from turnout.bench.workloads import (
    PACKED_FORMATS,
    Layer,
    expert_weights,
    normal,
    quantized_weight,
    routing,
    verify,
)
from turnout.torch import experts

LAYERS = ("qwen3-30b", "gpt-oss-20b")
FORMATS = ("MXFP4", "NVFP4", "INT4", "INT4, 128, zero points", "block FP8")
TOKENS = (1, 4, 16, 64, 128, 256, 512, 1024, 2048, 3072, 4096, 6144, 8192, 16384)
_ROUNDS = 8

# Each format's (w_up, w_down), and their values.
Weights = dict[str, tuple[dict[str, Any], dict[str, Tensor]]]
Contenders = dict[str, Callable[[int], object]]


def _weights(layer: Layer, formats: Collection[str], device: torch.device) -> Weights:
    plain = dict(zip(("w_up", "w_down"), expert_weights(layer, device), strict=True))
    weights: Weights = {"BF16": (plain, plain)}
    for name in formats:
        packed = {key: quantized_weight(w, **PACKED_FORMATS[name]) for key, w in plain.items()}
        weights[name] = packed, {key: w.dequantize() for key, w in packed.items()}
    return weights


def _batch(layer: Layer, device: torch.device) -> Step:
    ids, weights = routing(layer, device)
    x, grad_y = (normal(layer.tokens, layer.hidden, device=device) for _ in range(2))
    return Step(experts, {}, grad_y).with_inputs(x=x, ids=ids, weights=weights)


def _checked_calls(name: str, weights: Weights, batches: list[Step]) -> Contenders:
    """One format's "step", and its forward pass "alone", in "FP16" and "invariant"."""
    matrices, values = weights[name]
    forward = partial(experts, **matrices)
    steps = [batch.through(forward) for batch in batches]
    want = batches[0].through(partial(peers.torch_experts, gate=peers.swiglu, **values))()
    if want["weights"].numel() < 32:  # So few sums may all cancel, and leave only their errors.
        del want["weights"]
    steps[0].check(name, want, tolerance=0.03)
    forwards = {"alone": steps}
    if name != "BF16":
        forwards["FP16"] = [step.with_inputs(x=step.inputs["x"].half()) for step in steps]
        forwards["invariant"] = [step.through(partial(forward, batch_invariant=True)) for step in steps]
        whole = forwards["invariant"][0]
        last = whole.with_inputs(**{key: tensor[-1:] for key, tensor in whole.inputs.items()})
        verify(f"{name}, a token alone and in its batch", last.infer(), whole.infer()[-1:], tolerance=0)

    def infer(chosen: list[Step], index: int) -> Tensor:
        return chosen[index].infer()

    calls: Contenders = {f"{name} step": lambda index: steps[index]()}
    for kind, chosen in forwards.items():
        verify(f"{name}, {kind}", chosen[0].infer(), want["y"], tolerance=0.03)
        calls[f"{name} {kind}"] = partial(infer, chosen)
    return calls


def _measure(bench: Bench, layer: Layer, weights: Weights) -> dict[str, float]:
    """Microseconds. Few tokens hit few experts, so they go through several routings to leave the L2 cache."""
    batches = [_batch(layer, bench.device) for _ in range(8 if layer.tokens < 16 else 1)]
    calls = {key: call for name in weights for key, call in _checked_calls(name, weights, batches).items()}
    return {key: 1e6 * time for key, time in bench.race_in_graphs(calls, len(batches), _ROUNDS).items()}


def _require(bench: Bench, table: Table, column: str, what: str, **bound: float) -> None:
    """Holds a column's worst row to the bound."""
    figures = dict(zip(table.rows, table.column(column), strict=True))
    label = (min if "at_least" in bound else max)(figures, key=figures.__getitem__)
    bench.require(f"{column}, {what}, at worst ({label})", figures[label], **bound)


def compare(
    bench: Bench,
    layers: Collection[str] = LAYERS,
    formats: Collection[str] = FORMATS,
    tokens: Collection[int] = TOKENS,
) -> None:
    measured = {}
    for layer in bench.layers(*layers):
        weights = _weights(layer, formats, bench.device)
        for count in tokens:
            with bench.attempt(label := f"{layer.name}, T = {count}"):
                measured[label] = _measure(bench, replace(layer, tokens=count), weights)
    if not measured:
        return

    def ratios(title: str, above: str, below: str, shown: str | None = None) -> Table:
        """In `above` and `below`, {} stands for the format."""
        table = bench.table(f"{title}, in a graph", [*formats, *(["BF16 µs"] if shown else [])])
        for label, times in measured.items():
            row = [times[above.format(name)] / times[below.format(name)] for name in formats]
            table.add(label, *row, *([times[shown]] if shown else []))
        return table

    both = ratios("Both passes through frozen experts, speed / BF16", "BF16 step", "{} step", "BF16 step")
    ratios("The forward pass, speed / BF16", "BF16 alone", "{} alone", "BF16 alone")
    half = ratios("The forward pass, time with FP16 activations / BF16 ones", "{} FP16", "{} alone")
    invariant = ratios("The forward pass, batch-invariant speed / default", "{} alone", "{} invariant")
    for name in formats:
        _require(bench, both, name, "both passes, speed / BF16", at_least=0.75)
        _require(bench, half, name, "time with FP16 activations / BF16 ones", at_most=1.1)
        _require(bench, invariant, name, "batch-invariant speed / default", at_least=0.85)
    if "MXFP4" not in formats:
        return
    kinds = {"forward": "alone", "both passes": "step"}
    for name in (name for name in formats if name.startswith("INT4")):
        table = bench.table(f"Time of {name} / MXFP4, in a graph", list(kinds))
        for label, times in measured.items():
            table.add(label, *(times[f"{name} {kind}"] / times[f"MXFP4 {kind}"] for kind in kinds.values()))
        for column in kinds:
            _require(bench, table, column, f"time of {name} / MXFP4", at_most=1.1)


@suite("packed")
def packed_experts(bench: Bench) -> None:
    if bench.tiny:
        compare(bench, LAYERS[:1], tokens=[24])
    else:
        compare(bench)
