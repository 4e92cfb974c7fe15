"""The expert MLP as a server runs it, beside times that were recorded for vLLM's kernels."""

import statistics
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout.bench import peers, timing
from turnout.bench.runner import Bench, suite
from turnout.bench.workloads import (
    LAYERS,
    PACKED_FORMATS,
    Layer,
    byte_floor,
    expert_weights,
    normal,
    quantized_weight,
    verify,
    weight_bytes,
)
from turnout.torch import experts

TOKENS = (1, 8, 32, 128, 512, 2048, 8192)
# The fastest of vLLM 0.26's paths (Triton, DeepGEMM, Marlin and matmul_ogs) at each of TOKENS, in a graph on
# an H100 80GB HBM3, with the routing and the layers of this file.
VLLM_MICROSECONDS = {
    ("qwen3-30b", "BF16"): (35, 173, 352, 411, 445, 582, 1509),
    ("gpt-oss-20b", "BF16"): (78, 362, 524, 561, 607, 1042, 3683),
    ("deepseek-tp8", "BF16"): (46, 222, 592, 914, 997, 1213, 2626),
    ("qwen3-30b", "block FP8"): (26, 97, 192, 227, 275, 491, 1049),
    ("gpt-oss-20b", "block FP8"): (49, 203, 296, 333, 422, 1023, 3605),
    ("deepseek-tp8", "block FP8"): (37, 124, 322, 490, 583, 932, 2558),
    ("qwen3-30b", "MXFP4"): (31, 76, 137, 150, 274, 500, 1466),
    ("gpt-oss-20b", "MXFP4"): (49, 136, 192, 267, 417, 938, 3255),
    ("deepseek-tp8", "MXFP4"): (32, 100, 237, 345, 496, 959, 2418),
    ("qwen3-30b", "NVFP4"): (31, 76, 140, 167, 296, 881, 2936),
    ("gpt-oss-20b", "NVFP4"): (47, 141, 200, 303, 676, 1935, 7196),
    ("deepseek-tp8", "NVFP4"): (35, 102, 240, 373, 603, 1419, 4342),
}
_LAYERS = LAYERS | {"deepseek-tp8": Layer("deepseek-tp8", 8192, 7168, 256, 256, 8)}
_ROUNDS = 9
# A large batch leaves the clock lowered, which a server of single tokens would not see.
_REST_SECONDS = 0.5
_SPEED = "speed / vLLM"


@dataclass(frozen=True)
class Served:
    """One layer's weights in one format. Each function takes x, ids and the routing weights."""

    layer: Layer
    packed: str | None
    plain: Callable[..., Tensor]
    reference: Callable[..., Tensor]

    @classmethod
    def random(cls, bench: Bench, name: str, format: str) -> "Served":
        layer, device = _LAYERS[name], bench.device
        if (name, format) == ("gpt-oss-20b", "block FP8"):  # vLLM takes only whole blocks.
            layer = replace(layer, hidden=2944, width=2944)
        layer = layer.shrunk() if bench.tiny else layer
        packed = None if format == "BF16" else format
        values = dict(zip(("w_up", "w_down"), expert_weights(layer, device), strict=True))
        arguments: dict[str, Any] = dict(values)
        if packed:
            arguments = {key: quantized_weight(w, **PACKED_FORMATS[packed]) for key, w in values.items()}
            values = {key: w.dequantize() for key, w in arguments.items()}
        gate = peers.swiglu
        if format == "MXFP4" or (name, format) == ("gpt-oss-20b", "BF16"):
            biases = {
                "b_up": normal(layer.experts, 2 * layer.width, device=device, std=0.1),
                "b_down": normal(layer.experts, layer.hidden, device=device, std=0.1),
            }
            arguments |= biases | {"activation": "swiglu_oai", "interleaved": True}
            values, gate = values | biases, peers.gpt_oss_gate
        reference = partial(peers.torch_experts, gate=gate, **values)
        return cls(layer, packed, partial(experts, **arguments), reference)

    def batches(self, tokens: int, device: torch.device) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Uniform routing, drawn anew for each."""
        layer, count = self.layer, timing.ROTATION if tokens < 2048 else 2
        chosen, ids = torch.randn(count, tokens, layer.experts, device=device).topk(layer.top_k)
        x = normal(count, tokens, layer.hidden, device=device)
        return list(zip(x, ids.int(), chosen.softmax(-1), strict=True))

    def measure(self, bench: Bench, tokens: int, *, recipe: bool = True) -> dict[str, float]:
        """Microseconds with "plain" and with "quantized" activations, and the "floor" of reading weights."""
        batches = self.batches(tokens, bench.device)
        forwards = {"plain": self.plain}
        if recipe and self.packed == "block FP8":
            forwards["quantized"] = partial(self.plain, recipe="fp8_block")
        want = self.reference(*batches[0])
        for name, forward in forwards.items():
            verify(f"{name} activations", forward(*batches[0]), want, 0.02 if name == "plain" else 0.08)

        def call(forward: Callable[..., Tensor], index: int) -> Tensor:
            return forward(*batches[index])

        seconds = bench.race_in_graphs(
            {n: partial(call, f) for n, f in forwards.items()}, len(batches), _ROUNDS
        )
        hit = statistics.mean(len(ids.unique()) for _, ids, _ in batches)
        floor = byte_floor(hit * 3 * self.layer.hidden * self.layer.width * weight_bytes(self.packed))
        return {name: 1e6 * each for name, each in (seconds | {"floor": floor}).items()}


def compare(
    bench: Bench,
    layers: Collection[str] = (),
    formats: Collection[str] = (),
    tokens: Collection[int] = TOKENS,
) -> None:
    """The cases of these layers and formats, or of all."""
    table = bench.table(
        "Serving, µs in a graph, beside vLLM 0.26's times, which were recorded in another run on an H100",
        ["turnout", "vLLM, recorded", _SPEED, "floor", "BF16 activations", "FP8 activations"],
    )
    speeds = {}
    for (name, format), recorded in VLLM_MICROSECONDS.items():
        if (layers and name not in layers) or (formats and format not in formats):
            continue
        served = Served.random(bench, name, format)
        time.sleep(0 if bench.tiny else _REST_SECONDS)
        for count in tokens:
            label, theirs = f"{name}, {format}, T = {count}", recorded[TOKENS.index(count)]
            with bench.attempt(label):
                times = served.measure(bench, count)
                floor, ours = times.pop("floor"), min(times.values())
                speeds[label] = theirs / ours
                both = times.values() if len(times) > 1 else (None, None)
                table.add(label, ours, theirs, speeds[label], floor, *both)
    if not speeds:
        return
    mean = table.geometric_mean(_SPEED)
    bench.require(f"speed / vLLM's recorded, geometric mean of {len(speeds)} cases", mean, at_least=1.18)
    lowest = min(speeds, key=speeds.__getitem__)
    bench.require(f"speed / vLLM's recorded, lowest ({lowest})", speeds[lowest], at_least=0.95)


@suite("serving")
def serving(bench: Bench) -> None:
    compare(bench, tokens=TOKENS[: 1 if bench.tiny else None])
