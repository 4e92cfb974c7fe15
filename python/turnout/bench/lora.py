"""A training step of the expert MLP with low-rank adapters, beside one with frozen experts alone."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from turnout.bench.report import Plot
from turnout.bench.runner import Bench, suite
from turnout.bench.training import Step
from turnout.bench.workloads import Layer, normal, quantized_weight
from turnout.torch import experts

MIB = 2**20
_SCALE = 2.0
_RANKS = (16, 32, 64)


def frozen_step(layer: Layer, device: torch.device, format: str | None = None) -> Step:
    """The input and the routing weights get gradients, and the experts none."""
    step = Step.random(experts, layer, device)
    weights: dict[str, Any] = {name: step.inputs.pop(name).detach() for name in ("w_up", "w_down")}
    if format is not None:
        weights = {name: quantized_weight(w, format=format) for name, w in weights.items()}
    return step.through(partial(experts, **weights))


def adapted_step(frozen: Step, layer: Layer, rank: int) -> Step:
    """The adapters lie as PEFT's do: in float32, and with the expert as the fastest axis of b."""
    draw = partial(normal, device=frozen.grad_y.device, dtype=torch.float32)
    factors = {}
    for half, (fan_in, fan_out) in layer.projections.items():
        factors[f"{half}_a"] = draw(layer.experts, rank, fan_in, std=fan_in**-0.5).mT
        factors[f"{half}_b"] = draw(fan_out, rank, layer.experts, std=0.25 * rank**-0.5).permute(2, 1, 0)

    def forward(up_a: Tensor, up_b: Tensor, down_a: Tensor, down_b: Tensor, **others: Tensor) -> Tensor:
        return frozen.forward(**others, lora_up=(up_a, up_b, _SCALE), lora_down=(down_a, down_b, _SCALE))

    return frozen.through(forward).with_inputs(**factors)


def merged_step(frozen: Step, adapted: Step) -> Step:
    """What PEFT does by itself: it builds each weight with its adapter, and takes the dense gradient."""
    assert isinstance(frozen.forward, partial)
    weights = {
        name: w if isinstance(w, Tensor) else w.dequantize() for name, w in frozen.forward.keywords.items()
    }

    def forward(up_a: Tensor, up_b: Tensor, down_a: Tensor, down_b: Tensor, **others: Any) -> Tensor:
        for name, a, b in (("w_up", up_a, up_b), ("w_down", down_a, down_b)):
            w = weights[name]
            others[name] = torch.baddbmm(w.mT, b.mT.to(w.dtype), a.mT.to(w.dtype), alpha=_SCALE).mT
        return experts(**others)

    return replace(adapted, forward=forward)


@suite("lora")
def adapter_steps(bench: Bench) -> None:
    names = [*(f"rank {rank}" for rank in _RANKS), "merged, rank 16", "MXFP4, rank 16"]
    times = bench.table(
        "Expert MLP with LoRA on both weights, forward plus backward, time / frozen experts",
        [*names, "frozen ms"],
        Plot("bars", names, "time / frozen experts"),
    )
    peaks = {}
    for layer in bench.layers("qwen3-30b", "olmoe", "gpt-oss-20b"):
        frozen, packed = frozen_step(layer, bench.device), frozen_step(layer, bench.device, "mxfp4")
        steps = {f"rank {rank}": adapted_step(frozen, layer, rank) for rank in _RANKS}
        steps["MXFP4, rank 16"] = adapted_step(packed, layer, 16)
        for name, step in steps.items():
            step.check(f"{layer.name}, {name}", merged_step(packed if "MXFP4" in name else frozen, step)())
        steps |= {"merged, rank 16": merged_step(frozen, steps["rank 16"]), "frozen": frozen, "MXFP4": packed}
        peaks[layer.name] = [
            steps[name].memory().peak / MIB for name in ("frozen", "rank 16", "merged, rank 16")
        ]
        seconds = bench.race(steps)
        ratios = [seconds[name] / seconds["MXFP4" if "MXFP4" in name else "frozen"] for name in names]
        times.add(layer.name, *ratios, 1e3 * seconds["frozen"])
    bench.require(
        "rank 16, time / frozen experts, geometric mean", times.geometric_mean("rank 16"), at_most=1.2
    )
    memory = bench.table(
        "Peak memory of a step beyond its inputs, MiB", ["frozen", "rank 16", "merged, rank 16"]
    )
    for name, row in peaks.items():
        memory.add(name, *row)
