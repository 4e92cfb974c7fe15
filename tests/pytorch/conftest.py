import pytest
import torch

import turnout

GPU_BACKENDS = ["hopper", "portable"]
SEED = 7


def on_backend(backend):
    if backend != "cpu" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if backend == "hopper" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("not a Hopper GPU")
    turnout.force_portable(backend == "portable")
    yield torch.device("cpu" if backend == "cpu" else "cuda")
    turnout.force_portable(False)


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS)])
def device(request):
    """Runs a test on each of the three backends."""
    yield from on_backend(request.param)


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu) for name in GPU_BACKENDS])
def gpu(request):
    """Runs a test on each of the two GPU backends."""
    yield from on_backend(request.param)


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def cpu_or_gpu(request):
    """For what is the same on both GPU backends: runs a test on the CPU and on the card's own."""
    yield from on_backend(request.param)


@pytest.fixture
def fixed_seed(monkeypatch):
    """The "nvfp4" recipe takes SEED. Otherwise each call, device and thread would draw other bits."""

    def draw_seed(recipe, device):
        return torch.full((1,), SEED, device=device) if recipe == "nvfp4" else None

    monkeypatch.setattr("turnout.torch._recipes.draw_seed", draw_seed)


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Deterministic mode fills `torch.empty` with NaN or all ones, which poisons outputs and workspaces."""
    torch.manual_seed(0)
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    yield
    torch._C._set_deterministic_algorithms(False)
