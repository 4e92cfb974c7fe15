"""How everything is timed: contenders take turns, since a card slows under load, and report their medians."""

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

ROUNDS = 15
ROTATION = 16  # Sets of inputs and outputs that a short kernel goes through, so that the L2 cache holds none.
_SHORTEST_TURN = 1e-3  # Seconds. A quicker call is repeated, to stand clear of the clock's noise.

Call = Callable[[], object]


def _start_turn(call: Call, repeats: int, device: torch.device) -> Callable[[], float]:
    """Issue the calls. The function returned waits for them and gives the seconds that each took."""
    if device.type == "cpu":
        began = time.perf_counter()
        for _ in range(repeats):
            call()
        seconds = (time.perf_counter() - began) / repeats
        return lambda: seconds

    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(repeats):
        call()
    end.record()

    def wait() -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e-3 / repeats

    return wait


def _in_order(names: list[str], round_index: int) -> list[str]:
    """A row of a Williams square, in which each contender follows each other one equally often."""
    count = len(names)
    steps = [(place + 1) // 2 * (1 if place % 2 else -1) for place in range(count)]
    order = [names[(step + round_index) % count] for step in steps]
    return order[::-1] if round_index // count % 2 else order


def race(contenders: Mapping[str, Call], device: torch.device, rounds: int = ROUNDS) -> dict[str, float]:
    """The median seconds of each call. Run each once beforehand, as checking its result does.

    The host does not wait between turns, so the card never idles. The order changes from round to round,
    because a card that has just drawn much power slows whoever comes next.
    """
    trials = {name: _start_turn(call, 1, device) for name, call in contenders.items()}
    repeats = {name: math.ceil(_SHORTEST_TURN / max(wait(), 1e-5)) for name, wait in trials.items()}
    names = list(contenders)
    turns: dict[str, list[Callable[[], float]]] = {name: [] for name in names}
    for round_index in range(rounds):
        for name in _in_order(names, round_index):
            turns[name].append(_start_turn(contenders[name], repeats[name], device))
    return {name: statistics.median(wait() for wait in waits) for name, waits in turns.items()}


def _rotation(call: Callable[[int], object], copies: int) -> Call:
    """`call(0)` to `call(copies - 1)` as one call. All outputs are alive at once, so that they rotate too."""
    return lambda: [call(index) for index in range(copies)]


def _as_graphs(contenders: Mapping[str, Callable[[int], object]], copies: int) -> dict[str, Call]:
    """The replay of each rotation. Nobody reads their outputs, so the graphs can share their memory."""
    current = torch.cuda.current_stream()
    stream = torch.cuda.Stream() if current == torch.cuda.default_stream() else current
    stream.wait_stream(current)
    torch.cuda.empty_cache()  # The pools of earlier races.
    pool = torch.cuda.graph_pool_handle()
    graphs = {name: torch.cuda.CUDAGraph() for name in contenders}
    with torch.cuda.stream(stream):
        for name, call in contenders.items():
            call(0)
            graphs[name].capture_begin(pool)
            try:
                _rotation(call, copies)()
            finally:
                graphs[name].capture_end()
            graphs[name].replay()
    current.wait_stream(stream)
    return {name: graph.replay for name, graph in graphs.items()}


def race_in_graphs(
    contenders: Mapping[str, Callable[[int], object]],
    device: torch.device,
    copies: int = ROTATION,
    rounds: int = ROUNDS,
) -> dict[str, float]:
    """`race` for kernels under 100 µs. `call(i)` takes the i-th of `copies` inputs and returns outputs."""
    if device.type == "cpu":
        rotations = {name: _rotation(call, copies) for name, call in contenders.items()}
    else:
        rotations = _as_graphs(contenders, copies)
    return {name: seconds / copies for name, seconds in race(rotations, device, rounds).items()}
