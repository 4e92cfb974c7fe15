"""The source keeps to the layers that docs/architecture.md describes."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"
BACKENDS = {"gemm/cpu/", "gemm/sm80/", "gemm/sm90/", "gemm/cublaslt/"}


def includes_of(folder):
    files = [path for path in (SOURCE / folder).rglob("*") if path.is_file()]
    assert files
    return {name for path in files for name in re.findall(r'#include "(.+)"', path.read_text())}


def test_core_includes_no_other_folder():
    assert {name.split("/")[0] for name in includes_of("core")} == {"core", "turnout"}


@pytest.mark.parametrize("folder", sorted(BACKENDS | {"gemm/device/", "gemm/fallback/", "experts/"}))
def test_no_backend_is_included_from_outside_it(folder):
    assert not [name for name in includes_of(folder) if name.startswith(tuple(BACKENDS - {folder}))]
