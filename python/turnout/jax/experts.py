"""The expert MLP."""

from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np
from jax import Array

from turnout._rules.experts import ExpertOptions, read_options, shows_options
from turnout._rules.options import check_token_shapes
from turnout.jax._library import (
    Arrays,
    as_array,
    as_arrays,
    differentiable,
    gradient_specs,
    known,
    like,
    run,
    spec,
)
from turnout.jax._operands import Weight, as_weight, check_seeded, output_width, seed_operands, weight_fields
from turnout.jax._primitive import Spec
from turnout.jax._routing import flat

_MATRICES = ("w_up", "w_gate", "w_down", "grad_w_up", "grad_w_gate", "grad_w_down")


@dataclass(frozen=True)
class _Passes:
    """The three calls of the C API, on a layer's arrays."""

    options: dict[str, Any]
    transpose_w: bool
    preactivation_width: int

    def _run(self, operation: str, operands: Arrays, results: dict[str, Spec]) -> Arrays:
        return run(operation, operands, results, self.options, _MATRICES if self.transpose_w else ())

    def infer(self, layer: Arrays) -> Arrays:
        return self._run("experts", layer, {"out": like(layer["x"])})

    def forward(self, layer: Arrays) -> Arrays:
        preactivation = spec((layer["ids"].size, self.preactivation_width), layer["x"].dtype)
        return self._run("experts", layer, {"out": like(layer["x"]), "preactivation": preactivation})

    def backward(self, layer: Arrays, results: Arrays, grads: Arrays) -> Arrays:
        check_seeded("experts", self.options.get("recipe"), layer)
        down = ["preactivation", "w_down", "b_down"]
        up = ["x", "w_up", "w_gate", "b_up"]
        (up if self.options.get("weight_inputs") else down).append("weights")
        operands = layer | {"preactivation": results["preactivation"], "grad_out": grads["out"]}
        found = self._run("experts_down_backward", operands, gradient_specs(operands, *down))
        operands = layer | {"grad_preactivation": found["grad_preactivation"]}
        return found | self._run("experts_up_backward", operands, gradient_specs(layer, *up))


def _up_weights(w_up: Weight | tuple[Weight, Weight]) -> dict[str, object]:
    if not isinstance(w_up, tuple | list):
        return {"w_up": w_up}
    if len(w_up) != 2:
        raise TypeError(f"experts: w_up must be an array or a (gate, up) pair, got {len(w_up)} items")
    return {"w_gate": w_up[0], "w_up": w_up[1]}


def token_rows(operation: str, x: Array, ids: Array, weights: Array) -> Arrays:
    """The three, checked, with their leading axes as one."""
    given = {"x": x, "ids": ids, "weights": weights}
    arrays = {name: as_array(operation, name, value) for name, value in given.items()}
    check_token_shapes(operation, x.shape, ids.shape, weights.shape)
    return {name: flat(array) for name, array in arrays.items()}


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
        transpose_w: all of `w_up` and `w_down` are [E, out, in]. Nothing is copied.
        key: the PRNG key by which "nvfp4" rounds gradients. Its backward pass needs one, new at each step.
        **options
    """
    static = {name: known("experts", name, options.get(name)) for name in ("alpha", "limit")}
    arrays, fields = read_options("experts", {**options, **static}, (Array, np.ndarray))
    layer = token_rows("experts", x, ids, weights) | as_arrays("experts", b_up=b_up, b_down=b_down, **arrays)
    layer |= seed_operands("experts", fields.get("recipe"), key)
    width = 0
    for name, given in (_up_weights(w_up) | {"w_down": w_down}).items():
        w = as_weight("experts", name, given)
        operands, described = weight_fields("experts", name, w, transpose_w)
        layer, fields = layer | operands, fields | described
        width += 0 if name == "w_down" else output_width(w, transpose_w)
    passes = _Passes(fields, bool(transpose_w), width)
    return differentiable(layer, passes.infer, passes.backward, passes.forward)["out"].reshape(x.shape)
