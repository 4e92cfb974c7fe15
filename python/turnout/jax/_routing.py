"""What the routers with sparse and dense outputs share: checks of shapes, and the weights' gradient."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jax import Array

from turnout._rules.options import literal
from turnout.jax._library import Arrays, as_array, differentiable, gradient_specs, known, spec
from turnout.jax._primitive import Spec
from turnout.jax._tokens import TokenCall, Tokens


def flat(array: Array) -> Array:
    """[..., n] as [T, n]."""
    return array.reshape(math.prod(array.shape[:-1]), array.shape[-1])


def as_logits(operation: str, logits: Array) -> Array:
    logits = as_array(operation, "logits", logits)
    if logits.ndim == 0:
        raise ValueError(f"{operation}: logits must have shape [..., E], got a scalar")
    return logits


def by_token(operation: str, name: str, array: Array | None, logits: Array, *rest: int) -> Array | None:
    """An optional array of shape [..., *rest], where the logits are [..., E]."""
    if array is None:
        return None
    array, tokens = as_array(operation, name, array), logits.shape[:-1]
    if array.shape != (*tokens, *rest):
        raise ValueError(f"{operation}: {name} must have shape {[*tokens, *rest]}, got {list(array.shape)}")
    return array


class _Router(Tokens):
    def joined(self, call: TokenCall, operands: Arrays) -> Arrays | None:
        """The library would count all elements together, so each one's ids are counted here."""
        found = replace(call, results=tuple(r for r in call.results if r[0] != "counts")).bind(operands)
        if counts := dict(call.results).get("counts"):
            chosen = found["ids"][..., None] == jnp.arange(counts.shape[1], dtype=jnp.int32)
            found["counts"] = chosen.sum(tuple(range(1, self.axes + 1)), dtype=jnp.int32)
        return found


def choose(operands: Arrays, k: int, results: Mapping[str, Spec], **options: Any) -> Arrays:
    """The C API's route. It gives the ids, and "weights" unless `results` asks for "dense_weights"."""
    *tokens, experts = operands["logits"].shape
    router = _Router(len(tokens))
    # A k that the library is about to refuse must still make a shape.
    slots = (*tokens, k if isinstance(k, int | jnp.integer) and 0 <= k <= experts else 0)
    weights = "dense_weights" if "dense_weights" in results else "weights"
    floats = spec(slots, jnp.float32)
    wanted = {weights: floats, "ids": spec(slots, jnp.int32), "chosen_logits": floats, **results}
    options["scale"] = literal(known("route", "scale", options["scale"]))

    def backward(operands: Arrays, chosen: Arrays, grads: Arrays) -> Arrays:
        saved = {name: chosen[name] for name in ("ids", "chosen_logits")}
        if options["score"] == "softmax" and not options["normalize"]:
            saved["logits"] = operands["logits"]
        weighing = {name: options[name] for name in ("score", "normalize", "scale")}
        return router.run(
            "route_backward",
            saved | {f"grad_{weights}": grads[weights]},
            gradient_specs(operands, "logits"),
            weighing | {"distinct_ids": "given_ids" not in operands},
        )

    def forward(operands: Arrays) -> Arrays:
        return router.run("route", operands, wanted, options | {"k": k})

    return differentiable(operands, forward, backward, aligned=router.align)
