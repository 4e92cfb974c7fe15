"""The buffers of the expert MLP's calls, as XLA can place them.

PyTorch frees as it goes. XLA allocates all results of a program before it starts, and can lend each of them
to one temporary at a time until it is written. To peak no higher, training overwrites the pre-activations
with their gradient, and keeps its scratch in pieces that fit into the weights' gradients.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from turnout.jax._primitive import Buffers, Call, Spec

_TILE_COLUMNS = 256


def _bytes(tensor: Any) -> int:
    return int(math.prod(tensor.shape) * tensor.dtype.itemsize)


def _row_scratch(call: Call, operands: Sequence[Any], gpu: bool) -> dict[str, Spec]:
    """A buffer for the slots' rows, if the whole workspace would not fit into the gradient of `w_up`."""
    layer = dict(zip(call.operands, operands, strict=True))
    trains = not {"preactivation", "grad_preactivation"}.isdisjoint([*layer, *dict(call.results)])
    if not trains or "ids" not in layer or call.is_quantized:
        return {}
    room, whole = _bytes(layer["w_up"]), call.workspace_bytes(operands, gpu)
    if whole <= room:
        return {}
    slots, hidden, dtype = layer["ids"].size, layer["x"].shape[1], layer["x"].dtype
    full = Spec((slots, hidden), dtype)
    half = Spec((slots, min(hidden, math.ceil(hidden / 2 / _TILE_COLUMNS) * _TILE_COLUMNS)), dtype)
    # Half of the columns at a time cost two more launches. Not every pass has a use for either buffer.
    for rows in (full,) if _bytes(full) <= room else (half, full):
        rest = replace(call, results=(*call.results, ("row_scratch", rows))).workspace_bytes(operands, gpu)
        if rest + _bytes(rows) <= whole:
            return {"row_scratch": rows}
    return {}


def buffers(call: Call, operands: Sequence[Any], gpu: bool) -> Buffers:
    in_place = "grad_preactivation" in dict(call.results) and "recipe" not in dict(call.options)
    overwrites = {"preactivation": "grad_preactivation"} if in_place else {}
    return Buffers(_row_scratch(call, operands, gpu), overwrites)
