"""`turnout bench --load` opens what a release's `--json` wrote."""

import pytest

from tests.releases import RELEASES, label, read_json
from turnout.cli import main


def assert_contains(now, before):
    """New keys are allowed at any depth."""
    if isinstance(before, dict):
        for key in before:
            assert_contains(now[key], before[key])
    elif isinstance(before, list):
        for pair in zip(now, before, strict=True):
            assert_contains(*pair)
    else:
        assert repr(now) == repr(before)  # NaN, which stands for a figure that was not measured, too.


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_saved_results_are_printed_drawn_and_saved_again(release, tmp_path, capsys):
    saved, again, plot = release / "bench.json", tmp_path / "again.json", tmp_path / "plot.svg"
    assert main(["bench", "--load", str(saved), "--json", str(again), "--plot", str(plot)]) == 0
    assert_contains(read_json(again), read_json(saved))
    printed = capsys.readouterr().out
    for table in read_json(saved)["tables"]:
        assert all(text in printed for text in [table["title"], *table["columns"], *table["rows"]])
    assert "<svg" in plot.read_text("utf-8")
