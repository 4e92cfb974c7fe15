"""Whole jobs on two ranks, with the override and without it."""

import functools
import shutil

import pytest
from numpy.linalg import norm

from tests.hosts.torchtitan.jobs import TURNOUT, train
from tests.pytorch.ranks import Ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    group = Ranks(2, "cpu", tmp_path_factory.mktemp("ranks"))
    yield group
    group.close()


@pytest.fixture(scope="module")
def stock(ranks, tmp_path_factory):
    """The folder and the results of a job with torchtitan's own experts."""

    @functools.cache
    def run(**options):
        folder = tmp_path_factory.mktemp("stock")
        return folder, ranks.run(train, folder, **options)

    return run


def worst_gradient(got, want):
    assert got.gradients.keys() == want.gradients.keys()
    return max(norm(got.gradients[name] - value) / norm(value) for name, value in want.gradients.items())


def assert_same_steps(got, want, numbers):
    """Up to the rounding of bfloat16, in which torchtitan's experts also hold what they activate."""
    for got_steps, want_steps in zip(got, want, strict=True):
        assert list(got_steps) == numbers
        for number, step in got_steps.items():
            assert step.loss == pytest.approx(want_steps[number].loss, rel=2**-9)
            assert worst_gradient(step, want_steps[number]) < 2**-5


@pytest.mark.parametrize("ep", [2, 1])
def test_losses_and_gradients_are_the_stock_experts(ranks, stock, tmp_path, ep):
    _, want = stock()
    assert_same_steps(ranks.run(train, tmp_path, TURNOUT, like=want, ep=ep), want, [1, 2, 3, 4])


def test_gpt_oss(ranks, stock, tmp_path):
    options = {"model": "gpt_oss", "until": 3}
    _, want = stock(**options)
    assert_same_steps(ranks.run(train, tmp_path, TURNOUT, like=want, **options), want, [1, 2, 3])


@pytest.mark.parametrize(("policy", "ep"), [("full", 2), ("save_all", 2), ("save_all", 1)])
def test_policies_of_activation_checkpointing(ranks, stock, tmp_path, policy, ep):
    _, want = stock()
    assert_same_steps(
        ranks.run(train, tmp_path, TURNOUT, like=want, policy=policy, ep=ep, until=1), want, [1]
    )


def test_tensor_parallelism_under_the_type_checker(ranks, stock, tmp_path):
    options = {"tp": 2, "typechecks": True, "policy": "none", "until": 1}
    _, want = stock(**options)
    assert_same_steps(ranks.run(train, tmp_path, TURNOUT, like=want, **options), want, [1])


def test_a_job_resumes_with_either_experts_and_on_another_layout(ranks, stock, tmp_path):
    folder, want = stock()
    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    ranks.run(train, ours, TURNOUT, like=want, until=2)
    assert_same_steps(ranks.run(train, ours, like=want, until=3), want, [3])
    assert_same_steps(ranks.run(train, ours, TURNOUT, like=want, ep=1), want, [3, 4])
    shutil.copytree(folder, theirs, ignore=shutil.ignore_patterns("step-4"))
    assert_same_steps(ranks.run(train, theirs, TURNOUT, like=want), want, [3, 4])


def test_a_recipe_from_the_command_line_quantizes_and_trains(ranks, stock, tmp_path):
    _, want = stock()
    got = ranks.run(train, tmp_path, TURNOUT + '={"recipe": "mxfp8"}', like=want)[0]
    assert 2**-5 < worst_gradient(got[1], want[0][1]) < 2**-3
    assert got[4].loss == pytest.approx(want[0][4].loss, rel=2**-6)
    assert got[4].loss < 0.9 * got[1].loss
