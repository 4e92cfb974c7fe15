"""What a case is, and the little that it needs from PyTorch or JAX."""

import abc
import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Arrays = dict[str, Any]


@dataclass(frozen=True)
class Floats:
    """Uniform in [-2, 2) times `scale`. In a 16-bit type they have 8 bits, so their products sum exactly."""

    shape: tuple[int, ...]
    dtype: str = "bfloat16"
    scale: float = 1.0
    trained: bool = True


@dataclass(frozen=True)
class Integers:
    """int32. A number is a device scalar."""

    values: int | Sequence[int] | Sequence[Sequence[int]]


@dataclass(frozen=True)
class Case:
    """A call whose results are compared between two devices.

    `function(framework, **inputs)` returns arrays by name. With an input "grad_out", the gradients that it
    gives through the result "out" are compared too.
    """

    name: str
    function: Callable[..., Arrays]
    inputs: Mapping[str, Floats | Integers]
    tolerance: float = 0.0  # Of float results, relative to a row or column. Integers must be equal.
    is_product: bool = False  # Then Hopper and the portable backend have different kernels for it.
    native_mxfp8: bool = False  # Runs on Blackwell's MXFP8 tensor cores, and is skipped on other cards.

    @property
    def trained(self) -> list[str]:
        floats = {name: spec for name, spec in self.inputs.items() if isinstance(spec, Floats)}
        has_gradient = floats.pop("grad_out", None) is not None
        return [name for name, spec in floats.items() if spec.trained and has_gradient]


class UnavailableError(Exception):
    """A framework cannot reach the device."""


class Framework(abc.ABC):
    """Host arrays are PyTorch's CPU tensors or NumPy's arrays, and are used only in ways that both allow."""

    ops: Any
    """`turnout.torch` or `turnout.jax`."""
    transposed_options: Mapping[str, bool]
    """What a product needs beside a weight from `transposed`."""

    @abc.abstractmethod
    def __init__(self, device: str) -> None:
        """Raises UnavailableError."""

    @abc.abstractmethod
    def transposed(self, weight: Any) -> Any:
        """A weight that is stored as [groups, out, in], as an argument."""

    @abc.abstractmethod
    def floats(self, numbers: bytes, number_type: str, factor: float, spec: Floats) -> Any:
        """A host array of the signed integers in `numbers` times `factor`."""

    @abc.abstractmethod
    def integers(self, spec: Integers) -> Any:
        """A host array."""

    @abc.abstractmethod
    def run(self, case: Case, inputs: Arrays, device: str) -> Arrays:
        """The results and gradients as host arrays: floats in float64, and all else in int64."""

    def draw(self, case: Case) -> Arrays:
        """The same values in every framework and release."""
        inputs = {}
        for name, spec in case.inputs.items():
            if isinstance(spec, Integers):
                inputs[name] = self.integers(spec)
                continue
            bits = 16 if spec.dtype == "float32" else 8
            numbers = random.Random(name).randbytes(math.prod(spec.shape) * bits // 8)
            inputs[name] = self.floats(numbers, f"int{bits}", spec.scale * 2.0 ** (2 - bits), spec)
        return inputs
