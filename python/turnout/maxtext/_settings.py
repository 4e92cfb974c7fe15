"""What MaxText's settings mean to `experts`, and which of them turnout refuses."""

from typing import Any

from turnout.maxtext import _private

_OWN_KERNELS = "the layer would not run on turnout"
_QUANTIZED = "turnout does not apply MaxText's quantization"
_LAYOUT = "turnout reads weights of shape [experts, in, out]"
_SCHEDULE = "turnout's exchange between the shards has no such mode"
_PROBE = "turnout does not report it"

# Each setting's harmless value, which is also what a release without it does, and why no other will do.
_REFUSED: dict[str, tuple[Any, str]] = {
    "sparse_matmul": (True, _OWN_KERNELS),
    "te_moe_block": (False, _OWN_KERNELS),
    "use_batch_split_schedule": (False, _OWN_KERNELS),
    "use_lineage": (False, _OWN_KERNELS),
    "quantization": ("", _QUANTIZED),
    "te_gmm_quantization": ("", _QUANTIZED),
    "moe_quantize_token_all_gather": (False, _QUANTIZED),
    **{
        f"moe_quantize_{leg}_{way}_method": ("", _QUANTIZED)
        for leg in ("dispatch", "combine")
        for way in ("fwd", "bwd")
    },
    "moe_flat_fsdp_weights": (False, _LAYOUT),
    "moe_use_fused_gmm3d": (False, _LAYOUT),
    "prefetch_fsdp_weights": (False, "turnout gathers the weights itself"),
    "expert_replicas_per_device": (0, _SCHEDULE),
    "moe_dropless_fallback": (None, _SCHEDULE),
    "num_moe_emb_chunks": (0, _SCHEDULE),
    "num_moe_token_chunks": (1, _SCHEDULE),
    "log_required_ragged_buffer_factor": (False, _PROBE),
    "moe_log_max_load_ratio": (False, _PROBE),
}
_BUFFER_FACTORS = ("ragged_buffer_factor", "eval_ragged_buffer_factor", "first_phase_ragged_buffer_factor")
_GATES = {"silu": "swiglu", "swish": "swiglu", "gelu": "geglu_tanh"}
_CLAMPING_BLOCKS = ("deepseek", "deepseek4", "deepseek41", "hy4", "glm5", "gpt_oss")


def setting(config: Any, name: str, default: Any = None) -> Any:
    """As a plain value, or `default` in a release that lacks it."""
    value = getattr(config, name, default)
    return getattr(value, "value", value)


def _refusal(config: Any, name: str, reason: str) -> NotImplementedError:
    return NotImplementedError(f"turnout.maxtext cannot honour {name}={setting(config, name)!r}: {reason}")


def check_settings(config: Any) -> None:
    for name, (harmless, reason) in _REFUSED.items():
        if (setting(config, name, harmless) or None) != (harmless or None):
            raise _refusal(config, name, reason)
    if setting(config, "attention").startswith("vllm"):
        raise _refusal(config, "attention", _OWN_KERNELS)
    for name in _BUFFER_FACTORS:
        if setting(config, name, 0) > 0 and not config.use_ring_of_experts:
            raise _refusal(config, name, "without use_ring_of_experts, turnout would drop other tokens")
    experts_options(config)


def experts_options(config: Any) -> dict[str, Any]:
    block, limit = setting(config, "decoder_block"), config.mlp_activations_limit
    gate, *up = config.mlp_activations
    activation = ({"sigmoid": "swiglu_oai"} if block == "gpt_oss" else _GATES).get(gate)
    if activation is None or up not in ([], ["linear"]):
        raise _refusal(config, "mlp_activations", f"turnout has no such activation for {block}")
    if (limit > 0 and block not in _CLAMPING_BLOCKS) or (limit <= 0 and block == "gpt_oss"):
        raise _refusal(config, "mlp_activations_limit", f"turnout has no such activation for {block}")
    return {
        "activation": activation,
        "limit": limit if limit > 0 else None,
        "weight_inputs": block == "llama4",
        "precision": setting(config, "matmul_precision"),
        "checkpoint_name": _private.CHECKPOINT_NAMES,
    }
