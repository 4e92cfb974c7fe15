"""Two steps of `from_pretrained`, for models that ask for packed experts. Other models pass through.

transformers picks a quantizer by the checkpoint alone, before any extension point sees what was asked for.
And it hands a quantizer the tensors one by one, without their names, where turnout needs a layer's together.
"""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from turnout._checkpoints.layers import EXPERTS_TENSOR
from turnout.hf import _private
from turnout.hf._config import METHOD, TurnoutConfig
from turnout.hf._quantizer import TurnoutQuantizer, packed_modules, set_like, without_experts
from turnout.hf._weights import IMPLEMENTATION, asks_for_turnout

# The values of `quant_method` that "turnout_packed" reads. Any other stays with transformers.
_READ_METHODS = ("fp8", "mxfp8", "compressed-tensors", "modelopt", "gptq", "awq")
_EXPERTS_SCALE = re.compile(r"\bexperts\.(\d+\.\w+\.(weight_)?|\w+_proj_)scale")


def _method_of(quantization: Any) -> str | None:
    fields = quantization.to_dict() if hasattr(quantization, "to_dict") else quantization
    if not isinstance(fields, dict):
        return None
    method = fields.get("quant_method") or ("modelopt" if "quant_algo" in fields else None)
    return method and str(getattr(method, "value", method)).lower()


def _stored_method(config: Any) -> str | None:
    for part in (config, config.get_text_config(decoder=True)):
        if method := _method_of(getattr(part, "quantization_config", None)):
            return method
    beside = Path(config.name_or_path, "hf_quant_config.json")  # Where ModelOpt's older releases say it.
    return "modelopt" if asks_for_turnout(config) and config.name_or_path and beside.is_file() else None


def _choose_quantizer(
    original: Callable[..., Any], config: Any, given: Any, *args: Any, **kwargs: Any
) -> Any:
    asked, stored = getattr(config, _private.IMPLEMENTATION), _stored_method(config)
    given = (
        TurnoutConfig.from_dict(given) if isinstance(given, dict) and _method_of(given) == METHOD else given
    )
    is_ours = isinstance(given, TurnoutConfig)
    is_read = stored in _READ_METHODS and asked == IMPLEMENTATION and given is None
    if not (is_ours or is_read or stored == METHOD):
        return original(config, given, *args, **kwargs)

    if asked is None:
        setattr(config, _private.IMPLEMENTATION, IMPLEMENTATION)
    elif isinstance(asked, str) and not asks_for_turnout(config):
        raise ValueError(
            f"turnout.hf: packed experts need experts_implementation={IMPLEMENTATION!r}, got {asked!r}"
        )
    if is_ours and given.format and stored not in (None, METHOD):
        raise ValueError(
            f"TurnoutConfig: the checkpoint is quantized already, with quant_method {stored!r}. Pass "
            f"experts_implementation={IMPLEMENTATION!r} in place of a quantization_config"
        )
    if stored == "mxfp4":  # GPT-OSS has a quantizer of its own.
        return original(config, None, *args, **kwargs)
    if stored not in (None, METHOD, *_READ_METHODS):
        raise ValueError(
            f"turnout.hf: the checkpoint has quant_method {stored!r}, whose experts turnout cannot read. It "
            f"reads FP8, MXFP8, MXFP4, NVFP4 and INT4 from {', '.join(map(repr, _READ_METHODS))} and 'mxfp4'"
        )
    is_foreign = stored != METHOD and not (is_ours and given.format)
    if is_foreign:
        vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
        config.quantization_config, given = TurnoutConfig(None).to_dict(), None
    quantizer, *rest = original(config, given, *args, **kwargs)
    quantizer.is_own_format = not is_foreign
    return quantizer, *rest


def _load_state(
    original: Callable[..., Any],
    model: Any,
    state_dict: Any,
    load_config: Any,
    disk_offload_index: Any = None,
    **kwargs: Any,
) -> Any:
    quantizer, modules = load_config.hf_quantizer, packed_modules(model)
    if quantizer is None and asks_for_turnout(model.config):
        expected = model.state_dict()
        if scale := next((n for n in state_dict if _EXPERTS_SCALE.search(n) and n not in expected), None):
            raise ValueError(
                f"turnout.hf: the checkpoint has {scale}, and no known quantization_config. Do not pass "
                "quantization_config=None, which hides the checkpoint's own. If it has none, pass "
                "quantization_config=TurnoutConfig(None) to keep its experts packed"
            )
    is_adapter = hasattr(model, "hf_quantizer")  # The model itself has been loaded.
    if not isinstance(quantizer, TurnoutQuantizer) or is_adapter:
        return original(model, state_dict, load_config, disk_offload_index, **kwargs)

    parameters = []
    for path, module in modules.items():
        for name, packing in module.frozen_weights.items():
            for parameter in packing.names(name).values():
                set_like(module, parameter, getattr(module, parameter), getattr(module, name))
                parameters.append(f"{path}.{parameter}")
    # A layer that stays on the disk is read from the checkpoint itself, unless this index lacks it.
    on_disk, replaced = disk_offload_index or {}, getattr(quantizer.stored, "replaced", ())
    for name in [
        n for n, place in on_disk.items() if n in parameters or place.get("weight_name") in replaced
    ]:
        del on_disk[name]
    loaded: set[str] = set()
    if stored := quantizer.stored:
        quantizer.stored, load_config = None, dataclasses.replace(load_config, hf_quantizer=None)
        as_named = dataclasses.replace(load_config, weight_mapping=[])
        report, _ = original(model, stored.packed, as_named, disk_offload_index, **kwargs)
        loaded = set(parameters) - report.missing_keys
        state_dict = {n: t for n, t in state_dict.items() if n not in stored.replaced} | stored.dequantized
    report, offloaded = original(model, state_dict, load_config, disk_offload_index, **kwargs)
    report.missing_keys -= loaded
    # transformers would only warn of a missing tensor, and leave it uninitialized.
    absent = sorted(name for name in report.missing_keys if EXPERTS_TENSOR.match(name))
    if missing := [name for name in parameters if name in report.missing_keys] or absent:
        reason = report.conversion_errors.get(missing[0], "the checkpoint lacks it")
        raise ValueError(f"turnout.hf: {missing[0]} could not be loaded: {reason}")
    for name in parameters:  # Those that stay on the disk are not marked.
        setattr(model.get_parameter(name), _private.INITIALIZED, True)
    setattr(model, _private.CONVERSIONS, without_experts(getattr(model, _private.CONVERSIONS)))
    return report, offloaded


def register() -> None:
    _private.wrap("choose_quantizer", _choose_quantizer)
    _private.wrap("load_state", _load_state)
