"""Processes that form a gloo group on loopback, and stay alive from one test to the next."""

import contextlib
import faulthandler
import itertools
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist


def _join(store, rank, size):
    faulthandler.enable(os.open(f"{store}.crash", os.O_WRONLY | os.O_CREAT | os.O_APPEND))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # Poisons torch.empty, as in conftest.py.
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)


class Ranks:
    def __init__(self, size, device, folder):
        self.size, self.device = size, device
        self._stores = (folder / f"store{number}" for number in itertools.count())
        self._start()

    def _start(self):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "torch._dynamo"])  # Imported once instead of by each rank.
        self._store = next(self._stores)
        self._pools = [
            ProcessPoolExecutor(1, context, _join, (self._store, rank, self.size))
            for rank in range(self.size)
        ]

    def run(self, function, *args, **kwargs):
        """Each rank's result of `function(device, *args, **kwargs)`, for a top-level function."""
        futures = [pool.submit(function, self.device, *args, **kwargs) for pool in self._pools]
        errors = [future.exception() for future in futures]
        if any(isinstance(error, BrokenProcessPool) for error in errors):
            traces = Path(f"{self._store}.crash").read_text()
            self.close()
            self._start()  # The next test gets a new group.
            raise RuntimeError(f"a rank died: {errors}\n{traces}")
        return [future.result() for future in futures]

    def close(self):
        for pool in self._pools:
            with contextlib.suppress(BrokenProcessPool):
                pool.submit(dist.destroy_process_group)
        for pool in self._pools:
            pool.shutdown()
