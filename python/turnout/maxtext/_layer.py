"""What takes the place of `RoutedMoE.sparse_matmul`. MaxText chooses the experts, and turnout runs them."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec

from turnout._rules.options import Mode
from turnout.jax import experts, update_bias
from turnout.jax.parallel import over_shards
from turnout.maxtext import _private
from turnout.maxtext._framework_product import fastest_experts
from turnout.maxtext._mesh import Layout
from turnout.maxtext._settings import experts_options, setting


def sparse_matmul(
    layer: Any,
    inputs: Array,
    gate_logits: Array,
    pre_bias_logits: Array | None,
    w0_kernel: Array,
    w1_kernel: Array | None,
    wo_kernel: Array,
    w0_bias: Array | None,
    w1_bias: Array | None,
    wo_bias: Array | None,
    input_ids: Array | None = None,
    forced_routed_experts: Array | None = None,
    token_mask: Array | None = None,
    moe_qwag_weight_amax: object = None,  # Of quantization, which is refused.
    fold_expert_scale: bool = False,
) -> tuple[Array, Array | None, Array | None]:
    """The layer's result, its balance loss and its bias update, all as on one device."""
    layout = Layout(layer, inputs.shape, wo_kernel.shape[1])
    by_token = {
        "input_ids": input_ids,
        "forced_routed_experts": forced_routed_experts,
        "token_mask": token_mask,
    }
    weights, ids = _choose(layer, layout, gate_logits, pre_bias_logits, by_token, fold_expert_scale)
    w_up = w0_kernel if w1_kernel is None else (w0_kernel, w1_kernel)
    out, overflowed = _experts(
        layer, layout, (inputs, ids, weights), w_up, wo_kernel, (w0_bias, w1_bias), wo_bias
    )
    if _private.has("an overflow flag"):
        layer.sow(_private.Intermediate, "moe_has_overflow", overflowed)
    return out, _balance_loss(layer, ids, gate_logits, pre_bias_logits, token_mask), _bias_update(layer, ids)


def _choose(
    layer: Any,
    layout: Layout,
    logits: Array,
    unbiased: Array | None,
    by_token: dict[str, Array | None],
    is_folded: bool,
) -> tuple[Array, Array]:
    """The routing weights and the ids, by MaxText's own rules."""
    scale = getattr(layer, "per_expert_scale", None)
    passes_scale = scale is not None and not is_folded and _private.has("expert scales as an argument")
    scales = {"per_expert_scale": layer.per_expert_scale[...]} if passes_scale else {}
    folded = {"fold_expert_scale": True} if is_folded else {}

    def choose(logits: Array, unbiased: Array | None, given: Any, scales: Any, rngs: Any) -> Any:
        return _private.get_topk(layer, logits, unbiased, rngs, **given, **scales, **folded)

    given = {name: array for name, array in by_token.items() if array is not None}
    weights, ids = layout.run(
        choose,
        layout.by_token,
        *((arrays, layout.by_token) for arrays in (logits, unbiased, given)),
        (scales, PartitionSpec()),
        (layer.rngs if layer.config.use_random_routing else None, PartitionSpec()),
    )
    is_llama4 = setting(layer.config, "decoder_block") == "llama4"
    return jax.nn.sigmoid(weights.astype(jnp.float32)) if is_llama4 else weights, ids


def _capacity_factor(layer: Any, slots: int) -> float | None:
    """MaxText rounds a shard's capacity down, and `expert_parallel` up."""
    by_phase = _private.has("buffer factors by phase")
    factor = _private.ragged_buffer_factor(layer) if by_phase else layer.config.ragged_buffer_factor
    if factor <= 0 or getattr(layer, "force_dropless", False):
        return None
    return (int(slots * factor) - 0.5) / slots


def _experts(
    layer: Any,
    layout: Layout,
    tokens: tuple[Array, Array, Array],
    w_up: Any,
    w_down: Array,
    b_up: Any,
    b_down: Array | None,
) -> tuple[Array, Array]:
    """The result, and whether any slot was dropped for lack of capacity."""
    options, group, width = experts_options(layer.config), layout.experts, layout.width
    if width and not isinstance(w_up, tuple):  # Each shard needs the same columns of both halves.
        w_up = tuple(jnp.split(w_up, 2, axis=2))
    # Tokamax's kernels do not say over which axes their results vary.
    local = experts if layer.config.check_vma else fastest_experts

    def on_shard(
        x: Array, ids: Array, weights: Array, w_up: Any, w_down: Array, b_up: Any, b_down: Array | None
    ) -> tuple[Array, Array]:
        given, dropped = options, None
        if b_down is not None:
            # The shards of the width add their results up, so only the first adds the bias.
            b_down = jnp.where(jax.lax.axis_index(width) == 0, b_down, 0) if width else b_down
            given = options | {"b_up": jnp.concatenate(b_up, axis=1), "b_down": b_down}
        factor = _capacity_factor(layer, ids.size)
        if layout.exchanges:
            mode: Mode = "ring" if layer.config.use_ring_of_experts else "all_to_all"
            out, dropped = over_shards(local, x, ids, weights, w_up, w_down, group, mode, factor, given)
        elif factor is not None and (group or factor < 1 - 1 / ids.size):
            raise NotImplementedError(
                "turnout.maxtext cannot honour ragged_buffer_factor unless the expert axis splits the batch"
            )
        elif group:
            offset = jax.lax.axis_index(group) * len(w_down)
            out = jax.lax.psum(
                local(
                    x,
                    ids,
                    weights,
                    w_up,
                    w_down,
                    expert_offset=offset,
                    total_experts=layer.num_experts,
                    **given,
                ),
                group,
            )
        else:
            out = local(x, ids, weights, w_up, w_down, **given)
        if layout.scatters:
            out = jax.lax.psum_scatter(out, width, scatter_dimension=2, tiled=True)
        elif width:
            out = jax.lax.psum(out, width)
        return out, jnp.array(False) if factor is None or dropped is None else jax.lax.psum(
            dropped, layout.tokens
        ) > 0

    return layout.run(  # type: ignore[no-any-return]
        on_shard,
        (layout.result, PartitionSpec()),
        *((array, layout.by_token) for array in tokens),
        (w_up, PartitionSpec(group, None, width)),
        (w_down, PartitionSpec(group, width)),
        (b_up, PartitionSpec(group, width)),
        (b_down, PartitionSpec(group)),
    )


def _balance_loss(layer: Any, ids: Array, logits: Array, unbiased: Array | None, mask: Array | None) -> Any:
    if layer.config.load_balance_loss_weight <= 0 or layer.is_hash_routing:
        return None
    masked = {} if mask is None else {"token_mask": mask}
    if _private.has("a balance loss without the bias"):
        logits = logits if unbiased is None else unbiased
    if setting(layer.config, "moe_use_megatron_seq_aux_loss") and _private.uses_megatron_seq_aux_loss(
        layer.config
    ):
        return _private.megatron_seq_aux_loss(layer, logits, **masked)
    probabilities = jax.nn.softmax(logits.astype(jnp.float32)).astype(layer.dtype)
    return _private.load_balance_loss(layer, ids, probabilities, **masked)


def _bias_update(layer: Any, ids: Array) -> Array | None:
    """What to add to the router's bias, or the counts where the trainer adds more to them first."""
    if not _private.should_update_load_balance(layer):
        return None
    config = layer.config
    counts: Array = jax.nn.one_hot(ids, layer.num_experts, dtype=jnp.int32).sum((0, 1, 2))
    if setting(config, "defer_small_all_reduces") and config.use_ring_of_experts:
        return counts[None, None]  # One shard's one chunk.
    if config.gradient_accumulation_steps > 1 and _private.has("counts under gradient accumulation"):
        return counts
    if config.using_pipeline_parallelism and _private.has("counts under pipelining"):
        return counts
    return update_bias(jnp.zeros(counts.shape, jnp.float32), counts, config.routed_bias_update_rate)
