"""The expert MLP as operators: the forward pass, and the two halves of the backward pass.

A record holds a `main_grad` buffer as the field of that weight's gradient, which the forward pass ignores.
"""

import re
from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from turnout._rules.experts import fp8_preactivation_bytes, hidden_widths
from turnout.torch._arguments import addresses
from turnout.torch._cached_fields import Borrowed, take_cached
from turnout.torch._operator import Library, allocator, is_real
from turnout.torch._record_operator import Options, RecordOperator, Tensors
from turnout.torch._training import precision_fields, refuse_create_graph

# The gradients that each half of the backward pass computes. The layer decides for those that are in both.
_DOWN = ("preactivation", "w_down", "b_down", "b_up", "weights", "lora_down_a", "lora_down_b")
_UP = ("x", "w_up", "w_gate", "b_up", "weights", "lora_up_a", "lora_up_b")
# Those that share the up half's dgrad, or an adapter's term of it.
_WITH_DGRAD = {"x", "weights", "lora_up_a", "lora_up_b"}
_MAIN_GRADS = ("grad_w_up", "grad_w_gate", "grad_w_down")


def _preactivation_width(layer: Tensors, options: Options) -> int:
    """The library refuses a weight that has no such axis."""
    width = sum(layer["w_up"].shape[-1:]) if "w_up" in layer else options["quantized_w_up_rows"]
    return 2 * width if "w_gate" in layer or "quantized_w_gate_rows" in options else width


def _call(
    library: Library, operation: str, layer: Tensors, options: Options, outputs: dict[str, Any]
) -> None:
    """Rows that are sorted already come with `group_sizes` in place of `ids`."""
    precision = precision_fields(layer["x"].dtype)
    if "ids" in layer:
        return getattr(library, operation)(layer, options, outputs, precision)  # type: ignore[no-any-return]
    try:
        getattr(library, f"sorted_{operation}")(layer, options, outputs, precision)
    except (TypeError, ValueError) as error:
        error.args = (re.sub(r"\bx\b", "rows", str(error)).replace(": weights ", ": row_weights "),)
        raise


def _experts(library: Library, layer: Tensors, options: Options, training: bool) -> Tensors:
    x = layer["x"]
    allocate, (rows, width), dtype = allocator(library, x), x.shape, x.dtype
    results = {"out": allocate((rows, width), (width, 1), dtype)}
    if not training and dtype is not torch.float32 and "ids" in layer:  # Decoding needs nothing of `_call`.
        library.experts(layer, options, results)
        return results
    if training:
        shape = layer["ids"].numel() if "ids" in layer else rows, _preactivation_width(layer, options)
        w_down = layer["w_down"].shape if "w_up" in layer and "w_down" in layer else ()
        size = fp8_preactivation_bytes(options, dtype is torch.bfloat16, w_down, shape[1])
        length, kind = (shape[1], dtype) if size is None else (size, torch.uint8)
        results["preactivation"] = allocate((shape[0], length), (length, 1), kind)
        for name, rank in hidden_widths(layer).items():
            results[name] = allocate((shape[0], rank), (rank, 1), dtype)
    _call(library, "experts", layer, options, results)
    return results


def _experts_into(library: Library, layer: Tensors, options: Options, out: Tensor) -> Tensors:
    x = layer["x"]
    # The library takes x itself as out, but no other overlap.
    if is_real(library) and (x.data_ptr(), x.stride()) != (out.data_ptr(), out.stride()):
        (begin, end), (out_begin, out_end) = addresses(x), addresses(out)
        if begin < out_end and out_begin < end:
            layer = layer | {"x": x.clone()}
    _call(library, "experts", layer, options, {"out": out})
    return {}


def _half(
    library: Library,
    operation: str,
    layer: Tensors,
    options: Options,
    wanted: Iterable[str],
    **main_grads: Any,
) -> Tensors:
    """Each new gradient has the strides of its tensor."""
    outputs = {name: buffer for name, buffer in main_grads.items() if buffer is not None}
    if outputs:
        outputs["accumulate"] = True
    grads = {}
    for name in wanted:
        is_fused = name == "b_up" and operation == "experts_down_backward"
        grads[name] = outputs["fused_grad_b_up" if is_fused else f"grad_{name}"] = torch.empty_like(
            layer[name]
        )
    _call(library, operation, layer, options, outputs)
    return grads


def _experts_down_backward(
    library: Library, layer: Tensors, options: Options, wanted: list[bool], main_grad: Tensor | None
) -> Tensors:
    return _half(
        library, "experts_down_backward", layer, options, compress(_DOWN, wanted), grad_w_down=main_grad
    )


def _experts_up_backward(
    library: Library,
    layer: Tensors,
    options: Options,
    wanted: list[bool],
    up: Tensor | None,
    gate: Tensor | None,
) -> Tensors:
    return _half(
        library, "experts_up_backward", layer, options, compress(_UP, wanted), grad_w_up=up, grad_w_gate=gate
    )


experts = RecordOperator(_experts, ("out", "preactivation", "lora_up_hidden", "lora_down_hidden"))
experts_into = RecordOperator(_experts_into, (), mutates=("out",))
_down_backward = RecordOperator(_experts_down_backward, _DOWN, mutates=("main_grad",))
_up_backward = RecordOperator(_experts_up_backward, _UP, mutates=("up", "gate"))


def _keep(ctx: Any, layer: Tensors, results: Tensors, training: bool) -> Tensors:
    kept = layer | {name: results[name] for name in ("preactivation", *hidden_widths(layer))}
    # Not saved with the rest: other micro-batches add to the buffers before this one's backward pass.
    ctx.main_grads = {name.removeprefix("grad_"): kept.pop(name) for name in _MAIN_GRADS if name in kept}
    ctx.cached = Borrowed(take_cached(kept, "w_up", "w_down"))
    return kept


def _backward(ctx: Any, layer: Tensors, wanted: set[str], grad_out: Tensor) -> Tensors:
    refuse_create_graph("experts" if "ids" in layer else "sorted_experts")
    grads: Tensors = {}
    layer |= ctx.cached.fields()

    def run(half: RecordOperator, names: tuple[str, ...], needs: set[str], *matrices: str) -> None:
        new = needs - ctx.main_grads.keys()
        buffers = [ctx.main_grads.get(name) if name in needs else None for name in matrices]
        results = half(layer, ctx.options, [name in new for name in names], *buffers)
        grads.update({name: results[name] for name in new})

    in_up = wanted & set(_UP) - (set() if ctx.options.get("weight_inputs") else {"weights"})
    is_fused = layer["preactivation"].dtype is torch.uint8
    if is_fused:
        in_up.discard("b_up")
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
    # A recipe's two products share a call, in which one pass quantizes their gradient for both.
    shares = ctx.options.get("recipe") and not is_fused
    for needs in (in_up,) if shares else (in_up & _WITH_DGRAD, in_up - _WITH_DGRAD):
        if needs:
            layer["grad_preactivation"] = grads["preactivation"]
            run(_up_backward, _UP, needs, "w_up", "w_gate")
    return grads


experts.register_autograd(_keep, _backward)
