"""Notices the use of a parameter's `.data`, through which a write changes no version that PyTorch keeps.

`torch.nn.Parameter` gets a property for that, once something is watched. It returns what PyTorch's own does.
"""

import collections
import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from turnout.torch import _private

_LATEST = 16


class _Aliases:
    """Those that `.data` has made of one storage."""

    def __init__(self) -> None:
        self.made = 0
        self.alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # For what outlives an alias, as its `detach()` does. Nothing tells when that has gone too.
        self.latest: collections.deque[Tensor] = collections.deque(maxlen=_LATEST)

    def add(self, alias: Tensor) -> None:
        self.made += 1
        self.alive[self.made] = alias
        with _private.disable_current_modes(), torch.inference_mode(False):
            follower = alias.detach()  # It keeps the alias's version, but not its memory.
            follower.data = alias.new_empty(0)
        self.latest.append(follower)


_watched: "weakref.WeakKeyDictionary[UntypedStorage, _Aliases]" = weakref.WeakKeyDictionary()


@functools.cache
def _intercept() -> None:
    def inherited(parameter: Parameter) -> Any:
        """A subclass may have another base that defines it."""
        return super(Parameter, type(parameter)).data

    def get(parameter: Parameter) -> Tensor:
        alias: Tensor = super(Parameter, parameter).data
        if torch.compiler.is_compiling() or type(alias) is not Tensor or not _private.has_storage(alias):
            return alias
        if (aliases := _watched.get(alias.untyped_storage())) is not None:
            aliases.add(alias)
        return alias

    def assign(parameter: Parameter, value: Tensor) -> None:
        inherited(parameter).__set__(parameter, value)

    Parameter.data = property(get, assign, doc=Tensor.data.__doc__)  # type: ignore[assignment]


def stamp_of_aliases(w: Tensor) -> tuple[int, ...]:
    """It changes when `.data` makes an alias of `w`'s memory, and when such an alias is written to or freed.

    Making one counts, since collectives and foreign kernels write without changing even the alias's version.
    """
    _intercept()
    if (aliases := _watched.get(storage := w.untyped_storage())) is None:
        aliases = _watched[storage] = _Aliases()
    alive = (*(reference() for reference in aliases.alive.valuerefs()), *aliases.latest)
    return aliases.made, *(_private.version_of(alias) for alias in alive if alias is not None)
