"""One training step of the expert MLP: its inputs, the check of its results, and the memory it takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from turnout.bench.workloads import Layer, expert_weights, normal, routing, verify
from turnout.torch import _private


@dataclass(frozen=True)
class Memory:
    """Bytes beyond the inputs. They are NaN on the CPU, whose allocator keeps no count."""

    kept: float = math.nan  # From the forward pass to the backward pass, without the output.
    peak: float = math.nan


def _requested_bytes(kind: str) -> int:
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{kind}"])


def peak_of_temporaries(events: list[dict[str, Any]]) -> int:
    """Read backwards, a temporary begins where it is freed. What is never freed does not count."""
    held: dict[int, int] = {}
    peak = 0
    for event in reversed(events):
        if event["action"] == "free_requested":
            held[event["addr"]] = event["size"]
            peak = max(peak, sum(held.values()))
        elif event["action"] == "alloc":
            held.pop(event["addr"], None)
    return peak


@dataclass(frozen=True)
class Step:
    """Calling it runs `forward(**inputs)` and its backward pass."""

    forward: Callable[..., Tensor]
    inputs: dict[str, Tensor]
    grad_y: Tensor

    @classmethod
    def random(cls, forward: Callable[..., Tensor], layer: Layer, device: torch.device) -> "Step":
        ids, weights = routing(layer, device)
        w_up, w_down = expert_weights(layer, device)
        x, grad_y = (normal(layer.tokens, layer.hidden, device=device) for _ in range(2))
        return cls(forward, {}, grad_y).with_inputs(x=x, ids=ids, weights=weights, w_up=w_up, w_down=w_down)

    def with_inputs(self, **inputs: Tensor) -> "Step":
        leaves = {name: t.detach().requires_grad_(t.is_floating_point()) for name, t in inputs.items()}
        return Step(self.forward, self.inputs | leaves, self.grad_y)

    def through(self, forward: Callable[..., Tensor]) -> "Step":
        return Step(forward, self.inputs, self.grad_y)

    def infer(self) -> Tensor:
        """The forward pass alone, recording no gradient."""
        with torch.no_grad():
            return self.forward(**self.inputs)

    def __call__(self) -> dict[str, Tensor]:
        """The output as "y", and the gradient of each input under its name."""
        return self._backward(self.forward(**self.inputs))

    def _backward(self, y: Tensor) -> dict[str, Tensor]:
        leaves = {name: t for name, t in self.inputs.items() if t.requires_grad}
        gradients = torch.autograd.grad(y, list(leaves.values()), self.grad_y)
        return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}

    def check(self, label: str, want: dict[str, Tensor], tolerance: float = 0.02) -> None:
        got = self()
        for name, reference in want.items():
            verify(
                f"{label}, {name if name == 'y' else 'gradient of ' + name}", got[name], reference, tolerance
            )

    def memory(self) -> Memory:
        if not self.grad_y.is_cuda:
            return Memory()
        torch.cuda.reset_peak_memory_stats()
        before = _requested_bytes("current")
        y = self.forward(**self.inputs)
        kept = _requested_bytes("current") - before - y.nbytes
        self._backward(y)
        return Memory(kept, _requested_bytes("peak") - before)

    def inference_peak(self) -> float:
        """Bytes beyond the inputs, of a forward pass that records no gradient."""
        if not self.grad_y.is_cuda:
            return math.nan
        torch.cuda.reset_peak_memory_stats()
        before = _requested_bytes("current")
        self.infer()
        return _requested_bytes("peak") - before

    def scratch(self) -> float:
        """The most bytes that a step holds at once of what it frees again, by the allocator's own record."""
        if not self.grad_y.is_cuda:
            return math.nan
        _private.record_memory_history(context=None, stacks="python", clear_history=True)
        try:
            results = self()
            events = _private.memory_snapshot()["device_traces"][self.grad_y.get_device()]
        finally:
            _private.record_memory_history(enabled=None)
        del results
        return peak_of_temporaries(events)
