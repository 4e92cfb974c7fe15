"""Copies of weights that outlive a call: a recipe's quantized ones, and those that autocast makes."""

import contextlib
import ctypes
import functools
import math
import weakref
import zlib
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch.optim.optimizer import register_optimizer_step_post_hook

from turnout.torch import _private
from turnout.torch._arguments import addresses
from turnout.torch._data_aliases import stamp_of_aliases

Copy = TypeVar("Copy")

_SAMPLED_SIDE = 16
_PART_BYTES = 1 << 22
_STALE = "turnout: a cached weight was written to in a way that PyTorch does not record"


class _Entry(NamedTuple):
    owners: list[object]
    storages: list[weakref.ref[UntypedStorage]]
    stamp: list[tuple[int, ...]]
    witness: Tensor
    copy: Any

    def has_memory(self) -> bool:
        """FSDP frees a gathered weight by emptying its storage, which stays alive."""
        return all((storage := held()) is not None and storage.nbytes() for held in self.storages)


def _sample(w: Tensor) -> Tensor:
    """A view of a grid of each matrix's elements, as bits. Odd steps meet both gates and interleaved ups."""
    steps: list[Any] = [slice(None, None, math.ceil(length / _SAMPLED_SIDE) | 1) for length in w.shape[-2:]]
    return w.detach()[(..., *steps)].view(getattr(torch, f"int{8 * w.itemsize}"))


def _checksum(w: Tensor) -> Tensor:
    """Of the memory from the first element to the last, which is read in place."""
    begin, end = addresses(w)
    size = end - begin if w.numel() else 0
    memory = memoryview((ctypes.c_char * size).from_address(begin))
    parts = [memory[start : start + _PART_BYTES] for start in range(0, size, _PART_BYTES)]
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.tensor(list(pool.map(zlib.crc32, parts)), dtype=torch.int64, device="cpu")


def _witness(weights: Sequence[Tensor]) -> Tensor:
    """What shows a write that nothing recorded. A GPU's cache would gain little if it read everything."""
    if weights[0].is_cpu:
        return torch.cat([_checksum(w) for w in weights])
    return torch.stack([_sample(w) for w in weights])


def _is_unchanged(witness: Tensor, before: Tensor) -> bool:
    """The host does not wait for a GPU's answer, so there a change is an error."""
    if witness.is_cpu:
        return torch.equal(witness, before)
    _private.assert_async((witness == before).all(), _STALE)
    return True


@functools.cache
def _live_caches() -> "weakref.WeakSet[WeightCache]":
    """An optimizer's step empties them, since a fused one changes no weight's version."""
    caches: weakref.WeakSet[WeightCache] = weakref.WeakSet()

    def clear(*_: object) -> None:
        for cache in list(caches):
            cache._entries.clear()

    register_optimizer_step_post_hook(clear)
    return caches


def can_cache(w: Tensor) -> bool:
    """A graph that is traced or captured would replay a copy without looking at the weight again."""
    if _private.in_functorch() or _private.in_jit_trace():
        return False
    if type(w) not in (Tensor, torch.nn.Parameter) or w.is_meta or w.is_inference():
        return False
    return not (w.is_cuda and torch.cuda.is_current_stream_capturing())


class WeightCache:
    """An entry goes with its weights' memory, and is made anew after a change. A copy of a cache is empty."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}
        _live_caches().add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def get(self, weights: Sequence[Tensor], kind: Hashable, make: Callable[[], Copy]) -> Copy:
        """What `make` gives for these weights, or gave before. Each call may bring fresh views of them."""
        if not all(map(can_cache, weights)):
            return make()
        bases = [w if (base := _private.base_of_view(w)) is None else base for w in weights]
        first = weights[0]
        stream = torch.cuda.current_stream(first.device) if first.is_cuda else None
        views = [
            (id(b), w.storage_offset(), w.shape, w.stride()) for b, w in zip(bases, weights, strict=True)
        ]
        key = (kind, stream, *views)
        stamp = [(_private.version_of(w), w.data_ptr(), *stamp_of_aliases(w)) for w in weights]
        # What records operators, as selective checkpointing does, must not tell a hit from a miss.
        with _private.disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            entry, witness = self._entries.get(key), _witness(weights)
            if entry is None or entry.stamp != stamp or not _is_unchanged(witness, entry.witness):
                entry = None
                self._make_room(key)
                entry = self._entries[key] = _Entry(*self._watch(key, bases), stamp, witness, make())
        copy: Copy = entry.copy
        return copy

    def _make_room(self, key: Hashable) -> None:
        """Before a copy is allocated, frees the one that it replaces, and those of emptied weights."""
        for other, entry in self._entries.copy().items():
            if not entry.has_memory():
                self._entries.pop(other, None)
        self._entries.pop(key, None)

    def _watch(
        self, key: Hashable, bases: list[Tensor]
    ) -> tuple[list[object], list[weakref.ref[UntypedStorage]]]:
        """No other tensor may get a base's id. A parameter is held, as a weak reference forbids swaps."""
        cache = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := cache()) is not None:
                alive._entries.pop(key, None)

        owners: list[object] = [
            b if isinstance(b, torch.nn.Parameter) else weakref.ref(b, forget) for b in bases
        ]
        return owners, [weakref.ref(base.untyped_storage(), forget) for base in bases]


# One for all threads: autograd's own run the forward pass again for activation checkpointing.
_open: list[WeightCache] = []


def open_cache() -> WeightCache | None:
    """None in a call that is being compiled, which is then not compiled anew for each block."""
    return _open[0] if not torch.compiler.is_compiling() and _open else None


@contextlib.contextmanager
def cached_weights() -> Iterator[None]:
    """Within this block, quantize each weight for its recipe once, and convert it for autocast once.

    Put it around the microbatches of an optimizer step. It serves `experts`, `sorted_experts`, `grouped_gemm`
    and the modules that call them, in all threads, with the same codes. A weight is copied anew after an
    optimizer's step, a change in place, or an eager use of its parameter's `.data`. The copies are freed when
    the outermost block ends. Calls that are compiled, or captured in a CUDA graph, do not use them.
    """
    cache = open_cache() or WeightCache()
    _open.append(cache)
    try:
        yield
    finally:
        _open.remove(cache)
