import os

import pytest
import torch

# Without the first five, vLLM and its libraries would contact other machines.
os.environ |= {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_AOT_COMPILE": "0",
    "VLLM_CPU_CI_ENV": "1",  # Traces without Inductor.
    "VLLM_USE_TURNOUT": "1",
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Writes each of `checkpoints.CASES` when it is first asked for."""
    from .checkpoints import write

    written = {}

    def get(case):
        if case not in written:
            written[case] = write(tmp_path_factory.mktemp(case), case)
        return written[case]

    return get
