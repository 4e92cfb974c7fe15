"""Each recipe's training step beside our own BF16 one, and the fused FP8 layer inside `cached_weights()`."""

from functools import partial

from turnout._quant.formats import RECIPES
from turnout.bench.report import Plot
from turnout.bench.runner import Bench, suite
from turnout.bench.training import Memory, Step
from turnout.bench.workloads import Layer
from turnout.torch import cached_weights, experts

_MIB = 2**20
_MANY_EXPERTS = Layer("512 experts", 16384, 2048, 512, 512, 10)
_FIRST, _CACHED = "filling the cache", "cached"
_LEAST_SPEEDS = {"fp8_block": 1.15, _CACHED: 1.3, "mxfp8": 0.7, "nvfp4": 0.65}


def _measure(bench: Bench, layer: Layer) -> tuple[list[float], dict[str, Memory]]:
    """The speeds, followed by BF16's milliseconds, and the memory of each step."""
    steps = {"BF16": Step.random(experts, layer, bench.device)}
    want = steps["BF16"]()
    for recipe in RECIPES:
        steps[recipe] = steps["BF16"].through(partial(experts, recipe=recipe))
        # About twice the error that quantizing normal values leaves in a gradient.
        steps[recipe].check(f"{layer.name}, {recipe}", want, tolerance=0.5 if recipe == "nvfp4" else 0.15)
    with cached_weights():
        steps["fp8_block"].check(f"{layer.name}, cached", want, tolerance=0.15)
        cached = bench.race({name: steps[name] for name in ("BF16", "fp8_block")})
    del want
    memory = {name: step.memory() for name, step in steps.items()}
    seconds = bench.race({**steps, _FIRST: cached_weights()(steps["fp8_block"])})
    speeds = [seconds["BF16"] / seconds[name] for name in (*RECIPES, _FIRST)]
    return [*speeds, cached["BF16"] / cached["fp8_block"], 1e3 * seconds["BF16"]], memory


@suite("recipes")
def recipe_steps(bench: Bench) -> None:
    columns = [*RECIPES, _FIRST, _CACHED, "BF16 ms"]
    speeds = bench.table(
        "Expert MLP, forward plus backward with all quantizing, speed / BF16",
        columns,
        Plot("bars", [*RECIPES, _CACHED], "speed / BF16"),
    )
    memories, slowest = {}, float("inf")
    for layer in bench.layers():
        row, memories[layer] = _measure(bench, layer)
        speeds.add(layer.name, *row)
        slowest = min(slowest, row[-2])
    for name, least in _LEAST_SPEEDS.items():
        bench.require(f"{name}, speed / BF16, geometric mean", speeds.geometric_mean(name), at_least=least)
    many = bench.table("The same with many small experts", columns)
    row, _ = _measure(bench, _MANY_EXPERTS.shrunk() if bench.tiny else _MANY_EXPERTS)
    many.add(_MANY_EXPERTS.name, *row)
    bench.require("cached, speed / BF16, slowest layer", min(slowest, row[-2]), at_least=1)

    table = bench.table("Peak memory of a step beyond its inputs, MiB", ["BF16", *RECIPES, "kept / BF16's"])
    for layer, memory in memories.items():
        plain, fused = memory["BF16"], memory["fp8_block"]
        table.add(layer.name, *(step.peak / _MIB for step in memory.values()), fused.kept / plain.kept)
        limit = plain.peak + layer.experts * layer.hidden * 2 * layer.width
        bench.require(f"{layer.name}, fp8_block, kept / BF16's", fused.kept / plain.kept, at_most=0.55)
        bench.require(f"{layer.name}, fp8_block, peak / BF16's and a weight", fused.peak / limit, at_most=1)
