"""One layer's quantized experts, from a checkpoint to the arguments of `experts`, for every framework.

docs/checkpoints.md lists the layouts. They are told apart by their tensors' names and types. Codes and scales
are stacked as they are stored, so nothing is quantized again.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from turnout._checkpoints.folder import Checkpoint
from turnout._checkpoints.safetensors import Entry, Library, PathLike
from turnout._quant.layout import TILE_SIDE

_FLOATS = ("float32", "bfloat16", "float16")
_GPT_OSS_TENSORS = tuple(f"{p}_proj_{t}" for p in ("gate_up", "down") for t in ("blocks", "scales", "bias"))
_EXPERTS_PREFIX = re.compile(r"((?:.*\.)?experts)\.(?:\d+\.|gate_up_proj|down_proj)")
_PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_ACTIVATION_SCALES = ("input_scale", "input_global_scale")  # Activations stay unquantized, and need none.
_EXPERT_COUNTS = ("n_routed_experts", "num_local_experts", "num_experts")


class Framework(NamedTuple):
    """How a framework makes arrays and `Quantized` weights."""

    library: Library
    stack: Callable[[list[Any]], Any]
    array: Callable[[Any, Any], Any]
    """Moves an array from the host, and converts it to the type that it is given, unless that is None."""
    from_parts: Callable[..., Any]
    float32: Any
    dtype: Any
    """Of the activations."""

    def weight(self, format: str, codes: Any, scales: Any, **options: Any) -> Any:
        """[E, in, out], from codes [E, out, in]."""
        scale = self.array(scales, self.float32 if format == "fp8" else None)
        parts = (format, self.array(codes, None), scale)
        return self.from_parts(*parts, batch_dim=0, dtype=self.dtype, **options).mT


class _Layout(NamedTuple):
    """The tensors of one projection of one expert."""

    format: str
    codes: str
    code_type: str
    scale: str
    global_scale: str | None = None
    global_role: str = ""


_LAYOUTS = (
    _Layout("nvfp4", "weight_packed", "uint8", "weight_scale", "weight_global_scale", "divisor"),
    _Layout("nvfp4", "weight", "uint8", "weight_scale", "weight_scale_2", "multiplier"),
    _Layout("fp8", "weight", "float8_e4m3fn", "weight_scale_inv"),
)


def _check(entry: Entry, dtypes: Sequence[str], *shapes: Sequence[int]) -> Entry:
    if entry.dtype not in dtypes or entry.shape not in map(tuple, shapes):
        wanted = f"{' or '.join(dtypes)} of shape {' or '.join(str(list(shape)) for shape in shapes)}"
        raise ValueError(f"{entry.name} must be {wanted}, got {entry.dtype} {list(entry.shape)}")
    return entry


def _shape(entry: Entry, rank: int) -> tuple[int, ...]:
    if len(entry.shape) != rank:
        raise ValueError(f"{entry.name} must have {rank} axes, got shape {list(entry.shape)}")
    return entry.shape


def _find_prefix(checkpoint: Checkpoint, layer: int | str) -> str:
    """What the names of the layer's experts start with, up to and with the dot."""
    if isinstance(layer, bool) or not isinstance(layer, int | str):
        raise TypeError(f"load_experts: layer must be a number or the experts' name, got {layer!r}")
    if isinstance(layer, str):
        prefix = layer.removesuffix(".") + "." if layer else ""
        if any(name.startswith(prefix) for name in checkpoint.shard_of):
            return prefix
    known = list(dict.fromkeys(m[1] for name in checkpoint.shard_of if (m := _EXPERTS_PREFIX.match(name))))
    found = [name for name in known if re.findall(r"(?:^|\.)(\d+)\.", name)[:1] == [str(layer)]]
    if len(found) > 1:
        raise ValueError(f"load_experts: layer {layer} has several experts, so name one of {found}")
    if not found:
        others = f"{len(known)} layers, such as {known[0]!r}" if known else "none"
        raise ValueError(
            f"load_experts: {checkpoint.path} has no experts in layer {layer!r}; it has {others}"
        )
    return found[0] + "."


def _choose(experts: range | None, count: int) -> range:
    if experts is None:
        return range(count)
    if not isinstance(experts, range):
        raise TypeError(f"load_experts: experts must be a range, got {type(experts).__name__}")
    if experts.step != 1 or not 0 <= experts.start < experts.stop <= count:
        raise ValueError(f"load_experts: experts must be a run of the layer's {count}, got {experts}")
    return experts


def _refuse_unknown(names: Sequence[str], known: Sequence[str]) -> None:
    """Another tensor, such as AWQ's `pre_quant_scale`, would change what the weights mean."""
    if unknown := sorted(set(names) - set(known)):
        raise ValueError(f"{unknown[0]} is no part of a layout that turnout reads")


def check_gpt_oss(find: Callable[[str], Entry]) -> int:
    """Checks a layer's six tensors, which `find` gives by their last names, and counts its experts."""
    count, hidden, width_blocks, _ = _shape(find("down_proj_blocks"), 4)
    for name, rows, blocks in (("gate_up", 64 * width_blocks, hidden // 32), ("down", hidden, width_blocks)):
        _check(find(f"{name}_proj_blocks"), ["uint8"], (count, rows, blocks, 16))
        _check(find(f"{name}_proj_scales"), ["uint8", "float8_e8m0fnu"], (count, rows, blocks))
        _check(find(f"{name}_proj_bias"), _FLOATS, (count, rows))
    return count


def _gpt_oss(
    checkpoint: Checkpoint, prefix: str, names: list[str], experts: range | None, framework: Framework
) -> dict[str, Any]:
    count = check_gpt_oss(lambda name: checkpoint[prefix + name])
    _refuse_unknown(names, [prefix + name for name in _GPT_OSS_TENSORS])
    chosen = _choose(experts, count)

    def read(name: str) -> Any:
        return framework.stack(list(checkpoint[prefix + name].read()[chosen.start : chosen.stop]))

    arguments: dict[str, Any] = {"activation": "swiglu_oai", "interleaved": True}
    for role, name in (("up", "gate_up_proj"), ("down", "down_proj")):
        blocks = read(f"{name}_blocks")
        codes = blocks.reshape(*blocks.shape[:2], -1)
        arguments[f"w_{role}"] = framework.weight("mxfp4", codes, read(f"{name}_scales"))
        arguments[f"b_{role}"] = framework.array(read(f"{name}_bias"), framework.dtype)
    for option in ("alpha", "limit"):
        if (key := f"swiglu_{option}") in checkpoint.config:
            if type(value := checkpoint.config[key]) not in (int, float) or not value > 0:
                raise ValueError(f"{checkpoint.config_path}: {key} must be a positive number, got {value!r}")
            arguments[option] = float(value)
    return arguments


class _SeparateExperts:
    """A layer that stores tensors for each projection of each expert, as `3.up_proj.weight`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        prefix: str,
        names: list[str],
        experts: range | None,
        framework: Framework,
    ) -> None:
        self.checkpoint, self.prefix, self.framework = checkpoint, prefix, framework
        pattern = re.compile(re.escape(prefix) + r"(\d+)\.(\w+)\.(.+)")
        found = [match for name in names if (match := pattern.fullmatch(name))]
        if not found:
            raise ValueError(f"{names[0]} is no part of a quantized layout that turnout reads")
        self.chosen = _choose(experts, self._count(1 + max(int(match[1]) for match in found)))
        self.present = {(match[2], match[3]) for match in found}
        projections = {projection for projection, _ in self.present}
        gate, up, self.down = max(_PROJECTION_NAMES, key=lambda known: len(projections & set(known)))
        self.ups = [gate, up] if gate in projections else [up]
        self.layout = layout = self._find_layout()
        tensors = (layout.codes, layout.scale, layout.global_scale, "bias", *_ACTIVATION_SCALES)
        _refuse_unknown(names, [m[0] for m in found if m[2] in (gate, up, self.down) and m[3] in tensors])

    def _count(self, seen: int) -> int:
        """By the configuration if it says, so that the absence of the last experts is noticed."""
        key = next((key for key in _EXPERT_COUNTS if self.checkpoint.config.get(key) is not None), None)
        stated = self.checkpoint.config[key] if key else None
        return max(seen, stated) if isinstance(stated, int) else seen

    def _first(self, projection: str, tensor: str) -> Entry:
        return self.checkpoint[f"{self.prefix}{self.chosen.start}.{projection}.{tensor}"]

    def _find_layout(self) -> _Layout:
        tensors = {tensor for _, tensor in self.present}
        name = "weight_packed" if "weight_packed" in tensors else "weight"
        codes = self._first(self.down, name)
        for layout in _LAYOUTS:
            if (layout.codes, layout.code_type) == (name, codes.dtype):
                return layout
        raise ValueError(f"{codes.name} must hold NVFP4 (uint8) or block FP8 (E4M3) codes, got {codes.dtype}")

    def _stack(
        self, projections: list[str], tensor: str, dtypes: Sequence[str], *shapes: tuple[int, ...]
    ) -> Any:
        """[E, the projections' rows, ...]. The first of `shapes` is how a tensor counts."""
        dtype = _check(self._first(projections[0], tensor), dtypes, *shapes).dtype
        names = [f"{self.prefix}{expert}.{part}.{tensor}" for expert in self.chosen for part in projections]
        each = [_check(self.checkpoint[name], [dtype], *shapes).read().reshape(shapes[0]) for name in names]
        return self.framework.stack(each).reshape(len(self.chosen), -1, *shapes[0][1:])

    def _nvfp4(self, projections: list[str], rows: int, cols: int) -> Any:
        layout, framework = self.layout, self.framework
        scales = self._stack(projections, layout.scale, ["float8_e4m3fn", "uint8"], (rows, -(-cols // 16)))
        global_scales = self._stack(projections, str(layout.global_scale), _FLOATS, (1,), ())
        codes = self._stack(projections, layout.codes, [layout.code_type], (rows, cols // 2))
        role = {layout.global_role: framework.array(global_scales, framework.float32)}
        return framework.weight("nvfp4", codes, scales, **role)

    def _block_fp8(self, projections: list[str], rows: int, cols: int) -> Any:
        if (
            len(projections) == 2 and rows % TILE_SIDE
        ):  # A block would span the gates' end and the ups' start.
            return tuple(self._block_fp8([projection], rows, cols) for projection in projections)
        blocks = (-(-rows // TILE_SIDE), -(-cols // TILE_SIDE))
        scales = self._stack(projections, self.layout.scale, [*_FLOATS, "float8_e8m0fnu"], blocks)
        codes = self._stack(projections, self.layout.codes, [self.layout.code_type], (rows, cols))
        return self.framework.weight("fp8", codes, scales, block=(TILE_SIDE, TILE_SIDE))

    def arguments(self) -> dict[str, Any]:
        is_fp8 = self.layout.format == "fp8"
        hidden, row_bytes = _shape(self._first(self.down, self.layout.codes), 2)
        width = row_bytes if is_fp8 else 2 * row_bytes
        read_weight = self._block_fp8 if is_fp8 else self._nvfp4
        arguments = {}
        for role, projections, shape in (
            ("up", self.ups, (width, hidden)),
            ("down", [self.down], (hidden, width)),
        ):
            arguments[f"w_{role}"] = read_weight(projections, *shape)
            if any((projection, "bias") in self.present for projection in projections):
                biases = self._stack(projections, "bias", _FLOATS, shape[:1])
                arguments[f"b_{role}"] = self.framework.array(biases, self.framework.dtype)
        return arguments


def read_experts(
    path: PathLike, layer: int | str, experts: range | None, framework: Framework
) -> dict[str, Any]:
    """What `load_experts` returns."""
    checkpoint = Checkpoint(path, framework.library)
    prefix = _find_prefix(checkpoint, layer)
    names = [name for name in checkpoint.shard_of if name.startswith(prefix)]
    if any(prefix + name in checkpoint for name in _GPT_OSS_TENSORS):
        arguments = _gpt_oss(checkpoint, prefix, names, experts, framework)
    else:
        arguments = _SeparateExperts(checkpoint, prefix, names, experts, framework).arguments()
    return arguments if experts is None else arguments | {"expert_offset": experts.start}
