"""Every suite runs on tiny shapes, checking its results as it goes. No test looks at a time."""

import pytest
import torch

from turnout.bench import runner, sweeps, timing
from turnout.bench.report import Report
from turnout.bench.training import peak_of_temporaries
from turnout.bench.workloads import LAYERS, WrongResultError, group_sizes, routing, verify

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", runner.all_suites())
def test_suite_fills_its_tables(name):
    report = runner.new_report()
    runner.run_suite(name, report, tiny=True)
    assert report.failures == {}
    assert report.tables
    assert all(table.rows for table in report.tables)


def test_contenders_take_turns_in_changing_order(monkeypatch):
    monkeypatch.setattr(timing, "_SHORTEST_TURN", 1e-12)
    calls = []
    seconds = timing.race({name: lambda name=name: calls.append(name) for name in "abc"}, CPU)
    assert list(seconds) == ["a", "b", "c"]
    rounds = ["".join(calls[first : first + 3]) for first in range(3, len(calls), 3)]
    assert [sorted(turns) for turns in rounds] == [["a", "b", "c"]] * 15
    assert {turns[:2] for turns in rounds} == {"ab", "ac", "ba", "bc", "ca", "cb"}


def test_short_kernels_go_through_all_their_inputs(device):
    counts = torch.zeros(timing.ROTATION, device=device)
    timing.race_in_graphs({"count": lambda index: counts[index].add_(1)}, device)
    assert counts.min() >= timing.ROUNDS


@pytest.mark.parametrize("layer", LAYERS.values(), ids=LAYERS)
def test_routing_is_uneven(layer):
    ids, weights = routing(layer, CPU)
    sizes = group_sizes(ids, layer.experts)
    assert sizes.sum() == layer.slots
    assert 1.1 < sizes.max() / sizes.float().mean() < 4
    torch.testing.assert_close(weights.sum(-1), torch.ones(layer.tokens))


@pytest.mark.parametrize(
    ("got", "want"),
    [([1.0, 1.1], [1.0, 1.0]), ([1.0, float("nan")], [1.0, 1.0]), ([1.0], [1.0, 1.0]), ([1, 2], [1, 3])],
)
def test_wrong_results_are_caught(got, want):
    with pytest.raises(WrongResultError, match="product"):
        verify("product", torch.tensor(got), torch.tensor(want))


def test_scratch_counts_only_what_is_freed():
    steps = [("alloc", 1, 10), ("alloc", 2, 500), ("alloc", 3, 7), ("free_requested", 1, 10)]
    steps += [("alloc", 1, 900), ("alloc", 4, 5), ("free_requested", 3, 7), ("free_requested", 4, 5)]
    events = [dict(zip(("action", "addr", "size"), step, strict=True)) for step in steps]
    assert peak_of_temporaries(events) == 17


def test_a_cliff_is_a_case_that_is_much_slower_than_any_larger_one():
    seconds = {"1": 1.0, "2": 3.0, "3": 2.1, "4": 2.9, "5": 2.0, "6": 9.0}
    assert sweeps.cliffs_in(seconds) == {("2", "5"): 1.5, ("4", "5"): 1.45}


def test_losses_and_cliffs_are_missed_thresholds(monkeypatch):
    def measure(bench, case):
        seconds = {"turnout": {"small": 3.0, "large": 1.0}[case.label], "torch": 2.0, "roofline": 0.5}
        return {"inference": seconds, "training": seconds | {"turnout": 1.0}}

    monkeypatch.setattr(sweeps, "_measure", measure)
    bench = runner.Bench("cliffs", runner.new_report(), CPU, True)
    sweeps.sweep(bench, "T", [sweeps.Case(label, LAYERS["olmoe"]) for label in ("small", "large")])
    assert [(threshold.name, threshold.met) for threshold in bench.report.thresholds] == [
        ("T, small, inference, speed / PyTorch", False),
        ("T, inference, time of small / large", False),
    ]


def test_a_failed_save_leaves_the_old_results(tmp_path):
    path = tmp_path / "results.json"
    Report({"GPU": "old"}).save(path)
    with pytest.raises(UnicodeEncodeError):
        Report({"GPU": "\ud800"}).save(path)
    assert Report.load(path).machine == {"GPU": "old"}
    assert list(tmp_path.iterdir()) == [path]
    path.chmod(0o640)
    (link := tmp_path / "link.json").symlink_to(path)
    Report({"GPU": "new"}).save(link)
    assert (Report.load(path).machine, path.stat().st_mode & 0o777) == ({"GPU": "new"}, 0o640)
