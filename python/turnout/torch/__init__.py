"""turnout for PyTorch."""

from turnout.torch._weight_cache import cached_weights
from turnout.torch.batched import batched_gemm
from turnout.torch.batched_linear import BatchedLinear, MXFP8Weight
from turnout.torch.checkpoints import load_experts
from turnout.torch.dispatch import Plan, combine, dispatch, plan
from turnout.torch.experts import experts, sorted_experts
from turnout.torch.gemm import grouped_gemm, grouped_mm
from turnout.torch.linear import GroupedLinear
from turnout.torch.losses import balance_loss, update_bias, z_loss
from turnout.torch.moe import MoE, MoEOutput
from turnout.torch.parallel import expert_parallel
from turnout.torch.quant import dequantize, quantize, split_quantize
from turnout.torch.quant_files import load_quantized, save_quantized
from turnout.torch.quantized import GroupedQuantized, Quantized, QuantizedCopy
from turnout.torch.ragged import ragged_gather, ragged_gather_reduce
from turnout.torch.router import Routing, route
from turnout.torch.strided import strided_batched_gemm

__all__ = [
    "BatchedLinear",
    "GroupedLinear",
    "GroupedQuantized",
    "MXFP8Weight",
    "MoE",
    "MoEOutput",
    "Plan",
    "Quantized",
    "QuantizedCopy",
    "Routing",
    "balance_loss",
    "batched_gemm",
    "cached_weights",
    "combine",
    "dequantize",
    "dispatch",
    "expert_parallel",
    "experts",
    "grouped_gemm",
    "grouped_mm",
    "load_experts",
    "load_quantized",
    "plan",
    "quantize",
    "ragged_gather",
    "ragged_gather_reduce",
    "route",
    "save_quantized",
    "sorted_experts",
    "split_quantize",
    "strided_batched_gemm",
    "update_bias",
    "z_loss",
]
