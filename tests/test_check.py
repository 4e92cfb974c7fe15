"""`turnout check`. Its workers import this file for the cases that go wrong."""

import itertools
import json
import math
import os
import signal
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from turnout import _C
from turnout._rules.batched import switches
from turnout.bench.report import Report, Table
from turnout.check import runner, worker
from turnout.check.cases import all_cases
from turnout.check.framework import Case, Floats, UnavailableError
from turnout.cli import main

CALLS = itertools.count()
LOGITS = {"logits": Floats((300, 8), "float32"), "grad_out": Floats((), "float32")}


def z_loss(framework, logits, trouble=None):
    """A case runs twice, and the trouble comes in the second run."""
    if next(CALLS) % 2 == 1 and trouble is not None:
        logits = trouble(logits)
    return {"out": framework.ops.z_loss(logits)}


def one_row_off(logits):
    rows = [logits[row] * (1.001 if row == 7 else 1) for row in range(len(logits))]
    return sys.modules["torch"].stack(rows)


def segfault(logits):
    os.kill(os.getpid(), signal.SIGSEGV)


def fault(logits):
    raise RuntimeError("an illegal memory access was encountered")


def hang(logits):
    time.sleep(600)


def case(name, trouble=None):
    return Case(name, partial(z_loss, trouble=trouble), LOGITS, 1e-5)


def verdicts(output):
    return [line.split()[:2] for line in output.splitlines() if line.startswith(("ok", "FAIL", "CRASH"))]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("framework", "absent"), [("torch", ["jax", "numpy"]), ("jax", ["torch"])])
def test_every_case_passes_with_one_framework_alone(framework, absent, device, tmp_path):
    if device == "cuda" and "gpu 0" not in _C.info():
        pytest.skip("no GPU")
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({absent}))\n")
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])])
    command = [sys.executable, "-m", "turnout", "check", "--device", device]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": path}, capture_output=True, text=True, check=False
    )
    print(result.stdout, result.stderr)
    if device == "cuda" and "needs a framework that runs on cuda" in result.stderr:
        pytest.skip(result.stderr)
    assert result.returncode == 0
    assert f"through {runner.FRAMEWORKS[framework]}" in result.stdout
    assert _C.info().splitlines()[0] in result.stdout
    assert len(verdicts(result.stdout)) >= sum(not case.native_mxfp8 for case in all_cases())


def test_wrong_results_and_crashes_are_reported_and_the_rest_still_runs(capsys):
    cases = [case("wrong", one_row_off), case("killed", segfault), case("raises", fault), case("fine")]
    assert runner.check("cpu", "torch", cases) == 1
    output = capsys.readouterr().out
    assert verdicts(output) == [["FAIL", "wrong"], ["CRASH", "killed"], ["CRASH", "raises"], ["ok", "fine"]]
    for text in (
        "tolerance 1.0e-05 (grad_logits)",
        "Segmentation fault",
        "RuntimeError: an illegal",
        "1 of 4 cases",
    ):
        assert text in output


def test_a_hang_is_a_crash_and_crashes_end_the_run(capsys, monkeypatch):
    def impatient_once_it_has_started(connection, worker, receive=runner._receive):
        message = receive(connection, worker)
        monkeypatch.setattr(runner, "PATIENCE_S", 0.5)
        return message

    monkeypatch.setattr(runner, "_receive", impatient_once_it_has_started)
    monkeypatch.setattr(runner, "MOST_CRASHES", 1)
    assert runner.check("cpu", "torch", [case("hangs", hang), case("fine")]) == 1
    output = capsys.readouterr().out
    assert all(
        text in output for text in ("no answer in 0.5 s", "1 cases were not run", "0 of 2 cases passed")
    )


@pytest.mark.parametrize("library", ["torch", "numpy"])
def test_one_bad_element_shows(library):
    arrays = pytest.importorskip(library)
    want = {"out": arrays.ones((2000, 64), dtype=arrays.float64), "ids": arrays.arange(9)}
    assert worker.compare(want, want, 1e-2).passed
    for name, value in (("out", 0), ("out", math.nan), ("out", math.inf), ("ids", 0)):
        got = {name: array + 0 for name, array in want.items()}
        got[name].reshape(-1)[-1] = value
        outcome = worker.compare(got, want, 1e-2)
        assert (outcome.passed, outcome.result) == (False, name)


def test_only_the_gpus_run_of_the_native_case_has_the_switch_on(monkeypatch):
    monkeypatch.setattr(switches, "native_mxfp8", True)
    seen = []

    def run(case, inputs, device):
        seen.append((case.name, device, switches.native_mxfp8))
        return {"out": np.ones(1)}

    framework = SimpleNamespace(draw=lambda case: {}, run=run)
    assert all(worker._run(framework, case, "portable").passed for case in all_cases())
    assert [call[:2] for call in seen if call[2]] == [("batched_gemm, native MXFP8", "cuda")]


@pytest.mark.parametrize(("capability", "runs"), [(90, False), (100, True), (103, True), (120, False)])
def test_the_native_case_runs_on_blackwell_alone(capability, runs, monkeypatch, capsys):
    monkeypatch.setattr(runner, "_backends", lambda device: (["portable"], capability))
    monkeypatch.setattr(runner, "_until_a_crash", lambda *job: [worker.Outcome("out", 0.0)] * len(job[-1]))
    assert runner.check() == 0
    assert f"{'ok   ' if runs else 'skip '} batched_gemm, native MXFP8" in capsys.readouterr().out


def test_no_case_depends_on_the_last_bit_of_a_score():
    """Two right backends could then choose different experts."""
    from turnout.check.torch import Torch

    torch, framework = sys.modules["torch"], Torch.__new__(Torch)
    (grouped,) = [case for case in all_cases() if case.name.startswith("route") and "bias" in case.inputs]
    inputs = framework.draw(grouped)
    keys = (inputs["logits"].double().sigmoid() + inputs["bias"]).unflatten(1, (8, -1))
    groups = keys.topk(2).values.sum(-1).sort(descending=True)
    allowed = keys.take_along_dim(groups.indices[:, :4, None], 1).flatten(1)
    for ranked in (groups.values[:, 3:5], allowed.topk(9).values):
        assert -ranked.diff().max() > 8 * torch.finfo(torch.float32).eps


@pytest.mark.parametrize(
    ("info", "want"),
    [
        ("gpu 0: NVIDIA H100 80GB HBM3, sm_90, 132 SMs, hopper backend\n", (["hopper", "portable"], 90)),
        (
            "gpu 0: B200, sm_100, 148 SMs, portable backend\ngpu 1: T4, sm_75, 40 SMs, no backend\n",
            (["portable"], 100),
        ),
        (
            "gpu 0: B200, sm_100, 148 SMs, portable backend\ngpu 0, large batches: cublaslt (never tested)\n",
            (["cublaslt", "portable"], 100),
        ),
        ("gpu 0: T4, sm_75, 40 SMs, no backend\n", "8.0 or later, got 7.5"),
        ("backends: hopper, portable, cpu\ngpus: none (no driver)\n", "no GPU to check: no driver"),
        ("backends: cpu (built without a CUDA toolkit)\n", "no GPU to check: built without a CUDA toolkit"),
    ],
)
def test_backends_follow_the_card(info, want, monkeypatch):
    monkeypatch.setattr(_C, "info", lambda: info)
    if isinstance(want, str):
        with pytest.raises(UnavailableError, match=want):
            runner._backends("cuda")
    else:
        assert runner._backends("cuda") == want


@pytest.mark.skipif("gpu 0" in _C.info(), reason="there is a GPU")
def test_no_gpu_is_said_plainly(capsys, monkeypatch):
    assert main(["check"]) == 2
    assert "turnout check: there is no GPU to check" in capsys.readouterr().err
    monkeypatch.setattr(runner, "_backends", lambda device: (["portable"], 80))
    assert main(["check"]) == 2
    message = capsys.readouterr().err
    assert all(text in message for text in ("needs a framework that runs on cuda: PyTorch", ", and JAX"))


def test_check_and_bench_write_one_report(tmp_path, monkeypatch, capsys):
    path = tmp_path / "report.json"
    outcomes = [worker.Outcome("out", 0.0), worker.Outcome(crash="the process died")]
    monkeypatch.setattr(runner, "all_cases", lambda: [case("fine"), case("killed")])
    monkeypatch.setattr(runner, "_until_a_crash", lambda *job: outcomes)
    measured = Report({"GPU": "none"}, [Table("fast", "Speed", ["ours"], rows={"a": [512.0]})])
    monkeypatch.setitem(sys.modules, "turnout.bench.runner", SimpleNamespace(run=lambda *names: measured))
    check = ["check", "--device", "cpu", "--report", str(path)]
    assert [main(check), main(["bench", "--report", str(path)]), main(check)] == [1, 0, 1]

    saved = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert [(entry["case"], entry["passed"], entry["crash"]) for entry in saved["checks"]] == [
        ("fine", True, None),
        ("killed", False, "the process died"),
    ]
    assert saved["info"]["check"] == saved["info"]["bench"]
    assert _C.info().splitlines()[0] in saved["info"]["check"]
    assert os.path.dirname(_C.__file__) not in path.read_text()
    assert Report.load(path) == measured

    for other in ("notes", "[]", '{"info": {}}'):
        path.write_text(other)
        assert main(check) == 2
        assert "is not a report" in capsys.readouterr().err
        assert path.read_text() == other
