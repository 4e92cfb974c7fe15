"""The stand-in for cuBLASLt. As a pytest plugin, this says at the end how often the run has reached it."""

import ctypes
import os
from pathlib import Path

from turnout import _C

LIBRARY = Path(_C.__file__).parent / "lib" / "libturnout_stand_in.so"


def environment(fault=""):
    """Of a process in which every GPU is a B200 with this library, and every product a large one."""
    names = {"TURNOUT_CUBLASLT": "always", "TURNOUT_CUBLASLT_LIBRARY": str(LIBRARY), "STAND_IN_FAULT": fault}
    return {name: value for name, value in os.environ.items() if "PYTEST" not in name} | names


def grouped_calls():
    """So far in this process: in 16 bits, and in MXFP8."""
    count = ctypes.CDLL(LIBRARY).stand_in_grouped_calls
    count.restype = ctypes.c_int64
    return count(0), count(1)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line("grouped calls: {}, {}".format(*grouped_calls()))
