"""The passes of the expert MLP, for tokens with ids and for rows that are sorted already.

As in the library, the routing weight's gradient comes from the activations, so the forward pass need not keep
the experts' results.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from turnout._rules.experts import hidden_widths
from turnout.jax._plain import products, rows
from turnout.jax._plain.fields import Fields, Results, only, scalar

_CURVES: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}
_CURVE_OF_GATE = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}


def activate(fields: Fields, preactivation: Array) -> Array:
    name = fields.get("activation", "swiglu")
    if name in _CURVES:
        return _CURVES[name](preactivation)
    if fields.get("interleaved"):
        gate, up = preactivation[:, ::2], preactivation[:, 1::2]
    else:
        gate, up = jnp.split(preactivation, 2, axis=1)
    if limit := fields.get("limit", 7.0 if name == "swiglu_oai" else None):
        # A value at the limit keeps its whole gradient, of which `jnp.clip` would give half.
        gate = jnp.where(gate > limit, limit, gate)
        up = jnp.where(jnp.abs(up) > limit, jnp.sign(up) * limit, up)
    if name == "swiglu_oai":
        return gate * jax.nn.sigmoid(fields.get("alpha", 1.702) * gate) * (up + 1)  # type: ignore[no-any-return]
    return _CURVES[_CURVE_OF_GATE[name]](gate) * up


class _Layer:
    """The sorted rows of a call, and products over them. Results are float32."""

    def __init__(self, fields: Fields) -> None:
        self.fields, self.dtype, self.experts = fields, fields["x"].dtype, len(fields["w_down"])
        self.routes: Results | None = None
        if "ids" in fields:
            ids = fields["ids"]
            if "expert_map" in fields:
                ids = rows.take(fields["expert_map"][:, None] + 1, ids.ravel()).reshape(ids.shape) - 1
            self.routes = rows.plan({**fields, "ids": ids}, {"group_sizes": jnp.zeros(self.experts)})
        self.groups = {
            "group_sizes": (self.routes or fields)["group_sizes"],
            "allow_tf32": fields.get("allow_tf32"),
        }
        if not self.routes:
            self.groups["group_offset"] = scalar(fields, "expert_offset")
        count = fields["ids"].size if self.routes else len(fields["x"])
        local = products.LocalGroups(self.groups, self.experts, count)
        self.live = jnp.roll(local.live, local.first_row)
        weights = (
            fields["weights"].reshape(-1, 1).astype(jnp.float32)
            if "weights" in fields
            else jnp.ones((count, 1), jnp.float32)
        )
        weights = (
            rows.take(weights, rows.slots_of_rows(self.routes)) if self.routes else only(weights, self.live)
        )
        self.input_weights: Array | float = weights if fields.get("weight_inputs") else 1.0
        self.result_weights: Array | float = 1.0 if fields.get("weight_inputs") else weights
        self.up_weights = [name for name in ("w_gate", "w_up") if name in fields]

    def to_rows(self, name: str) -> Array:
        x = self.fields[name]
        return rows.dispatch(self.routes | {"x": x}, {})["out"] if self.routes else only(x, self.live)

    def to_tokens(self, values: Array) -> Array:
        return rows.combine(self.routes | {"rows": values}, {})["out"] if self.routes else values

    def to_slots(self, values: Array) -> Array:
        """From [rows] to the shape of the routing weights."""
        if not self.routes:
            return jnp.where(self.live, values, 0)
        return rows.take(values[:, None], self.routes["position"].ravel()).reshape(self.fields["ids"].shape)

    def inputs(self) -> Array:
        return self.to_rows("x") * self.input_weights

    def fprop(self, x: Array, w: Array, bias: Array | None = None) -> Array:
        fields = self.groups | {"x": x.astype(self.dtype), "w": w} | ({} if bias is None else {"bias": bias})
        return products.grouped_gemm(fields, {"out": _shape(len(x), w.shape[2])})["out"]

    def wgrad(self, x: Array, grad: Array) -> Array:
        fields = self.groups | {"x": x.astype(self.dtype), "grad_out": grad.astype(self.dtype)}
        return products.grouped_gemm_weight_grad(fields, {"grad_w": _shape(self.experts)})["grad_w"]

    def bias_grad(self, grad: Array) -> Array:
        fields = self.groups | {"grad_out": grad}
        return products.grouped_gemm_weight_grad(fields, {"grad_bias": _shape(self.experts)})["grad_bias"]

    def bias_rows(self, name: str) -> Array:
        bias = self.fields[name]
        return self.fprop(jnp.zeros((len(self.live), 0)), bias[:, None][:, :0], bias)

    def hidden(self, name: str, x: Array) -> Array:
        """An adapter's input times its scale and its a, with the rank that the library pads it to."""
        a = self.fields[f"{name}_a"]
        hidden = self.fprop(x, self._scaled(name, a))
        return jnp.pad(hidden, ((0, 0), (0, hidden_widths(self.fields)[f"{name}_hidden"] - a.shape[2])))

    def add_adapter(self, name: str, x: Array, product: Array, results: Results) -> Array:
        """`product` with the term of the adapter `name`, if there is one. What it keeps goes to `results`."""
        if f"{name}_a" not in self.fields:
            return product
        b = self.fields[f"{name}_b"].astype(self.dtype)
        hidden = results[f"{name}_hidden"] = self.hidden(name, x)
        return product + self.fprop(hidden[:, : b.shape[1]], b)

    def add_adapter_backward(
        self, name: str, x: Array, grad: Array, weights: Array | float, dgrad: Array, results: Results
    ) -> Array:
        """The same for a dgrad of `grad`. The adapter's gradients, of `weights * grad`, go to `results`."""
        if f"{name}_a" not in self.fields:
            return dgrad
        a, b = self.fields[f"{name}_a"], self.fields[f"{name}_b"]
        projected = self.fprop(grad, self._scaled(name, b).mT)
        results[f"grad_{name}_a"] = self.wgrad(x, projected * weights)
        if (hidden := self.fields.get(f"{name}_hidden")) is not None:
            results[f"grad_{name}_b"] = self.wgrad(hidden[:, : b.shape[1]] * weights, grad)
        return dgrad + self.fprop(projected, a.astype(self.dtype).mT)

    def _scaled(self, name: str, factor: Array) -> Array:
        scale: float = self.fields[f"{name}_scale"]
        return (scale * factor.astype(jnp.float32)).astype(self.dtype)


def _shape(*sizes: int) -> Any:
    return jax.ShapeDtypeStruct(sizes, jnp.float32)


def forward(fields: Fields, wanted: Fields) -> Results:
    layer = _Layer(fields)
    x = layer.inputs()
    preactivation = jnp.concatenate([layer.fprop(x, fields[name]) for name in layer.up_weights], axis=1)
    kept: Results = {}
    preactivation = layer.add_adapter("lora_up", x, preactivation, kept)
    if "b_up" in fields:
        preactivation += layer.bias_rows("b_up")
    activations = activate(fields, preactivation)
    results = layer.fprop(activations, fields["w_down"], fields.get("b_down"))
    results = layer.add_adapter("lora_down", activations, results, kept)
    return kept | {"out": layer.to_tokens(results * layer.result_weights), "preactivation": preactivation}


def down_backward(fields: Fields, wanted: Fields) -> Results:
    """XLA drops the gradients that are not wanted."""
    layer = _Layer(fields)
    grad = layer.to_rows("grad_out")
    activations, pull_back = jax.vjp(
        functools.partial(activate, fields), fields["preactivation"].astype(jnp.float32)
    )
    grad_activations = layer.fprop(grad, fields["w_down"].mT)
    of_adapter: Results = {}
    grad_activations = layer.add_adapter_backward(
        "lora_down", activations, grad, layer.result_weights, grad_activations, of_adapter
    )
    dots = (grad_activations * activations).sum(1)
    if "b_down" in fields:
        dots += (grad * layer.bias_rows("b_down")).sum(1)
    return of_adapter | {
        "grad_preactivation": pull_back(grad_activations * layer.result_weights)[0],
        "grad_w_down": layer.wgrad(activations * layer.result_weights, grad),
        "grad_b_down": layer.bias_grad(grad * layer.result_weights),
        "grad_weights": layer.to_slots(dots),
    }


def up_backward(fields: Fields, wanted: Fields) -> Results:
    layer, grad = _Layer(fields), fields["grad_preactivation"]
    x, parts = (
        layer.inputs(),
        dict(zip(layer.up_weights, jnp.split(grad, len(layer.up_weights), axis=1), strict=True)),
    )
    grad_rows = functools.reduce(
        jnp.add, (layer.fprop(part, fields[name].mT) for name, part in parts.items())
    )
    of_weights = {f"grad_{name}": layer.wgrad(x, part) for name, part in parts.items()}
    grad_rows = layer.add_adapter_backward("lora_up", x, grad, 1.0, grad_rows, of_weights)
    return of_weights | {
        "grad_b_up": layer.bias_grad(grad),
        "grad_x": layer.to_tokens(grad_rows * layer.input_weights),
        "grad_weights": layer.to_slots((grad_rows * layer.to_rows("x")).sum(1)),
    }
