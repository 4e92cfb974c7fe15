"""MaxText's own configurations, shrunk."""

from pathlib import Path

import maxtext

BASE = str(Path(maxtext.__file__).parent / "configs" / "base.yml")

TINY = {
    "run_name": "tiny",
    "hardware": "cpu",
    "skip_jax_distributed_system": True,
    "enable_checkpointing": False,
    "enable_tensorboard": False,
    "log_config": False,
    "jax_cache_dir": "",
    "dataset_type": "synthetic",
    "override_model_config": True,
    "attention": "dot_product",
    "megablox": False,
    "dtype": "float32",
    "per_device_batch_size": 1,
    "max_target_length": 8,
    "max_prefill_predict_length": 4,
    "vocab_size": 32,
    "base_emb_dim": 16,
    "base_mlp_dim": 8,
    "base_moe_mlp_dim": 8,
    "base_num_query_heads": 2,
    "base_num_kv_heads": 2,
    "head_dim": 8,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "load_balance_loss_weight": 0.1,
    "sharding_tolerance": 1.0,
}
MODELS = {
    "mixtral": {"decoder_block": "mixtral", "mlp_activations": ["silu", "linear"]},
    "deepseek-v3": {
        "model_name": "deepseek3-671b",
        "n_routing_groups": 4,
        "topk_routing_group": 2,
        "routed_bias_update_rate": 0.01,
    },
    "qwen3": {"model_name": "qwen3-30b-a3b"},
    "llama4": {"model_name": "llama4-17b-16e", "num_experts_per_tok": 1},
    "gpt-oss": {"model_name": "gpt-oss-20b", "mlp_activations_limit": 1.0},
}


def arguments(model, **settings):
    """For the command line, after the program's name."""
    return [BASE, *(f"{name}={value}" for name, value in (TINY | MODELS[model] | settings).items())]
