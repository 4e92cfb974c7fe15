"""Chooses a framework and backends, watches over the workers, and prints the report."""

import importlib.util
import math
import multiprocessing
import re
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any

from turnout import _C
from turnout.check.cases import all_cases
from turnout.check.framework import Case, UnavailableError
from turnout.check.worker import Outcome, serve

Record = list[dict[str, Any]]

FRAMEWORKS = {"torch": "PyTorch", "jax": "JAX"}
PATIENCE_S = 120.0  # Long enough for a driver to compile the kernels for a new kind of card.
MOST_CRASHES = 4  # Of one backend. Each costs a new process, and by then the cause is a common one.


def _backends(device: str) -> tuple[list[str], int]:
    """Those of the first visible GPU, and its compute capability."""
    if device == "cpu":
        return ["cpu"], 0
    info = _C.info()
    gpu = re.search(r"^gpu 0: .*, sm_(\d+), .*, (\w+) backend$", info, re.MULTILINE)
    if gpu is None:
        reason = re.search(r"(?:gpus: none|backends: cpu) \((.*)\)", info)
        raise UnavailableError(f"there is no GPU to check: {reason[1] if reason else 'none is visible'}")
    if gpu[2] == "no":
        raise UnavailableError(f"the GPU must have compute capability 8.0 or later, got {int(gpu[1]) / 10}")
    fastest = re.search(r"^gpu 0, .*: (cublaslt) \(", info, re.MULTILINE)
    return list(dict.fromkeys([fastest[1] if fastest else gpu[2], "portable"])), int(gpu[1])


def _receive(connection: Connection, worker: BaseProcess) -> Any:
    """The worker's next message, or an outcome that says what became of the worker."""
    if not connection.poll(PATIENCE_S):
        return Outcome(crash=f"no answer in {PATIENCE_S:g} s")
    try:
        return connection.recv()
    except EOFError:
        worker.join(PATIENCE_S)
    code = worker.exitcode or 0
    return Outcome(
        crash=f"the process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
    )


def _until_a_crash(framework: str, backend: str, cases: Sequence[Case]) -> Iterator[Outcome]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    worker = context.Process(target=serve, args=(theirs, framework, backend, cases))
    worker.start()
    theirs.close()
    try:
        greeting = _receive(ours, worker)
        if isinstance(greeting, str):
            raise UnavailableError(greeting)
        for _ in cases:
            outcome = greeting or _receive(ours, worker)
            yield outcome
            if outcome.crash is not None:
                return
    finally:
        worker.kill()
        worker.join()
        ours.close()


def _format(case: Case, outcome: Outcome) -> str:
    if outcome.crash is not None:
        return f"CRASH {case.name:<46} " + "\n        ".join(outcome.crash.splitlines()[:6])
    verdict = "ok" if outcome.passed else "FAIL"
    if outcome.tolerance == 0:
        detail = (
            "exact"
            if outcome.passed
            else f"{outcome.error:.0f} elements of {outcome.result} differ, none may"
        )
    else:
        detail = f"error {outcome.error:.1e}, tolerance {outcome.tolerance:.1e} ({outcome.result})"
    return f"{verdict:<5} {case.name:<46} {detail}"


def _as_record(framework: str, backend: str, case: Case, outcome: Outcome) -> dict[str, Any]:
    """JSON has no infinity."""
    fields = {"case": case.name, "backend": backend, "framework": framework, "passed": outcome.passed}
    return fields | asdict(outcome) | {"error": outcome.error if math.isfinite(outcome.error) else None}


def _check_backend(framework: str, backend: str, cases: Sequence[Case], record: Record) -> list[Outcome]:
    """Prints each outcome as it comes. A new worker takes over after a crash."""
    outcomes: list[Outcome] = []
    while (
        len(outcomes) < len(cases) and sum(outcome.crash is not None for outcome in outcomes) < MOST_CRASHES
    ):
        try:
            for outcome in _until_a_crash(framework, backend, cases[len(outcomes) :]):
                if not outcomes:
                    against = "itself on one thread" if backend == "cpu" else "the CPU's"
                    print(f"\nThe {backend} backend against {against}, through {FRAMEWORKS[framework]}:")
                print(_format(cases[len(outcomes)], outcome), flush=True)
                record.append(_as_record(framework, backend, cases[len(outcomes)], outcome))
                outcomes.append(outcome)
        except UnavailableError as error:
            if not outcomes:
                raise
            print(error)
            break
    if len(outcomes) < len(cases):
        print(f"The other {len(cases) - len(outcomes)} cases were not run.")
    return outcomes


def _check_with(
    framework: str, backends: list[str], cases: Sequence[Case], skipped: Sequence[Case], record: Record
) -> int:
    start = time.monotonic()
    passed = total = 0
    for backend in backends:
        chosen = [case for case in cases if backend == backends[0] or case.is_product]
        total += len(chosen)
        passed += sum(outcome.passed for outcome in _check_backend(framework, backend, chosen, record))
    for case in skipped:
        print(f"skip  {case.name:<46} needs a Blackwell GPU of compute capability 10.x")
    print(f"\n{passed} of {total} cases passed in {time.monotonic() - start:.0f} s.")
    return 0 if passed == total else 1


def check(
    device: str = "cuda",
    framework: str | None = None,
    cases: Sequence[Case] | None = None,
    record: Record | None = None,
) -> int:
    """Runs the cases through the first framework that reaches the device, and returns the exit status.

    Each outcome is appended to `record`. Raises UnavailableError if there is no such device or framework.
    """
    backends, capability = _backends(device)
    cases = cases or all_cases()
    skipped = [case for case in cases if case.native_mxfp8 and capability // 10 != 10]
    cases = [case for case in cases if case not in skipped]
    reasons = []
    for name in [framework] if framework else FRAMEWORKS:
        if importlib.util.find_spec(name) is None:
            reasons.append(f"{FRAMEWORKS[name]} is not installed")
            continue
        try:
            return _check_with(name, backends, cases, skipped, [] if record is None else record)
        except UnavailableError as error:
            reasons.append(str(error))
    raise UnavailableError(f"this needs a framework that runs on {device}: {', and '.join(reasons)}")
