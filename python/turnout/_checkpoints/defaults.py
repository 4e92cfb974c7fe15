"""What a model's configuration says of its experts' arithmetic, as options of `experts`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_SILU, _GELU, _TANH = ("swiglu", "silu"), ("geglu", "gelu"), ("geglu_tanh", "gelu_tanh")
# A configuration's name for an activation, and turnout's with a gate and without one.
_ACTIVATIONS: dict[str, tuple[str | None, str | None]] = {
    **dict.fromkeys(("silu", "swish", "swiglu"), _SILU),
    **dict.fromkeys(("gelu", "gelu_python", "geglu"), _GELU),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"), _TANH
    ),
    **dict.fromkeys(("swigluoai", "swiglu_oai"), ("swiglu_oai", None)),
    "relu": (None, "relu"),
    "relu2": (None, "relu2"),
}
_ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_activation", "hidden_act")
_OAI_MODELS = ("gpt_oss", "openai_privacy_filter")  # Their `hidden_act` is not what they compute.
_NORMED_MODELS = ("ergo", "muse_spark")  # A norm follows each expert.
_UNSUPPORTED_KEYS = ("mlp_gate_softcap", "mlp_up_softcap")
_LIMITS_BY_LAYER = ("swiglu_limits", "expert_swiglu_limit_list")  # They clamp after the activation.


@dataclass(frozen=True)
class Defaults:
    """Options that `experts` uses where its caller gives none. `load_experts` makes them."""

    options: tuple[tuple[str, Any], ...]
    unsupported: str = ""
    """A setting that no option expresses. It is refused unless the caller gives one of `answers`."""
    answers: tuple[str, ...] = ("activation",)

    def fill(self, operation: str, given: Mapping[str, Any]) -> dict[str, Any]:
        """`given` with these options under it, and without "defaults"."""
        given = {
            name: value
            for name, value in given.items()
            if name != "defaults" and (value is not None or name == "activation")
        }
        if self.unsupported and not any([name in given for name in self.answers]):  # noqa: C419
            raise ValueError(
                f"{operation}: the checkpoint's configuration has {self.unsupported}, which turnout does not "
                f"compute. Pass {self.answers[-1]}= to run its experts all the same"
            )
        own = dict(self.options)
        if "activation" in given and given["activation"] != own.get("activation", "swiglu"):
            own = {name: value for name, value in own.items() if name not in ("alpha", "limit")}
        return own | given


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def read_defaults(config: Mapping[str, Any], layer: int | None, gated: bool, oai: bool) -> Defaults | None:
    """None if the experts are plain SwiGLU, as far as `config` says. `oai` is for GPT-OSS's own layout."""
    options: dict[str, Any] = {}
    model = str(config.get("model_type")).removesuffix("_text")
    if model == "llama4":
        options["weight_inputs"] = True

    def refusal(key: str, *answers: str) -> Defaults:
        return Defaults(
            tuple(options.items()),
            f"{key} {config[key]!r}",
            answers if oai and answers else ("activation", *answers),
        )

    key = next((key for key in _ACTIVATION_KEYS if config.get(key) is not None), None)
    if oai or model in _OAI_MODELS:
        activation: str | None = "swiglu_oai"
    elif key:
        activation = _ACTIVATIONS.get(str(config[key]).lower(), (None, None))[not gated]
        if activation is None:
            return refusal(key)
    else:
        activation = "swiglu"
    if activation == "swiglu" and config.get("swiglu_alpha"):
        activation = "swiglu_oai"
    if activation != "swiglu":
        options["activation"] = activation

    numbers = ("alpha", "limit") if activation == "swiglu_oai" else ("limit",) if gated else ()
    stated = {name: value for name in numbers if (value := config.get(f"swiglu_{name}"))}  # 0 is none.
    options |= {name: float(value) for name, value in stated.items() if is_positive(value)}
    if wrong := [name for name in stated if name not in options]:
        return refusal(f"swiglu_{wrong[0]}", wrong[0])
    for key in _LIMITS_BY_LAYER:
        limits = config.get(key)
        is_known = isinstance(limits, list) and layer is not None and layer < len(limits)
        if limits and (limits[layer] if is_known else True):
            return refusal(key, "limit")
    for key in _UNSUPPORTED_KEYS:
        if config.get(key):
            return refusal(key)
    if model in _NORMED_MODELS:
        return refusal("model_type")
    return Defaults(tuple(options.items())) if options else None
