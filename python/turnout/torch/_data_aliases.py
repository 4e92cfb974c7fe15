"""Notices the use of a parameter's `.data`, through which a write changes no version that PyTorch keeps.

`torch.nn.Parameter` gets a property for that, once something is watched. It returns what PyTorch's own does.
"""

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.nn import Parameter

from turnout.torch import _private


class _Aliases:
    """Those that `.data` has made of one storage."""

    def __init__(self) -> None:
        self.made = 0
        self.alive: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


_watched: "weakref.WeakKeyDictionary[UntypedStorage, _Aliases]" = weakref.WeakKeyDictionary()


@functools.cache
def _intercept() -> None:
    inherited: Any = Parameter.data

    def get(parameter: Parameter) -> Tensor:
        alias: Tensor = inherited.__get__(parameter)
        if torch.compiler.is_compiling() or type(alias) is not Tensor or not _private.has_storage(alias):
            return alias
        if (aliases := _watched.get(alias.untyped_storage())) is not None:
            aliases.made += 1
            aliases.alive[aliases.made] = alias
        return alias

    Parameter.data = property(get, inherited.__set__, doc=inherited.__doc__)  # type: ignore[assignment]


def stamp_of_aliases(w: Tensor) -> tuple[int, ...]:
    """It changes when `.data` makes an alias of `w`'s memory, and when such an alias is written to or freed.

    Making one counts, since collectives and foreign kernels write without changing even the alias's version.
    """
    _intercept()
    if (aliases := _watched.get(storage := w.untyped_storage())) is None:
        aliases = _watched[storage] = _Aliases()
    alive = (reference() for reference in aliases.alive.valuerefs())
    return aliases.made, *(_private.version_of(alias) for alias in alive if alias is not None)
