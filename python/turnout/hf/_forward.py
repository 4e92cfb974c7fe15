"""The forward pass of a transformers experts module, on turnout."""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.moe import use_experts_implementation

from turnout._checkpoints.experts import EXPERT_COUNTS
from turnout.hf import _private
from turnout.hf._gates import fused_options, plain_gate_options
from turnout.hf._invariance import as_served
from turnout.hf._weights import Traits, traits_of, weight_of
from turnout.torch import combine, dispatch, experts, grouped_gemm, plan
from turnout.torch._framework_product import framework_grouped_gemm, prefers_framework
from turnout.torch._training import autocast, is_autocasting

Lora = tuple[Tensor, Tensor, float]
_LARGEST_FUSED_RANK = 256
_KNOWN_FLAGS = {"has_gate", "has_bias", "has_post_expert_norm", "is_concatenated", "is_transposed"}
# A flag from a later transformers changes what a module computes, so one that sets it is refused.
UNKNOWN_FLAGS = {
    name: parameter.default
    for name, parameter in inspect.signature(use_experts_implementation).parameters.items()
    if name not in {"experts_class", "experts_interface", *_KNOWN_FLAGS}
}


def _has_norm(module: Any) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def sharding_options(module: Any, local_experts: int, ids: Tensor) -> dict[str, Any]:
    """`total_experts`, if the module is a shard that sees the slots of every rank's experts."""
    # After an all-to-all each row has one slot, and all of them are local.
    if not torch.distributed.is_initialized() or ids.shape[-1] == 1:
        return {}
    for name in EXPERT_COUNTS:
        if isinstance(total := getattr(getattr(module, "config", None), name, None), int):
            return {"total_experts": total} if total > local_experts else {}
    return {}


def _gate(module: Any, traits: Traits, rows: Tensor) -> Any:
    if hasattr(module, _private.GATE) and traits.has_gate:
        return getattr(module, _private.GATE)(rows)
    return (
        module.act_fn(rows.chunk(2, -1)[0]) * rows.chunk(2, -1)[1] if traits.has_gate else module.act_fn(rows)
    )


def _adapted(result: Tensor, rows: Tensor, lora: Lora | None, sizes: Tensor) -> Tensor:
    if lora is None:
        return result
    for factor in lora[:2]:
        rows = grouped_gemm(rows, factor.to(rows.dtype), sizes)
    return result.add(rows, alpha=lora[2])


def _unfused(
    module: Any,
    traits: Traits,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    layer: dict[str, Any],
    on_framework: bool,
) -> Tensor:
    """Our row moves, and our products or else PyTorch's, around the module's own gate and norm."""
    count = layer["w_down"].shape[0]
    slots = plan(ids, count)

    def project(rows: Tensor, w: Any, bias: Tensor | None) -> Tensor:
        if on_framework:
            return framework_grouped_gemm(rows, w, slots.group_sizes, bias=bias)
        return grouped_gemm(rows, w, slots.group_sizes, bias=bias, recipe=layer["recipe"])

    rows = dispatch(x, slots)
    if traits.weight_inputs:
        rows, weights = (rows * weights.flatten()[slots.order, None]).to(rows.dtype), torch.ones_like(weights)
    if isinstance(layer["w_up"], tuple):
        biases = (None, None) if layer["b_up"] is None else layer["b_up"].chunk(2, -1)
        up = torch.cat([project(rows, w, b) for w, b in zip(layer["w_up"], biases, strict=True)], -1)
    else:
        up = project(rows, layer["w_up"], layer["b_up"])
    rows = _gate(module, traits, _adapted(up, rows, layer.get("lora_up"), slots.group_sizes))
    del up
    rows = _adapted(
        project(rows, layer["w_down"], layer["b_down"]), rows, layer.get("lora_down"), slots.group_sizes
    )
    if _has_norm(module):
        rows = getattr(module, _private.POST_NORM)(rows, ids.flatten()[slots.order].clamp(0, count - 1))
    return combine(rows, slots, weights)


def experts_forward(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    *,
    recipe: str | None = None,
    **adapters: Lora,
) -> Tensor:
    """[T, d] from tokens [T, d] and their choices [T, k]. An id past the local experts is a dropped slot."""
    for flag, default in UNKNOWN_FLAGS.items():
        if getattr(module, flag, default) != default:
            raise NotImplementedError(f"turnout.hf: {type(module).__name__} sets {flag}, which turnout lacks")
    traits = traits_of(module)
    assert traits
    layer: dict[str, Any] = {"recipe": recipe, **adapters}
    for role, name in zip(("up", "down"), traits.names, strict=True):
        layer[f"w_{role}"] = weight_of(module, name, traits)
        layer[f"b_{role}"] = getattr(module, f"{name}_bias") if traits.has_bias else None
    if isinstance(layer["w_down"], Tensor):
        x = hidden_states if is_autocasting(hidden_states) else hidden_states.to(layer["w_down"].dtype)
    else:
        x = autocast(hidden_states)
        layer |= {name: layer[name].to(x.dtype) for name in ("b_up", "b_down") if traits.has_bias}

    served = {} if recipe else as_served(w_up=layer["w_up"], w_down=layer["w_down"])
    on_framework = not (recipe or served) and prefers_framework(
        x, top_k_index.numel(), layer["w_up"], layer["w_down"]
    )
    if on_framework or any(recipe or a.shape[-1] > _LARGEST_FUSED_RANK for a, _, _ in adapters.values()):
        options = None
    elif traits.weight_inputs:
        options = plain_gate_options(module.act_fn)
    else:
        options = None if _has_norm(module) else fused_options(module)
    if options is None:
        y = _unfused(module, traits, x, top_k_index, top_k_weights, layer, on_framework)
    else:
        options |= sharding_options(module, layer["w_down"].shape[0], top_k_index)
        layer |= served
        y = experts(x, top_k_index, top_k_weights, **layer, **options, weight_inputs=traits.weight_inputs)
    return y.to(hidden_states.dtype)
