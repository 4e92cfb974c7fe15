"""Runs the routed experts of MaxText's models on turnout. Parameters and checkpoints stay MaxText's."""

import functools
from collections.abc import Callable
from typing import Any

from turnout.maxtext import _private
from turnout.maxtext._layer import sparse_matmul
from turnout.maxtext._settings import check_settings

__all__ = ["disable", "enable"]

_stock: dict[str, Callable[..., Any]] = {}


def enable() -> None:
    """Put every `RoutedMoE` of this process on turnout. Call it before JAX first traces the model.

    A layer with a setting that turnout cannot honour raises `NotImplementedError`, which names the setting.
    """
    if _stock:
        return
    _private.check_release()
    layer = _private.RoutedMoE
    _stock.update({name: getattr(layer, name) for name in ("__init__", "__call__", "sparse_matmul")})
    construct, call = layer.__init__, layer.__call__

    # Some settings go around `sparse_matmul`, and some around the whole layer.
    @functools.wraps(construct)
    def checked_construct(self: Any, *arguments: Any, **keywords: Any) -> None:
        construct(self, *arguments, **keywords)
        check_settings(self.config)

    @functools.wraps(call)
    def checked_call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        check_settings(self.config)
        return call(self, *arguments, **keywords)

    layer.__init__, layer.__call__, layer.sparse_matmul = checked_construct, checked_call, sparse_matmul


def disable() -> None:
    """Give `RoutedMoE` its own code back. Functions that JAX has traced already stay as they are."""
    while _stock:
        setattr(_private.RoutedMoE, *_stock.popitem())
