"""The Mixture-of-Experts layer. The operations are in `turnout.torch` and `turnout.jax`."""

from turnout import _C, _moved
from turnout._rules.batched import switches as _switches

__all__ = ["__version__", "force_portable", "set_num_threads", "set_sm_limit", "use_native_mxfp8"]

__version__: str = _C.version()
_moved.register()


def set_sm_limit(limit: int | None) -> None:
    """Keep persistent kernels to `limit` SMs, to run beside a collective. None lifts the limit."""
    _C.set_sm_limit(limit or 0)


def force_portable(on: bool = True) -> None:
    """Make a Hopper GPU run the portable kernels that other cards get, as `TURNOUT_PORTABLE=1` does."""
    _C.force_portable(on)


def set_num_threads(threads: int | None) -> None:
    """Set the CPU backend's threads. None, the default, follows OpenMP and so `torch.set_num_threads`."""
    _C.set_num_threads(threads or 0)


def use_native_mxfp8(on: bool | None = True) -> None:
    """Say whether batched MXFP8 products go to Blackwell's tensor cores, as `TURNOUT_NATIVE_MXFP8` does.

    By default, and with None, those of more than 128 rows do. With True all do, and other GPUs refuse them.
    Either way the path must first pass its trial on the card. docs/batched.md has its rules.
    """
    _switches.native_mxfp8 = None if on is None else bool(on)
