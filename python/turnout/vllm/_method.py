"""The quantization method of a layer that turnout serves.

vLLM's own method makes the parameters, and vLLM's loaders fill them. Each call looks them up anew, so
nothing goes stale when a trainer writes to them or vLLM swaps them.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from turnout.torch import experts
from turnout.vllm import _private
from turnout.vllm._all_to_all import make_kernel
from turnout.vllm._routing import replace_top_k
from turnout.vllm._storage import PROJECTIONS, Storage

# Above this mean of rows an expert, quantizing the rows for Hopper's FP8 tensor cores is faster than
# dequantizing block-FP8 weights. On an H100, a Qwen3-30B layer takes 236 against 233 µs here, and 248 against
# 310 µs at twice as many rows.
_MOST_UNQUANTIZED_ROWS = 16


def _has_fp8_products() -> bool:
    return bool(_private.platform.is_cuda() and _private.platform.is_device_capability(90))


class Method(_private.MethodBase):  # type: ignore[misc, name-defined]
    is_monolithic = False  # vLLM's router chooses the experts.
    supports_eplb = True
    moe_kernel: Any

    def __init__(self, stock: Any, storage: Storage, options: dict[str, Any]) -> None:
        super().__init__(stock.moe)
        self.stock, self.storage = stock, storage
        self.runners = _private.current_config().compilation_config.static_forward_context  # By layer's name.
        invariant = bool(_private.envs.VLLM_BATCH_INVARIANT)
        self.options: dict[str, Any] = options | {"batch_invariant": invariant}
        self.quantizes_rows = storage.block == (128, 128) and not invariant and _has_fp8_products()

    def __getattr__(self, name: str) -> Any:
        """Loaders read attributes that only some of vLLM's methods have."""
        if name == "stock":
            raise AttributeError(name)
        return getattr(self.stock, name)

    def uses_weight_scale_2_pattern(self) -> bool:
        return bool(self.stock.uses_weight_scale_2_pattern())

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        """Only as far as an all-to-all or the format needs, which is less than vLLM's kernels do."""
        hidden, width = super().maybe_roundup_sizes(*args, **kwargs)
        block = self.storage.block_length
        return hidden + -hidden % block, width + -width % block

    def create_weights(self, layer: Any, **sizes: Any) -> None:
        self.stock.create_weights(layer=layer, **sizes)
        if self.moe.hidden_dim != self.moe.hidden_dim_unpadded:  # No loader writes the padding.
            for name, parameter in layer.named_parameters(recurse=False):
                if name.startswith(PROJECTIONS):
                    parameter.data.zero_()
        self.storage.before_loading(layer)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        """Rows cross an all-to-all unquantized."""
        return _private.UNQUANTIZED

    def process_weights_after_loading(self, layer: Any) -> None:
        self.storage.after_loading(layer)
        if self.moe_kernel is None:
            self.moe_quant_config = self.get_fused_moe_quant_config(layer)
            self.moe_kernel = make_kernel(layer, functools.partial(self.run, layer))
            self.exchanges_rows = not isinstance(self.moe_kernel.prepare_finalize, _private.NoExchange)
            replace_top_k(getattr(self.runners.get(layer.layer_name), "router", None))

    def run(self, layer: Any, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        if self.quantizes_rows and ids.numel() > _MOST_UNQUANTIZED_ROWS * layer.global_num_experts:
            options["recipe"] = "fp8_block"
        return experts(
            x,
            ids,
            weights,
            self.storage.weight(layer, "w13"),
            self.storage.weight(layer, "w2"),  # type: ignore[arg-type]
            b_up=getattr(layer, "w13_bias", None),
            b_down=getattr(layer, "w2_bias", None),
            **self.options,
            **options,
        )

    @torch.no_grad()
    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: Any,
        shared_experts_input: Tensor | None,
    ) -> Tensor:
        """vLLM runs the shared experts itself, unless an all-to-all can hide them."""
        expert_map, weight_inputs = layer.expert_map, layer.apply_router_weight_on_input
        if not self.exchanges_rows:  # The kernel would copy the result.
            return self.run(
                layer, x, topk_ids, topk_weights, expert_map=expert_map, weight_inputs=weight_inputs
            )
        y: Tensor = self.moe_kernel.apply(
            hidden_states=x,
            w1=getattr(layer, f"w13_{self.storage.data}"),
            w2=getattr(layer, f"w2_{self.storage.data}"),
            topk_weights=topk_weights,
            topk_ids=topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=expert_map,
            apply_router_weight_on_input=weight_inputs,
            shared_experts=shared_experts,
            shared_experts_input=shared_experts_input,
        )
        return y


@functools.cache
def _named(name: str) -> type[Method]:
    return type(name, (Method,), {"__module__": __name__})


def make_method(stock: Any, storage: Storage, options: dict[str, Any]) -> Method:
    """Its class has the name of vLLM's own, on which the loaders branch."""
    return _named(type(stock).__name__)(stock, storage, options)
