"""The same kernels through JAX and through PyTorch, on the same buffers."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from turnout import torch as turnout_torch
from turnout.bench import timing
from turnout.bench.runner import Bench, suite
from turnout.bench.workloads import Layer, expert_weights, group_sizes, normal, routing, verify

# The frameworks share no stream, so the host's clock times them. This much work hides a turn's start and end.
_FLOPS_PER_TURN = 1e13

Function = Callable[..., Any]


def _torch_step(function: Function, tensors: Sequence[Tensor], grad_out: Tensor | None) -> list[Tensor]:
    """The result and, given its gradient, those of all tensors but the first, which holds integers."""
    with torch.set_grad_enabled(grad_out is not None):
        out = function(*tensors)
    return [out] if grad_out is None else [out, *torch.autograd.grad(out, tensors[1:], grad_out)]


def _jax_step(function: Function, arrays: Sequence[Any], grad_out: Any) -> list[Any]:
    import jax

    if grad_out is None:
        return [function(*arrays)]
    out, pull_back = jax.vjp(functools.partial(function, arrays[0]), *arrays[1:])
    return [out, *pull_back(grad_out)]


def _race(
    bench: Bench,
    functions: tuple[Function, Function],
    tensors: list[Tensor],
    grad_out: Tensor | None,
    flops: int,
) -> dict[str, float]:
    """The TFLOP/s of a PyTorch function and of its JAX twin."""
    import jax

    device = tensors[0].device
    wait_for_torch = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait_for_torch()
    arrays = jax.tree.map(lambda tensor: jax.numpy.from_dlpack(tensor.detach()), (tensors, grad_out))
    torch_step = functools.partial(_torch_step, functions[0], tensors, grad_out)
    jax_step = functools.partial(jax.jit(functools.partial(_jax_step, functions[1])), *arrays)
    for got, want in zip(jax.block_until_ready(jax_step()), torch_step(), strict=True):
        verify("JAX beside PyTorch", from_dlpack(got), want, tolerance=1e-6)
        wait_for_torch()
    calls = 1 if bench.tiny else math.ceil(_FLOPS_PER_TURN / flops)

    def turn(step: Function, wait: Function) -> None:
        for _ in range(calls - 1):
            step()
        wait(step())

    contenders = {
        "PyTorch": lambda: turn(torch_step, lambda _: wait_for_torch()),
        "JAX": lambda: turn(jax_step, jax.block_until_ready),
    }
    seconds = timing.race(contenders, torch.device("cpu"), bench.rounds)
    return {name: 1e-12 * flops * calls / each for name, each in seconds.items()}


def _layer_races(bench: Bench, layer: Layer, device: torch.device) -> dict[str, dict[str, float]]:
    import turnout.jax

    ids, weights = routing(layer, device)
    w_up, w_down = (w.mT.requires_grad_() for w in expert_weights(layer, device))
    x, rows = (normal(n, layer.hidden, device=device).requires_grad_() for n in (layer.tokens, layer.slots))
    products: tuple[Function, Function] = (
        lambda sizes, x, w: turnout_torch.grouped_gemm(x, w.mT, sizes),
        lambda sizes, x, w: turnout.jax.grouped_gemm(x, w, sizes, transpose_w=True),
    )
    layers: tuple[Function, Function] = (
        lambda ids, x, weights, up, down: turnout_torch.experts(x, ids, weights, up.mT, down.mT),
        lambda ids, x, *rest: turnout.jax.experts(x, ids, *rest, transpose_w=True),
    )
    cases = {
        "gemm": (products, [group_sizes(ids, layer.experts), rows, w_up], 2 * layer.forward_flops // 3),
        "experts": (layers, [ids.int(), x, weights.requires_grad_(), w_up, w_down], layer.forward_flops),
    }
    out_shapes = {"gemm": (layer.slots, 2 * layer.width), "experts": (layer.tokens, layer.hidden)}
    races = {}
    for name, (functions, tensors, flops) in cases.items():
        races[f"{name} forward"] = _race(bench, functions, tensors, None, flops)
        grad_out = normal(*out_shapes[name], device=device)
        races[f"{name} both"] = _race(bench, functions, tensors, grad_out, 3 * flops)
    return races


@suite("jax", needs=("jax",))
def jax_beside_pytorch(bench: Bench) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    has_gpu = jax.default_backend() == "gpu"
    if not has_gpu and not bench.tiny:
        print("skipping jax, which needs JAX's CUDA plugin")
        return
    table = bench.table(
        "The up projection and the expert MLP, forward and in both passes, TFLOP/s",
        ["JAX", "PyTorch", "/ PyTorch"],
    )
    for layer in bench.layers()[: 1 if bench.tiny else None]:  # Shrunk layers are all alike.
        for name, speed in _layer_races(
            bench, layer, bench.device if has_gpu else torch.device("cpu")
        ).items():
            table.add(f"{layer.name} {name}", speed["JAX"], speed["PyTorch"], speed["JAX"] / speed["PyTorch"])
        torch.cuda.empty_cache()  # Each framework keeps what it has freed, and the two share the card.
    bench.require("JAX's speed / PyTorch's, lowest", min(table.column("/ PyTorch")), at_least=0.95)
