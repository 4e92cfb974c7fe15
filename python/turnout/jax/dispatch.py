"""Sorting tokens by expert, and moving their rows there and back."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from turnout._rules.options import check_plan_rows, check_plan_tokens
from turnout.jax._joined_rows import JOINED_ROWS
from turnout.jax._library import (
    Arrays,
    Scalar,
    as_array,
    differentiable,
    gradient_specs,
    known,
    like,
    run,
    spec,
    split_scalar,
)
from turnout.jax._primitive import BATCHING_RULES
from turnout.jax._routing import flat

BATCHING_RULES.update(JOINED_ROWS)


class Plan(NamedTuple):
    """Where each slot goes. Slot `t * k + j` is choice j of token t. All three arrays are int32."""

    order: Array
    """[T * k]: the slot of each row, by expert and then by slot, with the dropped slots last."""
    position: Array
    """[T, k]: the row of each slot, or -1 if it is dropped."""
    group_sizes: Array
    """[num_experts]: the rows of each local expert."""


def plan(ids: Array, num_experts: int, *, expert_offset: Scalar = 0) -> Plan:
    """Sort the slots of `ids` [..., k] stably by expert.

    The `num_experts` local experts start at id `expert_offset`, an int or a traced scalar. A slot with any
    other id (-1, say) is dropped.
    """
    ids, num_experts = as_array("plan", "ids", ids), known("plan", "num_experts", num_experts)
    if num_experts < 0:
        raise ValueError(f"turnout_plan: num_experts must not be negative, got {num_experts}")
    table = flat(ids) if ids.ndim > 2 else ids
    shapes = {"order": (ids.size,), "position": table.shape, "group_sizes": (num_experts,)}
    options, offset = split_scalar("expert_offset", expert_offset)
    made = run(
        "plan", {"ids": table} | offset, {name: spec(s, jnp.int32) for name, s in shapes.items()}, options
    )
    return Plan(made["order"], made["position"].reshape(ids.shape), made["group_sizes"])


def _by_token(operation: str, name: str, array: Array, plan: Plan) -> Array:
    array = as_array(operation, name, array)
    check_plan_tokens(operation, name, array.shape, plan.position.shape[:-1])
    return flat(array)


def _routes(operation: str, plan: Plan) -> Arrays:
    return {
        "order": as_array(operation, "order", plan.order),
        "position": _by_token(operation, "position", plan.position, plan),
    }


def dispatch(x: Array, plan: Plan) -> Array:
    """Each token of `x` [..., d] at the rows of its slots, as [T * k, d]. The other rows are zero.

    The copy is exact for real types of whole bytes, and differentiable for float32, bfloat16 and float16.
    """

    def forward(operands: Arrays) -> Arrays:
        x = operands["x"]
        return run("dispatch", operands, {"out": spec((operands["order"].size, x.shape[1]), x.dtype)}, {})

    def backward(operands: Arrays, _: Arrays, grads: Arrays) -> Arrays:
        summed = {"rows": grads["out"], "position": operands["position"]}
        return {"grad_x": run("combine", summed, {"out": like(operands["x"])}, {})["out"]}

    operands = _routes("dispatch", plan) | {"x": _by_token("dispatch", "x", x, plan)}
    return differentiable(operands, forward, backward)["out"]


def combine(rows: Array, plan: Plan, weights: Array | None = None) -> Array:
    """The sum of each token's `rows` [T * k, d], times `weights` [..., k] if given, as [..., d].

    It is float32, rounded once to the type of `rows`. Dropped slots add nothing and get a zero gradient,
    whatever their rows and weights hold.
    """
    operands = _routes("combine", plan) | {"rows": as_array("combine", "rows", rows)}
    check_plan_rows(rows.shape, plan.order.size)
    if weights is not None:
        operands["weights"] = _by_token("combine", "weights", weights, plan)
    out = spec((operands["position"].shape[0], rows.shape[1]), operands["rows"].dtype)

    def forward(operands: Arrays) -> Arrays:
        return run("combine", {name: a for name, a in operands.items() if name != "order"}, {"out": out}, {})

    def backward(operands: Arrays, _: Arrays, grads: Arrays) -> Arrays:
        saved = {name: a for name, a in operands.items() if name != "rows" or "weights" in operands}
        wanted = gradient_specs(operands, "rows", "weights")
        return run("combine_backward", saved | {"grad_out": grads["out"]}, wanted, {})

    return differentiable(operands, forward, backward)["out"].reshape(
        *plan.position.shape[:-1], rows.shape[1]
    )
