"""The expert MLP."""

from typing import Any

import torch
from torch import Tensor

from turnout._rules.options import check_activation_options, check_recipe
from turnout.torch import _experts_ops as ops
from turnout.torch._arguments import check_tensors
from turnout.torch._experts_inference import call_directly, flatten_tokens, try_directly
from turnout.torch._operands import Operand, weight_operand
from turnout.torch._operator import direct_library, split_scalar
from turnout.torch._recipes import draw_seed
from turnout.torch._training import autocast, check_main_grad
from turnout.torch.quantized import Quantized


def _gate_and_up(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        return None, value
    if len(value) != 2 or not all(isinstance(half, Tensor | Quantized) for half in value):
        raise TypeError(
            f"experts: {name} must be a tensor or a (gate, up) pair of tensors, got {len(value)} items"
        )
    return value[0], value[1]


def _unpack_weights(
    recipe: str | None, weights: tuple[Any, Any, Any], main_grads: tuple[Any, Any, Any]
) -> tuple[Any, ...]:
    """The tensors of up, gate and down, and then the operator's arguments from `recipe` on."""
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
    check_activation_options(activation, alpha, limit)
    offset, offset_tensor = split_scalar(expert_offset)
    autocasts = torch._C._is_any_autocast_enabled()
    is_plain = recipe is None and main_grad_up is None and main_grad_down is None and not autocasts
    if is_plain and not (x is None or ids is None or weights is None or up is None or w_down is None):
        result = try_directly(
            {
                "x": x,
                "ids": ids,
                "weights": weights,
                "w_up": up,
                "w_gate": w_gate,
                "w_down": w_down,
                "b_up": b_up,
                "b_down": b_down,
                "expert_offset_tensor": offset_tensor,
            },
            {
                "expert_offset": offset,
                "activation": activation,
                "alpha": alpha,
                "limit": limit,
                "interleaved": interleaved,
                "weight_inputs": weight_inputs,
                "batch_invariant": batch_invariant,
            },
        )
        if result is not None:
            return result

    main_gate, main_up = _gate_and_up("main_grad_up", main_grad_up)
    down: Any = w_down
    quantization: list[Any] = []
    if recipe is not None or Quantized in (type(up), type(w_gate), type(down)):
        up, w_gate, down, *quantization = _unpack_weights(
            recipe, (up, w_gate, down), (main_up, main_gate, main_grad_down)
        )
    check_tensors("experts", x=x, ids=ids, weights=weights, w_up=up, w_down=down)
    check_tensors("experts", optional=True, b_up=b_up, b_down=b_down)
    if main_up is not None:
        if (main_gate is None) != (w_gate is None):
            raise ValueError("experts: main_grad_up must be a pair exactly if w_up is one, got one of each")
        check_main_grad("experts", "main_grad_up", main_up, up)
        check_main_grad("experts", "main_grad_up", main_gate, up)
    check_main_grad("experts", "main_grad_down", main_grad_down, down)

    shape = x.shape
    if len(shape) != 2:
        x, ids, weights = flatten_tokens(x, ids, weights)
    operands: list[Any] = [x, up, w_gate, down, b_up, b_down]
    if autocasts:
        operands = [autocast(operand) for operand in operands]
    x, up, w_gate, down, b_up, b_down = operands
    tensors = (x, ids, weights, up, w_gate, down, b_up, b_down, offset_tensor)
    options = (offset, activation, alpha, limit, interleaved, weight_inputs)
    if (library := direct_library(*tensors)) is not None:
        recipe, schemes, *beside = quantization or (None, "")
        layer = ops.layer_fields([*tensors, *beside], recipe, schemes, *options)
        out = call_directly(library, x, layer, {"batch_invariant": batch_invariant})
    else:
        training = torch.is_grad_enabled() and any(
            t is not None and t.requires_grad for t in (weights, *operands)
        )
        main_grads = (main_up, main_gate, main_grad_down)
        out, _ = ops.experts(*tensors, *options, batch_invariant, *main_grads, training, *quantization)
    return out if len(shape) == 2 else out.view(shape)
