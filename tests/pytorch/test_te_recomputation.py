"""Activation checkpointing gives the bits of a run without it, or an error."""

import functools

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import turnout.te.pytorch as te
from turnout.te.common.recipe import Float8CurrentScaling, NVFP4BlockScaling

pytestmark = [
    pytest.mark.filterwarnings("ignore:turnout quantizes"),
    pytest.mark.filterwarnings("ignore:None of the inputs"),  # Reentrant checkpoints that are nested.
    pytest.mark.parametrize("reentrant", [False, True], ids=["hooks", "reentrant"]),
]


def then_an_evaluation(wrap, layer, x):
    with te.autocast(recipe=NVFP4BlockScaling()):
        y = wrap(layer, x)
    with torch.no_grad():
        layer(x)
    y.sum().backward()


def then_another_recipe(wrap, layer, x):
    with te.autocast():
        y = wrap(layer, x)
    with te.autocast(recipe=Float8CurrentScaling()):
        (y + layer(x)).sum().backward()


def disabled_inside(wrap, layer, x):
    with te.autocast():
        with te.autocast(enabled=False):
            y = wrap(layer, x)
        y.sum().backward()


def a_recipe_for_each_step(wrap, layer, x):
    losses = []
    for enabled in (True, False, True):
        with te.autocast(enabled):
            losses.append(wrap(layer, x).sum())
        losses[-1].backward()


def nested(wrap, layer, x):
    layer(x)
    with te.autocast():
        y = wrap(lambda x: wrap(layer, x.sin()).sin(), x)
    y.sum().backward()


def chosen_inside(wrap, layer, x):
    def function(x):
        with te.autocast():
            x = layer(x)
        with te.autocast(enabled=False):
            return layer(x)

    wrap(function, x).sum().backward()


def two_recipes_pending(wrap, layer, x):
    with te.autocast():
        y = wrap(layer, x)
    wrap(layer, y).sum().backward()


def one_of_two_chosen_inside(wrap, layer, x):
    def function(x):
        with te.autocast(enabled=False):
            x = layer(x)
        return layer(x)

    with te.autocast():
        y = wrap(function, x)
    y.sum().backward()


def assert_same_gradients(program, wrap, device, make=None):
    def gradients(wrap):
        torch.manual_seed(0)
        module = make() if make else te.GroupedLinear(2, 32, 32, device=device)
        x = torch.randn(8, 2, 32, device=device, requires_grad=True)
        program(wrap, lambda x: (module(x) if make else module(x, [9, 7])).tanh(), x)
        return [x.grad, *(parameter.grad for parameter in module.parameters())]

    torch.testing.assert_close(gradients(wrap), gradients(lambda function, x: function(x)), rtol=0, atol=0)


KNOWN = [
    then_an_evaluation,
    then_another_recipe,
    disabled_inside,
    a_recipe_for_each_step,
    nested,
    chosen_inside,
]


@pytest.mark.parametrize("program", KNOWN)
def test_pytorchs_checkpoint_finds_the_recipe(device, reentrant, program):
    assert_same_gradients(program, functools.partial(checkpoint, use_reentrant=reentrant), device)


@pytest.mark.parametrize("program", [two_recipes_pending, one_of_two_chosen_inside])
def test_it_does_not_guess(device, reentrant, program):
    wrap = functools.partial(checkpoint, use_reentrant=reentrant)
    if reentrant and program is two_recipes_pending:
        assert_same_gradients(program, wrap, device)
    else:
        with pytest.raises(
            RuntimeError, match=r"could be MXFP8BlockScaling.* or None\. Use turnout\.te\.pytorch\.checkpoint"
        ):
            assert_same_gradients(program, wrap, device)


@pytest.mark.parametrize("program", [*KNOWN, two_recipes_pending, one_of_two_chosen_inside])
def test_our_checkpoint_always_knows(device, reentrant, program):
    assert_same_gradients(program, functools.partial(te.checkpoint, use_reentrant=reentrant), device)


def test_ours_within_pytorchs(device, reentrant):
    def program(wrap, layer, x):
        def inner(x):
            return te.checkpoint(layer, x.sin(), use_reentrant=reentrant).sin()

        with te.autocast():
            y = wrap(inner, x)
        y.sum().backward()

    assert_same_gradients(program, functools.partial(checkpoint, use_reentrant=reentrant), device)


def test_a_compiled_batched_gemm(device, reentrant):
    def make():
        return torch.compile(te.BatchedGEMM(2, 32, 32, device=device), backend="eager")

    assert_same_gradients(nested, functools.partial(checkpoint, use_reentrant=reentrant), device, make)


def test_our_checkpoint_replays_the_tracker_and_passes_keywords(reentrant):
    class Tracker:
        def __init__(self):
            self.states = {"dropout": torch.Generator().manual_seed(0)}

        def get_states(self):
            return dict(self.states)

        def set_states(self, states):
            self.states = states

    def noisy(x, *, factor):
        return factor * x * torch.rand(5, generator=tracker.states["dropout"])

    tracker, x = Tracker(), torch.ones(5, requires_grad=True)
    y = te.checkpoint(noisy, x, factor=2, get_rng_state_tracker=lambda: tracker, use_reentrant=reentrant)
    state = tracker.states["dropout"].get_state()
    y.sum().backward()
    assert torch.equal(x.grad, y)
    assert torch.equal(tracker.states["dropout"].get_state(), state)
