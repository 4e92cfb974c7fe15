"""The grouped product with quantized operands or a recipe, and its gradients."""

from dataclasses import dataclass
from typing import Any

from jax import Array

from turnout.jax._library import Arrays, differentiable, like, run
from turnout.jax._operands import check_seeded
from turnout.jax._primitive import Spec
from turnout.jax._products import Groups, plain_rows


def _starting_with(fields: dict[str, Any], *prefixes: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name.startswith(prefixes)}


@dataclass(frozen=True)
class QuantizedProduct:
    """The calls of the C API, on operands that have its fields' names."""

    options: dict[str, Any]
    transpose_w: bool
    out: Spec

    def forward(self, operands: Arrays) -> Arrays:
        return run("grouped_gemm", operands, {"out": self.out}, self.options, ["w"] * self.transpose_w)

    def _dgrad(self, operands: Arrays, grad: Array) -> Array:
        others = {name: array for name, array in operands.items() if name != "bias"} | {"x": grad}
        options = self.options | {"input_gradient": True, "quantized_w_transposed": None}
        transposed = [] if self.transpose_w else ["w"]
        return run("grouped_gemm", others, {"out": like(operands["x"])}, options, transposed)["out"]

    def _groups(self, operands: Arrays) -> Groups:
        return Groups(
            _starting_with(operands, "group_"), _starting_with(self.options, "group_"), self.transpose_w
        )

    def backward(self, operands: Arrays, results: Arrays, grads: Arrays) -> Arrays:
        recipe, grad, groups = self.options.get("recipe"), grads["out"], self._groups(operands)
        check_seeded("grouped_gemm", recipe, operands)
        found = {}
        if "x" in operands:
            found["grad_x"] = self._dgrad(operands, grad.astype(operands["x"].dtype))
        if "w" in operands:
            w, seed = operands["w"], _starting_with(operands, "seed_")
            by_recipe = Groups(
                groups.operands | seed,
                groups.options | _starting_with(self.options, "recipe"),
                self.transpose_w,
            )
            rows = plain_rows(operands, self.options, w.dtype)
            found["grad_w"] = by_recipe.wgrad(rows, grad.astype(w.dtype), w)
        if "bias" in operands:
            found["grad_bias"] = groups.bias_grad(grad, operands["bias"])
        return found

    def __call__(self, operands: Arrays) -> Array:
        if "recipe" in self.options or "w" not in operands:
            return differentiable(operands, self.forward, self.backward)["out"]
        # Only x is quantized, so the derivatives, of any order, are those of a plain product.
        return self.forward(operands)["out"]
