"""The router of Megatron-Core's `MoELayer`. It extends private methods of the base class."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.moe import moe_utils
from megatron.core.transformer.moe import router as megatron_router
from torch import Tensor

from turnout.te.pytorch.router import fused_compute_score_for_moe_aux_loss, fused_topk_with_score_function

_FUSIONS = ("moe_router_fusion", "moe_router_aux_loss_fusion")


class Router(megatron_router.TopKRouter):  # type: ignore[misc]
    """Megatron's `TopKRouter`, with turnout's kernels for the choice and the balancing losses' scores.

    The parameters, the gate's product, token dropping and the losses' bookkeeping are Megatron's. So is all
    of the routing with Sinkhorn or quantile balancing, hashing, replay, diagnostics or float64 logits.
    """

    def __init__(self, config: Any, *args: Any, **kwargs: Any) -> None:
        if any(getattr(config, field, False) for field in _FUSIONS):
            config = copy.copy(config)  # With these set, the base class would look for TransformerEngine.
            vars(config).update(dict.fromkeys(_FUSIONS, False))
        super().__init__(config, *args, **kwargs)

    def gating(self, input: Tensor) -> Any:
        """The logits. Without TransformerEngine, release 0.16 fails on a name that it has not defined."""
        if hasattr(moe_utils, "te_general_gemm"):
            return super().gating(input)
        dtype = {"fp32": torch.float32, "fp64": torch.float64}.get(self.config.moe_router_dtype, input.dtype)
        bias = None if self.bias is None else self.bias.to(input.device, dtype)
        return F.linear(input.to(dtype), self.weight.to(input.device, dtype), bias)

    def _is_top_k(self, logits: Tensor) -> bool:
        is_observing = getattr(megatron_router, "is_observing_tensor", lambda name: False)
        return not (
            self.routing_type in ("sinkhorn", "quantile_balancing")
            or getattr(self, "is_hash_layer", False)
            or self.router_replay is not None
            or is_observing("router_diagnostics")
            or getattr(self.config, "moe_virtual_expert_load_balance", False)
            or logits.dtype == torch.float64
        )

    def routing(self, logits: Tensor, padding_mask: Tensor | None = None, **batch: Any) -> Any:
        """From logits [S, B, E], the weights and the bool map, both [S * B, E]."""
        if not self._is_top_k(logits):
            return super().routing(logits, padding_mask=padding_mask, **batch)
        config, (length, sequences, experts) = self.config, logits.shape
        padding = None if padding_mask is None else padding_mask.reshape(-1)
        logits = self.apply_z_loss(logits.view(-1, experts), padding_mask=padding)
        probs, routing_map = fused_topk_with_score_function(
            logits,
            self.topk,
            config.moe_router_pre_softmax,
            config.moe_router_num_groups,
            config.moe_router_group_topk,
            config.moe_router_topk_scaling_factor or None,
            self.score_function,
            self.expert_bias,
        )
        if config.moe_expert_capacity_factor is not None:
            probs, routing_map = moe_utils.apply_router_token_dropping(
                probs,
                routing_map,
                router_topk=self.topk,
                capacity_factor=config.moe_expert_capacity_factor,
                drop_policy=config.moe_token_drop_policy,
                pad_to_capacity=config.moe_pad_expert_input_to_capacity,
            )
        if self.training and torch.is_grad_enabled() and self.is_aux_loss_enabled():
            best, scores = fused_compute_score_for_moe_aux_loss(logits, self.topk, self.score_function)
            if padding is not None:
                best, scores = best & ~padding[:, None], scores * ~padding[:, None]
            masked = {"with_padding_mask": padding is not None}
            packed = {name: value for name, value in batch.items() if name == "packed_seq_params"}
            probs = self._apply_aux_loss(probs, scores, best, **masked, **packed)
            probs = self._apply_seq_aux_loss(probs, scores, best, length, sequences, **masked, **packed)
            probs = self._apply_global_aux_loss(probs, scores, best, **masked)
        if self.enable_expert_bias:
            self._apply_expert_bias(routing_map if padding is None else routing_map & ~padding[:, None])
        return probs, routing_map
