"""The options of `experts`, as one record for every framework.

An option is named like its field of `turnout_experts_args`, and the record reaches the library whole. So a
new one needs only its line and its description here.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Annotated, Any, TypedDict, TypeVar, get_args, get_type_hints

from turnout._rules.options import literal, recipe_fields

Function = TypeVar("Function", bound=Callable[..., Any])


class ExpertOptions(TypedDict, total=False):
    """
    activation: "swiglu", "swiglu_oai" (GPT-OSS), "geglu" or "geglu_tanh", which are gated; or "gelu",
        "gelu_tanh", "silu", "relu" or "relu2". GELU is the erf form unless its name ends in "_tanh".
    alpha: the factor inside the sigmoid of "swiglu_oai", 1.702 by default.
    limit: clamps gates from above and ups from both sides before a gated activation. By default 7 for
        "swiglu_oai" and none otherwise.
    interleaved: gates are the even columns of `w_up` and `b_up`, and ups the odd ones.
    weight_inputs: the routing weight scales the expert's input (Llama 4) instead of its result.
    expert_offset: the id of the first of these E experts; an int or a device scalar.
    expert_map: in place of `expert_offset`, int32 [all experts]: each id's local expert, or -1.
    total_experts: the whole layer's count, when these E are a shard of it. It sizes scratch and picks
        kernels. No slot is dropped because of it, however many land here.
    recipe: "mxfp8", "nvfp4", "fp8" or "fp8_block" quantizes the operands of every product, unless they
        are quantized already.
    batch_invariant: a token's result has the same bits whatever else is in the batch, in training and in
        inference. The scales of "fp8" and "nvfp4" span tokens, so those recipes are refused with it.
    lora_up: a low-rank adapter, (a [E, d, r], b [E, r, 2n], scale), where b has the columns of `b_up`.
        `w_up`, which may be quantized, then acts as `w_up + scale * a @ b`, but that is never formed. a and
        b get gradients, and may be bfloat16, float16 or float32, with any strides. The rank r is at most
        256. A `recipe` is refused beside an adapter.
    lora_down: the same for `w_down`, (a [E, n, r], b [E, r, d], scale).
    defaults: what `load_experts` read of the model's configuration. It stands in for options not given.
    """

    # The type, the default, which the library has too, and the field that takes the option as an array.
    activation: Annotated[str, "swiglu"]
    alpha: Annotated[float | None, None]
    limit: Annotated[float | None, None]
    interleaved: Annotated[bool, False]
    weight_inputs: Annotated[bool, False]
    expert_offset: Annotated[int | Any, 0, "expert_offset_tensor"]
    expert_map: Annotated[Any, None, "expert_map"]
    total_experts: Annotated[int | None, None]
    recipe: Annotated[str | None, None]
    batch_invariant: Annotated[bool, False]
    lora_up: Annotated[tuple[Any, Any, float] | None, None]  # A field for each of the three.
    lora_down: Annotated[tuple[Any, Any, float] | None, None]
    defaults: Annotated[Any, None]  # No field: it is spent before the library is called.


_OPTIONS = {name: get_args(hint) for name, hint in get_type_hints(ExpertOptions, include_extras=True).items()}
_ARRAY_FIELDS: dict[str, Any] = {
    name: option[2] if len(option) > 2 else None for name, option in _OPTIONS.items()
}
_POSITIVE = ("alpha", "limit", "total_experts")
ADAPTERS = ("lora_up", "lora_down")
_PLAIN = {name for name, field in _ARRAY_FIELDS.items() if field is None} - {*_POSITIVE, *ADAPTERS}


def hidden_widths(layer: Mapping[str, Any]) -> dict[str, int]:
    """What training keeps for the adapters among a layer's fields: the width of each such field's rows."""
    ranks = {name: sum(layer[f"{name}_a"].shape[-1:]) for name in ADAPTERS if f"{name}_a" in layer}
    return {f"{name}_hidden": (rank + 15) // 16 * 16 for name, rank in ranks.items()}


def _read_adapter(operation: str, name: str, adapter: Any, array_type: Any) -> tuple[Any, Any, float]:
    if not isinstance(adapter, (tuple, list)) or len(adapter) != 3:
        given = f"{len(adapter)} items" if isinstance(adapter, (tuple, list)) else type(adapter).__name__
        raise TypeError(f"{operation}: {name} must be (a, b, scale), got {given}")
    a, b, scale = adapter
    for suffix, factor in (("a", a), ("b", b)):
        if not isinstance(factor, array_type):
            raise TypeError(f"{operation}: {name}_{suffix} must be a tensor, got {type(factor).__name__}")
    if not isinstance(scale, (float, int, Real)):
        raise TypeError(f"{operation}: {name}_scale must be a number, got {type(scale).__name__}")
    return a, b, literal(float(scale))


def shows_options(function: Function) -> Function:
    """Spells out a function's `**options` in its signature, and in place of that line of its docstring."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    options = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=kind)
        for name, (kind, default, *_) in _OPTIONS.items()
    ]
    function.__signature__ = signature.replace(parameters=named + options)  # type: ignore[attr-defined]
    text = inspect.cleandoc(ExpertOptions.__doc__ or "")
    function.__doc__ = re.sub(
        r"( *)\*\*options$", lambda line: textwrap.indent(text, line[1]), function.__doc__ or "", flags=re.M
    )
    return function


def read_options(
    operation: str, options: Mapping[str, Any], array_type: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The given options as the library's fields: those that are instances of `array_type`, and the others."""
    if options.get("defaults") is not None:
        options = options["defaults"].fill(operation, options)
    arrays, values = {}, {}
    for name, value in options.items():
        if name in _PLAIN and value is not None:
            values[name] = value
        elif name not in _ARRAY_FIELDS:
            raise TypeError(f"{operation}() got an unexpected keyword argument {name!r}")
        elif value is None:
            if name == "activation":
                raise ValueError(f"{operation}: activation must be the name of one, got None")
        elif name in ADAPTERS:
            adapter = _read_adapter(operation, name, value, array_type)
            arrays[f"{name}_a"], arrays[f"{name}_b"], values[f"{name}_scale"] = adapter
        elif _ARRAY_FIELDS[name] is not None and isinstance(value, array_type):
            arrays[_ARRAY_FIELDS[name]] = value
        elif name in _POSITIVE and value == 0:  # The library reads 0 as the default.
            raise ValueError(f"{operation}: {name} must be positive, got 0")
        else:
            values[name] = value
    if "recipe" in values:
        values |= recipe_fields(operation, values["recipe"])
    return arrays, values


def fp8_preactivation_bytes(
    options: Mapping[str, Any], is_bfloat16: bool, w_down: Sequence[int], width: int
) -> int | None:
    """Of a row of `width` pre-activations, if the layer trains as the fused FP8 one.

    `w_down` is that weight's shape, or empty if either weight is frozen in a quantized form.
    """
    if options.get("recipe") != "fp8_block" or not is_bfloat16 or len(w_down) != 3:
        return None
    count, *widths = w_down
    fits = count > 0 and all(length > 0 and length % 16 == 0 for length in widths)
    return width + width // 32 + 8 if fits else None
