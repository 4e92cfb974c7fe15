"""The manual's PyTorch examples run as they stand."""

import pytest
import torch.distributed as dist

from tests.manual import examples

EXAMPLES = examples("torch")


@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if "torch.distributed" in EXAMPLES[page]:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
        request.addfinalizer(dist.destroy_process_group)
    exec(EXAMPLES[page], {})
