"""Programs that were built with a release's headers run against today's library."""

import pytest

from tests.releases import RELEASES, label
from tests.releases.c_programs import HEADERS, PROGRAMS, layout_program, run

pytestmark = pytest.mark.skipif(not HEADERS.is_dir(), reason="a build in place has no headers")
OUTPUTS = [(release, path.stem) for release in RELEASES for path in sorted(release.glob("*.out"))]


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_structs_only_grow_at_their_ends(release, tmp_path):
    source = layout_program(release / "include")
    before, now = (run(source, headers, tmp_path).splitlines() for headers in (release / "include", HEADERS))
    assert {line.split()[0] for line in before} == {"size", "offset", "value"}
    for old, new in zip(before, now, strict=True):
        if old.startswith("size"):
            assert int(new.split()[2]) >= int(old.split()[2]), old
        else:
            assert new == old


@pytest.mark.parametrize("rebuilt", [False, True], ids=["its headers", "today's headers"])
@pytest.mark.parametrize(("release", "program"), OUTPUTS, ids=label)
def test_a_program_prints_what_it_did(release, program, rebuilt, tmp_path):
    source = (PROGRAMS / f"{program}.c").read_text("utf-8")
    printed = run(source, HEADERS if rebuilt else release / "include", tmp_path)
    recorded = (release / f"{program}.out").read_text("utf-8")
    for got, want in zip(*(map(str.split, text.splitlines()) for text in (printed, recorded)), strict=True):
        assert got[0] == want[0]
        assert list(map(float, got[1:])) == pytest.approx(list(map(float, want[1:])), rel=1e-4), want[0]
