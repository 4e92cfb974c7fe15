"""Runs a series of layers beside PyTorch and the roofline, and finds the cliffs in their times."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import torch
from torch import Tensor

from turnout.bench import peers
from turnout.bench.runner import Bench
from turnout.bench.training import Step
from turnout.bench.workloads import (
    DENSE_FLOPS,
    PACKED_FORMATS,
    Layer,
    byte_floor,
    expert_weights,
    normal,
    quantized_weight,
    router_logits,
    verify,
    weight_bytes,
)
from turnout.torch import experts

MOST_TIME_OF_A_LARGER_CASE = 1.1
PASSES = ("inference", "training")
_ROUNDS = 6  # Even, so that each of the two contenders goes first equally often.
_REMATCH_ROUNDS = (8, 24, 48)  # Each race is for the suspects that the one before it has left.
_MOST_TOKENS = 32768


@dataclass(frozen=True)
class Case:
    label: str
    layer: Layer
    dtype: torch.dtype = torch.bfloat16
    tf32: bool = False
    total_experts: int | None = None  # The router chooses among these, of which the layer has the first.
    skew: float = 0.0  # The share of tokens that all choose the same k experts.
    packed: str | None = None  # The format of the weights, which then get no gradient.

    def steps(self, device: torch.device) -> tuple[Step, Step]:
        """Ours and PyTorch's, on the same inputs."""
        layer = self.layer
        logits = _logits(self.total_experts or layer.experts, device)[: layer.tokens].clone()
        if self.total_experts:
            logits[0, 0] = 100  # So that PyTorch's products have a row.
        logits[: round(self.skew * layer.tokens), : layer.top_k] += 100
        ids = logits.topk(layer.top_k).indices
        weights = torch.randn(ids.shape, device=device).softmax(-1)
        x, grad_y = (normal(layer.tokens, layer.hidden, device=device, dtype=self.dtype) for _ in range(2))
        matrices, values = _weights(layer.hidden, layer.width, layer.experts, self.dtype, self.packed, device)
        ours = functools.partial(experts, total_experts=self.total_experts)
        peer: Callable[..., Tensor] = peers.torch_shard if self.total_experts else peers.torch_experts
        step = Step(ours, {}, grad_y).with_inputs(x=x, ids=ids, weights=weights)
        if self.packed:
            ours, peer = functools.partial(ours, **matrices), functools.partial(peer, **values)
        else:
            step = step.with_inputs(**values)
        return step.through(ours), step.through(peer)

    def roofline(self, ids: Tensor) -> dict[str, float]:
        """The seconds that an H100 needs for each pass's arithmetic or for its bytes, whichever are more."""
        layer = self.layer
        local = ids[ids < layer.experts]
        rate = DENSE_FLOPS / (1 if self.dtype.itemsize == 2 else 2 if self.tf32 else 15)
        arithmetic = 6 * len(local) * layer.hidden * layer.width / rate
        expert, tokens = 3 * layer.hidden * layer.width, 2 * layer.tokens * layer.hidden
        weights = len(local.unique()) * expert * weight_bytes(self.packed, self.dtype)
        forward = byte_floor(weights + self.dtype.itemsize * tokens)
        gradients = 0 if self.packed else byte_floor(self.dtype.itemsize * layer.experts * expert)
        return {
            "inference": max(arithmetic, forward),
            "training": max((2 if self.packed else 3) * arithmetic, 2 * forward + gradients),
        }


@functools.cache
def _logits(count: int, device: torch.device) -> Tensor:
    """A smaller case takes the first tokens of a larger one, and so never hits an expert that it does not."""
    return router_logits(_MOST_TOKENS, count, device)


@functools.lru_cache(maxsize=1)
def _weights(
    hidden: int, width: int, count: int, dtype: torch.dtype, packed: str | None, device: torch.device
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """As turnout gets them, and their values."""
    w_up, w_down = expert_weights(Layer("", 0, hidden, width, count, 0), device)
    values = {"w_up": w_up.to(dtype), "w_down": w_down.to(dtype)}
    if packed is None:
        return values, values
    matrices = {name: quantized_weight(w, **PACKED_FORMATS[packed]) for name, w in values.items()}
    return matrices, {name: w.dequantize() for name, w in matrices.items()}


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _race(bench: Bench, steps: Mapping[str, Step], pass_name: str, rounds: int) -> dict[str, float]:
    if pass_name == "training":
        return bench.race(steps, rounds)
    with torch.no_grad():
        return bench.race(
            {name: functools.partial(s.forward, **s.inputs) for name, s in steps.items()}, rounds
        )


def _measure(bench: Bench, case: Case) -> dict[str, dict[str, float]]:
    """The seconds of "turnout", "torch" and "roofline" in each pass."""
    ours, peer = case.steps(bench.device)
    with _tf32(case.tf32):
        want = peer()
        if want["weights"].count_nonzero() < 32:  # So few sums may all cancel, and leave only their errors.
            del want["weights"]
        ours.check(case.label, want, tolerance=0.03)
        verify(case.label, ours.infer(), want["y"], tolerance=0.03)
        del want
        seconds = {name: _race(bench, {"turnout": ours, "torch": peer}, name, _ROUNDS) for name in PASSES}
    roofline = case.roofline(ours.inputs["ids"])
    return {name: seconds[name] | {"roofline": roofline[name]} for name in PASSES}


def _race_cases(bench: Bench, cases: Sequence[Case], pass_name: str, rounds: int) -> dict[str, float]:
    """Cases of one series, which were checked before, taking turns with each other."""
    with _tf32(cases[0].tf32):
        return _race(bench, {case.label: case.steps(bench.device)[0] for case in cases}, pass_name, rounds)


def cliffs_in(seconds: Mapping[str, float]) -> dict[tuple[str, str], float]:
    """Of cases from the smallest to the largest, each pair in which the smaller is too slow."""
    ratios = {(small, large): seconds[small] / seconds[large] for small, large in combinations(seconds, 2)}
    return {pair: ratio for pair, ratio in ratios.items() if ratio > MOST_TIME_OF_A_LARGER_CASE}


def _lasting_cliffs(
    bench: Bench, cases: Sequence[Case], pass_name: str, seconds: Mapping[str, float]
) -> dict[tuple[str, str], float]:
    """The host's speed drifts by more than a cliff between one case and the next, so suspects take turns.

    Of the pairs that are left, each small case is given with its quickest larger one.
    """
    cliffs = cliffs_in(seconds)
    for rounds in _REMATCH_ROUNDS:
        suspects = [case for case in cases if any(case.label in pair for pair in cliffs)]
        if suspects:
            found = cliffs_in(_race_cases(bench, suspects, pass_name, rounds))
            cliffs = {pair: ratio for pair, ratio in found.items() if pair in cliffs}
    steepest = {pair[0]: pair for pair in sorted(cliffs, key=cliffs.__getitem__)}
    return {pair: ratio for pair, ratio in cliffs.items() if pair in steepest.values()}


def sweep(
    bench: Bench, title: str, cases: Sequence[Case], *, growing: bool = True
) -> dict[str, dict[str, float]]:
    """Adds a table, and a missed threshold for each loss and cliff. Returns each pass's speeds / PyTorch's.

    If they are `growing`, each case has at least the work of those before it.
    """
    columns = [f"{name} {figure}" for name in PASSES for figure in ("µs", "/ torch", "/ roofline")]
    table = bench.table(f"{title}: time, and speed beside eager PyTorch and the roofline", columns)
    times: dict[str, dict[str, float]] = {name: {} for name in PASSES}
    speeds: dict[str, dict[str, float]] = {name: {} for name in PASSES}
    for case in cases:
        with bench.attempt(f"{title}, {case.label}"):
            row = []
            for name, seconds in _measure(bench, case).items():
                ours = times[name][case.label] = seconds["turnout"]
                speed = speeds[name][case.label] = seconds["torch"] / ours
                row += [1e6 * ours, speed, seconds["roofline"] / ours]
                if speed < 1:
                    bench.require(f"{title}, {case.label}, {name}, speed / PyTorch", speed, at_least=1.0)
            table.add(case.label, *row)
    for name in PASSES if growing else ():
        for (small, large), ratio in _lasting_cliffs(bench, cases, name, times[name]).items():
            bench.require(
                f"{title}, {name}, time of {small} / {large}", ratio, at_most=MOST_TIME_OF_A_LARGER_CASE
            )
    _weights.cache_clear()
    _logits.cache_clear()
    return speeds
