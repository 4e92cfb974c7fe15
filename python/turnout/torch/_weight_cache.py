"""Copies of weights that outlive a call: a recipe's quantized ones, and those that autocast makes."""

import contextlib
import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from turnout.torch import _private

Copy = TypeVar("Copy")

_SAMPLED_SIDE = 16
_STALE = "turnout: a cached weight was written through .data or by a foreign kernel, which PyTorch cannot see"


class _Entry(NamedTuple):
    owners: list["weakref.ref[Any]"]
    stamp: list[tuple[int, int]]
    samples: list[Tensor]
    copy: Any


def _sample(w: Tensor) -> Tensor:
    """A view of a grid of each matrix's elements, as bits. Odd steps meet both gates and interleaved ups."""
    steps: list[Any] = [slice(None, None, math.ceil(length / _SAMPLED_SIDE) | 1) for length in w.shape[-2:]]
    return w.detach()[(..., *steps)].view(getattr(torch, f"int{8 * w.itemsize}"))


def _is_unchanged(w: Tensor, sample: Tensor) -> bool:
    """The host does not wait for a GPU's answer, so there a change is an error."""
    if w.device.type == "cpu":
        return torch.equal(_sample(w), sample)
    _private.assert_async((_sample(w) == sample).all(), _STALE)
    return True


def can_cache(w: Tensor) -> bool:
    """A graph that is traced or captured would replay a copy without looking at the weight again."""
    if _private.in_functorch() or _private.in_jit_trace():
        return False
    if type(w) not in (Tensor, torch.nn.Parameter) or w.is_meta or w.is_inference():
        return False
    return not (w.is_cuda and torch.cuda.is_current_stream_capturing())


class WeightCache:
    """An entry goes with its weights, and is made anew once one has changed. A copy of a cache is empty."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, _Entry] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def clear(self, *_: object) -> None:
        self._entries.clear()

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
        stamp = [(_private.version_of(w), w.data_ptr()) for w in weights]
        watched = [*weights[:1], *weights[1:][-1:]]
        # What records operators, as selective checkpointing does, must not tell a hit from a miss.
        with _private.disable_current_modes(), torch.inference_mode(False), torch.no_grad():
            entry = self._entries.get(key)
            if entry is None or entry.stamp != stamp or not all(map(_is_unchanged, watched, entry.samples)):
                entry = None
                self._entries.pop(key, None)  # Before its successor is allocated.
                samples = [_sample(w).clone() for w in watched]
                entry = self._entries[key] = _Entry(self._watch(key, bases), stamp, samples, make())
        copy: Copy = entry.copy
        return copy

    def _watch(self, key: Hashable, bases: list[Tensor]) -> list["weakref.ref[Any]"]:
        cache = weakref.ref(self)

        def forget(_: object) -> None:
            if (alive := cache()) is not None:
                alive._entries.pop(key, None)

        return [weakref.ref(owner, forget) for base in bases for owner in (base, base.untyped_storage())]


# One for all threads: autograd's own run the forward pass again for activation checkpointing.
_open: list[WeightCache] = []


def open_cache() -> WeightCache | None:
    """None in a call that is being compiled, which is then not compiled anew for each block."""
    return _open[0] if not torch.compiler.is_compiling() and _open else None


@contextlib.contextmanager
def cached_weights() -> Iterator[None]:
    """Within this block, quantize each weight for its recipe once, and convert it for autocast once.

    Put it around the microbatches of an optimizer step. It serves `experts`, `sorted_experts`, `grouped_gemm`
    and the modules that call them, in all threads, and changes no result. A weight is copied anew after an
    optimizer's step or a change in place. The copies are freed when the outermost block ends. Calls that are
    compiled, or captured in a CUDA graph, do not use them.
    """
    cache = open_cache() or WeightCache()
    _open.append(cache)
    # Fused optimizers, and those that write to `.data`, leave a weight's version as it was.
    hook = register_optimizer_step_post_hook(cache.clear)
    try:
        yield
    finally:
        hook.remove()
        _open.pop()
