"""The library's verdict on JAX's GPUs."""

import functools

import jax

from turnout._cards import verify


@functools.cache
def passed_paths() -> int:
    """Those that every local GPU takes. XLA may capture even a first run, so lowering holds the trials."""
    gpus = [device for device in jax.local_devices() if device.platform == "gpu"]
    return functools.reduce(int.__and__, [verify(gpu.local_hardware_id).passed for gpu in gpus] or [0])
