"""The cards that we do not have, as far as the host's side of the library can tell.

tests/stand_in/simulated_gpus.cpp is the library on a machine that has them. A process preloads it.
"""

import ctypes
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

from tests import stand_in
from turnout import _C

SIMULATED = stand_in.LIBRARY.with_name("libturnout_simulated.so")
CARDS = [80, 86, 89, 90, 100, 120]
# Some choices depend on whether a machine has only Hoppers, or has a B200.
MACHINES = [[80, 86, 89, 120], [90], [100]]

pytestmark = pytest.mark.skipif(not SIMULATED.exists(), reason="needs a build with CUDA and TURNOUT_TESTS")


def simulate(*arguments, cards=CARDS, **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TURNOUT_")}
    environment |= {
        "LD_PRELOAD": str(SIMULATED),
        "CUDA_VISIBLE_DEVICES": "",
        "SIMULATED_CARDS": " ".join(map(str, cards)),
    }
    environment |= {"TURNOUT_CUBLASLT_LIBRARY": str(stand_in.LIBRARY), **variables}
    command = [sys.executable, *arguments]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr[-4000:]
    return result


class OnEveryCard:
    """An operation that runs on each simulated GPU, which writes nothing, and then on the CPU."""

    def __init__(self, operation, library):
        self.operation, self.library = operation, library
        self.workspace_bytes = operation.workspace_bytes

    def __call__(self, *more, **fields):
        try:
            for gpu, card in enumerate(os.environ["SIMULATED_CARDS"].split()):
                self.library.simulate_tensors_on(gpu)
                for portable in (True, False) if card == "90" else (False,):
                    _C.force_portable(portable)
                    self.operation(*more, **fields)
        finally:
            self.library.simulate_tensors_on(-1)
        self.operation(*more, **fields)


def at_the_limits(device):
    """Where shared memory grows with a size."""
    from turnout.torch import grouped_gemm, plan, route

    for tokens in (70, 3000):
        for count, k in ((512, 16), (1024, 32), (4096, 8)):
            route(torch.randn(tokens, count), k)
        for count in (1000, 8192):
            plan(torch.randint(count, (tokens, 8)), count)
    route(torch.randn(8, 4096), 4096)
    grouped_gemm(torch.ones(8, 8), torch.ones(8192, 8, 8), torch.zeros(8192, dtype=torch.int32))


def print_launches():
    """Runs in the process that has the simulated GPUs."""
    from tests.pytorch.conftest import SEED
    from tests.pytorch.kernel_workload import OTHERS, PRODUCTS
    from turnout.torch import _recipes

    _recipes.draw_seed = lambda recipe, device: torch.full((1,), SEED) if recipe == "nvfp4" else None
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    library = ctypes.CDLL(SIMULATED)
    for name, operation in list(vars(_C).items()):
        if isinstance(operation, _C.Operation):
            setattr(_C, name, OnEveryCard(operation, library))
    for calls in (*PRODUCTS, *OTHERS, at_the_limits):
        if not calls.__name__.startswith("corrupt"):
            calls(torch.device("cpu"))
    library.simulated_launches.restype = ctypes.c_char_p
    print(library.simulated_launches().decode(), end="")


@pytest.fixture(scope="module")
def machine_code():
    """For each kernel and each architecture that it was compiled for, its static shared memory."""
    wheels = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", [])
    folders = [*(f"{folder}/cu13/bin" for folder in wheels), os.environ["PATH"]]
    tool = shutil.which("cuobjdump", path=os.pathsep.join(folders))
    assert tool, "pip install nvidia-cuda-cuobjdump"
    listing = subprocess.run(
        [tool, "-res-usage", SIMULATED], capture_output=True, text=True, check=True
    ).stdout
    kernels = {}
    for arch, text in re.findall(r"(?s)Fatbin elf code:.*?arch = sm_(\d+)(.*?)(?=Fatbin |\Z)", listing):
        # From Hopper on, the figure includes 1 KiB that the system keeps beyond a block's limit.
        reserved = 1024 if int(arch) >= 90 else 0
        for name, static in re.findall(r"Function (\w+):\s+REG:.*? SHARED:(\d+)", text):
            kernels.setdefault(name, {})[int(arch)] = max(int(static) - reserved, 0)
    return kernels


@pytest.fixture(scope="module")
def launches():
    program = f"from {__name__} import print_launches; print_launches()"
    lines = [line for cards in MACHINES for line in simulate("-c", program, cards=cards).stdout.splitlines()]
    return [
        (int(card), int(limit), name, int(dynamic)) for card, limit, name, dynamic in map(str.split, lines)
    ]


@pytest.mark.parametrize("card", CARDS)
def test_every_kernel_fits_the_cards_shared_memory(card, launches, machine_code):
    on_card = [launch[1:] for launch in launches if launch[0] == card]
    assert len(on_card) > 100
    needed = {name: dynamic + max(machine_code[name].values()) for _, name, dynamic in on_card}
    assert {name: size for name, size in needed.items() if size > on_card[0][0]} == {}


def test_no_kernel_is_left_out_of_that(launches, machine_code):
    """Those around cuBLASLt have no shared memory, and wait for a trial that only a real GPU can pass."""
    missing = {name for name in machine_code if "turnout" in name and "cublaslt" not in name}
    missing -= {name for _, _, name, _ in launches}
    assert not missing, "\n".join(["kernel_workload.py never launches:", *map(torch._C._demangle, missing)])


@pytest.mark.skipif(
    "gpu code: 80-real, 90, 100-real, 120-real" not in _C.info(), reason="not the default build"
)
def test_no_card_has_to_compile_a_kernel(launches, machine_code):
    for card, _, name, _ in launches:
        assert any(arch // 10 == card // 10 and arch <= card for arch in machine_code[name]), (card, name)


def test_info_names_each_cards_backends_and_warns_once_of_a_missing_cublaslt(tmp_path):
    result = simulate("-m", "turnout", "info", TURNOUT_CUBLASLT_LIBRARY=str(tmp_path / "missing.so"))
    for gpu, card in enumerate(CARDS):
        assert f"gpu {gpu}: simulated, sm_{card}," in result.stdout
        choice = "hopper (tested on the H100)" if card == 90 else "portable (tested on the H100 only, never"
        assert f"gpu {gpu}, large batches in bfloat16 and float16: {choice}" in result.stdout
    assert re.findall(r"gpu (\d), trial: .*missing\.so", result.stdout) == ["4"]
    old = simulate(
        "-c", "from turnout._cards import *; [verify(gpu) for gpu in 2 * [*range(6)]]", STAND_IN_FAULT="old"
    )
    assert old.stderr.count("13.3 or later, got 13.2. Run `pip install --upgrade nvidia-cublas`") == 1


def test_a_trial_that_lacks_memory_is_held_again():
    program = """if True:
        import os, time
        from turnout._cards import verify
        print(verify(0).warning)
        del os.environ["SIMULATED_NO_MEMORY"]
        time.sleep(1.1)
        print(verify(0).warning)
    """
    full, later = simulate("-c", program, cards=[100], SIMULATED_NO_MEMORY="1").stdout.splitlines()
    assert "It will try again" in full
    assert "while allocating: operation not supported" in later  # As far as a simulated card gets.


def test_a_driver_that_is_too_old_is_called_that():
    output = simulate("-m", "turnout", "info", SIMULATED_DRIVER="12040").stdout
    assert (
        "gpus: none (the driver is too old for this build: it supports CUDA 12.4, and turnout was" in output
    )
