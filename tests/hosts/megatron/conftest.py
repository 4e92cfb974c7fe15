from multiprocessing import forkserver

import pytest

from tests.pytorch.ranks import Ranks


@pytest.fixture(scope="session")
def ranks(tmp_path_factory):
    """Four processes. Megatron sends no telemetry unless nemo-lens is installed, and it is not."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCH_COMPILE_DISABLE", "1")  # Megatron compiles its activations, once for each shape.
        forkserver.set_forkserver_preload(["tests.hosts.megatron.jobs"])  # Once instead of by each rank.
        forkserver.ensure_running()
        group = Ranks(4, "cpu", tmp_path_factory.mktemp("ranks"))
        yield group
        group.close()
