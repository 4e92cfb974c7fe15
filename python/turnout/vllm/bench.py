"""Times whole vLLM engines on one GPU, with and without turnout: `python -m turnout.vllm.bench`.

The engines start side by side, each in its own process, and then take turns. Nothing is downloaded.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from turnout.vllm._bench_engine import BATCHES, CONFIGS, PROMPT, Engine

__all__: list[str] = []

_CASES = {f"decoding, batch of {batch}": ("decode", batch) for batch in BATCHES} | {
    f"{count} x {PROMPT} prompt tokens": ("prefill", count) for count in (1, 4)
}
_engine: Engine  # Of this process.


def _start(config: dict[str, Any], turnout: bool, folder: Path) -> list[int]:
    global _engine
    sys.stdout = sys.stderr  # vLLM's log stays out of the table.
    _engine = Engine(config, turnout, folder)
    methods = _engine.llm.apply_model(lambda model: [getattr(m, "quant_method", m) for m in model.modules()])
    served = sum(type(method).__module__.startswith("turnout.") for method in methods[0])
    if served != turnout * config["num_hidden_layers"]:
        raise RuntimeError(f"turnout serves {served} of {config['num_hidden_layers']} layers; see the log")
    # Kernels are compiled on their first use.
    for batch in BATCHES:
        _engine.decode(batch, steps=1)
    _engine.prefill(1), _engine.prefill(4)
    return _engine.first_tokens()


def _measure(case: str) -> float:
    method, size = _CASES[case]
    return float(getattr(_engine, method)(size))


def _model(text: str) -> tuple[str, dict[str, Any]]:
    name, _, layers = text.partition(":")
    if name not in CONFIGS:
        raise argparse.ArgumentTypeError(f"the models are {' and '.join(CONFIGS)}, got {name!r}")
    most = CONFIGS[name]["num_hidden_layers"]
    count = _positive(layers) if layers else most
    if count > most:
        raise argparse.ArgumentTypeError(f"{name} has {most} layers, got {count}")
    return f"{name}, {count} of {most} layers", CONFIGS[name] | {"num_hidden_layers": count}


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a positive number, got {text!r}")
    return int(text)


def _compare(title: str, engines: list[ProcessPoolExecutor], tokens: list[list[int]], rounds: int) -> None:
    # Rounding changes a few choices. A wrong layer changes nearly all.
    same = statistics.mean(ours == theirs for ours, theirs in zip(*tokens, strict=True))
    print(f"\n{title}; {same:.0%} of the first tokens agree\n")
    if same < 0.5:
        raise RuntimeError("the two engines do not compute the same model")
    print("| tokens/s | stock | turnout | turnout / stock |\n|---|--:|--:|--:|")
    for case in _CASES:
        rates = [[engine.submit(_measure, case).result() for engine in engines] for _ in range(rounds)]
        stock, ours = map(statistics.median, zip(*rates, strict=True))
        print(f"| {case} | {stock:.0f} | {ours:.0f} | {ours / stock:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m turnout.vllm.bench", description=__doc__)
    about = f"{' or '.join(CONFIGS)}; the GPU must hold each of them twice"
    parser.add_argument("models", nargs="+", type=_model, metavar="MODEL[:LAYERS]", help=about)
    parser.add_argument("--rounds", type=_positive, default=5, help="timings of which to take the median")
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        started = []
        for title, config in arguments.models:
            engines, tokens = [], []
            for turnout in (False, True):
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                engines.append(
                    stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
                )
                tokens.append(engines[-1].submit(_start, config, turnout, folder))
            started.append((title, engines, tokens))
        ready = [
            (title, engines, [future.result() for future in tokens]) for title, engines, tokens in started
        ]
        for title, engines, first_tokens in ready:
            _compare(title, engines, first_tokens, arguments.rounds)


if __name__ == "__main__":
    main()
