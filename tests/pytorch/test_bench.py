"""Every suite runs on tiny shapes, checking its results as it goes. No test looks at a time."""

import pytest
import torch

from turnout.bench import runner, serving, sweeps, timing
from turnout.bench.report import Report
from turnout.bench.training import peak_of_temporaries
from turnout.bench.workloads import LAYERS, Layer, WrongResultError, group_sizes, routing, verify
from turnout.torch import experts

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
    seconds = {"1": 1.0, "2": 3.0, "3": 2.125, "4": 2.9, "5": 2.0, "6": 9.0}
    assert sweeps.cliffs_in(seconds) == {("2", "3"): 3 / 2.125, ("2", "5"): 1.5, ("4", "5"): 1.45}


def missed_thresholds(monkeypatch, alone, in_turns):
    """Of a sweep whose inference has these times, where PyTorch takes 2."""

    def measure(bench, case):
        seconds = {"turnout": alone[case.label], "torch": 2.0, "roofline": 0.5}
        return {"inference": seconds, "training": seconds | {"turnout": 1.0}}

    monkeypatch.setattr(sweeps, "_measure", measure)
    monkeypatch.setattr(
        sweeps, "_race_cases", lambda _, cases, *rest: {c.label: in_turns[c.label] for c in cases}
    )
    bench = runner.Bench("cliffs", runner.new_report(), CPU, True)
    sweeps.sweep(bench, "T", [sweeps.Case(label, LAYERS["olmoe"]) for label in alone])
    return {threshold.name: threshold.value for threshold in bench.report.thresholds if not threshold.met}


def test_losses_and_cliffs_are_missed_thresholds(monkeypatch):
    seconds = {"small": 4.0, "middling": 1.05, "large": 1.0}
    assert missed_thresholds(monkeypatch, seconds, seconds) == {
        "T, small, inference, speed / PyTorch": 0.5,
        "T, inference, time of small / large": 4.0,
    }


def test_scatter_is_no_cliff_and_hides_none(monkeypatch):
    alone = {"unlucky": 1.9, "slow": 1.5, "next": 1.3, "lucky": 1.0}
    in_turns = {"unlucky": 1.0, "slow": 1.11, "next": 1.0, "lucky": 1.2}
    assert missed_thresholds(monkeypatch, alone, in_turns) == {"T, inference, time of slow / next": 1.11}


@pytest.mark.parametrize("pass_name", sweeps.PASSES)
def test_a_larger_case_routes_the_tokens_of_a_smaller_one_alike(device, pass_name):
    cases = [sweeps.Case(str(count), Layer("", count, 32, 16, 4, 2), total_experts=16) for count in (5, 9)]
    small, large = (case.steps(device)[0].inputs["ids"] for case in cases)
    assert torch.equal(small, large[:5])
    bench = runner.Bench("cliffs", runner.new_report(), device, True)
    assert list(sweeps._race_cases(bench, cases, pass_name, 1)) == ["5", "9"]


def test_serving_has_a_recorded_time_for_each_case():
    assert sum(len(times) for times in serving.VLLM_MICROSECONDS.values()) == 84
    assert {len(times) for times in serving.VLLM_MICROSECONDS.values()} == {len(serving.TOKENS)}


def test_a_wrong_case_fails_its_suite_and_spares_the_others(monkeypatch):
    def wrong_at_one_token(x, *rest, **options):
        return experts(x, *rest, **options) * (2 if len(x) == 1 else 1)

    monkeypatch.setattr(serving, "experts", wrong_at_one_token)
    bench = runner.Bench("serving", runner.new_report(), CPU, True)
    serving.compare(bench, ["qwen3-30b"], ["MXFP4"], [1, 8])
    assert "T = 1: WrongResultError" in bench.report.failures["serving"]
    assert list(bench.report.tables[0].rows) == ["qwen3-30b, MXFP4, T = 8"]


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
