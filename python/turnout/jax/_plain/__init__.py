"""The operations that have a plain XLA form, for platforms with no kernel of ours.

Each takes the fields of its C struct and the results that are wanted. Bad values in device memory are treated
as on the GPU: sizes are clamped, and an index out of range reads as a row of zeros.
"""

from collections.abc import Callable

from turnout.jax._plain import experts, products, router, rows
from turnout.jax._plain.fields import Fields, Results

PLAIN_OPERATIONS: dict[str, Callable[[Fields, Fields], Results]] = {
    "route": router.route,
    "route_backward": router.route_backward,
    "balance_loss": router.balance_loss,
    "z_loss": router.z_loss,
    "update_bias": router.update_bias,
    "plan": rows.plan,
    "dispatch": rows.dispatch,
    "combine": rows.combine,
    "combine_backward": rows.combine_backward,
    "ragged_gather": rows.ragged_gather,
    "ragged_gather_backward": rows.ragged_gather_backward,
    "ragged_gather_reduce": rows.ragged_gather_reduce,
    "ragged_gather_reduce_backward": rows.ragged_gather_reduce_backward,
    "grouped_gemm": products.grouped_gemm,
    "grouped_gemm_weight_grad": products.grouped_gemm_weight_grad,
    "experts": experts.forward,
    "experts_down_backward": experts.down_backward,
    "experts_up_backward": experts.up_backward,
    "sorted_experts": experts.forward,
    "sorted_experts_down_backward": experts.down_backward,
    "sorted_experts_up_backward": experts.up_backward,
}
