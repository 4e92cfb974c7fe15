"""Expert parallelism on 8 simulated devices, against the layer on one."""

import functools
import math

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import turnout.jax as tj
from tests.jax_.checks import assert_close, integers, normal, with_gradients

pytestmark = pytest.mark.usefixtures("cpu")

SHARDS, LOCAL, TOKENS, K = 8, 2, 6, 2
ALL_TOKENS, ALL_EXPERTS = SHARDS * TOKENS, SHARDS * LOCAL
# x, weights, w_up, w_down and b_down.
ARRAYS = (
    normal(ALL_TOKENS, 8),
    normal(ALL_TOKENS, K),
    normal(ALL_EXPERTS, 8, 16, std=0.3),
    normal(ALL_EXPERTS, 8, 8, std=0.3),
    normal(ALL_EXPERTS, 8),
)
ROUTINGS = {
    "with ids of no expert": integers(-1, ALL_EXPERTS + 1, ALL_TOKENS, K),
    "six shards get no rows": integers(0, 2 * LOCAL, ALL_TOKENS, K),
}


@jax.jit
def on_one_device(ids, arrays):
    def layer(x, weights, w_up, w_down, b_down):
        return tj.experts(x, ids, weights, w_up, w_down, b_down=b_down)

    return with_gradients(layer)(*arrays)


def on_shards(mesh, group, **options):
    """From ids and arrays to the result with its gradients, and each shard's dropped slots."""

    @functools.partial(jax.shard_map, mesh=mesh, in_specs=P(group), out_specs=P(group))
    def layer(ids, x, weights, w_up, w_down, b_down):
        y, dropped = tj.expert_parallel(x, ids, weights, w_up, w_down, group=group, b_down=b_down, **options)
        return y, dropped[None]

    def run(ids, arrays):
        return with_gradients(lambda *arrays: layer(ids, *arrays)[0])(*arrays), layer(ids, *arrays)[1]

    return jax.jit(run)


def drop_overflow(ids, mode, factor):
    """The documented rule: the ids that survive, and each shard's count of the others."""
    slots, dropped = ids.flatten(), np.zeros(SHARDS, np.int32)
    capacity = math.inf if factor is None else math.ceil(factor * TOKENS * K)
    limit = capacity if mode == "ring" else np.ceil(capacity / SHARDS)
    taken = np.zeros((SHARDS, SHARDS))
    for slot in np.argsort(slots, kind="stable"):
        if 0 <= slots[slot] < ALL_EXPERTS:
            receiver = slots[slot] // LOCAL
            counter = receiver if mode == "ring" else slot // (TOKENS * K)
            taken[counter, receiver] += 1
            if taken[counter, receiver] > limit:
                slots[slot] = -1
                dropped[counter] += 1
    return slots.reshape(ids.shape), dropped


@pytest.mark.parametrize("factor", [None, 0.9])
@pytest.mark.parametrize("mode", ["ring", "all_to_all"])
def test_shards_equal_one_device(mode, factor):
    layer = on_shards(Mesh(jax.devices("cpu"), "experts"), "experts", mode=mode, capacity_factor=factor)
    for ids in ROUTINGS.values():
        kept, dropped = drop_overflow(ids, mode, factor)
        assert dropped.any() == (factor is not None)
        assert_close(layer(ids, ARRAYS), (on_one_device(kept, ARRAYS), dropped), roundings=2)


@pytest.mark.skipif(
    jax.__version__ == "0.11.2", reason="it crashes on any shard_map's gradient of empty arrays"
)
def test_no_tokens():
    x, weights, *parameters = ARRAYS
    ids, arrays = np.zeros((0, K), np.int32), (x[:0], weights[:0], *parameters)
    got = on_shards(Mesh(jax.devices("cpu"), "experts"), "experts")(ids, arrays)
    assert_close(got, ((x[:0], tuple(0 * array for array in arrays)), np.zeros(SHARDS)))


def test_beside_data_parallelism():
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 4)), ("data", "experts"))
    tokens, ids = P(("data", "experts")), ROUTINGS["with ids of no expert"]

    @functools.partial(
        jax.shard_map, mesh=mesh, in_specs=(tokens,) * 3 + (P("experts"),) * 3, out_specs=tokens
    )
    def layer(ids, x, weights, w_up, w_down, b_down):
        return tj.expert_parallel(
            x, ids, weights, w_up, w_down, group="experts", mode="all_to_all", b_down=b_down
        )[0]

    got = jax.jit(with_gradients(functools.partial(layer, ids)))(*ARRAYS)
    assert_close(got, on_one_device(ids, ARRAYS), roundings=2)


@pytest.mark.parametrize("mode", ["ring", "all_to_all"])
def test_one_shard_on_the_gpu(gpu, mode):
    layer = on_shards(Mesh(jax.devices("cuda")[:1], "experts"), "experts", mode=mode, capacity_factor=0.99)
    ids = ROUTINGS["with ids of no expert"]
    assert_close(layer(ids, ARRAYS), (on_one_device(ids, ARRAYS), np.zeros(1)), roundings=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "tree"}, "mode must be 'ring' or 'all_to_all', got 'tree'"),
        ({"capacity_factor": 0}, "capacity_factor must be positive"),
        ({"group": None}, "mode 'ring' needs the name of an axis"),
        ({}, "enclosing shard_map as group, got 'experts'"),
        ({"expert_offset": 2}, "expert_offset must be left out"),
        ({"total_experts": 2}, "total_experts must be left out"),
    ],
)
def test_refusals(options, message):
    x, *rest = ARRAYS[:4]
    with pytest.raises(ValueError, match=message):
        tj.expert_parallel(x, ROUTINGS["with ids of no expert"], *rest, **{"group": "experts"} | options)
