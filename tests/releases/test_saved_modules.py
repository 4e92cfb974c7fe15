"""Modules that a release saved, as a state or whole, open and train as they did."""

import copy

import pytest
import torch

from tests.releases import RELEASES, entries, label, read_json
from tests.releases.modules import MODULES, settings, step, use

each_module = pytest.mark.parametrize(("release", "name"), entries("modules.json"), ids=label)


def assert_trains_as_it_did(module, release, name, way):
    recorded = read_json(release / "modules.json")[name]
    assert settings(module)["parameters"] == recorded["parameters"]
    assert {key: getattr(module, key) for key in recorded["attributes"]} == recorded["attributes"]
    torch.testing.assert_close(step(module), torch.load(release / "modules" / "steps.pt")[name][way])


@each_module
def test_a_state_loads(release, name):
    module = MODULES[name]()
    module.load_state_dict(torch.load(release / "modules" / f"{name}.state.pt"))
    assert_trains_as_it_did(module, release, name, "state")


@each_module
def test_a_whole_module_unpickles(release, name):
    module = torch.load(release / "modules" / f"{name}.whole.pt", weights_only=False)
    new = MODULES[name]()
    assert repr(module) == repr(new)
    for ours, theirs in zip(module.modules(), new.modules(), strict=True):
        assert type(ours) is type(theirs)
        assert [key for key in vars(theirs) if not hasattr(ours, key)] == []
    assert_trains_as_it_did(copy.deepcopy(module), release, name, "whole")
    new.load_state_dict(module.state_dict())
    module.to("cpu").reset_parameters()


@pytest.mark.parametrize("release", RELEASES, ids=label)
def test_recipes_and_quantizers_unpickle(release):
    for name, (saved, result) in torch.load(
        release / "modules" / "te_objects.pt", weights_only=False
    ).items():
        assert type(saved).__name__ == name
        torch.testing.assert_close(use(saved), result)
