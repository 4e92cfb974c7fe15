"""The sanitizers' workload reaches every kernel. The profiler cannot run under them, so this stands apart."""

import re
import struct
from pathlib import Path

import pytest
import torch

import turnout
from tests.pytorch.kernel_workload import OTHERS, PRODUCTS
from turnout import _C

pytestmark = [pytest.mark.filterwarnings("ignore:turnout quantizes"), pytest.mark.usefixtures("fixed_seed")]
LIBRARY = Path(_C.__file__).parent / "lib" / "libturnout.so"


def read_section(library, wanted):
    """Of a 64-bit ELF file."""
    data = library.read_bytes()
    table, entry_bytes, count, names_index = struct.unpack_from("<Q10xHHH", data, 0x28)
    sections = [struct.unpack_from("<I20xQQ", data, table + index * entry_bytes) for index in range(count)]
    names = data[sections[names_index][1] :]
    return next(
        data[start : start + size] for name, start, size in sections if names.startswith(wanted + b"\0", name)
    )


def kernels_in(library):
    """The host's code registers each kernel under its mangled name, and has no other such strings."""
    mangled = re.findall(rb"_ZN7turnout\w+", read_section(library, b".rodata"))
    return {torch._C._demangle(name.decode()) for name in mangled}


def without_parameters(name):
    """The profiler's demangler may spell these differently, and may cut a long name short."""
    name = name.replace("(anonymous namespace)::", "").removeprefix("void ").replace(" ", "")
    return re.split(r"(?<=[\w>])\(", name)[0]


def test_the_library_has_kernels_exactly_if_it_was_built_with_cuda():
    kernels = {without_parameters(name) for name in kernels_in(LIBRARY)}
    assert ("turnout::gemm::fill_table" in kernels) == bool(kernels) == ("hopper" in _C.info())
    assert len(kernels) == len(kernels_in(LIBRARY))


@pytest.mark.gpu
def test_the_workload_launches_every_kernel():
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only a Hopper GPU runs all of them")
    device = torch.device("cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        try:
            for portable, workload in ((False, PRODUCTS + OTHERS), (True, PRODUCTS)):
                turnout.force_portable(portable)
                for calls in workload:
                    calls(device)
        finally:
            turnout.force_portable(False)
        torch.cuda.synchronize()
    launched = {without_parameters(event.name) for event in profile.events()}
    missing = sorted({without_parameters(name) for name in kernels_in(LIBRARY)} - launched)
    missing = [name for name in missing if "cublaslt::" not in name]  # test_cublaslt.py runs those.
    assert not missing, "\n".join([f"{len(missing)} kernels were never launched:", *missing])
