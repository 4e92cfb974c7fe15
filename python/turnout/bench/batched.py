"""The four batched GEMMs, [T, G, D] by [G, R, D], in bfloat16 and MXFP8."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from turnout.bench import timing
from turnout.bench.report import Plot
from turnout.bench.runner import Bench, suite
from turnout.bench.workloads import byte_floor, normal, verify
from turnout.torch import batched_gemm, quantize

# T, G, D and R.
SHAPES = [(8192, 8, 4096, 1024), (8192, 16, 4096, 1024), (4096, 128, 128, 512), (64, 16, 4096, 1024)]
_SHORT_KERNEL = 100e-6

Contenders = dict[str, Callable[[int], object]]


class Problem:
    """One set of operands, in each layout and format that a contender takes."""

    def __init__(self, shape: tuple[int, int, int, int], device: torch.device) -> None:
        rows, batches, fan_in, fan_out = shape
        self.x = normal(rows, batches, fan_in, device=device).requires_grad_()
        self.w = normal(batches, fan_out, fan_in, device=device, std=fan_in**-0.5).mT.requires_grad_()
        self.bias = normal(batches, fan_out, device=device)
        self.grad = normal(rows, batches, fan_out, device=device)
        self.x_batches_first = self.x.detach().transpose(0, 1).contiguous()
        self.packed_x = quantize(self.x, "mxfp8", batch_dim=-2)
        self.packed_w = quantize(self.w.mT, "mxfp8", batch_dim=0).mT

    def einsum(self) -> Tensor:
        return torch.einsum("tgd,gdr->tgr", self.x, self.w).contiguous()

    def gradients(self, out: Tensor) -> tuple[Tensor, ...]:
        return torch.autograd.grad(out, (self.x, self.w), self.grad)


def _forward_contenders(label: str, problems: list[Problem]) -> Contenders:
    contenders: dict[str, Callable[[Problem], Tensor]] = {
        "turnout": lambda p: batched_gemm(p.x, p.w),
        "bmm": lambda p: torch.bmm(p.x_batches_first, p.w).transpose(0, 1),
        "einsum": Problem.einsum,
        "bias": lambda p: batched_gemm(p.x, p.w, bias=p.bias),
        "mxfp8": lambda p: batched_gemm(p.packed_x, p.packed_w),
    }
    first = problems[0]
    want = first.einsum()
    decoded = torch.einsum("tgd,gdr->tgr", first.packed_x.dequantize(), first.packed_w.dequantize())
    for name, call in contenders.items():
        expected = {"bias": want + first.bias, "mxfp8": decoded}.get(name, want)
        verify(f"{label} {name}", call(first), expected, tolerance=0.005)
    return _in_rotation(contenders, problems)


def _step_contenders(label: str, problems: list[Problem]) -> Contenders:
    contenders: dict[str, Callable[[Problem], tuple[Tensor, ...]]] = {
        "turnout": lambda p: p.gradients(batched_gemm(p.x, p.w)),
        "einsum": lambda p: p.gradients(p.einsum()),
        "mxfp8": lambda p: p.gradients(batched_gemm(p.x, p.w, recipe="mxfp8")),
    }
    want = contenders["einsum"](problems[0])
    for name, tolerance in (("turnout", 0.005), ("mxfp8", 0.06)):
        for got, expected in zip(contenders[name](problems[0]), want, strict=True):
            verify(f"{label} {name} gradient", got, expected, tolerance)
    return _in_rotation(contenders, problems)


def _in_rotation(
    contenders: Mapping[str, Callable[[Problem], object]], problems: list[Problem]
) -> Contenders:
    def on_index(call: Callable[[Problem], object]) -> Callable[[int], object]:
        return lambda index: call(problems[index])

    return {name: on_index(call) for name, call in contenders.items()}


def _race(bench: Bench, contenders: Contenders, copies: int) -> dict[str, float]:
    """In microseconds."""
    if copies > 1:
        seconds = bench.race_in_graphs(contenders, copies)
    else:
        seconds = bench.race({name: functools.partial(call, 0) for name, call in contenders.items()})
    return {name: 1e6 * time for name, time in seconds.items()}


@suite("batched")
def batched_gemms(bench: Bench) -> None:
    rivals = ["turnout", "torch.bmm", "einsum", "MXFP8"]
    forward = bench.table(
        "Batched GEMMs by T, G, D, R, µs",
        [*rivals, "speed / bmm", "MXFP8 speed / BF16", "time with bias"],
        Plot("bars", rivals, "µs"),
    )
    steps = {}
    for shape in SHAPES:
        label = ", ".join(map(str, shape))
        rows, batches, fan_in, fan_out = shape
        is_short = byte_floor(2 * batches * (rows * (fan_in + fan_out) + fan_in * fan_out)) < _SHORT_KERNEL
        copies = timing.ROTATION if is_short else 1
        problems = [Problem((32, 2, 64, 32) if bench.tiny else shape, bench.device) for _ in range(copies)]
        with torch.no_grad():
            times = _race(bench, _forward_contenders(label, problems), copies)
        ours, bmm, einsum, mxfp8 = (times[name] for name in ("turnout", "bmm", "einsum", "mxfp8"))
        forward.add(label, ours, bmm, einsum, mxfp8, bmm / ours, ours / mxfp8, times["bias"] / ours)
        steps[label] = _race(bench, _step_contenders(label, problems), copies)

    table = bench.table(
        "Batched GEMMs, forward and backward with quantization, µs", ["turnout", "einsum", "MXFP8 recipe"]
    )
    for label, times in steps.items():
        table.add(label, times["turnout"], times["einsum"], times["mxfp8"])
    bench.require(
        "speed / contiguous torch.bmm, geometric mean", forward.geometric_mean("speed / bmm"), at_least=0.97
    )
    bench.require(
        "MXFP8 speed / BF16, geometric mean", forward.geometric_mean("MXFP8 speed / BF16"), at_least=0.6
    )
