"""The expert MLP."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from turnout._rules.experts import (
    ADAPTERS,
    ExpertOptions,
    fp8_preactivation_bytes,
    read_options,
    shows_options,
)
from turnout._rules.options import check_token_shapes
from turnout.jax._experts_passes import Passes
from turnout.jax._library import Arrays, as_array, as_arrays, known, like
from turnout.jax._operands import (
    Weight,
    as_weight,
    output_width,
    precision_options,
    seed_operands,
    weight_fields,
)

PREACTIVATION = "moe_preactivation"
_MATRICES = ("w_up", "w_gate", "w_down", "grad_w_up", "grad_w_gate", "grad_w_down")


def _up_weights(operation: str, w_up: Weight | tuple[Weight, Weight]) -> dict[str, object]:
    if not isinstance(w_up, tuple | list):
        return {"w_up": w_up}
    if len(w_up) != 2:
        raise TypeError(f"{operation}: w_up must be an array or a (gate, up) pair, got {len(w_up)} items")
    return {"w_gate": w_up[0], "w_up": w_up[1]}


def _with_static_scale(adapter: Any) -> Any:
    """A scale that is an array, as `jit` makes of an argument's, goes into the adapter's a."""
    match adapter:
        case (Array() | np.ndarray() as a, b, Array() | np.ndarray() as scale) if scale.ndim == 0:
            return a * jnp.asarray(scale, jnp.float32), b, 1.0
    return adapter


def token_arrays(operation: str, x: Array, ids: Array, weights: Array) -> Arrays:
    """The three, checked."""
    given = {"x": x, "ids": ids, "weights": weights}
    arrays = {name: as_array(operation, name, value) for name, value in given.items()}
    check_token_shapes(operation, x.shape, ids.shape, weights.shape)
    return arrays


def _layer(
    operation: str,
    layer: Arrays,
    weights: Mapping[str, object],
    transpose_w: bool,
    key: Array | None,
    precision: jax.lax.PrecisionLike,
    checkpoint_name: str | tuple[str, ...],
    options: Mapping[str, Any],
) -> Array:
    static = {name: known(operation, name, options[name]) for name in ("alpha", "limit") if name in options}
    static |= {name: _with_static_scale(options[name]) for name in ADAPTERS if name in options}
    arrays, fields = read_options(operation, {**options, **static}, (Array, np.ndarray))
    layer |= as_arrays(operation, **arrays) | seed_operands(operation, options.get("recipe"), key)
    fields |= precision_options(operation, precision, layer["x"].dtype)
    width = 0
    for name, given in weights.items():
        w = as_weight(operation, name, given)
        operands, described = weight_fields(operation, name, w, transpose_w)
        layer, fields = layer | operands, fields | described
        width += 0 if name == "w_down" else output_width(w, transpose_w)
    names = (checkpoint_name,) if isinstance(checkpoint_name, str) else tuple(checkpoint_name)
    dtype, w_down = layer["x"].dtype, layer["w_down"].shape if "w_up" in layer and "w_down" in layer else ()
    if (size := fp8_preactivation_bytes(fields, dtype == jnp.bfloat16, w_down, width)) is not None:
        width, dtype = size, np.dtype(np.uint8)
    passes = Passes(
        layer["x"].ndim - 1, preactivation_width=width, preactivation_type=dtype, checkpoint_names=names
    )
    if "ids" not in layer:  # A sorted row's place decides its expert, so the rows are not split.
        passes = replace(passes, axes=0, fields=frozenset())
    return passes.run(operation, layer, {"out": like(layer["x"])}, fields, _MATRICES if transpose_w else ())[
        "out"
    ]


@shows_options
def experts(
    x: Array,
    ids: Array,
    weights: Array,
    w_up: Weight | tuple[Weight, Weight],
    w_down: Weight,
    *,
    b_up: Array | None = None,
    b_down: Array | None = None,
    transpose_w: bool = False,
    key: Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    checkpoint_name: str | tuple[str, ...] = PREACTIVATION,
    **options: Unpack[ExpertOptions],
) -> Array:
    """Each token's weighted sum of its experts' MLPs, with the shape of x.

    Beside the arguments, the backward pass keeps only the pre-activations, [T * k, 2n].

    Args:
        x: [..., d], bfloat16, float16 or float32. Weights and biases have the same type.
        ids: [..., k]. A slot whose id is not a local expert's adds nothing and gets no gradient.
        weights: [..., k] routing weights, any float type.
        w_up: [E, d, 2n], gates first; a (gate, up) pair of [E, d, n]; or [E, d, n] when not gated.
        w_down: [E, n, d]. Any weight may be `quantize(w_out_in, format, batch_dim=0).mT`, which stays packed
            and gets no gradient.
        b_up: [E, 2n], or [E, n] when not gated.
        b_down: [E, d].
        transpose_w: all of `w_up` and `w_down` are [E, out, in], but no adapter. Nothing is copied.
        key: the PRNG key by which "nvfp4" rounds gradients. Its backward pass needs one, new at each step.
        precision: float32 products use TF32 on a GPU if this, or else `jax.default_matmul_precision`, asks
            for less than full precision. With neither set they are true float32.
        checkpoint_name: the name or names by which `jax.checkpoint` policies know the pre-activations.
        **options
    """
    layer = token_arrays("experts", x, ids, weights) | as_arrays("experts", b_up=b_up, b_down=b_down)
    matrices = _up_weights("experts", w_up) | {"w_down": w_down}
    return _layer("experts", layer, matrices, transpose_w, key, precision, checkpoint_name, options)


@shows_options
def sorted_experts(
    rows: Array,
    group_sizes: Array,
    w_up: Weight | tuple[Weight, Weight],
    w_down: Weight,
    *,
    row_weights: Array | None = None,
    b_up: Array | None = None,
    b_down: Array | None = None,
    transpose_w: bool = False,
    key: Array | None = None,
    precision: jax.lax.PrecisionLike = None,
    checkpoint_name: str | tuple[str, ...] = PREACTIVATION,
    **options: Unpack[ExpertOptions],
) -> Array:
    """Send rows that are sorted by expert already through their experts' MLPs.

    This is `experts` for a host that has a dispatcher of its own, and it takes the same weights and options.

    Args:
        rows: [R, d]; bfloat16, float16 or float32. The first expert's rows come first.
        group_sizes: [E], int32 or int64. Sizes may be 0 and need no padding.
        row_weights: [R], any float type. Each scales its row's result, or with `weight_inputs` the row.

    Returns:
        [R, d]. Rows past the groups are zero, are not read, and get a zero gradient.
    """
    operation = "sorted_experts"
    layer = {
        "x": as_array(operation, "rows", rows),
        "group_sizes": as_array(operation, "group_sizes", group_sizes),
    }
    if rows.ndim != 2:
        raise ValueError(f"{operation}: rows must have shape [R, d], got {list(rows.shape)}")
    if row_weights is not None:
        layer["weights"] = as_array(operation, "row_weights", row_weights)
    layer |= as_arrays(operation, b_up=b_up, b_down=b_down)
    matrices = _up_weights(operation, w_up) | {"w_down": w_down}
    return _layer(operation, layer, matrices, transpose_w, key, precision, checkpoint_name, options)
