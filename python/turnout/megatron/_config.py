"""What a `TransformerConfig` asks of the experts, as turnout's options. Older releases lack some fields."""

import math
from typing import Any

import torch.nn.functional as F
from megatron.core.activations import quick_gelu, squared_relu
from megatron.core.fusions.fused_bias_geglu import quick_gelu as fused_quick_gelu
from torch import Tensor

from turnout.te._unsupported import require

_NAME = "turnout.megatron.Experts"
# Fields that turnout cannot follow, and the values at which they ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "activation_func_tanh_clamp_scale": (None,),
    "expert_gtp_weight_remat_size": (1, None),
    "fp4_param": (False,),
    "fp8_param": (False,),
    "init_model_with_meta_device": (False,),
    "moe_combine_bwd_dtype": ("bf16",),
    "moe_dispatch_fwd_dtype": ("bf16",),
    "moe_megakernel_backend": (None,),
    "moe_ncclep_zero_copy": (False,),
    "moe_paged_stash": (False,),
    "moe_training_matches_inference": (False,),
    "moe_virtual_expert_load_balance": (False,),
    "transformer_impl": ("transformer_engine", "local"),
}
_OFFLOADS = ("expert_fc1", "moe_act", "fused_group_mlp")
# By function, and by what is added to the ups.
_GATED = {
    (F.silu, 0.0): "swiglu",
    (F.gelu, 0.0): "geglu",
    (quick_gelu, 1.0): "swiglu_oai",
    (fused_quick_gelu, 1.0): "swiglu_oai",
}
_PLAIN = {F.silu: "silu", F.gelu: "gelu", F.relu: "relu", squared_relu: "relu2"}
# By `fp8_recipe` and `fp8`.
_RECIPES = {
    ("tensorwise", "hybrid"): "fp8",
    ("tensorwise", "e4m3"): "fp8_e4m3",
    ("blockwise", "hybrid"): "fp8_block_hybrid",
    ("blockwise", "e4m3"): "fp8_block",
    ("mxfp8", "hybrid"): "mxfp8_hybrid",
    ("mxfp8", "e4m3"): "mxfp8",
}


def check_config(config: Any) -> None:
    for field, values in _UNSUPPORTED.items():
        require(_NAME, field, getattr(config, field, values[0]), *values)
    offloaded = config.offload_modules if config.fine_grained_activation_offloading else ()
    if refused := [name for name in _OFFLOADS if name in offloaded]:
        raise NotImplementedError(f"{_NAME}: offload_modules must not name the experts' parts, got {refused}")


def activation_options(config: Any) -> dict[str, Any]:
    function, is_gated = config.activation_func, config.gated_linear_unit
    activation = _GATED.get((function, config.glu_linear_offset)) if is_gated else _PLAIN.get(function)
    if activation is None:
        raise NotImplementedError(
            f"{_NAME}: activation_func must be silu or gelu, quick_gelu as a gate with glu_linear_offset=1, "
            f"or relu or squared_relu with no gate, got {getattr(function, '__name__', function)} with "
            f"gated_linear_unit={is_gated} and glu_linear_offset={config.glu_linear_offset}"
        )
    options = {"activation": activation, "weight_inputs": config.moe_apply_probs_on_input}
    if is_gated:
        limit = config.activation_func_clamp_value
        options["limit"] = math.inf if limit is None and activation == "swiglu_oai" else limit
    return options


def activate(config: Any, hidden: Tensor) -> Any:
    """The same activation in plain PyTorch."""
    if not config.gated_linear_unit:
        return config.activation_func(hidden)
    gate, up = hidden.chunk(2, -1)
    if (limit := config.activation_func_clamp_value) is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return config.activation_func(gate) * (up + config.glu_linear_offset if config.glu_linear_offset else up)


def recipe_of(config: Any) -> str | None:
    """The experts are not told their layer, so the config must give all layers one recipe."""
    operation = f"{_NAME} with no recipe="
    require(operation, "quant_recipe", getattr(config, "quant_recipe", None), None)
    if not (config.fp8 or config.fp4):
        return None
    require(operation, "first_last_layers_bf16", config.first_last_layers_bf16, False)
    for field in ("fp8_recipe_attrs", "fp4_recipe_attrs"):
        require(operation, field, getattr(config, field, None) or None, None)
    if config.fp4:
        require(operation, "fp4_recipe", getattr(config.fp4_recipe, "value", config.fp4_recipe), "nvfp4")
        return "nvfp4"
    scaling = getattr(config.fp8_recipe, "value", config.fp8_recipe)
    require(operation, "fp8_recipe", scaling, "tensorwise", "blockwise", "mxfp8")
    require(operation, "fp8", config.fp8, "e4m3", "hybrid")
    return _RECIPES[scaling, config.fp8]


def delays_wgrad(config: Any) -> bool:
    return config.delay_wgrad_compute or getattr(
        config, "overlap_dispatch_backward_with_experts_wgrad", False
    )


def has_own_data_parallel_group(config: Any) -> bool:
    """Whether fewer or other ranks hold copies of an expert than of a dense layer."""
    return bool(
        config.expert_model_parallel_size > 1
        or config.expert_tensor_parallel_size != config.tensor_model_parallel_size
        or (getattr(config, "gtp_weight_remat_size", None) or 1) > 1
    )
