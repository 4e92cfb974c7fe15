"""Each release's public functions, classes and command-line options still take what they took."""

import pytest

from tests.releases import RELEASES, label, read_json, signatures


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_signatures_still_hold(release):
    assert list(signatures.breaks(read_json(release / "signatures.json"))) == []


@pytest.mark.parametrize(
    ("now", "complaint"),
    [
        (lambda x, k=1, *, mask=None: 0, None),
        (lambda x=0, k=1, new=0, mask=None, *, more=0: 0, None),
        (lambda x, new=0, k=1, *, mask=None: 0, "k has moved"),
        (lambda x, *, k=1, mask=None: 0, "k is now KEYWORD_ONLY"),
        (lambda x, k=2, *, mask=None: 0, "the default of k was 1, and is 2"),
        (lambda x, k=1: 0, "mask is gone"),
        (lambda x, k=1, *, mask=None, new: 0, "new is new and has no default"),
    ],
)
def test_only_additions_are_allowed(now, complaint):
    before = signatures.describe(lambda x, k=1, *, mask=None: 0)
    found = signatures.changes_that_break(before, signatures.describe(now))
    assert list(found) == ([complaint] if complaint else [])


def test_a_missing_name_is_reported():
    gone = ["turnout.torch:gone", "turnout.torch:MoE.gone", "turnout.gone:name", "turnout bench --gone"]
    assert list(signatures.breaks({name: {} for name in gone})) == [f"{name}: it is gone" for name in gone]
