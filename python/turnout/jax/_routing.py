"""What the routers with sparse and with dense outputs share: flat views and the gradient of the weights."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from turnout._rules.options import literal
from turnout.jax._library import Arrays, as_array, differentiable, gradient_specs, known, run, spec
from turnout.jax._primitive import Spec


def flat(array: Array) -> Array:
    """[..., n] as [T, n]."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def as_rows(operation: str, logits: Array) -> Array:
    """[..., E] as [T, E]."""
    logits = as_array(operation, "logits", logits)
    if logits.ndim == 0:
        raise ValueError(f"{operation}: logits must have shape [..., E], got a scalar")
    return flat(logits)


def by_token(operation: str, name: str, array: Array | None, logits: Array, *rest: int) -> Array | None:
    """An array of shape [..., *rest], where the logits are [..., E], as [T, *rest]."""
    if array is None:
        return None
    array, tokens = as_array(operation, name, array), logits.shape[:-1]
    if array.shape != (*tokens, *rest):
        raise ValueError(f"{operation}: {name} must have shape {[*tokens, *rest]}, got {list(array.shape)}")
    return array.reshape(math.prod(tokens), *rest)


def like_tokens(rows: Array, original: Array) -> Array:
    """[T, n] with the leading axes of `original`."""
    return rows.reshape(*original.shape[:-1], rows.shape[1])


def choose(operands: Arrays, k: int, results: Mapping[str, Spec], **options: Any) -> Arrays:
    """The C API's route. It gives the ids, and "weights" unless `results` asks for "dense_weights"."""
    tokens, experts = operands["logits"].shape
    # A k that the library is about to refuse must still make a shape.
    slots = (tokens, k if isinstance(k, int | jnp.integer) and 0 <= k <= experts else 0)
    weights = "dense_weights" if "dense_weights" in results else "weights"
    floats = spec(slots, jnp.float32)
    wanted = {weights: floats, "ids": spec(slots, jnp.int32), "chosen_logits": floats, **results}
    options["scale"] = literal(known("route", "scale", options["scale"]))

    def backward(operands: Arrays, chosen: Arrays, grads: Arrays) -> Arrays:
        saved = {name: chosen[name] for name in ("ids", "chosen_logits")}
        if options["score"] == "softmax" and not options["normalize"]:
            saved["logits"] = operands["logits"]
        weighing = {name: options[name] for name in ("score", "normalize", "scale")}
        return run(
            "route_backward",
            saved | {f"grad_{weights}": grads[weights]},
            gradient_specs(operands, "logits"),
            weighing | {"distinct_ids": "given_ids" not in operands},
        )

    return differentiable(operands, lambda given: run("route", given, wanted, options | {"k": k}), backward)
