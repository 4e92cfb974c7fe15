"""turnout between the two halves of vLLM's all-to-all, as the experts of one of its modular kernels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turnout.vllm import _private

Run = Callable[..., Tensor]  # `experts`, with a layer's weights and activation.


class _Experts(_private.ExpertsBase):  # type: ignore[misc, name-defined]
    def __init__(self, run: Run, moe: Any, **capacity: int) -> None:
        super().__init__(moe, _private.UNQUANTIZED, **capacity)
        self.run = run

    @staticmethod
    def _is_chosen_already(*_: Any) -> bool:
        return True

    # vLLM asks these only while it chooses among its own kernels.
    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = _is_chosen_already
    _supports_activation = _supports_parallel_config = _is_chosen_already


class TokenExperts(_Experts):
    """Takes tokens with their global ids, and sums each one's local slots."""

    @staticmethod
    def activation_format() -> Any:
        return _private.RowFormat.Standard

    def finalize_weight_and_reduce_impl(self) -> Any:
        return _private.AlreadySummed()

    def workspace_shapes(self, tokens: int, width: int, hidden: int, *_: Any) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        *,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        expert_map: Tensor | None,
        apply_router_weight_on_input: bool,
        **_: Any,
    ) -> None:
        # Rows that are to be weighted were weighted before they were sent.
        weights = torch.ones_like(topk_weights) if apply_router_weight_on_input else topk_weights
        self.run(hidden_states, topk_ids, weights, expert_map=expert_map, out=output)


class BatchedExperts(_Experts):
    """Takes [experts, capacity, d], in which each expert's first rows count. The all-to-all sums them."""

    @staticmethod
    def activation_format() -> Any:
        return _private.RowFormat.BatchedExperts

    def finalize_weight_and_reduce_impl(self) -> Any:
        return _private.ExchangeSums()

    def workspace_shapes(
        self, capacity: int, width: int, hidden: int, *_: Any
    ) -> tuple[tuple[int, ...], ...]:
        return (0,), (0,), (self.moe_config.num_local_experts, capacity, hidden)

    def apply(self, *, output: Tensor, hidden_states: Tensor, expert_tokens_meta: Any, **_: Any) -> None:
        counts = expert_tokens_meta.expert_num_tokens[:, None]
        expert, row = (torch.arange(size, device=counts.device) for size in hidden_states.shape[:2])
        ids = torch.where(row < counts, expert[:, None], -1)[..., None]
        self.run(hidden_states, ids, torch.ones_like(ids, dtype=torch.float32), out=output)


def make_kernel(layer: Any, run: Run) -> Any:
    moe, tables = layer.moe_config, _private.routing_tables(layer)
    exchange = _private.make_exchange(moe, _private.UNQUANTIZED, tables, allow_new_interface=True)
    if exchange.activation_format != _private.RowFormat.BatchedExperts:
        return _private.Kernel(exchange, TokenExperts(run, moe))
    tokens, senders = exchange.max_num_tokens_per_rank(), exchange.num_dispatchers()
    return _private.Kernel(exchange, BatchedExperts(run, moe, max_num_tokens=tokens, num_dispatchers=senders))
