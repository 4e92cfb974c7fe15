"""The expert MLP in inference: small batches against the floor that reading the weights sets."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout.bench import timing
from turnout.bench.peers import torch_experts
from turnout.bench.report import Plot
from turnout.bench.runner import Bench, suite
from turnout.bench.workloads import (
    PACKED_FORMATS,
    Layer,
    byte_floor,
    expert_weights,
    normal,
    quantized_weight,
    routing,
    verify,
)
from turnout.torch import experts

DECODE_LAYERS = ("qwen3-30b", "gpt-oss-20b", "deepseek-shard")
# How many times faster than BF16 each format must be at 16 and 64 tokens.
_FORMATS = {"block FP8": 1.6, "MXFP8": 1.6, "MXFP4": 2.2, "NVFP4": 2.2}


def weight_copies(layer: Layer, device: torch.device) -> list[tuple[Tensor, Tensor]]:
    """Two sets of weights. Used in turn, each pushes the other out of the L2 cache."""
    return [expert_weights(layer, device) for _ in range(2)]


@dataclass
class Batches:
    """Batches of one size, each with its own routing: the arguments of `experts`, by position."""

    arguments: list[tuple[Tensor, ...]]

    @classmethod
    def random(cls, layer: Layer, weights: list[tuple[Tensor, Tensor]]) -> "Batches":
        device = weights[0][0].device
        count = timing.ROTATION if layer.tokens <= 256 else len(weights)
        tokens = (normal(layer.tokens, layer.hidden, device=device) for _ in range(count))
        return cls([(x, *routing(layer, device), *weights[i % len(weights)]) for i, x in enumerate(tokens)])

    def floor(self) -> float:
        """The seconds that it takes to read the weights of the experts that a batch hits."""
        return statistics.mean(
            byte_floor(len(ids.unique()) * (w_up[0].nbytes + w_down[0].nbytes))
            for _, ids, _, w_up, w_down in self.arguments
        )

    def race(self, bench: Bench, label: str, forwards: dict[str, Callable[..., Tensor]]) -> dict[str, float]:
        """Microseconds of each of `forwards` and of "torch", which checks them."""
        want = torch_experts(*self.arguments[0])
        for name, forward in forwards.items():
            verify(f"{label}, {name}", forward(*self.arguments[0]), want)
        calls = {name: partial(self._run, f) for name, f in (forwards | {"torch": torch_experts}).items()}
        return {name: 1e6 * t for name, t in bench.race_in_graphs(calls, len(self.arguments)).items()}

    def _run(self, forward: Callable[..., Tensor], index: int) -> Tensor:
        return forward(*self.arguments[index])


def _host_microseconds(bench: Bench, call: timing.Call) -> float:
    calls = 20  # Few enough that the queue of launches never fills and makes the host wait.
    turns = []
    for _ in range(bench.rounds):
        if bench.device.type == "cuda":
            torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(calls):
            call()
        turns.append(1e6 * (time.perf_counter() - began) / calls)
    return statistics.median(turns)


@suite("decode")
def decoding(bench: Bench) -> None:
    table = bench.table(
        "Decoding in BF16, µs in a graph", ["turnout", "torch", "floor", "/ (1.1 floor + 15)"]
    )
    for layer in bench.layers(*DECODE_LAYERS):
        weights = weight_copies(layer, bench.device)
        for tokens in (1, 16) if bench.tiny else (1, 16, 64, 256):
            label = f"{layer.name}, T = {tokens}"
            batches = Batches.random(replace(layer, tokens=tokens), weights)
            times, floor = batches.race(bench, label, {"turnout": experts}), 1e6 * batches.floor()
            table.add(label, times["turnout"], times["torch"], floor, times["turnout"] / (1.1 * floor + 15))
    bench.require("time / (1.1 floor + 15 µs), highest", max(table.column("/ (1.1 floor + 15)")), at_most=1.0)

    (layer,) = bench.layers("qwen3-30b")
    arguments = Batches.random(replace(layer, tokens=1), [expert_weights(layer, bench.device)]).arguments[0]
    host_times = [_host_microseconds(bench, partial(f, *arguments)) for f in (experts, torch_experts)]
    bench.table("Host time of an eager call, µs", ["turnout", "torch"]).add("qwen3-30b, T = 1", *host_times)


def _forward(batches: Batches, weights: list[Any], index: int) -> Tensor:
    return experts(*batches.arguments[index][:3], *weights[index % len(weights)])


@suite("decode-quantized")
def quantized_decoding(bench: Bench) -> None:
    table = bench.table("Decoding with quantized weights in a graph, speed / BF16", [*_FORMATS, "BF16 µs"])
    host_times = []
    counted: dict[str, list[float]] = {name: [] for name in _FORMATS}
    for layer in bench.layers(*DECODE_LAYERS):
        plain = weight_copies(layer, bench.device)
        weights: dict[str, list[Any]] = {"BF16": plain}
        for name in _FORMATS:
            weights[name] = [[quantized_weight(w, **PACKED_FORMATS[name]) for w in pair] for pair in plain]
        for tokens in (1, 16) if bench.tiny else (1, 16, 64, 256):
            label = f"{layer.name}, T = {tokens}"
            batches = Batches.random(replace(layer, tokens=tokens), plain)
            calls = {name: partial(_forward, batches, copies) for name, copies in weights.items()}
            for name in _FORMATS:
                want = torch_experts(*batches.arguments[0][:3], *(w.dequantize() for w in weights[name][0]))
                verify(f"{label}, {name}", calls[name](0), want)
            seconds = bench.race_in_graphs(calls, len(batches.arguments))
            table.add(label, *(seconds["BF16"] / seconds[name] for name in _FORMATS), 1e6 * seconds["BF16"])
            for name in _FORMATS if tokens in (16, 64) else ():
                counted[name].append(seconds["BF16"] / seconds[name])
            if (layer.name, tokens) == ("qwen3-30b", 1):
                host_times = [_host_microseconds(bench, partial(call, 0)) for call in calls.values()]
    for name, least in _FORMATS.items():
        speed = statistics.geometric_mean(counted[name])
        bench.require(f"{name}, speed / BF16 at 16 and 64 tokens, geometric mean", speed, at_least=least)
    bench.table("Host time of an eager call, µs", ["BF16", *_FORMATS]).add("qwen3-30b, T = 1", *host_times)


@suite("sweep")
def token_sweep(bench: Bench) -> None:
    rivals = ["turnout", "batch-invariant", "torch"]
    table = bench.table(
        "qwen3-30b forward by batch size, µs in a graph",
        [*rivals, "speed / torch", "invariant / default"],
        Plot("lines", rivals, "µs", x_label="tokens"),
    )
    (layer,) = bench.layers("qwen3-30b")
    weights = weight_copies(layer, bench.device)
    forwards: dict[str, Callable[..., Tensor]] = {
        "turnout": experts,
        "batch-invariant": partial(experts, batch_invariant=True),
    }
    for tokens in (2**power for power in range(2 if bench.tiny else 15)):
        times = Batches.random(replace(layer, tokens=tokens), weights).race(bench, f"T = {tokens}", forwards)
        ours, invariant, peer = (times[name] for name in rivals)
        table.add(str(tokens), ours, invariant, peer, peer / ours, ours / invariant)
    bench.require("speed / torch, lowest", min(table.column("speed / torch")), at_least=1.0)
    invariant_speed = table.geometric_mean("invariant / default")
    bench.require("batch-invariant speed / default, geometric mean", invariant_speed, at_least=0.8)
