"""Finds the suites, and runs them into one report."""

import contextlib
import importlib.util
import pkgutil
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

import turnout
import turnout.bench
from turnout.bench import timing
from turnout.bench.report import Plot, Report, Table, Threshold
from turnout.bench.workloads import LAYERS, Layer, WrongResultError


@dataclass
class Bench:
    """What a suite measures with and reports to. With `tiny`, as in the tests, it shrinks its shapes."""

    suite: str
    report: Report
    device: torch.device
    tiny: bool

    def layers(self, *names: str) -> list[Layer]:
        """The named layers, or all six."""
        layers = [LAYERS[name] for name in names or LAYERS]
        return [layer.shrunk() for layer in layers] if self.tiny else layers

    def race(self, contenders: Mapping[str, timing.Call], rounds: int = timing.ROUNDS) -> dict[str, float]:
        """The median seconds of each call. Run each once beforehand, as checking its result does."""
        return timing.race(contenders, self.device, 1 if self.tiny else rounds)

    def race_in_graphs(
        self,
        contenders: Mapping[str, Callable[[int], object]],
        copies: int = timing.ROTATION,
        rounds: int = timing.ROUNDS,
    ) -> dict[str, float]:
        """The same for kernels under 100 µs: `call(i)` works on the i-th input and returns its outputs."""
        return timing.race_in_graphs(contenders, self.device, copies, 1 if self.tiny else rounds)

    def table(self, title: str, columns: list[str], plot: Plot | None = None) -> Table:
        """Start a table, whose rows are printed as they are added."""
        table = Table(self.suite, title, columns, plot)
        self.report.tables.append(table)
        print(table.format_header(), flush=True)
        return table

    def require(
        self, name: str, ratio: float, *, at_least: float | None = None, at_most: float | None = None
    ) -> None:
        """Record a ratio to a baseline of this run, for `--check`."""
        self.report.thresholds.append(Threshold(self.suite, name, ratio, at_least, at_most))

    @contextlib.contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """One case of many. If it goes wrong, the suite has failed, but goes on to its other figures."""
        try:
            yield
        except (WrongResultError, RuntimeError) as error:
            print(failure := f"{label}: {type(error).__name__}: {error}")
            self.report.failures.setdefault(self.suite, failure)

    @property
    def rounds(self) -> int:
        return 1 if self.tiny else timing.ROUNDS


SuiteFunction = Callable[[Bench], None]


@dataclass(frozen=True)
class Suite:
    function: SuiteFunction
    on_gpu: bool
    needs: tuple[str, ...]

    def obstacle(self) -> str | None:
        """Why this machine cannot run the suite at its real size."""
        if self.on_gpu and not torch.cuda.is_available():
            return "needs a GPU"
        missing = [package for package in self.needs if importlib.util.find_spec(package) is None]
        return f"needs {' and '.join(missing)}" if missing else None


_SUITES: dict[str, Suite] = {}


def suite(
    name: str, *, on_gpu: bool = True, needs: tuple[str, ...] = ()
) -> Callable[[SuiteFunction], SuiteFunction]:
    """Register a suite. `needs` names the packages that it imports when it runs."""

    def register(function: SuiteFunction) -> SuiteFunction:
        _SUITES[name] = Suite(function, on_gpu, needs)
        return function

    return register


def all_suites() -> dict[str, Suite]:
    for module in pkgutil.iter_modules(turnout.bench.__path__):
        if module.name != "plots":  # matplotlib is optional.
            importlib.import_module(f"turnout.bench.{module.name}")
    return dict(sorted(_SUITES.items()))


def choose_suites(names: list[str]) -> list[str]:
    """The named suites, all of which must be able to run, or with no names those that can."""
    suites = all_suites()
    for name in names or suites:
        if name not in suites:
            raise ValueError(f"there is no suite {name!r}; choose from {', '.join(suites)}")
        if obstacle := suites[name].obstacle():
            if names:
                raise ValueError(f"the suite {name!r} {obstacle}")
            print(f"skipping {name}, which {obstacle}")
    return names or [name for name in suites if not suites[name].obstacle()]


def new_report() -> Report:
    gpu = {"GPU": torch.cuda.get_device_name()} if torch.cuda.is_available() else {}
    return Report(gpu | {"turnout": turnout.__version__, "PyTorch": str(torch.__version__)})


def run_suite(name: str, report: Report, *, tiny: bool = False) -> None:
    """Run one suite into `report`. A tiny run takes the CPU if there is no GPU."""
    chosen = all_suites()[name]
    on_gpu = chosen.on_gpu and torch.cuda.is_available()
    torch.manual_seed(0)
    # Off the default stream, a graph can capture the backward pass of a forward pass that ran before it.
    with torch.cuda.stream(torch.cuda.Stream()) if on_gpu else contextlib.nullcontext():
        chosen.function(Bench(name, report, torch.device("cuda" if on_gpu else "cpu"), tiny))
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def run(names: list[str], json_path: Path | None = None) -> Report:
    """Run suites in turn. The JSON is written after each, and one that fails does not stop the others."""
    names = choose_suites(names)
    report = new_report()
    print(report.format_machine())
    for name in names:
        began = time.perf_counter()
        try:
            run_suite(name, report)
        except Exception as error:
            traceback.print_exc()
            report.failures[name] = f"{type(error).__name__}: {error}"
        print(f"({name} took {time.perf_counter() - began:.1f} s)", flush=True)
        if json_path:
            report.save(json_path)
    return report
