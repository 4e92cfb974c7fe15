"""Decides whether the gate of a transformers experts module is one that `experts` can fuse.

Names and configurations prove nothing: a subclass or a patch can change the arithmetic under any of them.
A gate is fused only if the very function that the module would call is transformers' own, and gives the
numbers that we expect of it.
"""

import functools
import math
from collections.abc import Callable
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from turnout.hf import _private
from turnout.torch import _private as torch_private


class _Gate(NamedTuple):
    """act(gate)·up, or with an `alpha` GPT-OSS's formula. `alpha` and `limit` name module attributes."""

    alpha: str | None = None
    limit: str | None = None
    uses_act_fn: bool = False  # If not, act is SiLU.
    interleaved: bool = False
    unset: tuple[str, ...] = ()  # Attributes that choose another formula unless they are None or False.


_GATES = {
    "_default_apply_gate": _Gate(uses_act_fn=True),
    "DeepseekV4Experts._apply_gate": _Gate(limit="limit", uses_act_fn=True),
    "Glm5NextTextExperts._apply_gate": _Gate(limit="swiglu_limit"),
    "HYV4Experts._apply_gate": _Gate(limit="swiglu_limit"),
    "HYV4VLExperts._apply_gate": _Gate(limit="swiglu_limit"),
    "BeamExperts._apply_gate": _Gate(uses_act_fn=True),
    "GptOssExperts._apply_gate": _Gate("alpha", "limit", interleaved=True),
    "MiniMaxM3VLExperts._apply_gate": _Gate("swiglu_alpha", "swiglu_limit"),
    "OpenAIPrivacyFilterExperts._apply_gate": _Gate("alpha", "limit"),
}
# The one class of all FP8 models' experts has each of these gates, by its attributes.
_FP8_GATE = "FP8Experts._apply_gate"
_FP8_GATES = (
    _Gate(uses_act_fn=True, unset=("gate_softcap", "swiglu_alpha", "limit")),
    _Gate(limit="limit", uses_act_fn=True, unset=("gate_softcap", "swiglu_alpha", "limit_after_act")),
    _Gate("swiglu_alpha", "limit", unset=("gate_softcap",)),
    _Gate("swiglu_alpha", "swiglu_limit", unset=("gate_softcap",)),
)
_CALLS_ACT = "act"  # The module's `act` attribute decides.
_ACTIVATIONS = {
    "torch:silu": "silu",
    "torch:SiLU.forward": "silu",
    "torch:ReLU.forward": "relu",
    "transformers:SiLUActivation.forward": "silu",
    **{f"transformers:{kind}GELUActivation.forward": "gelu_tanh" for kind in ("New", "Fast", "Accurate")},
    "transformers:GELUTanh._gelu_tanh_python": "gelu_tanh",
    "transformers:GELUTanh.forward": _CALLS_ACT,
    "transformers:GELUActivation.forward": _CALLS_ACT,
    "transformers:ReLUSquaredActivation.forward": "relu2",
}
_GATED_FORM = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}


@torch.compiler.assume_constant_result
def _origin(function: FunctionType) -> str:
    """As "package:name", from the code itself, which `functools.wraps` does not disguise."""
    return f"{function.__globals__.get('__name__', '').partition('.')[0]}:{function.__code__.co_qualname}"


def _expected(
    gate: _Gate, gate_up: Tensor, alpha: float, limit: float, act_fn: Callable[..., Tensor]
) -> Tensor:
    g, u = (gate_up[:, ::2], gate_up[:, 1::2]) if gate.interleaved else gate_up.chunk(2, dim=-1)
    if gate.limit:
        g, u = g.clamp(max=limit), u.clamp(-limit, limit)
    if gate.alpha:
        return (u + 1) * g * torch.sigmoid(alpha * g)
    return (act_fn(g) if gate.uses_act_fn else F.silu(g)) * u


@functools.cache
def _computes(function: FunctionType, gate: _Gate) -> bool:
    """Guards against a later release that changes a gate. The stand-in has only the attributes we know."""
    alpha, limit = 1.3, 2.5
    known = {gate.alpha: alpha, gate.limit: limit, "act_fn" if gate.uses_act_fn else None: torch.atan}
    stand_in = SimpleNamespace(**dict.fromkeys(gate.unset), **{name: v for name, v in known.items() if name})
    with torch_private.disable_current_modes():
        values = torch.tensor([-1e4, -3, -0.7, 0.2, 1.1, 4, 1e4], dtype=torch.float64, device="cpu")
        gate_up = torch.cartesian_prod(values, values, values, values)
        try:
            return torch.allclose(
                function(stand_in, gate_up), _expected(gate, gate_up, alpha, limit, torch.atan)
            )
        except (AttributeError, TypeError, RuntimeError):
            return False


@torch.compiler.assume_constant_result
def _verified_gates(function: FunctionType) -> tuple[tuple[Any, ...], ...]:
    """The fields of each gate that `function` is known to compute, and does."""
    package, _, name = _origin(function).partition(":")
    gates = _FP8_GATES if name == _FP8_GATE else [_GATES[name]] if name in _GATES else []
    return tuple(tuple(gate) for gate in gates if package == "transformers" and _computes(function, gate))


def _known_gate(module: nn.Module, function: FunctionType) -> _Gate | None:
    for fields in _verified_gates(function):
        gate = _Gate(*fields)
        values = [getattr(module, name, None) for name in gate.unset]
        if all([value is None or value is False for value in values]):  # noqa: C419
            return gate
    return None


def _method(module: nn.Module, name: str) -> FunctionType | None:
    """The plain function behind a method, unless the instance has replaced it."""
    function = getattr(type(module), name, None)
    return function if isinstance(function, FunctionType) and name not in module.__dict__ else None


def _activation(act_fn: object) -> str | None:
    if isinstance(act_fn, nn.Module):
        hooks = (
            act_fn._forward_hooks,
            act_fn._forward_pre_hooks,
            act_fn._backward_hooks,
            act_fn._backward_pre_hooks,
        )
        if any(len(hook) for hook in hooks) or type(act_fn).__call__ is not nn.Module.__call__:
            return None
        name = _activation(_method(act_fn, "forward"))
        return _activation(act_fn.act) if name == _CALLS_ACT else name
    if isinstance(act_fn, functools.partial):
        return "gelu_tanh" if act_fn.func is F.gelu and act_fn.keywords == {"approximate": "tanh"} else None
    function = act_fn.__func__ if isinstance(act_fn, MethodType) else act_fn
    if isinstance(function, FunctionType):
        return _ACTIVATIONS.get(_origin(function))
    return "gelu" if function is F.gelu else None


def plain_gate_options(act_fn: object) -> dict[str, Any] | None:
    """As `fused_options`, for act_fn(gate)·up."""
    activation = _GATED_FORM.get(_activation(act_fn) or "")
    return {"activation": activation} if activation else None


def fused_options(module: nn.Module) -> dict[str, Any] | None:
    """The keywords with which `experts` computes this module's activation, or None if there are none."""
    if not module.has_gate:
        activation = _activation(module.act_fn)
        return {"activation": activation} if activation else None

    function = _method(module, _private.GATE)
    gate = _known_gate(module, function) if function else None
    if gate is None:
        return None
    activation = "swiglu_oai" if gate.alpha else "swiglu"
    if gate.uses_act_fn:
        activation = _GATED_FORM.get(_activation(module.act_fn) or "")
    options = {"activation": activation, "interleaved": gate.interleaved}
    for keyword, attribute in (("alpha", gate.alpha), ("limit", gate.limit)):
        if attribute:
            value = options[keyword] = getattr(module, attribute)
            if not (isinstance(value, (int, float)) and 0 < value < math.inf):
                return None
    return options if activation else None
