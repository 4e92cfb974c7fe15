"""vLLM's activations, as options of `experts`."""

from typing import Any

from turnout.vllm._formats import Unsupported

_PLAIN = {
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu_tanh",
    "relu2_no_mul": "relu2",
}


def activation_options(layer: Any) -> dict[str, Any]:
    """vLLM's SwiGLUs are all (up + beta) * gate * sigmoid(alpha * gate), after clamping to the limit."""
    name = layer.activation.value
    alpha, beta, limit = layer.swiglu_alpha, layer.swiglu_beta, layer.swiglu_limit
    if name in _PLAIN and (alpha, beta, limit) == (None, None, None):
        return {"activation": _PLAIN[name]}
    if name == "swigluoai" and beta in (None, 1):
        return {"activation": "swiglu_oai", "alpha": alpha, "limit": limit, "interleaved": True}
    if name == "swigluoai_uninterleave" and beta == 1 and limit:
        return {"activation": "swiglu_oai", "alpha": alpha or 1.0, "limit": limit}
    if name in ("silu", "swigluoai_uninterleave") and alpha in (None, 1) and not beta:
        return {"activation": "swiglu", "limit": limit or None}
    raise Unsupported(
        f"turnout lacks the activation {name} with alpha {alpha}, beta {beta} and limit {limit}"
    )
