"""The expert MLP as operators: the forward pass, and the two halves of the backward pass."""

import itertools
from typing import Any

import torch
from torch import Tensor

from turnout.torch._operands import put_quantized
from turnout.torch._operator import Library, Operator
from turnout.torch._training import refuse_create_graph

# The layer's fields in turnout_experts_args, in the order in which the operators take them.
_TENSORS = ("x", "ids", "weights", "w_up", "w_gate", "w_down", "b_up", "b_down", "expert_offset_tensor")
_OPTIONS = ("expert_offset", "activation", "alpha", "limit", "interleaved", "weight_inputs")
_FIELDS = _TENSORS + _OPTIONS
# Those that may be quantized. Their schemes are one argument, joined by ";".
_WEIGHTS = ("w_up", "w_gate", "w_down")


def layer_fields(
    tensors: list[Tensor | None], recipe: str | None, schemes: str, *options: object
) -> dict[str, Any]:
    """After those of `_TENSORS` may come a seed, and the scales and the global scale of each weight."""
    layer: dict[str, Any] = dict(zip(_FIELDS, (*tensors[: len(_TENSORS)], *options), strict=True))
    seed, *scales = tensors[len(_TENSORS) :] or [None]
    if recipe is not None:
        layer["recipe"], layer["seed_tensor"] = recipe, seed
    for index, scheme in enumerate(schemes.split(";")):
        if scheme:
            name = _WEIGHTS[index]
            put_quantized(layer, name, (layer[name], scheme, scales[2 * index], scales[2 * index + 1]))
    return layer


def _new_gradients(layer: dict[str, Any], names: tuple[str, ...], wanted: list[bool]) -> dict[str, Tensor]:
    """The wanted gradients by field name, each with the strides of its tensor."""
    return {f"grad_{name}": torch.empty_like(layer[name]) for name in itertools.compress(names, wanted)}


def _results(grads: dict[str, Tensor], names: tuple[str, ...], like: Tensor) -> Any:
    """An operator returns a fixed number of tensors, so an empty one stands for an unwanted gradient."""
    return tuple(grads[f"grad_{name}"] if f"grad_{name}" in grads else like.new_empty(0) for name in names)


@Operator
def experts(
    library: Library,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_gate: Tensor | None,
    w_down: Tensor,
    b_up: Tensor | None,
    b_down: Tensor | None,
    offset_tensor: Tensor | None,
    offset: int,
    activation: str,
    alpha: float | None,
    limit: float | None,
    interleaved: bool,
    weight_inputs: bool,
    batch_invariant: bool,
    main_grad_up: Tensor | None,
    main_grad_gate: Tensor | None,
    main_grad_down: Tensor | None,
    training: bool,
    recipe: str | None = None,
    schemes: str = "",
    seed: Tensor | None = None,
    up_scale: Tensor | None = None,
    up_global_scale: Tensor | None = None,
    gate_scale: Tensor | None = None,
    gate_global_scale: Tensor | None = None,
    down_scale: Tensor | None = None,
    down_global_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and the pre-activations if `training`. The `main_grad` buffers are only passed on."""
    out = x.new_empty(x.shape)
    tensors = [x, ids, weights, w_up, w_gate, w_down, b_up, b_down, offset_tensor, seed]
    tensors += [up_scale, up_global_scale, gate_scale, gate_global_scale, down_scale, down_global_scale]
    layer = layer_fields(
        tensors, recipe, schemes, offset, activation, alpha, limit, interleaved, weight_inputs
    )
    width = w_up.shape[-1 if "w_up" in layer else 1] * (1 if w_gate is None else 2) if w_up.dim() else 0
    preactivation = x.new_empty((ids.numel() if training else 0, width))
    library.experts(
        batch_invariant=batch_invariant, preactivation=preactivation if training else None, out=out, **layer
    )
    return out, preactivation


# Each half of the backward pass returns these gradients, in this order.
_DOWN = ("preactivation", "w_down", "b_down", "weights")
_UP = ("x", "w_up", "w_gate", "b_up", "weights")


def _experts_down_backward(
    library: Library,
    grad_out: Tensor,
    preactivation: Tensor,
    tensors: list[Tensor | None],
    offset: int,
    activation: str,
    alpha: float | None,
    limit: float | None,
    interleaved: bool,
    weight_inputs: bool,
    wanted: list[bool],
    main_grad: Tensor | None,
    recipe: str | None = None,
    schemes: str = "",
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    layer = layer_fields(
        tensors, recipe, schemes, offset, activation, alpha, limit, interleaved, weight_inputs
    )
    layer["preactivation"] = preactivation
    grads = _new_gradients(layer, _DOWN, wanted)
    outputs = {"grad_w_down": main_grad} | grads
    library.experts_down_backward(grad_out=grad_out, accumulate=main_grad is not None, **layer, **outputs)
    return _results(grads, _DOWN, grad_out)  # type: ignore[no-any-return]


def _experts_up_backward(
    library: Library,
    grad_preactivation: Tensor,
    tensors: list[Tensor | None],
    offset: int,
    activation: str,
    alpha: float | None,
    limit: float | None,
    interleaved: bool,
    weight_inputs: bool,
    wanted: list[bool],
    main_grad_up: Tensor | None,
    main_grad_gate: Tensor | None,
    recipe: str | None = None,
    schemes: str = "",
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    layer = layer_fields(
        tensors, recipe, schemes, offset, activation, alpha, limit, interleaved, weight_inputs
    )
    grads = _new_gradients(layer, _UP, wanted)
    outputs = {"grad_w_up": main_grad_up, "grad_w_gate": main_grad_gate} | grads
    accumulate = main_grad_up is not None or main_grad_gate is not None
    library.experts_up_backward(
        grad_preactivation=grad_preactivation, accumulate=accumulate, **layer, **outputs
    )
    return _results(grads, _UP, grad_preactivation)  # type: ignore[no-any-return]


_down_backward = Operator(_experts_down_backward, mutates=("main_grad",))
_up_backward = Operator(_experts_up_backward, mutates=("main_grad_up", "main_grad_gate"))


_ALWAYS_GIVEN = len(_FIELDS) + 5  # The arguments of `experts` before `recipe`.


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.options = inputs[len(_TENSORS) : len(_FIELDS)]
    _, *main_grads, _ = inputs[len(_FIELDS) : _ALWAYS_GIVEN]
    ctx.quantization = inputs[_ALWAYS_GIVEN : _ALWAYS_GIVEN + 2]
    # Not saved with the rest: other micro-batches add to the buffers before this one's backward pass.
    ctx.main_grads = dict(zip(_WEIGHTS, main_grads, strict=True))
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(output[1], *inputs[: len(_TENSORS)], *inputs[_ALWAYS_GIVEN + 2 :])


def _backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if grad_out is None:
        return (None,) * len(ctx.needs_input_grad)
    refuse_create_graph("experts")
    preactivation, *tensors = ctx.saved_tensors
    # Unless the graph is retained, the pre-activations can then go before the up half allocates anything.
    ctx.maybe_clear_saved_tensors()

    needed = {name for name, needs in zip(_TENSORS, ctx.needs_input_grad, strict=False) if needs}
    buffers = {
        name: buffer for name, buffer in ctx.main_grads.items() if buffer is not None and name in needed
    }
    weight_inputs = ctx.options[-1]
    in_up = needed & set(_UP) - (set() if weight_inputs else {"weights"})
    in_down = (needed - in_up) | ({"preactivation"} if in_up else set())
    grads: dict[str, Tensor] = {}

    def run(half: Any, inputs: list[Tensor], names: tuple[str, ...], needs: set[str], *main: str) -> None:
        wanted = [name in needs and name not in buffers for name in names]
        main_grads = (buffers.get(name) if name in needs else None for name in main)
        results = half(*inputs, tensors, *ctx.options, wanted, *main_grads, *ctx.quantization)
        grads.update(itertools.compress(zip(names, results, strict=True), wanted))

    # Tensor cores need contiguous rows, and the gradient of a sum is one value, broadcast.
    run(_down_backward, [grad_out.contiguous(), preactivation], _DOWN, in_down, "w_down")
    del preactivation
    # The input's gradient comes first, so that its scratch is gone before the weights' gradients exist.
    for needs in (in_up & {"x", "weights"}, in_up - {"x", "weights"}):
        if needs:
            run(_up_backward, [grads["preactivation"]], _UP, needs, "w_up", "w_gate")
    return (*map(grads.get, _TENSORS), *[None] * (len(ctx.needs_input_grad) - len(_TENSORS)))


experts.register_autograd(_setup, _backward)
