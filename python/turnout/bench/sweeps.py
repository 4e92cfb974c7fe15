"""Runs a series of layers beside PyTorch and the roofline, and finds the cliffs in their times."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from turnout.bench import peers
from turnout.bench.runner import Bench
from turnout.bench.training import Step
from turnout.bench.workloads import (
    DENSE_FLOPS,
    Layer,
    WrongResultError,
    byte_floor,
    expert_weights,
    normal,
    router_logits,
    verify,
)
from turnout.torch import experts

MOST_TIME_OF_A_LARGER_CASE = 1.1
PASSES = ("inference", "training")
_ROUNDS = 6  # Even, so that each of the two contenders goes first equally often.


@dataclass(frozen=True)
class Case:
    label: str
    layer: Layer
    dtype: torch.dtype = torch.bfloat16
    tf32: bool = False
    total_experts: int | None = None  # The router chooses among these, of which the layer has the first.
    skew: float = 0.0  # The share of tokens that all choose the same k experts.

    def step(self, device: torch.device) -> Step:
        layer = self.layer
        logits = router_logits(layer.tokens, self.total_experts or layer.experts, device)
        if self.total_experts:
            logits[0, 0] = 100  # So that PyTorch's products have a row.
        logits[: round(self.skew * layer.tokens), : layer.top_k] += 100
        ids = logits.topk(layer.top_k).indices
        weights = torch.randn(ids.shape, device=device).softmax(-1)
        x, grad_y = (normal(layer.tokens, layer.hidden, device=device, dtype=self.dtype) for _ in range(2))
        w_up, w_down = _weights(layer.hidden, layer.width, layer.experts, self.dtype, device)
        ours = functools.partial(experts, total_experts=self.total_experts)
        return Step(ours, {}, grad_y).with_inputs(x=x, ids=ids, weights=weights, w_up=w_up, w_down=w_down)

    def roofline(self, ids: torch.Tensor) -> dict[str, float]:
        """The seconds that an H100 needs for each pass's arithmetic or for its bytes, whichever are more."""
        layer = self.layer
        local = ids[ids < layer.experts]
        rate = DENSE_FLOPS / (1 if self.dtype.itemsize == 2 else 2 if self.tf32 else 15)
        arithmetic = 6 * len(local) * layer.hidden * layer.width / rate
        expert, tokens = 3 * layer.hidden * layer.width, 2 * layer.tokens * layer.hidden
        forward = byte_floor(self.dtype.itemsize * (len(local.unique()) * expert + tokens))
        gradients = byte_floor(self.dtype.itemsize * layer.experts * expert)
        return {
            "inference": max(arithmetic, forward),
            "training": max(3 * arithmetic, 2 * forward + gradients),
        }


@functools.lru_cache(maxsize=1)
def _weights(
    hidden: int, width: int, count: int, dtype: torch.dtype, device: torch.device
) -> list[torch.Tensor]:
    return [w.to(dtype) for w in expert_weights(Layer("", 0, hidden, width, count, 0), device)]


@contextlib.contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "tf32" if allowed else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def _measure(bench: Bench, case: Case) -> dict[str, dict[str, float]]:
    """The seconds of "turnout", "torch" and "roofline" in each pass."""
    ours = case.step(bench.device)
    steps = {
        "turnout": ours,
        "torch": ours.through(peers.torch_shard if case.total_experts else peers.torch_experts),
    }
    forwards = {name: functools.partial(step.forward, **step.inputs) for name, step in steps.items()}
    with _tf32(case.tf32):
        want = steps["torch"]()
        if want["weights"].count_nonzero() < 32:  # So few sums may all cancel, and leave only their errors.
            del want["weights"]
        ours.check(case.label, want, tolerance=0.03)
        del want
        seconds = {"training": bench.race(steps, _ROUNDS)}
        with torch.no_grad():
            verify(case.label, forwards["turnout"](), forwards["torch"](), tolerance=0.03)
            seconds["inference"] = bench.race(forwards, _ROUNDS)
    roofline = case.roofline(ours.inputs["ids"])
    return {name: seconds[name] | {"roofline": roofline[name]} for name in PASSES}


def cliffs_in(seconds: Mapping[str, float]) -> dict[tuple[str, str], float]:
    """Of cases from the smallest to the largest, each that is too slow beside the quickest larger one."""
    labels = list(seconds)
    pairs = [(label, min(labels[i + 1 :], key=seconds.__getitem__)) for i, label in enumerate(labels[:-1])]
    ratios = {(small, large): seconds[small] / seconds[large] for small, large in pairs}
    return {pair: ratio for pair, ratio in ratios.items() if ratio > MOST_TIME_OF_A_LARGER_CASE}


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
        try:
            measured = _measure(bench, case)
        except (WrongResultError, RuntimeError) as error:  # One case must not cost the other figures.
            print(failure := f"{title}, {case.label}: {type(error).__name__}: {error}")
            bench.report.failures.setdefault(bench.suite, failure)
            continue
        row = []
        for name, seconds in measured.items():
            ours = times[name][case.label] = seconds["turnout"]
            speed = speeds[name][case.label] = seconds["torch"] / ours
            row += [1e6 * ours, speed, seconds["roofline"] / ours]
            if speed < 1:
                bench.require(f"{title}, {case.label}, {name}, speed / PyTorch", speed, at_least=1.0)
        table.add(case.label, *row)
    _weights.cache_clear()
    for name in PASSES if growing else ():
        for (small, large), ratio in cliffs_in(times[name]).items():
            bench.require(
                f"{title}, {name}, time of {small} / {large}", ratio, at_most=MOST_TIME_OF_A_LARGER_CASE
            )
    return speeds
