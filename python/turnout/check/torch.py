"""Runs cases through PyTorch."""

import torch
from torch import Tensor

import turnout.torch
from turnout.check.framework import Arrays, Case, Floats, Framework, Integers, UnavailableError
from turnout.torch import _private


class Torch(Framework):
    def __init__(self, device: str) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            reason = "sees no GPU" if torch.version.cuda else "was built without CUDA"
            raise UnavailableError(f"PyTorch {torch.__version__} {reason}")
        self.ops = turnout.torch
        self.transposed_options = {}
        # Fills new outputs and workspaces with NaN, so that an element that is never written shows.
        _private.set_deterministic(True, warn_only=True)

    def transposed(self, weight: Tensor) -> Tensor:
        return weight.mT

    def floats(self, numbers: bytes, number_type: str, factor: float, spec: Floats) -> Tensor:
        values = torch.frombuffer(bytearray(numbers), dtype=getattr(torch, number_type)) * factor
        return values.view(spec.shape).to(getattr(torch, spec.dtype))

    def integers(self, spec: Integers) -> Tensor:
        return torch.tensor(spec.values, dtype=torch.int32)

    def run(self, case: Case, inputs: Arrays, device: str) -> Arrays:
        inputs = {name: value.to(device, copy=True) for name, value in inputs.items()}
        grad_out = inputs.pop("grad_out", None)
        leaves = [inputs[name].requires_grad_() for name in case.trained]
        results = case.function(self, **inputs)
        if leaves:
            grads = torch.autograd.grad(results["out"], leaves, grad_out)
            results |= {f"grad_{name}": grad for name, grad in zip(case.trained, grads, strict=True)}
        return {
            name: result.detach().cpu().to(torch.float64 if result.is_floating_point() else torch.int64)
            for name, result in results.items()
        }
