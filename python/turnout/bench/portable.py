"""The portable kernels on any card: four products, the six layers' steps, decoding and packed weights."""

import os
from dataclasses import replace

import turnout
from turnout.bench import peers
from turnout.bench.decode import DECODE_LAYERS, Batches, weight_copies
from turnout.bench.gemm import Projection
from turnout.bench.runner import Bench, suite
from turnout.bench.serving import Served
from turnout.bench.training import Step
from turnout.bench.workloads import group_sizes, routing
from turnout.torch import experts

# TFLOP/s of CUTLASS's dense `mma.sync` kernel on an H100, with 128 x 128 x 64 tiles in three stages.
_CUTLASS = {
    ("qwen3-30b", "up"): 431,
    ("qwen3-30b", "down"): 392,
    ("gpt-oss-20b", "up"): 453,
    ("mixtral", "up"): 424,
}
_PACKED_LAYERS = ("qwen3-30b", "gpt-oss-20b", "deepseek-tp8")
_PACKED_TOKENS = (1, 8, 64, 512)


def products(bench: Bench) -> None:
    table = bench.table(
        "Grouped GEMMs on the portable kernels, TFLOP/s",
        ["forward", "dgrad", "wgrad", "forward / CUTLASS on an H100"],
    )
    for (name, side), recorded in _CUTLASS.items():
        (layer,) = bench.layers(name)
        fan_in, fan_out = layer.projections[side]
        sizes = group_sizes(routing(layer, bench.device)[0], layer.experts)
        projection = Projection.random(sizes, layer.slots, fan_in, fan_out)
        passes = projection.passes()
        for pass_name, contenders in passes.items():
            projection.check(f"{name} {side} {pass_name}", contenders)
        seconds = bench.race({pass_name: contenders["turnout"] for pass_name, contenders in passes.items()})
        speeds = [2e-12 * layer.slots * fan_in * fan_out / time for time in seconds.values()]
        table.add(f"{name} {side}", *speeds, speeds[0] / recorded)
    lowest = min(table.column("forward / CUTLASS on an H100"))
    bench.require("forward speed / CUTLASS on an H100, lowest", lowest, at_least=0.9)


def steps(bench: Bench) -> None:
    table = bench.table(
        "Expert MLP on the portable kernels, forward plus backward, TFLOP/s",
        ["turnout", "dense bound", "/ dense"],
    )
    for layer in bench.layers():
        step = Step.random(experts, layer, bench.device)
        step.check(layer.name, step.through(peers.torch_experts)())
        dense = peers.dense_bound(layer, step.inputs["w_up"], step.inputs["w_down"])
        dense()
        seconds = bench.race({"turnout": step, "dense": dense})
        ours, bound = (3e-12 * layer.forward_flops / time for time in seconds.values())
        table.add(layer.name, ours, bound, ours / bound)
    bench.require("steps, TFLOP/s on an H100, geometric mean", table.geometric_mean("turnout"), at_least=330)


def decoding(bench: Bench) -> None:
    table = bench.table(
        "Decoding 64 tokens in BF16 on the portable kernels, µs in a graph",
        ["turnout", "torch", "floor", "/ floor"],
    )
    for layer in bench.layers(*DECODE_LAYERS):
        batches = Batches.random(replace(layer, tokens=64), weight_copies(layer, bench.device))
        times, floor = batches.race(bench, layer.name, {"turnout": experts}), 1e6 * batches.floor()
        table.add(layer.name, times["turnout"], times["torch"], floor, times["turnout"] / floor)
    bench.require("decoding, time / floor, highest", max(table.column("/ floor")), at_most=1.2)


def packed_weights(bench: Bench) -> None:
    formats = ("BF16", "block FP8", "MXFP4", "NVFP4")
    table = bench.table(
        "The forward pass on the portable kernels, by format of the weights, µs in a graph", [*formats]
    )
    for name in _PACKED_LAYERS[: 1 if bench.tiny else None]:
        served = [Served.random(bench, name, format) for format in formats]
        for tokens in _PACKED_TOKENS[: 1 if bench.tiny else None]:
            table.add(
                f"{name}, T = {tokens}",
                *(each.measure(bench, tokens, recipe=False)["plain"] for each in served),
            )


@suite("portable")
def portable_kernels(bench: Bench) -> None:
    turnout.force_portable()
    try:
        for part in (products, steps, decoding, packed_weights):
            part(bench)
    finally:
        turnout.force_portable(os.environ.get("TURNOUT_PORTABLE", "") not in ("", "0"))
