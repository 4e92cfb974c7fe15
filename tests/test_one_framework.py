"""Each framework's half of the package runs where the other packages cannot be imported."""

import subprocess
import sys
from pathlib import Path

import pytest

EXTRAS = ["transformers", "safetensors", "matplotlib", "flax", "optax"]


@pytest.mark.parametrize(("framework", "absent"), [("torch", ["jax", "jaxlib", "numpy"]), ("jax", ["torch"])])
def test_a_layer_trains_with_one_framework(framework, absent):
    program = Path(__file__).parent / "wheel" / f"with_{framework}.py"
    hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({absent + EXTRAS}))"
    subprocess.run([sys.executable, "-c", f"{hide}; runpy.run_path({str(program)!r})"], check=True)
