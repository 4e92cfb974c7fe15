"""Runs cases through JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import turnout.jax
from turnout.check.framework import Arrays, Case, Floats, Framework, Integers, UnavailableError


class Jax(Framework):
    def __init__(self, device: str) -> None:
        jax.config.update("jax_platforms", "cpu" if device == "cpu" else None)
        jax.config.update("jax_disable_most_optimizations", True)  # The time goes into compiling.
        try:
            jax.devices(device)
        except RuntimeError as error:
            raise UnavailableError(f"JAX {jax.__version__} sees no GPU ({error})") from None
        self.ops = turnout.jax
        self.transposed_options = {"transpose_w": True}

    def transposed(self, weight: Any) -> Any:
        return weight

    def floats(self, numbers: bytes, number_type: str, factor: float, spec: Floats) -> Any:
        return (
            (np.frombuffer(numbers, number_type) * factor).reshape(spec.shape).astype(jnp.dtype(spec.dtype))
        )

    def integers(self, spec: Integers) -> Any:
        return np.array(spec.values, np.int32)

    def run(self, case: Case, inputs: Arrays, device: str) -> Arrays:
        def both_passes(inputs: Arrays) -> Arrays:
            grad_out = inputs.pop("grad_out", None)

            def forward(leaves: Arrays) -> tuple[Any, Arrays]:
                results = case.function(self, **inputs | leaves)
                return results["out"], results

            if not case.trained:
                return case.function(self, **inputs)
            _, backward, results = jax.vjp(
                forward, {name: inputs[name] for name in case.trained}, has_aux=True
            )
            return {**results, **{f"grad_{name}": grad for name, grad in backward(grad_out)[0].items()}}

        jax.clear_caches()  # A trace holds the switches that were set when it was made.
        results = jax.jit(both_passes)(jax.device_put(inputs, jax.devices(device)[0]))
        return {
            name: np.asarray(result).astype(
                np.float64 if jnp.issubdtype(result.dtype, jnp.floating) else np.int64
            )
            for name, result in results.items()
        }
