"""The grouped product and its weight and bias gradients. They are each other's derivatives, so forward mode
and gradients of any order work."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from turnout.jax import _private
from turnout.jax._library import Arrays, like, run, spec
from turnout.jax._primitive import JVP_RULES, TRANSPOSE_RULES, Call, primitive


@dataclass(frozen=True)
class Groups:
    """The fields that say which rows each local group has, and whether weights are [G, out, in]."""

    operands: Arrays
    options: dict[str, Any]
    transpose_w: bool

    def fprop(self, x: Array, w: Array, bias: Array | None, dtype: DTypeLike) -> Array:
        operands = {"x": x, "w": w, **self.operands} | ({} if bias is None else {"bias": bias})
        width = w.shape[1:2] if self.transpose_w else w.shape[-1:]
        out = spec((*x.shape[:1], *width), dtype)
        return run("grouped_gemm", operands, {"out": out}, self.options, ["w"] * self.transpose_w)["out"]

    def dgrad(self, y: Array, w: Array, dtype: DTypeLike) -> Array:
        return replace(self, transpose_w=not self.transpose_w).fprop(y, w, None, dtype)

    def spread(self, bias: Array, rows: int, dtype: DTypeLike) -> Array:
        """A product with no terms leaves each row its group's bias."""
        x, w = jnp.zeros((rows, 0), bias.dtype), jnp.zeros((bias.shape[0], 0, bias.shape[1]), bias.dtype)
        return replace(self, transpose_w=False).fprop(x, w, bias, dtype)

    def wgrad(self, x: Array, y: Array, like_w: Any) -> Array:
        operands, results = {"x": x, "grad_out": y, **self.operands}, {"grad_w": like(like_w)}
        transposed = ["grad_w"] * self.transpose_w
        return run("grouped_gemm_weight_grad", operands, results, self.options, transposed)["grad_w"]

    def bias_grad(self, y: Array, like_bias: Any) -> Array:
        operands, results = {"grad_out": y, **self.operands}, {"grad_bias": like(like_bias)}
        return run("grouped_gemm_weight_grad", operands, results, self.options)["grad_bias"]


def _read(call: Call, values: Sequence[Any]) -> tuple[Groups, dict[str, Any]]:
    fields = dict(zip(call.operands, values, strict=True))
    groups = {name: value for name, value in fields.items() if name.startswith("group_")}
    options = {name: value for name, value in call.options if not name.startswith("quantized_x_")}
    return Groups(groups, options, bool(call.transposed)), fields


def plain_rows(operands: Arrays, options: dict[str, Any], dtype: DTypeLike) -> Array:
    """A call's x, for its weight's gradient. A quantized one is dequantized to `dtype`."""
    if "x" in operands:
        return operands["x"]
    buffers, described = (
        {name.replace("_x_", "_"): value for name, value in fields.items() if name.startswith("quantized_x_")}
        for fields in (operands, options)
    )
    out = spec((options["quantized_x_rows"], options["quantized_x_cols"]), dtype)
    return run("dequantize", buffers, {"out": out}, described)["out"]


def _check_linear(call: Call) -> None:
    """A quantized x is only a constant."""
    if any(name.startswith(("recipe", "quantized_w_")) for name, _ in call.options):
        raise NotImplementedError(
            "grouped_gemm: with a recipe or a quantized weight there is a first derivative in reverse mode, "
            "and no other"
        )


def _derivative(primals: Sequence[Array], tangents: Sequence[Any], *, call: Call) -> tuple[Any, list[Array]]:
    """Each call is linear in each factor, apart from the bias."""
    _check_linear(call)
    groups, fields = _read(call, primals)
    results = primitive(call.operation).bind(*primals, call=call)
    factors = {name: value for name, value in fields.items() if name != "bias"}
    terms = []
    for name, tangent in zip(call.operands, tangents, strict=True):
        if type(tangent) is _private.Zero or name in groups.operands:
            continue
        if name == "bias":
            terms.append(groups.spread(tangent, results[0].shape[0], results[0].dtype))
        else:
            varied, options = factors | {name: tangent}, dict(call.options)
            terms.extend(run(call.operation, varied, dict(call.results), options, call.transposed).values())
    return results, [functools.reduce(operator.add, terms) if terms else jnp.zeros_like(results[0])]


def _transpose_fprop(grad: Array, groups: Groups, fields: dict[str, Any], name: str, aval: Any) -> Array:
    if name == "x":
        return groups.dgrad(grad.astype(aval.dtype), fields["w"], aval.dtype)
    if name == "w":
        return groups.wgrad(fields["x"], grad.astype(aval.dtype), aval)
    return groups.bias_grad(grad, aval)


def _transpose_wgrad(grad: Array, groups: Groups, fields: dict[str, Any], name: str, aval: Any) -> Array:
    if "x" not in fields:
        return groups.spread(grad, aval.shape[0], aval.dtype)
    if name == "x":
        return groups.dgrad(fields["grad_out"], grad.astype(aval.dtype), aval.dtype)
    return groups.fprop(fields["x"], grad.astype(aval.dtype), None, aval.dtype)


_TRANSPOSES = {"grouped_gemm": _transpose_fprop, "grouped_gemm_weight_grad": _transpose_wgrad}


def _transpose(grads: Sequence[Any], *values: Any, call: Call) -> list[Array | None]:
    _check_linear(call)
    groups, fields = _read(call, values)
    if _private.is_undefined_primal(fields.get("w")):
        fields["x"] = plain_rows(fields, dict(call.options), fields["w"].aval.dtype)
    return [
        _TRANSPOSES[call.operation](grads[0], groups, fields, name, value.aval)
        if _private.is_undefined_primal(value) and type(grads[0]) is not _private.Zero
        else None
        for name, value in zip(call.operands, values, strict=True)
    ]


JVP_RULES.update(dict.fromkeys(_TRANSPOSES, _derivative))
TRANSPOSE_RULES.update(dict.fromkeys(_TRANSPOSES, _transpose))
