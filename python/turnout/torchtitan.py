"""torchtitan's routed experts on turnout: run a job with `--override turnout.torchtitan.routed_experts`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import spmd_types as spmd
import torch
import torch_remat as remat
from torch import Tensor
from torchtitan.config import derive, override
from torchtitan.distributed.batch_invariant import is_in_batch_invariant_mode
from torchtitan.distributed.spmd_types import maybe_set_sparse_mesh, spmd_sparse_mesh
from torchtitan.models.common.activation import ClampedSwiGLU, SwiGLU
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import AllToAllTokenDispatcher, LocalTokenDispatcher
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from turnout._rules.options import check_recipe
from turnout.torch import experts, grouped_gemm, sorted_experts
from turnout.torch._framework_product import is_large, lacks_cublaslt

__all__ = ["TurnoutExperts", "routed_experts"]


def _fused_activation(activation: object) -> dict[str, Any] | None:
    """The keywords of `experts`. A subclass may compute anything, so it is not recognized."""
    function: Any = activation
    if type(activation) is SwiGLU:
        return {"activation": "swiglu"}
    if type(activation) is ClampedSwiGLU:
        return {"activation": "swiglu_oai", "alpha": function.alpha, "limit": function.limit}
    return None


def _as_operands(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """[E, in, out] and [E, out], in the bfloat16 that torchtitan's experts always compute in."""
    return weight.flatten(1, -2).bfloat16().mT, None if bias is None else bias.flatten(1).bfloat16()


class TurnoutExperts(RoutedExperts):  # type: ignore[misc]
    """torchtitan's `RoutedExperts`, with the same parameters, state and dispatcher."""

    @dataclass(kw_only=True, slots=True)
    class Config(RoutedExperts.Config):  # type: ignore[misc]
        recipe: str | None = None
        """As in `turnout.torch.experts`."""

        def __post_init__(self) -> None:
            RoutedExperts.Config.__post_init__(self)
            check_recipe("turnout.torchtitan", self.recipe)
            for name in ("w13", "w2"):
                kind = type(getattr(self, name))
                if kind not in (GroupedLinear.Config, GptOssGroupedLinear.Config):
                    raise TypeError(
                        f"turnout.torchtitan: {name} must be torchtitan's plain or biased GroupedLinear, got "
                        f"{kind.__qualname__}. To quantize the experts, give the override a recipe instead"
                    )

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.recipe = config.recipe
        self._activation = _fused_activation(self.activation_fn)

    def forward(
        self,
        x_TD: Tensor,  # torchtitan's sharding rules go by these names.
        topk_scores_TK: Tensor,
        topk_expert_ids_TK: Tensor,
        num_local_tokens_per_expert_E: Tensor,
        *,
        padding_mask_T: Tensor | None = None,
    ) -> Any:
        """Padding is computed like any token, as in torchtitan's own experts."""
        if self._is_slower_than_stock(topk_expert_ids_TK, num_local_tokens_per_expert_E.shape[0]):
            routing = topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
            return super().forward(x_TD, *routing, padding_mask_T=padding_mask_T)
        if self._only_sorts() and self._activation is not None and self.output_postprocess is None:
            return self._region(self._of_tokens, x_TD, topk_expert_ids_TK, topk_scores_TK)
        rows, sizes, metadata = self.token_dispatcher.dispatch(
            x_TD, topk_scores_TK, topk_expert_ids_TK, num_local_tokens_per_expert_E
        )
        with maybe_set_sparse_mesh():
            rows = self._region(self._of_sorted_rows, rows, sizes)
            if self.output_postprocess is not None:
                remat.recompute_needs_tensor(rows)
                rows = self.output_postprocess(rows)
        return self.token_dispatcher.combine(rows, metadata, x_TD)

    def _is_slower_than_stock(self, ids: Tensor, num_experts: int) -> bool:
        if self.recipe is not None or is_in_batch_invariant_mode():
            return False
        return bool(lacks_cublaslt(ids.device)) and is_large(ids.numel(), num_experts)

    def _only_sorts(self) -> bool:
        """Whether the dispatcher has nothing to exchange, so that `experts` can gather and combine itself."""
        kind = type(self.token_dispatcher)
        return kind is LocalTokenDispatcher or (
            kind is AllToAllTokenDispatcher and spmd_sparse_mesh() is None
        )

    def _region(self, function: Callable[..., Tensor], x: Tensor, *routing: Tensor) -> Any:
        """Both products as one region of activation checkpointing, which is recomputed if either would be."""

        def run(
            x: Tensor, w13: Tensor, b13: Tensor | None, w2: Tensor, b2: Tensor | None, *routing: Tensor
        ) -> Tensor:
            with spmd.no_typecheck():
                result = function(x.bfloat16(), *routing, *_as_operands(w13, b13), *_as_operands(w2, b2))
                result = result.to(x.dtype)
            if spmd.is_type_checking():
                spmd.assert_type_like(result, x)
            return result

        linears = (self.w13, self.w2)
        recompute = any(linear.remat_should_recompute("grouped_mm") for linear in linears)
        parameters = [getattr(linear, name, None) for linear in linears for name in ("weight", "bias")]
        return remat.region(run, self.remat_region_name("turnout"), recompute=recompute)(
            x, *parameters, *routing
        )

    def _options(self, b_up: Tensor | None, b_down: Tensor | None) -> dict[str, Any]:
        options = {"b_up": b_up, "b_down": b_down, "batch_invariant": is_in_batch_invariant_mode()}
        return {"recipe": self.recipe, **options, **(self._activation or {})}

    def _of_tokens(
        self,
        x: Tensor,
        ids: Tensor,
        scores: Tensor,
        up: Tensor,
        b_up: Tensor | None,
        down: Tensor,
        b_down: Tensor | None,
    ) -> Tensor:
        return experts(x, ids, scores, up, down, **self._options(b_up, b_down))

    def _of_sorted_rows(
        self,
        rows: Tensor,
        sizes: Tensor,
        up: Tensor,
        b_up: Tensor | None,
        down: Tensor,
        b_down: Tensor | None,
    ) -> Tensor:
        if self._activation is not None:
            return sorted_experts(rows, sizes, up, down, **self._options(b_up, b_down))
        if is_in_batch_invariant_mode():
            raise ValueError(
                "turnout.torchtitan: batch-invariant mode needs SwiGLU or ClampedSwiGLU, "
                f"got {type(self.activation_fn).__name__}"
            )
        gate_and_up = grouped_gemm(rows, up, sizes, bias=b_up, recipe=self.recipe).unflatten(1, (2, -1))
        hidden = self.activation_fn(gate_and_up, offsets=sizes.cumsum(0, dtype=torch.int32))
        return grouped_gemm(hidden, down, sizes, bias=b_down, recipe=self.recipe)


@override(target=RoutedExperts.Config, description="Run the routed experts on turnout.")
def routed_experts(config: RoutedExperts.Config, *, recipe: str | None = None) -> Any:
    """The override. `recipe` quantizes the experts' products in all three passes."""
    if type(config) not in (RoutedExperts.Config, TurnoutExperts.Config):
        raise TypeError(
            f"turnout.torchtitan: the experts must be plain RoutedExperts, got {type(config).__qualname__}"
        )
    return derive(config, TurnoutExperts.Config, recipe=recipe)
