"""turnout for JAX."""

from turnout.jax.batched import batched_gemm
from turnout.jax.checkpoints import load_experts, load_quantized, save_quantized
from turnout.jax.dispatch import Plan, combine, dispatch, plan
from turnout.jax.experts import experts, sorted_experts
from turnout.jax.gemm import grouped_gemm, ragged_dot
from turnout.jax.losses import balance_loss, update_bias, z_loss
from turnout.jax.parallel import expert_parallel
from turnout.jax.quant import dequantize, quantize, split_quantize
from turnout.jax.quantized import GroupedQuantized, Quantized, QuantizedCopy
from turnout.jax.ragged import ragged_gather, ragged_gather_reduce
from turnout.jax.router import Routing, route

__all__ = [
    "GroupedQuantized",
    "Plan",
    "Quantized",
    "QuantizedCopy",
    "Routing",
    "balance_loss",
    "batched_gemm",
    "combine",
    "dequantize",
    "dispatch",
    "expert_parallel",
    "experts",
    "grouped_gemm",
    "load_experts",
    "load_quantized",
    "plan",
    "quantize",
    "ragged_dot",
    "ragged_gather",
    "ragged_gather_reduce",
    "route",
    "save_quantized",
    "sorted_experts",
    "split_quantize",
    "update_bias",
    "z_loss",
]
