"""The expert MLP."""

from collections.abc import Mapping
from typing import Any, Unpack

import torch
from torch import Tensor

from turnout._rules.experts import ExpertOptions, read_options, shows_options
from turnout._rules.options import check_token_shapes
from turnout.torch import _experts_ops as ops
from turnout.torch import _private
from turnout.torch._arguments import check_tensor, check_tensors
from turnout.torch._cached_fields import put_cached
from turnout.torch._operands import check_weight_main_grad, put_quantized, put_weight
from turnout.torch._operator import with_shape
from turnout.torch._recipes import seed_fields
from turnout.torch._record_operator import Options, Tensors, given
from turnout.torch._training import autocast_fields
from turnout.torch._weight_cache import open_cache
from turnout.torch.quantized import Quantized


def _up_fields(operation: str, name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, (tuple, list)):
        return {"w_up": value}
    if len(value) != 2 or not all(isinstance(half, Tensor | Quantized) for half in value):
        raise TypeError(
            f"{operation}: {name} must be a tensor or a (gate, up) pair of tensors, got {len(value)} items"
        )
    return {"w_up": value[1], "w_gate": value[0]}


def _matrices(operation: str, w_up: Any, w_down: Any) -> dict[str, Any]:
    matrices = _up_fields(operation, "w_up", w_up)
    matrices["w_down"] = w_down
    return matrices


def _main_grad_fields(
    operation: str, matrices: dict[str, Any], up: Any, down: Tensor | None
) -> dict[str, Tensor]:
    buffers = {} if up is None else _up_fields(operation, "main_grad_up", up)
    if buffers and ("w_gate" in buffers) != ("w_gate" in matrices):
        raise ValueError(f"{operation}: main_grad_up must be a pair exactly if w_up is one, got one of each")
    if down is not None:
        buffers["w_down"] = down
    for name, buffer in buffers.items():
        half = "down" if name == "w_down" else "up"
        check_weight_main_grad(operation, f"main_grad_{half}", buffer, f"w_{half}", matrices[name])
    return {f"grad_{name}": buffer for name, buffer in buffers.items()}


def _run_layer(
    operation: str,
    layer: Tensors,
    w_up: Any,
    w_down: Any,
    b_up: Tensor | None,
    b_down: Tensor | None,
    main_grad_up: Any,
    main_grad_down: Tensor | None,
    out: Tensor | None,
    options: Mapping[str, Any],
) -> Tensor:
    """Completes the record `layer`, which has the rows, [T, d], and where they go, and calls the operator."""
    fields: Options = {}
    plain: Tensors = {}
    if options:
        arrays, fields = read_options(operation, options, Tensor)
        if arrays:
            layer |= arrays
    # Decoding has no time for the general case.
    if type(w_up) is Quantized and type(w_down) is Quantized:
        put_quantized(operation, "w_up", w_up, layer, fields, plain)
        put_quantized(operation, "w_down", w_down, layer, fields, plain)
    elif isinstance(w_up, Tensor) and isinstance(w_down, Tensor):
        layer["w_up"], layer["w_down"] = w_up, w_down
    else:
        for name, w in _matrices(operation, w_up, w_down).items():
            put_weight(operation, name, w, layer, fields)
    if b_up is not None or b_down is not None:
        for name, bias in (("b_up", b_up), ("b_down", b_down)):
            if bias is not None:
                check_tensor(operation, name, bias)
                layer[name] = bias
    if (cache := open_cache()) is not None:
        put_cached(cache, ("w_gate", "w_up"), layer, fields)
        put_cached(cache, ("w_down",), layer, fields)
    if _private.any_autocast_enabled():
        autocast_fields(layer, ("x", "w_up", "w_gate", "w_down", "b_up", "b_down"))
    if main_grad_up is not None or main_grad_down is not None:
        layer |= _main_grad_fields(
            operation, _matrices(operation, w_up, w_down), main_grad_up, main_grad_down
        )
    if "recipe" in fields:
        layer |= seed_fields(fields["recipe"], layer["x"].device)
    if out is None:
        return ops.experts(layer, fields, plain=plain)["out"]
    if torch.is_grad_enabled():
        for name, tensor in (*layer.items(), ("out", out)):
            if tensor.requires_grad:
                raise ValueError(
                    f"{operation}: with out, {name} must not require a gradient, got one that does"
                )
    ops.experts_into(layer, fields, out, plain=plain)
    return out


def _rows_of_out(operation: str, out: Tensor, x: Tensor) -> Tensor:
    check_tensor(operation, "out", out)
    if out.shape != x.shape:
        raise ValueError(f"{operation}: out must have shape {list(x.shape)}, got {list(out.shape)}")
    if out.ndim > 2 and not out.is_contiguous():
        raise ValueError(
            f"{operation}: an out of more than two axes must be contiguous, got strides {list(out.stride())}"
        )
    return out.flatten(0, -2)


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
    out: Tensor | None = None,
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
        out: where the result goes, with the shape and type of that. It may be x. For inference only.

    Returns:
        [T, d], or the shape of x.
    """
    if not (isinstance(x, Tensor) and isinstance(ids, Tensor) and isinstance(weights, Tensor)):
        check_tensors("experts", x=x, ids=ids, weights=weights)
    rows = x
    if x.ndim != 2:
        check_token_shapes("experts", x.shape, ids.shape, weights.shape)
        rows, ids, weights = x.flatten(0, -2), ids.flatten(0, -2), weights.flatten(0, -2)
    layer = {"x": rows, "ids": ids, "weights": weights}
    into = None if out is None else _rows_of_out("experts", out, x)
    y = _run_layer("experts", layer, w_up, w_down, b_up, b_down, main_grad_up, main_grad_down, into, options)
    return out if out is not None else y if rows is x else with_shape(y, x.shape)


@shows_options
def sorted_experts(
    rows: Tensor,
    group_sizes: Tensor,
    w_up: Tensor | Quantized | tuple[Tensor, Tensor] | tuple[Quantized, Quantized],
    w_down: Tensor | Quantized,
    *,
    row_weights: Tensor | None = None,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    main_grad_up: Tensor | tuple[Tensor, Tensor] | None = None,
    main_grad_down: Tensor | None = None,
    out: Tensor | None = None,
    **options: Unpack[ExpertOptions],
) -> Tensor:
    """Send rows that are sorted by expert already through their experts' MLPs.

    This is `experts` for a host that has a dispatcher of its own, and it takes the same weights and options,
    except for `expert_map`. Training keeps only the pre-activations, [R, 2n], beside the arguments.

    Args:
        rows: [R, d]; bfloat16, float16 or float32. The first expert's rows come first.
        group_sizes: [E], int32 or int64, on the device of `rows`. Sizes may be 0 and need no padding. It may
            cover more experts, of which these E start at `expert_offset`.
        row_weights: [R], any float type. Each scales its row's result, or with `weight_inputs` the row.

    Returns:
        [R, d]. Rows outside the E groups are zero, are not read, and get a zero gradient.
    """
    check_tensors("sorted_experts", rows=rows, group_sizes=group_sizes)
    check_tensors("sorted_experts", optional=True, row_weights=row_weights, out=out)
    if rows.ndim != 2:
        raise ValueError(f"sorted_experts: rows must have shape [R, d], got {list(rows.shape)}")
    layer = given(x=rows, group_sizes=group_sizes, weights=row_weights)
    return _run_layer(
        "sorted_experts", layer, w_up, w_down, b_up, b_down, main_grad_up, main_grad_down, out, options
    )
