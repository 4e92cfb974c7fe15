"""One layer's quantized experts, from a checkpoint to the arguments of `experts`, for every framework."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from turnout._checkpoints.defaults import is_positive, read_defaults
from turnout._checkpoints.folder import Checkpoint
from turnout._checkpoints.layers import EXPERTS_TENSOR, Source, find_layer, is_gpt_oss, is_separate
from turnout._checkpoints.packing import StoredWeight
from turnout._checkpoints.safetensors import Library, PathLike

EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_ROUTERS = ("gate.weight", "router.weight")  # Beside the experts, with a row for each.


class Framework(NamedTuple):
    """How a framework makes arrays and `Quantized` weights."""

    library: Library
    array: Callable[[Any, Any], Any]
    """Moves an array from the host, and converts it to the type that it is given, unless that is None."""
    from_parts: Callable[..., Any]
    dtype: Any
    """Of the activations."""

    def weight(self, stored: StoredWeight) -> Any:
        """[E, in, out], or a (gate, up) pair of them."""
        format, block = stored.packing.format, stored.packing.block
        host = {name: stored.read(name) for name in stored.shapes}
        parts = []
        for part in range(stored.shapes["data"][1]):
            arrays = {name: self.array(array[:, part], None) for name, array in host.items()}
            parts.append(self.from_parts(format, **arrays, block=block, batch_dim=0, dtype=self.dtype).mT)
        return parts[0] if len(parts) == 1 else tuple(parts)


def _layer_number(name: str) -> int | None:
    found = re.search(r"(?:^|\.)(\d+)\.", name)
    return int(found[1]) if found else None


def _find_prefix(checkpoint: Checkpoint, layer: int | str) -> str:
    """What the names of the layer's experts start with, up to and with the dot."""
    if isinstance(layer, bool) or not isinstance(layer, int | str):
        raise TypeError(f"load_experts: layer must be a number or the experts' name, got {layer!r}")
    if isinstance(layer, str):
        prefix = layer.removesuffix(".") + "." if layer else ""
        if any(name.startswith(prefix) for name in checkpoint.shard_of):
            return prefix
    known = list(dict.fromkeys(m[1] for name in checkpoint.shard_of if (m := EXPERTS_TENSOR.match(name))))
    found = [name for name in known if str(_layer_number(name)) == str(layer)]
    if len(found) > 1:
        raise ValueError(f"load_experts: layer {layer} has several experts, so name one of {found}")
    if not found:
        others = f"{len(known)} layers, such as {known[0]!r}" if known else "none"
        raise ValueError(
            f"load_experts: {checkpoint.path} has no experts in layer {layer!r}; it has {others}"
        )
    return found[0] + "."


def _stated_count(checkpoint: Checkpoint, prefix: str) -> int | None:
    """How many experts the layer has, by anything but its own tensors, of which the last may be absent."""
    for key in EXPERT_COUNTS:
        if type(stated := checkpoint.config.get(key)) is int:
            return stated
    if listed := [m[1] for n in checkpoint.listed() if (m := re.match(re.escape(prefix) + r"(\d+)\.", n))]:
        return 1 + max(map(int, listed))
    routers = [prefix.removesuffix("experts.") + name for name in _ROUTERS]
    shapes = [checkpoint[name].shape for name in routers if checkpoint.lacks_shards and name in checkpoint]
    return min(shapes[0]) if shapes and len(shapes[0]) == 2 else None


def _choose(source: Source, experts: range | None, count: int) -> range:
    if experts is not None and not isinstance(experts, range):
        raise TypeError(f"load_experts: experts must be a range, got {type(experts).__name__}")
    if is_separate(source):
        checkpoint, layer = source.checkpoint, _layer_number(source.prefix) or 0
        stated = _stated_count(checkpoint, source.prefix)
        is_last = all((_layer_number(name) or 0) <= layer for name in checkpoint.shard_of)
        if stated is None and experts is None and checkpoint.lacks_shards and is_last:
            raise ValueError(
                f"load_experts: {checkpoint.path} is only some of a model's shards, and ends after expert "
                f"{count - 1}. Give the model's folder, or experts=range({count}) if that is all of them"
            )
        count = max(count, stated or 0)
    if experts is not None and (experts.step != 1 or not 0 <= experts.start < experts.stop <= count):
        raise ValueError(f"load_experts: experts must be a run of the layer's {count}, got {experts}")
    return range(count) if experts is None else experts


def _gpt_oss_options(checkpoint: Checkpoint) -> dict[str, Any]:
    options: dict[str, Any] = {"activation": "swiglu_oai", "interleaved": True}
    for option in ("alpha", "limit"):
        if (key := f"swiglu_{option}") in checkpoint.config and checkpoint.is_whole_model:
            if not is_positive(value := checkpoint.config[key]):
                raise ValueError(f"{checkpoint.config_path}: {key} must be a positive number, got {value!r}")
            options[option] = float(value)
    return options


def read_experts(
    path: PathLike, layer: int | str, experts: range | None, framework: Framework
) -> dict[str, Any]:
    """What `load_experts` returns."""
    checkpoint = Checkpoint(path, framework.library)
    prefix = _find_prefix(checkpoint, layer)
    names = [name.removeprefix(prefix) for name in checkpoint.shard_of if name.startswith(prefix)]
    source = Source(checkpoint, prefix, names, range)
    stored = find_layer(source._replace(choose=functools.partial(_choose, source, experts)))
    arguments = {"w_up": framework.weight(stored.up), "w_down": framework.weight(stored.down)}
    for name, bias in zip(("b_up", "b_down"), stored.biases(), strict=True):
        if bias is not None:
            arguments[name] = framework.array(bias, framework.dtype)

    if is_gpt_oss(source):
        arguments |= _gpt_oss_options(checkpoint)
    elif checkpoint.config.get("model_type") == "gpt_oss" and not is_separate(source):
        arguments["interleaved"] = True
    is_gated = stored.up.size[1] != stored.down.size[2]
    defaults = read_defaults(checkpoint.config, _layer_number(prefix), is_gated, is_gpt_oss(source))
    if defaults and (defaults.unsupported or any(name not in arguments for name, _ in defaults.options)):
        arguments["defaults"] = defaults
    return arguments if experts is None else arguments | {"expert_offset": experts.start}
