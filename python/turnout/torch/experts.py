"""The expert MLP."""

import itertools
from typing import Any

import torch
from torch import Tensor

from turnout._options import check_activation_options, check_recipe, check_token_shapes
from turnout.torch._arguments import check_tensors
from turnout.torch._operands import Operand, draw_seed, put_quantized, weight_operand
from turnout.torch._operator import Library, Operator, split_scalar
from turnout.torch._training import autocast, check_main_grad
from turnout.torch.quantized import Quantized

# The layer's fields in turnout_experts_args, in the order in which the operators take them.
_TENSORS = ("x", "ids", "weights", "w_up", "w_gate", "w_down", "b_up", "b_down", "expert_offset_tensor")
_OPTIONS = ("expert_offset", "activation", "alpha", "limit", "interleaved", "weight_inputs")
_FIELDS = _TENSORS + _OPTIONS
# Those that may be quantized. Their schemes are one argument, joined by ";".
_WEIGHTS = ("w_up", "w_gate", "w_down")


def _add_quantization(
    layer: dict[str, Any],
    recipe: str | None,
    schemes: str,
    seed: Tensor | None = None,
    *scales: Tensor | None,
) -> None:
    """`scales` holds the scales and the global scale of each weight."""
    if recipe is not None:
        layer["recipe"], layer["seed_tensor"] = recipe, seed
    for index, scheme in enumerate(schemes.split(";")):
        if scheme:
            name = _WEIGHTS[index]
            put_quantized(layer, name, (layer[name], scheme, scales[2 * index], scales[2 * index + 1]))


def _layer(
    tensors: list[Tensor | None], recipe: str | None, schemes: str, *options: object
) -> dict[str, Any]:
    layer = dict(zip(_FIELDS, (*tensors[: len(_TENSORS)], *options), strict=True))
    _add_quantization(layer, recipe, schemes, *tensors[len(_TENSORS) :])
    return layer


def _new_gradients(layer: dict[str, Any], names: tuple[str, ...], wanted: list[bool]) -> dict[str, Tensor]:
    """The wanted gradients by field name, each with the strides of its tensor."""
    return {f"grad_{name}": torch.empty_like(layer[name]) for name in itertools.compress(names, wanted)}


def _results(grads: dict[str, Tensor], names: tuple[str, ...], like: Tensor) -> Any:
    """An operator returns a fixed number of tensors, so an empty one stands for an unwanted gradient."""
    return tuple(grads[f"grad_{name}"] if f"grad_{name}" in grads else like.new_empty(0) for name in names)


@Operator
def _experts(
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
    fields = {"w_up": w_up, "w_gate": w_gate, "w_down": w_down}
    if recipe is not None or schemes:
        scales = (up_scale, up_global_scale, gate_scale, gate_global_scale, down_scale, down_global_scale)
        _add_quantization(fields, recipe, schemes, seed, *scales)
    width = w_up.shape[-1 if "w_up" in fields else 1] * (1 if w_gate is None else 2) if w_up.dim() else 0
    preactivation = x.new_empty((ids.numel() if training else 0, width))
    library.experts(
        x=x,
        ids=ids,
        weights=weights,
        b_up=b_up,
        b_down=b_down,
        expert_offset=offset,
        expert_offset_tensor=offset_tensor,
        activation=activation,
        alpha=alpha,
        limit=limit,
        interleaved=interleaved,
        weight_inputs=weight_inputs,
        batch_invariant=batch_invariant,
        preactivation=preactivation if training else None,
        out=out,
        **fields,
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
    layer = _layer(tensors, recipe, schemes, offset, activation, alpha, limit, interleaved, weight_inputs)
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
    layer = _layer(tensors, recipe, schemes, offset, activation, alpha, limit, interleaved, weight_inputs)
    grads = _new_gradients(layer, _UP, wanted)
    outputs = {"grad_w_up": main_grad_up, "grad_w_gate": main_grad_gate} | grads
    accumulate = main_grad_up is not None or main_grad_gate is not None
    library.experts_up_backward(
        grad_preactivation=grad_preactivation, accumulate=accumulate, **layer, **outputs
    )
    return _results(grads, _UP, grad_preactivation)  # type: ignore[no-any-return]


_down_backward = Operator(_experts_down_backward, mutates=("main_grad",))
_up_backward = Operator(_experts_up_backward, mutates=("main_grad_up", "main_grad_gate"))


_ALWAYS_GIVEN = len(_FIELDS) + 5  # The arguments of `_experts` before `recipe`.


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
    if torch.is_grad_enabled():
        raise RuntimeError("experts: there is no second derivative, so create_graph must be False, got True")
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


_experts.register_autograd(_setup, _backward)


def _gate_and_up(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list):
        return None, value
    if len(value) != 2 or not all(isinstance(half, Tensor | Quantized) for half in value):
        raise TypeError(
            f"experts: {name} must be a tensor or a (gate, up) pair of tensors, got {len(value)} items"
        )
    return value[0], value[1]


def _flatten_tokens(x: Tensor, ids: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    check_token_shapes("experts", x.shape, ids.shape, weights.shape)
    return x.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)


def _unpack_weights(
    recipe: str | None, weights: tuple[Any, Any, Any], main_grads: tuple[Any, Any, Any]
) -> tuple[Any, ...]:
    """The tensors of `_WEIGHTS`, and then the last arguments of `_experts`."""
    check_recipe("experts", recipe)
    up = weight_operand("experts", "w_up", weights[0], main_grads[0])
    gate = (
        Operand(None) if weights[1] is None else weight_operand("experts", "w_up", weights[1], main_grads[1])
    )
    down = weight_operand("experts", "w_down", weights[2], main_grads[2])
    schemes = f"{up.scheme};{gate.scheme};{down.scheme}"
    seed = None if recipe is None else draw_seed(recipe, up.data.device)
    return up.data, gate.data, down.data, recipe, schemes, seed, *up[2:], *gate[2:], *down[2:]


def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w_up: Tensor | Quantized | tuple[Tensor, Tensor] | tuple[Quantized, Quantized],
    w_down: Tensor | Quantized,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    activation: str = "swiglu",
    alpha: float | None = None,
    limit: float | None = None,
    interleaved: bool = False,
    weight_inputs: bool = False,
    expert_offset: int | Tensor = 0,
    recipe: str | None = None,
    batch_invariant: bool = False,
    main_grad_up: Tensor | tuple[Tensor, Tensor] | None = None,
    main_grad_down: Tensor | None = None,
) -> Tensor:
    """Send each token through its experts' MLPs and add up the weighted results.

    Training keeps only the pre-activations, [T * k, 2n], beside the arguments. Inference keeps nothing.

    Args:
        x: [T, d] or [..., d]; bfloat16, float16 or float32.
        ids: [T, k], int32 or int64. A slot whose id is not a local expert's (-1, for one) is dropped: it
            adds nothing and gets no gradient.
        weights: [T, k] routing weights, any float type.
        w_up: [E, d, 2n] with the gates first, or a (gate, up) pair of [E, d, n], or [E, d, n] if the
            activation is not gated. Pass an [E, out, in] parameter as `w.mT`. Outside autocast, weights and
            biases have the type of x. A `Quantized` weight is `quantize(w_out_in, format, batch_dim=0).mT`:
            it stays packed and has no gradient.
        w_down: [E, n, d], which may be `Quantized` too.
        b_up: [E, 2n], or [E, n] if the activation is not gated.
        b_down: [E, d]. The routing weight scales it too.
        activation: "swiglu", "swiglu_oai" (GPT-OSS) or "geglu", which are gated; or "gelu", "silu", "relu" or
            "relu2". GELU is the erf form.
        alpha: the factor inside the sigmoid of "swiglu_oai", 1.702 by default.
        limit: clamps gates from above and ups from both sides before a gated activation. By default 7 for
            "swiglu_oai" and none otherwise.
        interleaved: gates are the even columns of `w_up` and `b_up`, and ups the odd ones.
        weight_inputs: the routing weight scales the expert's input (Llama 4) instead of its result.
        expert_offset: the id of the first of these E experts; an int or a device scalar.
        recipe: "mxfp8", "nvfp4", "fp8" or "fp8_block" quantizes the operands of every product, unless they
            are quantized already. "nvfp4" draws a seed from PyTorch's generator.
        batch_invariant: a token's result has the same bits whatever else is in the batch, in training and in
            inference. The scales of "fp8" and "nvfp4" span tokens, so those recipes are refused with it.
        main_grad_up: a float32 buffer shaped like `w_up` (a pair for a pair). The backward pass adds the
            weight's gradient to it and gives autograd none.
        main_grad_down: the same for `w_down`.

    Returns:
        [T, d], or the shape of x.
    """
    w_gate, up = _gate_and_up("w_up", w_up)
    main_gate, main_up = _gate_and_up("main_grad_up", main_grad_up)
    down: Any = w_down
    quantization: list[Any] = []
    if recipe is not None or Quantized in (type(up), type(w_gate), type(down)):
        up, w_gate, down, *quantization = _unpack_weights(
            recipe, (up, w_gate, down), (main_up, main_gate, main_grad_down)
        )
    check_tensors("experts", x=x, ids=ids, weights=weights, w_up=up, w_down=down)
    check_tensors("experts", optional=True, b_up=b_up, b_down=b_down)
    check_activation_options(activation, alpha, limit)
    if main_up is not None:
        if (main_gate is None) != (w_gate is None):
            raise ValueError("experts: main_grad_up must be a pair exactly if w_up is one, got one of each")
        check_main_grad("experts", "main_grad_up", main_up, up)
        check_main_grad("experts", "main_grad_up", main_gate, up)
    check_main_grad("experts", "main_grad_down", main_grad_down, down)

    shape = x.shape
    if len(shape) != 2:
        x, ids, weights = _flatten_tokens(x, ids, weights)
    operands: list[Any] = [x, up, w_gate, down, b_up, b_down]
    if torch._C._is_any_autocast_enabled():
        operands = [autocast(operand) for operand in operands]
    x, up, w_gate, down, b_up, b_down = operands
    training = torch.is_grad_enabled() and any(
        t is not None and t.requires_grad for t in (weights, *operands)
    )
    offset, offset_tensor = split_scalar(expert_offset)
    out, _ = _experts(
        x,
        ids,
        weights,
        up,
        w_gate,
        down,
        b_up,
        b_down,
        offset_tensor,
        offset,
        activation,
        alpha,
        limit,
        interleaved,
        weight_inputs,
        batch_invariant,
        main_up,
        main_gate,
        main_grad_down,
        training,
        *quantization,
    )
    return out if len(shape) == 2 else out.view(shape)
