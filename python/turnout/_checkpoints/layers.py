"""How checkpoints arrange one layer's experts: tensors for each expert, or for all together.

An arrangement is a function that finds and checks the layer's tensors and reads none of them.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

from turnout._checkpoints.folder import Checkpoint
from turnout._checkpoints.integers import find_integers
from turnout._checkpoints.layouts import E8M0, FLOATS, Matrices, arrays_of, check, dtype_in, shape_of
from turnout._checkpoints.packing import PACKINGS, VERSION, Packing, StoredWeight
from turnout._checkpoints.safetensors import Entry
from turnout._quant.formats import FORMATS

# A weight of some layer's experts. The group is the experts' name.
EXPERTS_TENSOR = re.compile(r"((?:.*\.)?experts)\.(?:\d+\.|(?:gate_up|up|down)_proj)")
GPT_OSS_TENSORS = tuple(f"{p}_proj_{t}" for p in ("gate_up", "down") for t in ("blocks", "scales", "bias"))
_SEPARATE = re.compile(r"(\d+)\.(\w+)\.(.+)")
_PROJECTION_NAMES = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_SHOWN_METHODS = ("quant_method", "format", "checkpoint_format", "version", "quant_algo")


class StoredLayer(NamedTuple):
    up: StoredWeight
    down: StoredWeight
    biases: Callable[[], tuple[Any, Any]]
    """Reads those of up and down, each [experts, out] or None."""


class Source(NamedTuple):
    """The tensors of one layer's experts."""

    checkpoint: Checkpoint
    prefix: str
    names: list[str]
    """Without the prefix."""
    choose: Callable[[int], range]
    """Gives the experts to read, from how many there are."""

    def entry(self, name: str) -> Entry:
        return self.checkpoint[self.prefix + name]

    def refuse_all_but(self, known: Any) -> None:
        """Another tensor, such as AWQ's `pre_quant_scale`, would change what the weights mean."""
        if unknown := sorted(set(self.names) - set(known)):
            raise ValueError(f"{self.prefix}{unknown[0]} is no part of a layout that turnout reads")

    def run(self, name: str, chosen: range) -> Any:
        """A copy of some experts' share of a tensor."""
        entry = self.entry(name)
        return arrays_of(entry).stack(list(entry.read()[chosen.start : chosen.stop]))

    def biases(self, up: str, chosen: range) -> tuple[Any, Any]:
        names = f"{up}_bias", "down_proj_bias"
        up_bias, down_bias = (self.run(name, chosen) if name in self.names else None for name in names)
        return up_bias, down_bias


def check_gpt_oss(find: Callable[[str], Entry]) -> int:
    """Checks a layer's six tensors, which `find` gives by their last names, and counts its experts."""
    count, hidden, width_blocks, _ = shape_of(find("down_proj_blocks"), 4)
    for name, rows, blocks in (("gate_up", 64 * width_blocks, hidden // 32), ("down", hidden, width_blocks)):
        check(find(f"{name}_proj_blocks"), ["uint8"], (count, rows, blocks, 16))
        check(find(f"{name}_proj_scales"), E8M0, (count, rows, blocks))
        check(find(f"{name}_proj_bias"), FLOATS, (count, rows))
    return count


def _as_stored(
    source: Source, packing: Packing, names: dict[str, str], shapes: Any, run: range
) -> StoredWeight:
    """A weight whose arrays lie in the file as turnout uses them, but for their shapes and types."""
    shapes = {array: (len(run), *shape) for array, shape in shapes.items()}

    def read(array: str) -> Any:
        xp = arrays_of(source.entry(names[array]))
        kind = dtype_in(xp, packing.dtype(array))
        return source.run(names[array], run).view(kind).reshape(shapes[array])

    return StoredWeight(packing, shapes, read)


def _gpt_oss(source: Source) -> StoredLayer:
    chosen = source.choose(check_gpt_oss(source.entry))
    source.refuse_all_but(GPT_OSS_TENSORS)

    def weight(name: str) -> StoredWeight:
        names = {"data": f"{name}_blocks", "scale": f"{name}_scales"}
        _, rows, blocks = source.entry(names["scale"]).shape
        shapes = {"data": (1, rows, 16 * blocks), "scale": (1, rows, blocks)}
        return _as_stored(source, Packing("mxfp4", (1, 32)), names, shapes, chosen)

    biases = functools.partial(source.biases, "gate_up_proj", chosen)
    return StoredLayer(weight("gate_up_proj"), weight("down_proj"), biases)


def _up_name(source: Source) -> str:
    return "up_proj" if any(name.startswith("up_proj") for name in source.names) else "gate_up_proj"


def _saved_by_turnout(source: Source) -> StoredLayer:
    if (version := source.checkpoint.quantization.get("version", VERSION)) != VERSION:
        raise ValueError(
            f"the experts have format version {version!r}, and this turnout reads up to {VERSION}"
        )
    up, count = _up_name(source), shape_of(source.entry("down_proj"), 4)[0]
    chosen, weights, known = source.choose(count), [], []
    for name in (up, "down_proj"):
        _, parts, rows, row_bytes = shape_of(source.entry(name), 4)
        packing = max(PACKINGS, key=lambda p: sum(n in source.names for n in p.names(name).values()))
        names = packing.names(name)
        if names["scale"] not in source.names:
            raise ValueError(f"{source.prefix}{name}_scale_... is missing from {source.checkpoint.path}")
        runs = source.entry(names[packing.global_role]).shape[-1:] if packing.global_role else ()
        own = packing.shapes(rows, row_bytes * 8 // FORMATS[packing.format].bits, *runs)
        shapes = {array: (parts, *shape) for array, shape in own.items()}
        for array, shape in shapes.items():
            stored_type, stored_shape = packing.stored(array, (count, *shape))
            check(source.entry(names[array]), [stored_type], stored_shape)
        weights.append(_as_stored(source, packing, names, shapes, chosen))
        known += [*names.values(), f"{name}_bias"]
    source.refuse_all_but(known)
    return StoredLayer(weights[0], weights[1], functools.partial(source.biases, up, chosen))


def _layer(source: Source, up: Matrices, down: Matrices, halves: int) -> StoredLayer:
    """`halves` is 2 where one matrix holds both gates and ups."""
    downs, ups = (find_integers(own, source.checkpoint.quantization) or own for own in (down, up))
    hidden, width = downs.size()
    weights = ups.weight(halves * width, hidden), downs.weight(hidden, width)
    return StoredLayer(*weights, lambda: (up.bias(halves * width), down.bias(hidden)))


def _fused(source: Source) -> StoredLayer:
    """`gate_up_proj`, `gate_up_proj_scale_inv` and so on, as [experts, out, in] or [experts, in, out]."""
    up, down = _up_name(source), "down_proj"
    source.refuse_all_but(name for name in source.names if name.startswith((up, down)))
    count, *sides = shape_of(source.entry(down), 3)
    is_in_out = up == "gate_up_proj" and shape_of(source.entry(up), 3)[1:] == (sides[1], 2 * sides[0])
    transposes = is_in_out and source.entry(down).dtype.startswith("float8")
    chosen = source.choose(count)

    def matrices(projection: str) -> Matrices:
        endings = [name.removeprefix(projection) for name in source.names if name.startswith(projection)]
        is_weights = re.compile(r"$|_scale").match
        names = {
            (f"weight{end}" if is_weights(end) else end[1:]): source.prefix + projection + end
            for end in endings
        }

        def find(tensor: str) -> list[list[Entry]]:
            entry = source.checkpoint[
                names.get(tensor, source.prefix + projection + tensor.removeprefix("weight"))
            ]
            if entry.shape[:1] != (count,):
                raise ValueError(f"{entry.name} must have {count} experts, got shape {list(entry.shape)}")
            flips = transposes and len(entry.shape) == 3
            shape = entry.shape[:0:-1] if flips else entry.shape[1:]
            return [[entry._replace(shape=shape, expert=expert, transposed=flips)] for expert in chosen]

        return Matrices(names, find, lambda tensor: find(tensor)[0][0])

    return _layer(source, matrices(up), matrices(down), 2 if up == "gate_up_proj" else 1)


def _separate(source: Source) -> StoredLayer:
    """Tensors for each projection of each expert, such as `3.up_proj.weight`."""
    found = [match for name in source.names if (match := _SEPARATE.fullmatch(name))]
    present = {match[2] for match in found}
    gate, up, down = max(_PROJECTION_NAMES, key=lambda known: len(present & set(known)))
    source.refuse_all_but(match[0] for match in found if match[2] in (gate, up, down))
    chosen = source.choose(1 + max(int(match[1]) for match in found))
    examples: dict[str, dict[str, str]] = defaultdict(dict)
    for match in found:
        examples[match[2]][match[3]] = source.prefix + match[0]

    def matrices(*projections: str) -> Matrices:
        tensors = {tensor: name for part in projections for tensor, name in examples[part].items()}

        def find(tensor: str) -> list[list[Entry]]:
            return [[source.entry(f"{e}.{part}.{tensor}") for part in projections] for e in chosen]

        def first(tensor: str) -> Entry:
            return source.entry(f"{chosen.start}.{projections[0]}.{tensor}")

        return Matrices(tensors, find, first)

    return _layer(source, matrices(gate, up) if gate in present else matrices(up), matrices(down), 1)


def is_gpt_oss(source: Source) -> bool:
    return any(name in source.names for name in GPT_OSS_TENSORS if not name.endswith("bias"))


def is_separate(source: Source) -> bool:
    return any(map(_SEPARATE.fullmatch, source.names))


def _is_turnouts(source: Source) -> bool:
    return "down_proj" in source.names and len(source.entry("down_proj").shape) == 4


# The first arrangement whose test passes is taken.
_ARRANGEMENTS = (
    (is_gpt_oss, _gpt_oss),
    (is_separate, _separate),
    (_is_turnouts, _saved_by_turnout),
    (lambda source: True, _fused),
)


def find_layer(source: Source) -> StoredLayer:
    quantization = source.checkpoint.quantization
    try:
        for key in ("transform_config", "rotation"):
            if quantization.get(key):
                raise ValueError(f"{source.checkpoint.path} rotates its weights, as its {key} says")
        return next(find for applies, find in _ARRANGEMENTS if applies(source))(source)
    except ValueError as error:
        stated = ", ".join(f"{key} {quantization[key]!r}" for key in _SHOWN_METHODS if quantization.get(key))
        raise ValueError(f"{error} (the checkpoint has {stated})" if stated else str(error)) from None
