"""docs/reference is what tools/reference.py makes of today's docstrings and headers."""

import inspect
import re
import runpy

import pytest

from tests.manual import ROOT
from tests.releases.signatures import public_modules

FOLDER = ROOT / "docs" / "reference"


def test_the_reference_is_up_to_date():
    pytest.importorskip("griffe")
    made = runpy.run_path(str(ROOT / "tools" / "reference.py"))["pages"]()
    written = {path: path.read_text("utf-8") for path in FOLDER.glob("*.md")}
    stale = sorted(path.name for path in made.keys() | written.keys() if made.get(path) != written.get(path))
    assert not stale, "run `make reference`"


def test_the_reference_has_every_public_name():
    for module in public_modules():
        page = (FOLDER / (".".join(module.__name__.split(".")[:2]) + ".md")).read_text("utf-8")
        names = [name for name in module.__all__ if not inspect.ismodule(getattr(module, name))]
        assert [name for name in names if not re.search(rf"(?m)^#+ `(\S+\.)?{name}`", page)] == []
    page = (FOLDER / "c.md").read_text("utf-8")
    for header in ROOT.glob("include/turnout/*.h"):
        functions = re.findall(r"(?m)^TURNOUT_API [^(]*?(\w+\()", header.read_text("utf-8"))
        assert [name for name in functions if name not in page] == []
