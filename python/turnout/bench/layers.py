"""The expert MLP, forward plus backward: the six layers beside their peers, and three harder cases."""

import importlib.util
import statistics
from dataclasses import replace
from functools import partial

import torch

from turnout.bench import peers
from turnout.bench.report import Plot
from turnout.bench.runner import Bench, suite
from turnout.bench.training import Memory, Step
from turnout.bench.workloads import Layer, normal, router_logits
from turnout.torch import experts

MIB = 2**20
_NARROW = ("fine-7b", "qwen3-30b", "olmoe")
# What a step's peak has been since the first release, rounded. It follows from the shapes alone.
_MOST_PEAK_MIB = {
    "fine-7b": 1010,
    "qwen3-30b": 1925,
    "olmoe": 2118,
    "gpt-oss-20b": 2763,
    "deepseek-shard": 3873,
    "mixtral": 3776,
}


def _checked_steps(bench: Bench, layer: Layer) -> dict[str, Step]:
    backend = "aot_eager" if bench.tiny else "inductor"
    ours = Step.random(experts, layer, bench.device)
    compiled = torch.compile(peers.torch_experts, fullgraph=True, dynamic=False, backend=backend)
    steps = {"turnout": ours, "compiled": ours.through(compiled)}
    eager = ours.through(peers.torch_experts)
    want = eager()
    for name, step in steps.items():
        step.check(f"{layer.name}, {name}", want)
    if importlib.util.find_spec("sonicmoe"):
        try:
            sonic = ours.through(peers.sonic_experts)
            sonic.check(f"{layer.name}, SonicMoE", want)
            steps["SonicMoE"] = sonic
        except Exception as error:  # A peer that cannot run a shape must not cost the other figures.
            print(f"SonicMoE is left out of {layer.name}: {type(error).__name__}: {error}")
    return steps | {"eager": eager}


def _report_memory(bench: Bench, memories: dict[Layer, tuple[Memory, Memory]]) -> None:
    table = bench.table(
        "Memory of a step beyond its inputs, MiB",
        ["kept", "compiled keeps", "kept / 4Tkn", "peak", "compiled peak", "peak / compiled"],
    )
    for layer, (ours, compiled) in memories.items():
        kept = (ours.kept / MIB, compiled.kept / MIB, ours.kept / (4 * layer.slots * layer.width))
        table.add(layer.name, *kept, ours.peak / MIB, compiled.peak / MIB, ours.peak / compiled.peak)
    bench.require("bytes kept / pre-activations, highest", max(table.column("kept / 4Tkn")), at_most=1.1)
    bench.require("peak memory / compiled, highest", max(table.column("peak / compiled")), at_most=1.0)
    for name, peak in zip(table.rows, table.column("peak"), strict=True):
        bench.require(f"{name}, peak MiB", round(peak, 0), at_most=_MOST_PEAK_MIB[name])


@suite("layers")
def six_layers(bench: Bench) -> None:
    rivals = ["turnout", "compiled", "eager", "dense bound", "SonicMoE"]
    table = bench.table(
        "Expert MLP, forward plus backward, beside compiled and eager PyTorch, TFLOP/s",
        [*rivals, "/ compiled", "/ eager", "/ dense"],
        Plot("bars", rivals, "TFLOP/s"),
    )
    memories = {}
    for layer in bench.layers():
        steps = _checked_steps(bench, layer)
        memories[layer] = (steps["turnout"].memory(), steps["compiled"].memory())
        dense = peers.dense_bound(layer, steps["turnout"].inputs["w_up"], steps["turnout"].inputs["w_down"])
        dense()
        seconds = bench.race({**steps, "dense bound": dense})
        speeds = [3e-12 * layer.forward_flops / seconds[name] if name in seconds else None for name in rivals]
        ratios = [seconds[name] / seconds["turnout"] for name in ("compiled", "eager", "dense bound")]
        table.add(layer.name, *speeds, *ratios)

    bench.require("speed / compiled, geometric mean", table.geometric_mean("/ compiled"), at_least=1.25)
    bench.require("speed / compiled, lowest", min(table.column("/ compiled")), at_least=1.0)
    bench.require("speed / eager, geometric mean", table.geometric_mean("/ eager"), at_least=1.3)
    of_bound = dict(zip(table.rows, table.column("/ dense"), strict=True))
    # 380 TFLOP/s on an H100, whose dense bound for this layer is 616.
    bench.require("fine-7b, speed / dense bound", of_bound["fine-7b"], at_least=0.62)
    narrow = statistics.geometric_mean(of_bound[name] for name in _NARROW)
    bench.require(f"{', '.join(_NARROW)}, speed / dense bound, geometric mean", narrow, at_least=0.81)
    bench.require("speed / dense bound, geometric mean", table.geometric_mean("/ dense"), at_least=0.87)
    _report_memory(bench, memories)


def _as_gpt_oss(usual: Step, layer: Layer) -> Step:
    device = usual.grad_y.device
    step = usual.with_inputs(
        b_up=normal(layer.experts, 2 * layer.width, device=device),
        b_down=normal(layer.experts, layer.hidden, device=device),
    ).through(partial(experts, activation="swiglu_oai", interleaved=True))
    step.check(
        "biases and clamped gate", step.through(partial(peers.torch_experts, gate=peers.gpt_oss_gate))()
    )
    return step


def _with_skewed_routing(usual: Step, layer: Layer) -> Step:
    """Half of all slots go to top_k / 2 experts, and a quarter of the experts get none."""
    logits = router_logits(layer.tokens, layer.experts, usual.grad_y.device)
    logits[:, : layer.top_k // 2] = torch.inf
    logits[:, -layer.experts // 4 :] = -torch.inf
    step = usual.with_inputs(ids=logits.topk(layer.top_k).indices)
    step.check("skewed routing", step.through(peers.torch_experts)())
    return step


def _with_tenfold_tokens(usual: Step, layer: Layer) -> Step:
    """The same tokens ten times over, so that the results follow from the usual ones."""
    per_token = ("x", "ids", "weights")
    step = usual.with_inputs(**{name: usual.inputs[name].repeat(10, 1) for name in per_token})
    step = replace(step, grad_y=usual.grad_y.repeat(10, 1))
    want = {name: t.repeat(10, 1) if name in ("y", *per_token) else 10 * t for name, t in usual().items()}
    step.check("ten times the tokens", want)
    return step


@suite("stress")
def harder_cases(bench: Bench) -> None:
    table = bench.table(
        "Harder cases beside the usual layer, forward plus backward",
        ["ms", "usual ms", "time / usual", "scratch / usual", "peak / usual"],
    )
    cases = [
        ("gpt-oss-20b", "biases, clamp", _as_gpt_oss, 1 / 0.93),
        ("qwen3-30b", "skewed routing", _with_skewed_routing, 1 / 0.85),
        ("qwen3-30b", "10x tokens", _with_tenfold_tokens, 10.5),
    ]
    for layer_name, case, make_harder, most_time in cases:
        (layer,) = bench.layers(layer_name)
        label = f"{layer_name}, {case}"
        usual = Step.random(experts, layer, bench.device)
        usual.check(layer_name, usual.through(peers.torch_experts)())
        harder = make_harder(usual, layer)
        scratch = harder.scratch() / usual.scratch()
        peak = harder.memory().peak / usual.memory().peak
        seconds = bench.race({"harder": harder, "usual": usual})
        time = seconds["harder"] / seconds["usual"]
        table.add(label, 1e3 * seconds["harder"], 1e3 * seconds["usual"], time, scratch, peak)
        bench.require(f"{label}, time / usual", time, at_most=round(most_time, 3))
        if make_harder is _with_tenfold_tokens:
            bench.require(f"{label}, scratch / usual", scratch, at_most=10.5)
