"""The expert MLP as operators: the forward pass, and the two halves of the backward pass.

A record holds a `main_grad` buffer as the field of that weight's gradient, which the forward pass ignores.
"""

from typing import Any

import torch
from torch import Tensor

from turnout.torch._operator import Library, allocator
from turnout.torch._record_operator import Options, RecordOperator, Tensors
from turnout.torch._training import refuse_create_graph

# The gradients that each half of the backward pass computes.
_DOWN = ("preactivation", "w_down", "b_down", "weights")
_UP = ("x", "w_up", "w_gate", "b_up", "weights")
_MAIN_GRADS = ("grad_w_up", "grad_w_gate", "grad_w_down")


def _preactivation_width(layer: Tensors, options: Options) -> int:
    """The library refuses a weight that has no such axis."""
    width = sum(layer["w_up"].shape[-1:]) if "w_up" in layer else options["quantized_w_up_rows"]
    return 2 * width if "w_gate" in layer or "quantized_w_gate_rows" in options else width


def _experts(library: Library, layer: Tensors, options: Options, training: bool) -> Tensors:
    x = layer["x"]
    allocate, (rows, width) = allocator(library, x), x.shape
    results = {"out": allocate((rows, width), (width, 1), x.dtype)}
    if training:
        shape = layer["ids"].numel(), _preactivation_width(layer, options)
        results["preactivation"] = allocate(shape, (shape[1], 1), x.dtype)
    library.experts(layer, options, results)
    return results


def _half(operation: Any, layer: Tensors, options: Options, wanted: list[str], **main_grads: Any) -> Tensors:
    """Each new gradient has the strides of its tensor."""
    grads = {name: torch.empty_like(layer[name]) for name in wanted}
    accumulate = any(buffer is not None for buffer in main_grads.values())
    fields = {f"grad_{name}": grad for name, grad in grads.items()}
    operation(layer, options, main_grads, fields, accumulate=accumulate)
    return grads


def _experts_down_backward(
    library: Library, layer: Tensors, options: Options, wanted: list[bool], main_grad: Tensor | None
) -> Tensors:
    names = [name for name, is_wanted in zip(_DOWN, wanted, strict=True) if is_wanted]
    return _half(library.experts_down_backward, layer, options, names, grad_w_down=main_grad)


def _experts_up_backward(
    library: Library,
    layer: Tensors,
    options: Options,
    wanted: list[bool],
    up: Tensor | None,
    gate: Tensor | None,
) -> Tensors:
    names = [name for name, is_wanted in zip(_UP, wanted, strict=True) if is_wanted]
    return _half(library.experts_up_backward, layer, options, names, grad_w_up=up, grad_w_gate=gate)


experts = RecordOperator(_experts, ("out", "preactivation"))
_down_backward = RecordOperator(_experts_down_backward, _DOWN, mutates=("main_grad",))
_up_backward = RecordOperator(_experts_up_backward, _UP, mutates=("up", "gate"))


def _keep(ctx: Any, layer: Tensors, results: Tensors, training: bool) -> Tensors:
    kept = {**layer, "preactivation": results["preactivation"]}
    # Not saved with the rest: other micro-batches add to the buffers before this one's backward pass.
    ctx.main_grads = {name.removeprefix("grad_"): kept.pop(name) for name in _MAIN_GRADS if name in kept}
    return kept


def _backward(ctx: Any, layer: Tensors, wanted: set[str], grad_out: Tensor) -> Tensors:
    refuse_create_graph("experts")
    grads: Tensors = {}

    def run(half: RecordOperator, names: tuple[str, ...], needs: set[str], *matrices: str) -> None:
        new = needs - ctx.main_grads.keys()
        buffers = [ctx.main_grads.get(name) if name in needs else None for name in matrices]
        results = half(layer, ctx.options, [name in new for name in names], *buffers)
        grads.update({name: results[name] for name in new})

    in_up = wanted & set(_UP) - (set() if ctx.options.get("weight_inputs") else {"weights"})
    # Tensor cores need contiguous rows, and the gradient of a sum is one value, broadcast.
    layer["grad_out"] = grad_out.contiguous()
    run(
        _down_backward,
        _DOWN,
        (wanted - in_up) & set(_DOWN) | ({"preactivation"} if in_up else set()),
        "w_down",
    )
    del layer["grad_out"], layer["preactivation"]  # Before the up half allocates anything.
    # The input's gradient comes first, so that its scratch is gone before the weights' gradients exist.
    for needs in (in_up & {"x", "weights"}, in_up - {"x", "weights"}):
        if needs:
            layer["grad_preactivation"] = grads["preactivation"]
            run(_up_backward, _UP, needs, "w_up", "w_gate")
    return grads


experts.register_autograd(_keep, _backward)
