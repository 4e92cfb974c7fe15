"""The workload for compute-sanitizer, which `make sanitize-gpu` runs:

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --kernel-name kns=turnout \\
        python -m pytest -m gpu tests/pytorch/test_every_kernel.py

initcheck runs without the filter, since it has to see PyTorch's kernels write too.
"""

import pytest
import torch

from tests.pytorch.kernel_workload import OTHERS, PRODUCTS

pytestmark = [pytest.mark.filterwarnings("ignore:turnout quantizes"), pytest.mark.usefixtures("fixed_seed")]


@pytest.fixture(autouse=True)
def poisoned_memory():
    """Replaces the fixture that fills outputs and workspaces, which would hide what initcheck looks for."""
    torch.manual_seed(0)


@pytest.mark.parametrize("calls", PRODUCTS)
def test_products(device, calls):
    calls(device)


@pytest.mark.parametrize("calls", OTHERS)
def test_other_kernels(cpu_or_gpu, calls):
    calls(cpu_or_gpu)
