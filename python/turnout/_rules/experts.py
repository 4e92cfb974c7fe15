"""The options of `experts`, as one record for every framework.

An option is named like its field of `turnout_experts_args`, and the record reaches the library whole. So a
new one needs only its line and its description here.
"""

import inspect
import re
import textwrap
from collections.abc import Callable, Mapping
from typing import Annotated, Any, TypedDict, TypeVar, get_args, get_type_hints

from turnout._rules.options import recipe_fields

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
    defaults: Annotated[Any, None]  # No field: it is spent before the library is called.


_OPTIONS = {name: get_args(hint) for name, hint in get_type_hints(ExpertOptions, include_extras=True).items()}
_ARRAY_FIELDS: dict[str, Any] = {
    name: option[2] if len(option) > 2 else None for name, option in _OPTIONS.items()
}
_POSITIVE = ("alpha", "limit", "total_experts")
_PLAIN = {name for name, field in _ARRAY_FIELDS.items() if field is None and name not in _POSITIVE}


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
        elif _ARRAY_FIELDS[name] is not None and isinstance(value, array_type):
            arrays[_ARRAY_FIELDS[name]] = value
        elif name in _POSITIVE and value == 0:  # The library reads 0 as the default.
            raise ValueError(f"{operation}: {name} must be positive, got 0")
        else:
            values[name] = value
    if "recipe" in values:
        values |= recipe_fields(operation, values["recipe"])
    return arrays, values
