"""The passes of the expert MLP, as calls of the C API, and what the forward pass keeps for the backward."""

from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from turnout._rules.experts import hidden_widths
from turnout.jax._experts_memory import buffers
from turnout.jax._library import gradient_specs, run, spec
from turnout.jax._operands import check_seeded
from turnout.jax._partitioning import Block
from turnout.jax._primitive import BUFFER_RULES, Arrays, Call, Spec
from turnout.jax._tokens import TokenCall, Tokens

_KEPT = ("preactivation", "preactivation_block", "lora_up_hidden", "lora_down_hidden")
_FUSED_BIAS = "fused_grad_b_up"
_DOWN = ("grad_w_down", "grad_b_down", _FUSED_BIAS, "grad_lora_down_a", "grad_lora_down_b")
_WITH_DGRAD = ("grad_x", "grad_lora_up_a", "grad_lora_up_b")
_UP = ("grad_w_up", "grad_w_gate", "grad_b_up")

for _pass in ("experts", "experts_down_backward", "experts_up_backward", "sorted_experts_down_backward"):
    BUFFER_RULES[_pass] = buffers


def _mark(block: Block) -> int:
    """Pre-activations are sorted by expert within a block, so each token's are marked with its shape."""
    return hash(block.shape) % 2**31


@dataclass(frozen=True, kw_only=True)
class Passes(Tokens):
    """The rules of `experts`, and with no token axes those of `sorted_experts`."""

    preactivation_width: int
    preactivation_type: Any
    checkpoint_names: tuple[str, ...]

    def compute(self, call: Call, operands: Arrays, block: Block) -> Arrays:
        wanted = dict(call.results)
        if "grad_out" in operands:
            return self._backward(call, operands, block)
        marks = wanted.pop("preactivation_block", None)
        wanted |= {name: rows for name, rows in self._kept(operands).items() if name in wanted}
        found = run(call.operation, operands, wanted, dict(call.options), call.transposed)
        return found | (
            {"preactivation_block": jnp.full(marks.shape, _mark(block), marks.dtype)} if marks else {}
        )

    def _preactivation(self, layer: Arrays) -> Spec:
        rows = layer["ids"].size if "ids" in layer else len(layer["x"])
        return spec((rows, self.preactivation_width), self.preactivation_type)

    def _kept(self, layer: Arrays) -> dict[str, Spec]:
        """What the backward pass reads of the forward pass, with a row for each slot."""
        rows = self._preactivation(layer)
        hidden = {
            name: spec((rows.shape[0], rank), rows.dtype) for name, rank in hidden_widths(layer).items()
        }
        return {"preactivation": rows} | hidden

    def _backward(self, call: Call, operands: Arrays, block: Block) -> Arrays:
        """In the order of the lowest peak: each step's scratch is gone before the next has results."""
        wanted, options = dict(call.results), dict(call.options)
        layer = {name: array for name, array in operands.items() if name not in (*_KEPT, "grad_out")}
        operation, sorted_rows = call.operation.removesuffix("_backward"), self._preactivation(layer)

        def step(suffix: str, inputs: Arrays, names: list[str], **more: Spec) -> Arrays:
            results = more | {name: wanted[name] for name in names if name in wanted}
            return (
                run(operation + suffix, layer | inputs, results, options, call.transposed) if results else {}
            )

        def recompute() -> Arrays:
            found = step("", {}, [], out=spec(layer["x"].shape, layer["x"].dtype), **self._kept(layer))
            return {name: found[name] for name in saved}

        kept = saved = {name: operands[name].reshape(rows.shape) for name, rows in self._kept(layer).items()}
        if block.is_automatic:  # XLA removes the test wherever it sees both passes.
            kept = jax.lax.cond(operands["preactivation_block"][0] == _mark(block), lambda: saved, recompute)
        down, inputs = list(_DOWN), list(_WITH_DGRAD)
        (inputs if options.get("weight_inputs") else down).append("grad_weights")
        if sorted_rows.dtype == jnp.uint8 and "grad_b_up" in wanted:
            wanted[_FUSED_BIAS] = wanted.pop("grad_b_up")
        more = {"grad_preactivation": sorted_rows} if wanted.keys() - down else {}
        found = step("_down_backward", kept | {"grad_out": operands["grad_out"]}, down, **more)
        if _FUSED_BIAS in found:
            found["grad_b_up"] = found.pop(_FUSED_BIAS)
        if not more:
            return found
        between = {"grad_preactivation": found["grad_preactivation"]}
        # A recipe's two products share a call, in which one pass quantizes their gradient for both.
        if options.get("recipe") and sorted_rows.dtype != jnp.uint8:
            return found | step("_up_backward", between, [*inputs, *_UP])
        first: Arrays
        hidden = {name: rows for name, rows in kept.items() if name == "lora_up_hidden"}
        between, first = jax.lax.optimization_barrier(
            (between, step("_up_backward", between | hidden, inputs))
        )
        return found | first | step("_up_backward", between, list(_UP))

    def joined(self, call: TokenCall, operands: Arrays) -> Arrays | None:
        """Not under a gradient, which is each element's own, and not where scales would span elements."""
        recipe = dict(call.options).get("recipe")
        is_inference = tuple(dict(call.results)) == ("out",)
        is_local = recipe is None or recipe.startswith(("mxfp8", "fp8_block"))
        return call.bind(operands) if is_inference and is_local else None

    def derivative(self, call: TokenCall, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        if tuple(dict(call.results)) != ("out",):
            return super().derivative(call, primals, tangents)
        options, x = dict(call.options), primals["x"]
        k = primals["ids"].shape[-1] if "ids" in primals else 1
        kept = {"preactivation": spec((*x.shape[:-1], k * self.preactivation_width), self.preactivation_type)}
        kept |= {
            name: spec((*x.shape[:-1], k * rank), x.dtype) for name, rank in hidden_widths(primals).items()
        }
        if self.axes:
            kept["preactivation_block"] = spec(x.shape[:-1], jnp.int32)

        def train(layer: Arrays) -> Arrays:
            found = replace(call, results=(*call.results, *kept.items())).bind(layer)
            for name in self.checkpoint_names:
                found |= {field: checkpoint_name(found[field], name) for field in kept}
            return found

        def backward(layer: Arrays, results: Arrays, grads: Arrays) -> Arrays:
            check_seeded(call.operation, options.get("recipe"), layer)
            operands = layer | {name: results[name] for name in kept} | {"grad_out": grads["out"]}
            wanted = gradient_specs(layer, *tangents)
            return self.run(f"{call.operation}_backward", operands, wanted, options, call.transposed)

        return self.in_reverse_mode(call, primals, tangents, backward, train)
