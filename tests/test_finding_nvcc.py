"""Which CUDA compiler the build takes, and what it says if there is none. These ones only print a release."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

MODULES = Path(__file__).parents[1] / "cmake"
CMAKE = shutil.which("cmake", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
SCRIPT = f"""
cmake_minimum_required(VERSION 3.26)
set(Python_EXECUTABLE "{sys.executable}")
set(CMAKE_IGNORE_PATH /usr/local/cuda/bin)
macro(enable_language)
  message("compiler: ${{CMAKE_CUDA_COMPILER}}")
endmacro()
macro(find_package)
endmacro()
include("{MODULES}/python_package_dir.cmake")
include("{MODULES}/nvcc.cmake")
"""


def configure(folder, toolkit=None, wheel=None, driver=None):
    programs = {
        "path/nvcc": toolkit and f"Cuda compilation tools, release {toolkit}, V{toolkit}.1",
        "packages/nvidia/cu13/bin/nvcc": wheel and f"Cuda compilation tools, release {wheel}, V{wheel}.1",
        "path/nvidia-smi": driver,
    }
    for name, output in programs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if output:
            (folder / name).write_text(f"#!/bin/sh\necho '{output}'\n")
            (folder / name).chmod(0o755)
    (folder / "script.cmake").write_text(SCRIPT)
    environment = {"PATH": str(folder / "path"), "PYTHONPATH": str(folder / "packages")}
    command = [CMAKE, "-P", folder / "script.cmake"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    return result.returncode, " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("machine", "chosen"),
    [
        ({"toolkit": "12.8", "driver": "570.86.15"}, "path/nvcc"),
        ({"toolkit": "12.4", "driver": "580.65.06"}, "packages/nvidia/cu13/bin/nvcc"),
        ({}, "packages/nvidia/cu13/bin/nvcc"),
    ],
)
def test_a_recent_toolkit_comes_before_the_wheels(machine, chosen, tmp_path):
    assert configure(tmp_path, wheel="13.0", **machine) == (0, f"compiler: {tmp_path / chosen}")


@pytest.mark.parametrize(
    ("machine", "remedy"),
    [
        ({}, "To build for the CPU alone, set CMAKE_ARGS=-DTURNOUT_CUDA=OFF"),
        ({"toolkit": "12.4"}, "needs nvcc 12.8 or later"),
        (
            {"wheel": "13.0", "driver": "570.86.15"},
            "the driver is too old for NVIDIA's wheels of CUDA 13: it is release 570",
        ),
    ],
)
def test_with_no_usable_compiler_the_build_stops_and_says_what_to_do(machine, remedy, tmp_path):
    status, said = configure(tmp_path, **machine)
    assert status != 0
    assert remedy in said
