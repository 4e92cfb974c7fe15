"""The parameters of `quantized_model_init`: tensors to autograd and optimizers, and codes in memory."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout._quant.formats import RecipeOption
from turnout._quant.layout import Layout
from turnout.te.common.recipe import Recipe
from turnout.te.pytorch._stacking import stacked
from turnout.torch import Quantized, _private
from turnout.torch._recipes import quantize_weight

_aten = torch.ops.aten


def weight_format(recipe: Recipe) -> str:
    """Recipes that differ only in their other operands share it, and can share a quantized weight."""
    option = RecipeOption(recipe._options) & (RecipeOption.LINE_WEIGHTS | RecipeOption.OTHER_SCALES)
    return f"{recipe.name} {option.name}" if option else recipe.name


class QuantizedWeight(Tensor):
    """[out, in] or [G, out, in], held as a recipe's two copies.

    An operation reads the decoded values, and one that writes in place quantizes its result again. There are
    no views, since a write to one would be lost.
    """

    recipe: str
    """As `weight_format` names it."""
    _layout: Layout
    _names: tuple[str, ...]
    _initial_values: Tensor | None = None

    def __new__(
        cls, recipe: str, layout: Layout, dtype: torch.dtype, buffers: dict[str, Tensor]
    ) -> "QuantizedWeight":
        """`layout` is that of all groups. One group's buffers lack their first axis."""
        data = buffers["row_data"]
        self: QuantizedWeight = _private.make_wrapper_subclass(
            cls, layout.shape[-data.ndim :], dtype=dtype, device=data.device
        )
        vars(self).update(buffers, recipe=recipe, _layout=layout, _names=tuple(buffers))
        return self

    @staticmethod
    def of(values: Tensor, recipe: str, *, per_group: bool) -> list["QuantizedWeight"]:
        """From [G, out, in]: one for each group, which share allocations, or one for all."""
        whole = quantize_weight(values, recipe)
        indices = range(len(values)) if per_group else [...]
        return [
            QuantizedWeight(recipe, whole._layout, values.dtype, {n: b[i] for n, b in whole._buffers.items()})
            for i in indices
        ]

    @staticmethod
    def join(weights: Sequence["QuantizedWeight"]) -> Quantized:
        """[G, out, in]. One weight by itself is never copied."""
        first = weights[0]
        layout = first._layout
        if first.ndim == 2:
            layout = dataclasses.replace(layout, shape=(len(weights), *first.shape))
        buffers = {
            name: stacked([getattr(weight, name) for weight in weights], len(buffer.shape))
            for name, buffer in layout.output_buffers(True, True).items()
        }
        return Quantized(layout, first.dtype, buffers)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """The values, as a plain tensor."""
        return QuantizedWeight.join([self]).dequantize(dtype).view(self.shape)

    def quantize_(self, values: Tensor) -> "QuantizedWeight":
        """Take new values, such as an optimizer's master copy, with no rounding to this tensor's type."""
        values = values.to(self.device).expand(self.shape)
        fresh = quantize_weight(values if self.ndim == 3 else values[None], self.recipe)
        for name, buffer in fresh._buffers.items():
            getattr(self, name).copy_(buffer if self.ndim == 3 else buffer[0])
        # Within `__torch_dispatch__`, PyTorch does not count the writes.
        torch.autograd.graph.increment_version([self, *(getattr(self, name) for name in self._names)])
        return self

    @property
    def data(self) -> Tensor:
        return super().data

    @data.setter
    def data(self, values: Tensor) -> None:
        """PyTorch would take the new tensor's shape and leave the codes as they are."""
        raise NotImplementedError("a quantized weight's data cannot be replaced; use data.copy_(values)")

    def get_high_precision_init_val(self) -> Tensor | None:
        return self._initial_values

    def clear_high_precision_init_val(self) -> None:
        self._initial_values = None

    def _with_buffers(self, change: Any) -> "QuantizedWeight":
        buffers = {name: change(getattr(self, name)) for name in self._names}
        return QuantizedWeight(self.recipe, self._layout, self.dtype, buffers)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = QuantizedWeight(
            self.recipe, self._layout, self.dtype, {n: getattr(self, n) for n in self._names}
        )
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin.requires_grad_(self.requires_grad)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.recipe!r}, shape={list(self.shape)}, dtype={self.dtype})"

    # With these two, `Module.to` replaces the whole tensor and not just its `.data`.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return list(self._names), (self.recipe, self._layout, self.dtype)

    @staticmethod
    def __tensor_unflatten__(buffers: dict[str, Tensor], context: Any, *sizes: Any) -> "QuantizedWeight":
        recipe, layout, dtype = context
        return QuantizedWeight(recipe, layout, dtype, buffers)

    __torch_function__ = _private.disabled_torch_function

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if operator in (_aten.detach.default, _aten.alias.default):
            return first._with_buffers(lambda buffer: buffer)
        if operator is _aten._to_copy.default and kwargs.get("dtype") in (None, first.dtype):
            return first._with_buffers(lambda buffer: buffer.to(kwargs.get("device"), copy=True))
        if operator is _aten.copy_.default and isinstance(first, cls) and not isinstance(args[1], cls):
            return first.quantize_(args[1])
        if operator.is_view:
            raise NotImplementedError(f"{operator}: a quantized weight has no views; call dequantize() first")
        return _on_decoded(operator, args, kwargs)


def _on_decoded(operator: Any, args: Any, kwargs: Any) -> Any:
    schema = operator._schema.arguments
    given = dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
    plain = _private.pytree.tree_map_only(QuantizedWeight, QuantizedWeight.dequantize, given)
    result = operator(*list(plain.values())[: len(args)], **{name: plain[name] for name in kwargs})
    for argument in schema:
        if argument.alias_info is not None and argument.alias_info.is_write and argument.name in given:
            targets, values = given[argument.name], plain[argument.name]
            pairs = (
                zip(targets, values, strict=True)
                if isinstance(targets, list | tuple)
                else [(targets, values)]
            )
            for target, new in pairs:
                if isinstance(target, QuantizedWeight):
                    target.quantize_(new)
                    result = target if result is new else result
    return result
