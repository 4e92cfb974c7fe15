"""The `turnout` command. A subcommand imports its frameworks only when it runs."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from turnout import _C
from turnout._cards import verify
from turnout._quant.formats import FORMATS, RECIPES

if TYPE_CHECKING:
    from turnout.check.report import UserReport

_PACKAGE = Path(_C.__file__).parent
_OPTIONAL_PACKAGES = ("torch", "jax", "transformers", "peft", "matplotlib")
_SWITCHES = (
    "CUDA_VISIBLE_DEVICES",
    "TURNOUT_CHECK",
    "TURNOUT_CUBLASLT",
    "TURNOUT_CUBLASLT_LIBRARY",
    "TURNOUT_NATIVE_MXFP8",
    "TURNOUT_PORTABLE",
)


def _output_file(text: str) -> Path:
    """Refuses a file that cannot be written before the work, not after it."""
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a file in a folder that exists")
    return path


def _plot_file(text: str) -> Path:
    if Path(text).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text} must end in .png, .svg or .pdf")
    return _output_file(text)


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive whole number, got {text}")
    return int(text)


def _driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.split()[
            0
        ]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown to nvidia-smi"


def _recipes(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not set(names) <= set(RECIPES):
        raise argparse.ArgumentTypeError(f"must be one or more of {','.join(RECIPES)}, got {text}")
    return names


def _trials() -> Iterator[str]:
    """Holds them, since the choice of backend depends on their verdicts."""
    for gpu in re.findall(r"^gpu (\d+):", _C.info(), re.MULTILINE):
        with warnings.catch_warnings(action="ignore"):
            verdict = verify(int(gpu))
        if verdict.warning or verdict.passed:
            yield f"gpu {gpu}, trial: {verdict.warning or 'cuBLASLt agrees with the kernels of turnout'}"


def _describe_machine() -> list[str]:
    trials = list(_trials())
    lines = [*(info := _C.info()).splitlines(), *trials]
    if "cuda runtime" in info and "no driver" not in info:
        lines.append(f"driver: {_driver_version()}")
    lines += [f"python: {platform.python_version()} on {platform.platform()}", f"package: {_PACKAGE}"]
    for package in (*_OPTIONAL_PACKAGES, "nvidia-cublas"):
        try:
            lines.append(f"{package}: {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            lines.append(f"{package}: not installed")
    return lines + [f"{name}={os.environ[name]}" for name in _SWITCHES if name in os.environ]


def _info(arguments: argparse.Namespace) -> int:
    print(*_describe_machine(), sep="\n")
    return 0


@contextlib.contextmanager
def _reporting(arguments: argparse.Namespace) -> Iterator["UserReport"]:
    """With --report, what the command has put into the report is saved however it ends."""
    from turnout.check.report import UserReport

    if not arguments.report:
        yield UserReport({})
        return
    report = UserReport.open(arguments.report)
    report.set_info(arguments.command, _describe_machine())
    try:
        yield report
    finally:
        report.save(arguments.report)
        print(f"The report is in {arguments.report}.")


def _check(arguments: argparse.Namespace) -> int:
    from turnout.check.framework import UnavailableError
    from turnout.check.runner import check

    with _reporting(arguments) as report:
        _info(arguments)
        sys.stdout.flush()
        report.checks = []
        try:
            return check(arguments.device, arguments.framework, record=report.checks)
        except UnavailableError as error:
            print(f"turnout check: {error}", file=sys.stderr)
            return 2


def _bench(arguments: argparse.Namespace) -> int:
    from turnout.bench.report import Report

    if arguments.plot:
        from turnout.bench.plots import save_plot
    if arguments.load:
        report = Report.load(arguments.load)
        report = report.only(arguments.suites) if arguments.suites else report
        print(report.format_machine(), report.format_tables(), sep="\n")
        if arguments.json:
            report.save(arguments.json)
    else:
        from turnout.bench.runner import run

        with _reporting(arguments) as whole:
            whole.set_benchmarks(report := run(arguments.suites, arguments.json))
    print("", *report.thresholds, sep="\n")
    for name, reason in report.failures.items():
        print(f"FAIL {name}: {reason}")
    if arguments.plot:
        save_plot(report, arguments.plot)
    missed = arguments.check and not all(threshold.met for threshold in report.thresholds)
    return 1 if missed or report.failures else 0


def _demo(arguments: argparse.Namespace) -> int:
    from turnout.demo.text import python_manual, read_text

    if arguments.lora and (not arguments.model or arguments.recipe or arguments.frozen_control):
        raise ValueError("--lora needs --model, and goes with neither --recipe nor --frozen-control")
    if not arguments.lora and (arguments.quantize or arguments.adapter):
        raise ValueError("--quantize and --adapter need --lora")
    text = read_text(arguments.text, arguments.encoding) if arguments.text else python_manual()
    options = {name: getattr(arguments, name) for name in ("device", "steps", "seed", "plot")}
    options["checkpoint"] = arguments.model
    if arguments.lora:
        from turnout.demo.fine_tuning import fine_tune

        adapter = arguments.adapter or Path("adapter")
        fine_tune(text, rank=arguments.lora, format=arguments.quantize, adapter=adapter, **options)
    else:
        from turnout.demo.comparison import compare

        compare(text, frozen_control=arguments.frozen_control, recipes=arguments.recipe, **options)
    return 0


def _add_demo_arguments(demo: argparse.ArgumentParser) -> None:
    demo.add_argument(
        "text", nargs="?", type=Path, help="a text file; by default, Python's own documentation"
    )
    demo.add_argument("--encoding", help="of the text, if it is not UTF-8 and has no byte order mark")
    demo.add_argument("--model", metavar="NAME_OR_FOLDER", help="fine-tune this pretrained MoE checkpoint")
    demo.add_argument(
        "--lora", type=_positive, metavar="RANK", help="train only a LoRA adapter on the model's experts"
    )
    demo.add_argument("--quantize", choices=list(FORMATS), help="with --lora, the experts' format")
    demo.add_argument("--adapter", type=Path, metavar="FOLDER", help="where it is saved; default: adapter")
    demo.add_argument("--device", choices=["cpu", "cuda"], help="by default, the GPU if there is one")
    demo.add_argument("--steps", type=_positive, help="training steps of each run")
    demo.add_argument("--seed", type=int, default=0, help="of the initial weights and the batches")
    demo.add_argument(
        "--recipe",
        type=_recipes,
        action="extend",
        default=[],
        metavar="NAME,...",
        help=f"train with each of these beside unquantized turnout: {','.join(RECIPES)}",
    )
    demo.add_argument("--frozen-control", action="store_true", help="add a run whose experts do not learn")
    demo.add_argument("--plot", type=_plot_file, default="demo.png", metavar="FILE", help="default: demo.png")


def _add_report_argument(command: Any) -> None:
    command.add_argument(
        "--report", type=_output_file, metavar="FILE", help="add the results to a report, to send to us"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="turnout", description="The Mixture-of-Experts layer.")
    commands = parser.add_subparsers(dest="command", required=True)

    info = commands.add_parser("info", help="show the build, its backends and the devices")
    info.set_defaults(run=_info)

    check = commands.add_parser("check", help="compare each operation on the GPU with the CPU backend")
    check.add_argument(
        "--framework", choices=["torch", "jax"], help="by default, the first that sees the GPU"
    )
    check.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda", help="cpu only tries the installation"
    )
    _add_report_argument(check)
    check.set_defaults(run=_check)

    bench = commands.add_parser("bench", help="time turnout beside the peers that are installed")
    bench.add_argument("suites", nargs="*", help="by default, all that this machine can run")
    bench.add_argument("--check", action="store_true", help="fail if a ratio misses its threshold")
    bench.add_argument("--json", type=_output_file, metavar="FILE", help="save the results")
    bench.add_argument("--plot", type=_plot_file, metavar="FILE", help="save a plot (.png, .svg or .pdf)")
    source = bench.add_mutually_exclusive_group()
    source.add_argument("--load", type=Path, metavar="FILE", help="take saved results instead of measuring")
    _add_report_argument(source)
    bench.set_defaults(run=_bench)

    demo = commands.add_parser("demo", help="train a language model with turnout and with the stock experts")
    _add_demo_arguments(demo)
    demo.set_defaults(run=_demo)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command line, and return its exit status."""
    arguments = _parser().parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _OPTIONAL_PACKAGES:
            raise
        problem = f"this needs {package}: pip install {package}"
    except (OSError, ValueError) as error:
        problem = str(error)
    print(f"turnout {arguments.command}: {problem}", file=sys.stderr)
    return 2
