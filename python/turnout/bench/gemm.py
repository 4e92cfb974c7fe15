"""The 36 grouped GEMMs: six layers, their up and down projections, and three passes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from turnout import _C
from turnout.bench.report import Plot
from turnout.bench.runner import Bench, suite
from turnout.bench.workloads import group_sizes, normal, routing, verify
from turnout.torch import _private

Contenders = dict[str, Callable[[], Tensor]]


@dataclass
class Projection:
    """The operands of y = x w + bias. `w` is [groups, in, out], stored as PyTorch's [groups, out, in]."""

    x: Tensor
    w: Tensor
    bias: Tensor
    grad_y: Tensor
    sizes: Tensor
    ends: Tensor

    @classmethod
    def random(cls, sizes: Tensor, rows: int, fan_in: int, fan_out: int) -> "Projection":
        groups, device = len(sizes), sizes.device
        return cls(
            x=normal(rows, fan_in, device=device),
            w=normal(groups, fan_out, fan_in, device=device, std=fan_in**-0.5).mT,
            bias=normal(groups, fan_out, device=device),
            grad_y=normal(rows, fan_out, device=device),
            sizes=sizes,
            ends=sizes.cumsum(0, dtype=torch.int32),
        )

    def in_equal_groups(self, rows: Tensor) -> Tensor:
        return rows.view(len(self.sizes), -1, rows.shape[1])

    def product(self, rows: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
        out = rows.new_empty(len(rows), w.shape[2])
        _C.grouped_gemm(x=rows, w=w, group_sizes=self.sizes, bias=bias, out=out)
        return out

    def product_contenders(self, rows: Tensor, w: Tensor) -> Contenders:
        return {
            "turnout": lambda: self.product(rows, w),
            "torch": lambda: _private.grouped_mm(rows, w, self.ends),
            "dense": lambda: torch.bmm(self.in_equal_groups(rows), w),
        }

    def weight_grad(self) -> Tensor:
        grad_w = torch.empty_like(self.w)
        _C.grouped_gemm_weight_grad(x=self.x, grad_out=self.grad_y, group_sizes=self.sizes, grad_w=grad_w)
        return grad_w.mT

    def passes(self) -> dict[str, Contenders]:
        with_bias = {"bias": lambda: self.product(self.x, self.w, self.bias)}
        return {
            "forward": self.product_contenders(self.x, self.w) | with_bias,
            "dgrad": self.product_contenders(self.grad_y, self.w.mT),
            "wgrad": {
                "turnout": self.weight_grad,
                "torch": lambda: _private.grouped_mm(self.grad_y.mT, self.x, self.ends),
                "dense": lambda: torch.bmm(
                    self.in_equal_groups(self.grad_y).mT, self.in_equal_groups(self.x)
                ),
            },
        }

    def check(self, label: str, contenders: Contenders) -> None:
        want = contenders["torch"]()
        verify(label, contenders["turnout"](), want, tolerance=0.005)
        if "bias" in contenders:
            want += self.bias.repeat_interleave(self.sizes, dim=0, output_size=len(want))
            verify(f"{label} with bias", contenders["bias"](), want, tolerance=0.005)
        contenders["dense"]()


@suite("gemm")
def grouped_gemms(bench: Bench) -> None:
    rivals = ["turnout", "torch._grouped_mm", "dense bound"]
    table = bench.table(
        "Grouped GEMMs, TFLOP/s",
        [*rivals, "/ torch", "/ dense", "time with bias"],
        Plot("bars", rivals, "TFLOP/s"),
    )
    for layer in bench.layers():
        sizes = group_sizes(routing(layer, bench.device)[0], layer.experts)
        for side, (fan_in, fan_out) in layer.projections.items():
            projection = Projection.random(sizes, layer.slots, fan_in, fan_out)
            teraflops = 2e-12 * layer.slots * fan_in * fan_out
            for pass_name, contenders in projection.passes().items():
                label = f"{layer.name} {side} {pass_name}"
                projection.check(label, contenders)
                seconds = bench.race(contenders)
                ours, peer, dense = (teraflops / seconds[name] for name in ("turnout", "torch", "dense"))
                bias_cost = seconds["bias"] / seconds["turnout"] if "bias" in seconds else None
                table.add(label, ours, peer, dense, ours / peer, ours / dense, bias_cost)

    bench.require("speed / dense bound, geometric mean", table.geometric_mean("/ dense"), at_least=0.92)
    bench.require("speed / torch._grouped_mm, geometric mean", table.geometric_mean("/ torch"), at_least=1.0)
    bench.require("speed / torch._grouped_mm, lowest", min(table.column("/ torch")), at_least=0.97)
    bench.require(
        "time with bias / without, geometric mean", table.geometric_mean("time with bias"), at_most=1.03
    )
