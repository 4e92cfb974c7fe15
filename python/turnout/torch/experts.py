"""The expert MLP."""

from typing import Any, Unpack

from torch import Tensor

from turnout._rules.experts import ExpertOptions, read_options, shows_options
from turnout._rules.options import check_token_shapes
from turnout.torch import _experts_ops as ops
from turnout.torch._arguments import check_tensor, check_tensors
from turnout.torch._operands import check_weight_main_grad, put_weight
from turnout.torch._recipes import seed_fields
from turnout.torch._training import autocast_fields
from turnout.torch.quantized import Quantized


def _up_fields(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, (tuple, list)):
        return {"w_up": value}
    if len(value) != 2 or not all(isinstance(half, Tensor | Quantized) for half in value):
        raise TypeError(
            f"experts: {name} must be a tensor or a (gate, up) pair of tensors, got {len(value)} items"
        )
    return {"w_up": value[1], "w_gate": value[0]}


def _main_grad_fields(matrices: dict[str, Any], up: Any, down: Tensor | None) -> dict[str, Tensor]:
    buffers = {} if up is None else _up_fields("main_grad_up", up)
    if buffers and ("w_gate" in buffers) != ("w_gate" in matrices):
        raise ValueError("experts: main_grad_up must be a pair exactly if w_up is one, got one of each")
    if down is not None:
        buffers["w_down"] = down
    for name, buffer in buffers.items():
        half = "down" if name == "w_down" else "up"
        check_weight_main_grad("experts", f"main_grad_{half}", buffer, f"w_{half}", matrices[name])
    return {f"grad_{name}": buffer for name, buffer in buffers.items()}


@shows_options
def experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w_up: Tensor | Quantized | tuple[Tensor, Tensor] | tuple[Quantized, Quantized],
    w_down: Tensor | Quantized,
    *,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    main_grad_up: Tensor | tuple[Tensor, Tensor] | None = None,
    main_grad_down: Tensor | None = None,
    **options: Unpack[ExpertOptions],
) -> Tensor:
    """Send each token through its experts' MLPs and add up the weighted results.

    Training keeps only the pre-activations, [T * k, 2n], beside the arguments. Inference keeps nothing.
    The recipe "nvfp4" draws a seed from PyTorch's generator.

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
        **options
        main_grad_up: a float32 buffer shaped like `w_up` (a pair for a pair). The backward pass adds the
            weight's gradient to it and gives autograd none.
        main_grad_down: the same for `w_down`.

    Returns:
        [T, d], or the shape of x.
    """
    layer, fields = read_options("experts", options, Tensor) if options else ({}, {})
    if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
        check_tensors("experts", x=x, ids=ids, weights=weights)
    rows = x
    if x.ndim != 2:
        check_token_shapes("experts", x.shape, ids.shape, weights.shape)
        rows, ids, weights = x.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)
    layer["x"], layer["ids"], layer["weights"] = rows, ids, weights
    matrices = _up_fields("w_up", w_up)
    matrices["w_down"] = w_down
    for name, w in matrices.items():
        put_weight("experts", name, w, layer, fields)
    for name, bias in (("b_up", b_up), ("b_down", b_down)):
        if bias is not None:
            check_tensor("experts", name, bias)
            layer[name] = bias
    autocast_fields(layer, ("x", "w_up", "w_gate", "w_down", "b_up", "b_down"))
    if main_grad_up is not None or main_grad_down is not None:
        layer |= _main_grad_fields(matrices, main_grad_up, main_grad_down)
    if "recipe" in fields:
        layer |= seed_fields(fields["recipe"], x.device)
    out = ops.experts(layer, fields)["out"]
    return out if rows is x else out.view(x.shape)
