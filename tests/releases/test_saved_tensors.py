"""Quantized tensors that a release saved, in any way, open with the same bytes and values."""

import functools
import pickle

import jax
import pytest
import torch

import turnout.jax
import turnout.torch
from tests.releases import RELEASES, label, read_json
from tests.releases.tensors import describe

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=label)


def unpickle(path):
    return pickle.loads(path.read_bytes())


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.parametrize(
    ("file", "load"),
    [
        pytest.param("torch.safetensors", turnout.torch.load_quantized, id="safetensors"),
        pytest.param("torch.pt", functools.partial(torch.load, weights_only=True), id="torch.save"),
        pytest.param("torch.pickle", unpickle, id="pickle"),
        pytest.param("jax.safetensors", turnout.torch.load_quantized, id="from JAX to PyTorch"),
        pytest.param("jax.safetensors", turnout.jax.load_quantized, id="JAX's safetensors"),
        pytest.param("jax.pickle", unpickle, id="JAX's pickle"),
    ],
)
def test_quantized_tensors_open_whole(release, file, load):
    loaded = load(release / "tensors" / file)
    assert {name: describe(q) for name, q in loaded.items()} == read_json(release / "tensors.json")


def test_the_leaves_of_jax_pytrees_keep_their_paths_and_order(release):
    """Checkpointing libraries for JAX store an array under its path, or by its place among the leaves."""
    for name, q in unpickle(release / "tensors" / "jax.pickle").items():
        paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(q)]
        assert paths == read_json(release / "leaves.json")[name], name
