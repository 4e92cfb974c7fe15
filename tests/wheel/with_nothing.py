"""The installed package, beside no framework: it loads, needs no driver, and has its types and C files."""

import importlib.util
import subprocess
import sysconfig
from pathlib import Path

import turnout

package = Path(turnout.__file__).parent
assert package.is_relative_to(sysconfig.get_path("platlib")), package
assert not any(importlib.util.find_spec(name) for name in ("torch", "jax", "numpy"))

for name in ("py.typed", "_C.pyi", "include/turnout/turnout.h", "lib/cmake/turnout/turnoutConfig.cmake"):
    assert (package / name).is_file(), name

for binary in package.rglob("*.so"):
    needed = subprocess.run(["ldd", binary], check=True, capture_output=True, text=True).stdout
    assert not any(word in needed for word in ("not found", "libcu", "libnv", "libpython")), needed
