"""Stand-ins for parts of `transformer_engine.pytorch`."""

from turnout.te.pytorch.quantization import autocast, fp8_autocast, fp8_model_init, quantized_model_init
from turnout.te.pytorch.router import (
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)

__all__ = [
    "autocast",
    "fp8_autocast",
    "fp8_model_init",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
    "quantized_model_init",
]
