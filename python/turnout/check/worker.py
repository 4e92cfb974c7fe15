"""The process that runs cases. A fault on a GPU spoils its whole process, so the command's own stays out."""

import math
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import turnout
from turnout.check.framework import Arrays, Case, Framework, UnavailableError


@dataclass(frozen=True)
class Outcome:
    """Of one case: its worst result, or why it has none."""

    result: str = ""
    error: float = math.inf
    tolerance: float = 0.0
    crash: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def _relative_error(got: Any, want: Any) -> float:
    """Of the worst row or column, for its own size, so that one bad tile shows in a large result."""
    got, want = (array.reshape(-1, array.shape[-1] if array.ndim else 1) for array in (got, want))
    # A short line can cancel to nearly nothing, so one typical element is allowed for on top.
    typical = math.sqrt(float((want**2).mean())) + 1e-30
    errors = [
        float((((got - want) ** 2).sum(axis) ** 0.5 / ((want**2).sum(axis) ** 0.5 + typical)).max())
        for axis in (0, 1)
    ]
    return max(errors) if math.isfinite(sum(errors)) else math.inf


def compare(got: Arrays, want: Arrays, tolerance: float) -> Outcome:
    """The error of a result that has to be exact is the number of elements that differ."""
    outcomes = []
    for name, wanted in want.items():
        if got[name].shape != wanted.shape:
            return Outcome(crash=f"{name} has shape {list(got[name].shape)}, not {list(wanted.shape)}")
        if tolerance > 0 and "float" in str(wanted.dtype):
            outcomes.append(Outcome(name, _relative_error(got[name], wanted), tolerance))
        else:
            outcomes.append(Outcome(name, float((got[name] != wanted).sum())))
    return max(outcomes, key=lambda outcome: (not outcome.passed, outcome.error))


def _load(framework: str, device: str) -> Framework:
    if framework == "torch":
        from turnout.check.torch import Torch

        return Torch(device)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    from turnout.check.jax import Jax

    return Jax(device)


def _run(framework: Framework, case: Case, backend: str) -> Outcome:
    inputs = framework.draw(case)
    turnout.use_native_mxfp8(False)
    want = framework.run(case, inputs, "cpu")
    if backend != "cpu":
        turnout.use_native_mxfp8(case.native_mxfp8)
        return compare(framework.run(case, inputs, "cuda"), want, case.tolerance)
    turnout.set_num_threads(1)
    got = framework.run(case, inputs, "cpu")
    turnout.set_num_threads(None)
    return compare(got, want, case.tolerance)


def serve(connection: Connection, framework_name: str, backend: str, cases: Sequence[Case]) -> None:
    """Sends None, or else why the framework cannot run. Then sends outcomes, up to the first crash."""
    warnings.filterwarnings("ignore", "turnout quantizes")
    try:
        framework = _load(framework_name, "cpu" if backend == "cpu" else "cuda")
    except (UnavailableError, ImportError, OSError) as error:
        connection.send(str(error))
        return
    connection.send(None)
    turnout.force_portable(backend == "portable")
    for case in cases:
        try:
            connection.send(_run(framework, case, backend))
        except Exception as error:
            connection.send(Outcome(crash=f"{type(error).__name__}: {error}".strip()))
            return
