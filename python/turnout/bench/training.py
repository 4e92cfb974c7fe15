"""One training step of the expert MLP: its inputs, the check of its results, and the memory it takes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout.bench.workloads import Layer, expert_weights, normal, routing, verify


@dataclass(frozen=True)
class Memory:
    """Bytes beyond the inputs. They are NaN on the CPU, whose allocator keeps no count."""

    kept: float = math.nan  # From the forward pass to the backward pass, without the output.
    peak: float = math.nan
    scratch: float = math.nan  # The peak of either pass, without the results that exist by its end.


def _requested_bytes(kind: str) -> int:
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{kind}"])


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
        forward_scratch = _requested_bytes("peak") - before - y.nbytes
        results = sum(t.nbytes for t in self._backward(y).values())
        peak = _requested_bytes("peak") - before
        return Memory(kept, peak, max(forward_scratch, peak - results))
