"""Matches a quantized checkpoint with a model. The experts stay packed, and other weights are dequantized.

The result is a view of the checkpoint, in tensors that are read when transformers' loader asks for them.
"""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from turnout._checkpoints.folder import Checkpoint
from turnout._checkpoints.integers import find_integers
from turnout._checkpoints.layers import EXPERTS_TENSOR, Source, find_layer, is_separate
from turnout._checkpoints.layouts import CODES, FLOATS, Matrices
from turnout._checkpoints.packing import Shape, StoredWeight
from turnout.hf import _private
from turnout.hf._weights import as_stored, mark_packed, placeholder, traits_of, wrap_parts

_UNQUANTIZED = (*FLOATS, "float64")
# What a model may do to its experts' tensors on loading, since the reader does the same.
_STACKING = {"MergeModulelist", "Concatenate", "Transpose"}
_EXPERTS_CODES = re.compile(rf"\d+\.\w+\.({'|'.join(CODES)})|(gate_up|up|down)_proj")
_FUSED_BIAS = re.compile(r"(gate_up|up|down)_proj_bias")
_NOT_THE_WEIGHTS = ("bias", "k_scale", "v_scale", "output_scale")


class Deferred:
    """Stands in for a slice of a safetensors file."""

    def __init__(self, shape: Shape, read: Callable[[], Tensor]) -> None:
        self.shape, self._read = torch.Size(shape), read

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        whole = self._read()
        part = whole[index]
        return whole if part.shape == whole.shape else part.clone()


def _stored_array(weight: StoredWeight, array: str) -> Tensor:
    return as_stored(weight.packing, array, weight.read(array))


def _dequantized(weight: StoredWeight, dtype: torch.dtype) -> Tensor:
    arrays = {array: weight.read(array)[:, 0] for array in weight.shapes}
    return wrap_parts(weight.packing, arrays).mT.dequantize(dtype)[0]


class StoredModel:
    """Gives `model`, which is still on the meta device, the packed parameters that its files call for.

    Attributes:
        packed: those parameters' values, by the model's names.
        dequantized: the other quantized weights, by the checkpoint's names.
        replaced: the checkpoint's tensors that these two stand for.
    """

    def __init__(
        self, model: Any, files: Sequence[str], conversions: Sequence[Any], dtype: torch.dtype
    ) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError("turnout.hf: packed experts load only from safetensors files")
        self._checkpoint = Checkpoint(Path(files[0]).parent, "pt", files)
        self._model, self._state, self._dtype = model, model.state_dict(), dtype
        self._converters = [c for c in conversions if isinstance(c, _private.WeightConverter)]
        self._renamings = [c for c in conversions if not isinstance(c, _private.WeightConverter)]
        self.packed: dict[str, Deferred] = {}
        self.dequantized: dict[str, Deferred] = {}
        self.replaced: set[str] = set()

        layers, matrices = defaultdict(list), defaultdict(dict)  # type: ignore[var-annotated]
        for name in self._checkpoint.shard_of:
            if match := EXPERTS_TENSOR.match(name):
                layers[match[1] + "."].append(name.removeprefix(match[1] + "."))
            owner, _, last = name.rpartition(".")
            matrices[owner][last] = name
        for prefix, names in layers.items():
            self._pack(Source(self._checkpoint, prefix, names, range))
        for owner, tensors in matrices.items():
            if not self.replaced.intersection(tensors.values()):
                self._dequantize(owner, tensors)

    def _target(self, name: str) -> tuple[str | None, set[str]]:
        """The model's tensor that transformers would load `name` into, and the operations on the way."""
        prefix = self._model.base_model_prefix
        for renamings, converters in ((self._renamings, self._converters), ([], [])):
            target, pattern = _private.rename_source_key(name, renamings, converters, prefix, self._state)
            if target in self._state:
                used: Any = next((c.operations for c in converters if pattern in c.source_patterns), [])
                return target, {type(operation).__name__ for operation in used}
        return None, set()

    def _pack(self, source: Source) -> None:
        codes = [name for name in source.names if _EXPERTS_CODES.fullmatch(name)]
        if all(source.entry(name).dtype in _UNQUANTIZED for name in codes):
            return
        plain = re.sub(r"\.\w+$", ".weight", codes[0])
        target, operations = self._target(source.prefix + plain)
        target = target or self._target(source.prefix + "down_proj")[0]
        name = (target or "").rpartition(".")[0]
        if not target or not (traits := traits_of(module := self._model.get_submodule(name))):
            return  # Linear layers, or experts that the model does not have, such as DeepSeek's extra layer.
        differs = is_separate(source) and (traits.has_bias or not traits.is_concatenated)
        biases = [name for name in source.names if name.endswith(".bias")]  # GPTQ's writers add zeros.
        if differs or operations - _STACKING or any(source.entry(name).read().any() for name in biases):
            raise ValueError(f"turnout.hf: {source.prefix}* are arranged in a way that cannot stay packed")

        sizes = {weight: tuple(getattr(module, weight).shape) for weight in traits.names}
        names = [
            name for name in source.names if not _FUSED_BIAS.fullmatch(name)
        ]  # transformers loads those.
        count = sizes["down_proj"][0]
        layer = find_layer(source._replace(names=names, choose=lambda found: range(max(found, count))))
        for weight, stored in zip(traits.names, layer[:2], strict=True):
            wanted = (count, *sizes[weight][:0:-1]) if traits.is_transposed else sizes[weight]
            if stored.size != wanted:
                raise ValueError(
                    f"turnout.hf: the model's {name}.{weight} is {list(wanted)} (experts, out, in), and the "
                    f"checkpoint's is {list(stored.size)}"
                )
            for array, parameter in stored.packing.names(weight).items():
                empty = placeholder(stored.packing, array, stored.shapes[array])
                module.register_parameter(parameter, empty)
                read = functools.partial(_stored_array, stored, array)
                self.packed[f"{name}.{parameter}"] = Deferred(empty.shape, read)
        packings = dict(zip(traits.names, (layer.up.packing, layer.down.packing), strict=True))
        mark_packed(module, self._model.config.get_text_config(), packings)
        self.replaced.update(source.prefix + name for name in names)

    def _dequantize(self, owner: str, tensors: dict[str, str]) -> None:
        checkpoint = self._checkpoint
        for last, name in tensors.items():
            if last.endswith(("scale", "scale_inv")) or checkpoint[name].dtype in _UNQUANTIZED:
                continue
            target, _ = self._target(f"{owner}.weight" if last in CODES else name)
            if target is None or not self._state[target].is_floating_point():
                continue
            if last not in CODES or traits_of(self._model.get_submodule(target.rpartition(".")[0])):
                if last in CODES or checkpoint[name].dtype.startswith("float8"):
                    raise ValueError(f"turnout.hf: {name} is quantized in a layout that cannot stay packed")
                continue
            own = {last: name for last, name in tensors.items() if last not in _NOT_THE_WEIGHTS}

            def first(tensor: str) -> Any:
                return checkpoint[f"{owner}.{tensor}"]

            matrix = Matrices(own, lambda tensor: [[first(tensor)]], first)
            self.dequantized[f"{owner}.weight"] = self._deferred_values(matrix)
            self.replaced.update(own.values())
            if (
                (bias := tensors.get("bias"))
                and not self._target(bias)[0]
                and not checkpoint[bias].read().any()
            ):
                self.replaced.add(bias)
            return

    def _deferred_values(self, matrix: Matrices) -> Deferred:
        if integers := find_integers(matrix, self._checkpoint.quantization):
            read = integers.values()
            return Deferred(integers.size(), lambda: read().to(self._dtype))
        weight = matrix.weight(*matrix.size())
        return Deferred(weight.size[1:], functools.partial(_dequantized, weight, self._dtype))
