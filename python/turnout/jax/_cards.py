"""The library's verdict on JAX's GPUs."""

import functools

import jax

from turnout._cards import Verdict, verify


def _verdicts() -> list[Verdict]:
    return [verify(device.local_hardware_id) for device in jax.local_devices() if device.platform == "gpu"]


def passed_paths() -> int:
    """Those that every local GPU takes. XLA may capture even a first run, so lowering holds the trials."""
    return functools.reduce(int.__and__, [verdict.passed for verdict in _verdicts()] or [0])


def lacks_cublaslt() -> bool:
    return any(verdict.lacks_grouped for verdict in _verdicts())
