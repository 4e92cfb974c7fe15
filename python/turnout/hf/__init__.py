"""Importing this module registers `experts_implementation="turnout"` with transformers.

    import turnout.hf
    model = AutoModelForCausalLM.from_pretrained(name, experts_implementation="turnout")

The model and its checkpoints stay as they are, and its weights are read in place. "turnout_mxfp8" runs the
experts by that recipe, and there is such a name for each. "turnout_packed" keeps GPT-OSS's MXFP4 experts
packed, and so frozen.
"""

import functools
import inspect
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ExpertsInterface, use_experts_implementation

from turnout._quant.formats import RECIPES
from turnout.hf import _mxfp4, _private
from turnout.hf._gates import fused_options
from turnout.torch import combine, dispatch, experts, grouped_gemm, plan
from turnout.torch._training import is_autocasting

__all__: list[str] = []

_KNOWN_FLAGS = {"has_gate", "has_bias", "has_post_expert_norm", "is_concatenated", "is_transposed"}
# A flag from a later transformers changes what a module computes, so one that sets it is refused.
_UNKNOWN_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in {"experts_class", "experts_interface", *_KNOWN_FLAGS}
}


def _projection(module: Any, name: str) -> tuple[Tensor, Tensor | None]:
    """A weight as a view [experts, in, out], and its bias."""
    w = getattr(module, name)
    return w if module.is_transposed else w.mT, getattr(module, f"{name}_bias") if module.has_bias else None


def _projections(module: Any) -> tuple[tuple[Tensor, Tensor | None], ...]:
    return _projection(module, "gate_up_proj" if module.has_gate else "up_proj"), _projection(
        module, "down_proj"
    )


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _unfused(module: Any, x: Tensor, ids: Tensor, weights: Tensor, recipe: str | None) -> Tensor:
    """Our products and row moves, around the module's own gate and norm."""
    (w_up, b_up), (w_down, b_down) = _projections(module)
    slots = plan(ids, w_up.shape[0])
    rows = grouped_gemm(dispatch(x, slots), w_up, slots.group_sizes, bias=b_up, recipe=recipe)
    rows = getattr(module, _private.GATE)(rows) if module.has_gate else module.act_fn(rows)
    rows = grouped_gemm(rows, w_down, slots.group_sizes, bias=b_down, recipe=recipe)
    if _has_norm(module):
        expert_of_row = ids.flatten()[slots.order].clamp(0, w_up.shape[0] - 1)
        rows = getattr(module, _private.POST_NORM)(rows, expert_of_row)
    return combine(rows, slots, weights)


def _experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    recipe: str | None = None,
) -> Tensor:
    """[T, d] from tokens [T, d] and their choices [T, k]. An id past the local experts is a dropped slot."""
    for flag, default in _UNKNOWN_FLAGS.items():
        if getattr(module, flag, default) != default:
            raise NotImplementedError(f"turnout.hf: {type(module).__name__} sets {flag}, which turnout lacks")
    (w_up, b_up), (w_down, b_down) = _projections(module)
    x = hidden_states if is_autocasting(hidden_states) else hidden_states.to(w_up.dtype)

    options = None if _has_norm(module) else fused_options(module)
    if options is None:
        y = _unfused(module, x, top_k_index, top_k_weights, recipe)
    else:
        y = experts(
            x, top_k_index, top_k_weights, w_up, w_down, b_up=b_up, b_down=b_down, recipe=recipe, **options
        )
    return y.to(hidden_states.dtype)


ExpertsInterface.register("turnout", _experts_forward)
ExpertsInterface.register(_mxfp4.IMPLEMENTATION, _experts_forward)  # For experts that are not packed.
for _recipe in RECIPES:
    ExpertsInterface.register(f"turnout_{_recipe}", functools.partial(_experts_forward, recipe=_recipe))
_mxfp4.register()
