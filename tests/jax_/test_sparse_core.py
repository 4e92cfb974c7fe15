"""The SparseCore gather: lowered for TPUs that are not here, and run in Pallas's interpreter."""

import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import AbstractDevice, AbstractMesh, AxisType
from jax.sharding import PartitionSpec as P

import turnout.jax as tj
from tests.jax_.checks import assert_close, integers, normal
from turnout.jax._sparse_core import Gather

pytestmark = pytest.mark.usefixtures("cpu")

CHIPS = {"v5p": "TPU v5", "v6e": "TPU v6 lite"}


def on_chip(name, devices=1):
    fields = {"device_kind": CHIPS[name], "num_cores": 1, "platform": "tpu"}
    device = AbstractDevice(**{key: fields[key] for key in AbstractDevice.__annotations__})
    return jax.sharding.use_abstract_mesh(
        AbstractMesh((devices,), ("experts",), (AxisType.Auto,), abstract_device=device)
    )


def lowered(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("chip", CHIPS)
def test_it_lowers_and_nothing_else_touches_the_rows(chip, dtype):
    gather = functools.partial(tj.ragged_gather, zero_fill=False, sparse_core=True)
    with on_chip(chip):
        text = lowered(
            gather, jax.ShapeDtypeStruct((512, 7168), dtype), np.zeros(1024, np.int32), *np.int32([3, 70])
        )
    on_rows = [line for line in text.splitlines() if "x7168x" in line and "= stablehlo." in line]
    work = [line for line in on_rows if "stablehlo.pad" not in line and "stablehlo.convert" not in line]
    assert len(work) == 1
    assert "tpu_custom_call" in work[0]


def test_it_lowers_inside_shard_map_with_odd_shapes_and_a_gradient():
    @jax.shard_map(in_specs=P("experts"), out_specs=P("experts"))
    def gather(x, indices, weights):
        end = 5 * jax.lax.axis_index("experts")
        return tj.ragged_gather(x, indices, 1, end, weights=weights, sparse_core=True)

    with on_chip("v6e", 2):
        step = jax.value_and_grad(lambda *arrays: gather(*arrays).sum())
        assert "tpu_custom_call" in lowered(
            step, normal(14, 100, dtype=jnp.bfloat16), integers(0, 7, 22), normal(22)
        )


def test_it_is_opt_in_and_other_platforms_ignore_it():
    x, indices = normal(9, 128), integers(0, 9, 16)
    with on_chip("v6e"):
        assert "tpu_custom_call" not in lowered(tj.ragged_gather, x, indices)
        with pytest.raises(TypeError, match="16-bit or 32-bit"):
            lowered(functools.partial(tj.ragged_gather, sparse_core=True), x.astype(np.int8), indices)
    assert_close(tj.ragged_gather(x, indices, sparse_core=True), x[indices])


def as_words(rows, per_word):
    """As a TPU stores them: the first of a word's rows in its low bits."""
    parts = rows.astype(np.uint32).reshape(-1, per_word, rows.shape[1])
    return sum(parts[:, place] << np.uint32(place * 32 // per_word) for place in range(per_word))


@pytest.mark.parametrize("per_word", [1, 2], ids=["32 bits", "16 bits"])
def test_every_subcore_copies_its_share(per_word, monkeypatch):
    """The interpreter plays only subcore 0 and cannot reinterpret a reference, so it is told both."""
    monkeypatch.setattr("turnout.jax._sparse_core._TILE_COLUMNS", 8)
    monkeypatch.setattr("turnout.jax._sparse_core._MOST_COLUMNS", 8)
    with on_chip("v6e"):
        chip = pltpu.get_tpu_info()
    monkeypatch.setitem(inspect.getmodule(type(chip)).registry, "cpu", lambda: chip)
    kernel, count = Gather(cores=2, subcores=16, lanes=8, rows_per_word=per_word, width=16), 8 * 35
    x = np.random.default_rng(0).integers(1, 2 ** (32 // per_word), (30, kernel.width))
    indices, want = integers(0, 30, count), as_words(x[integers(0, 30, count)], per_word)

    def body(worker, *references):
        vector = references[4]
        pltpu.sync_copy(worker, vector)
        kernel.run_share(vector[...][0], *references)

    @jax.jit
    def share(worker, start, end):
        one_subcore = Gather(1, 1, kernel.lanes, per_word, kernel.width)
        interpret = pltpu.InterpretParams(uninitialized_memory="zero")
        launch = one_subcore.launch(body, jax.ShapeDtypeStruct(want.shape, jnp.uint32), interpret=interpret)
        return launch(jnp.full(8, worker), kernel.bounds(start, end), indices, as_words(x, per_word))

    for start, end, blocks in ((13, 13, range(0)), (13, 42, range(1, 6)), (0, count, range(35))):
        shares = np.stack([share(worker, start, end) for worker in range(32)])
        in_range = np.isin(np.arange(len(want)) * per_word // 8, blocks)
        np.testing.assert_array_equal(shares.any(2).sum(0), in_range)  # Each row once, and no others.
        np.testing.assert_array_equal(shares.sum(0), want * in_range[:, None])
        assert shares.any(2).sum(1).max() * per_word // 8 == -(-len(blocks) // 32)
