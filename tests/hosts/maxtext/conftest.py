import os

os.environ |= {
    "DECOUPLE_GCLOUD": "TRUE",
    "HF_HUB_OFFLINE": "1",
    "JAX_PLATFORMS": "cpu",
}  # It contacts nothing.

import jax
import pytest

import turnout.maxtext

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_disable_most_optimizations", True)  # The tests' time goes into compiling.


@pytest.fixture(autouse=True)
def stock_afterwards():
    yield
    turnout.maxtext.disable()
