"""Stand-ins for parts of `transformer_engine.jax`."""

from turnout.te.jax.dense import grouped_dense, grouped_gemm
from turnout.te.jax.quantize import QuantizerFactory, QuantizerSet, ScalingMode, noop_quantizer_set
from turnout.te.jax.router import fused_moe_aux_loss, fused_topk_with_score_function

__all__ = [
    "QuantizerFactory",
    "QuantizerSet",
    "ScalingMode",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
    "grouped_dense",
    "grouped_gemm",
    "noop_quantizer_set",
]
