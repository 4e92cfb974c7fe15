"""Stand-ins for parts of `transformer_engine.pytorch`."""

from turnout.te.pytorch.batched import BatchedGEMM
from turnout.te.pytorch.distributed import checkpoint
from turnout.te.pytorch.grouped_linear import GroupedLinear
from turnout.te.pytorch.quantization import autocast, fp8_autocast, fp8_model_init, quantized_model_init
from turnout.te.pytorch.quantizers import DType, MXFP8Quantizer, NVFP4Quantizer, Quantizer, split_quantize
from turnout.te.pytorch.router import (
    fused_compute_score_for_moe_aux_loss,
    fused_moe_aux_loss,
    fused_topk_with_score_function,
)

__all__ = [
    "BatchedGEMM",
    "DType",
    "GroupedLinear",
    "MXFP8Quantizer",
    "NVFP4Quantizer",
    "Quantizer",
    "autocast",
    "checkpoint",
    "fp8_autocast",
    "fp8_model_init",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
    "quantized_model_init",
    "split_quantize",
]
