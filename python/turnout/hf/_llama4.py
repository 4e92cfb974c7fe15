"""Llama 4, which does not use the experts interface: its own block sends every token to every expert."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from turnout.hf import _private
from turnout.hf._weights import asks_for_turnout, traits_of


def _block_forward(original: Callable[..., Any], block: Any, hidden_states: Tensor) -> Any:
    config = block.shared_expert.config
    stock_experts = block.experts.get_base_layer() if hasattr(block.experts, "base_layer") else block.experts
    # Another library's quantizer may have made linear layers of the experts.
    if not asks_for_turnout(config) or traits_of(stock_experts) is None:
        return original(block, hidden_states)
    x = hidden_states.reshape(-1, block.hidden_dim)
    scores, logits = block.router(x)
    ids = logits.topk(block.top_k).indices
    # Through the module, so that its hooks and any adapter around it take part.
    routed = block.experts(x, ids, scores.gather(1, ids), getattr(config, _private.IMPLEMENTATION))
    return block.shared_expert(x) + routed, logits


def _experts_forward(
    original: Callable[..., Any], module: Any, hidden_states: Tensor, *routing: Any, **adapters: Any
) -> Any:
    if not routing:
        return original(module, hidden_states, **adapters)
    ids, weights, implementation = routing
    return ALL_EXPERTS_FUNCTIONS[implementation](module, hidden_states, ids, weights, **adapters)


def _switch(original: Callable[..., Any], model: Any, experts_implementation: Any) -> None:
    """transformers checks the name, and then leaves Llama 4 as it was."""
    original(model, experts_implementation)
    text, name = model.config.get_text_config(), experts_implementation
    if isinstance(name, dict):
        name = name.get("text_config", name.get("", getattr(text, _private.IMPLEMENTATION)))
    if asks_for_turnout(text) or str(name).startswith("turnout"):
        setattr(text, _private.IMPLEMENTATION, model.get_correct_experts_implementation(name))


def register() -> None:
    _private.wrap("llama4_block", _block_forward)
    _private.wrap("llama4_experts", _experts_forward)
    _private.wrap("llama4_switch", _switch)
