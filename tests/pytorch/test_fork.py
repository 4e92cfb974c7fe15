"""OpenMP's threads do not survive a fork, and a call in the child must not wait for them."""

import subprocess
import sys

PROGRAM = """
import torch
from torch.utils.data import DataLoader

torch.set_num_threads(2)
x, w = torch.randint(-3, 4, (256, 64)).float(), torch.randint(-3, 4, (2, 64, 256)).float()
want = torch.bmm(x.view(2, 128, 64), w).flatten(0, 1)
torch.ones(1 << 20).sin()  # PyTorch starts the pool.


def product(_):
    import turnout.torch

    turnout.set_num_threads(2)
    return turnout.torch.grouped_gemm(x, w, torch.tensor([128, 128]))


def check_a_worker():
    options = dict(num_workers=1, multiprocessing_context="fork", timeout=120)
    first, second = DataLoader(range(2), collate_fn=product, **options)
    assert torch.equal(first, want) and torch.equal(second, want)


check_a_worker()  # It loads the library after the fork.
assert torch.equal(product(None), want)
check_a_worker()
assert torch.equal(product(None), want)
"""


def test_a_forked_worker_gives_the_result():
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=400, check=False
    )
    assert result.returncode == 0, result.stderr[-4000:]
