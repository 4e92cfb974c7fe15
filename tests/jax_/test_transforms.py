"""A whole layer under each of JAX's transformations."""

import functools
import os
import pkgutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import turnout.jax as tj
from tests.jax_ import reference
from tests.jax_.checks import assert_close, in_float64, normal, with_gradients
from turnout.jax import _private

X = normal(16, 8)
PARAMETERS = normal(8, 4), normal(4, 8, 16, std=0.3), normal(4, 8, 8, std=0.3)


def logits(x, router):
    return jnp.dot(x, router, precision="highest")


def fused(x, parameters):
    router, w_up, w_down = parameters
    ids, weights, _ = tj.route(logits(x, router), 2)
    return tj.experts(x, ids, weights, w_up, w_down)


def in_parts(x, parameters):
    router, w_up, w_down = parameters
    ids, weights, _ = tj.route(logits(x, router), 2)
    routes = tj.plan(ids, 4)
    hidden = reference.swiglu(tj.grouped_gemm(tj.dispatch(x, routes), w_up, routes.group_sizes))
    return tj.combine(tj.ragged_dot(hidden, w_down, routes.group_sizes), routes, weights)


def plain(x, parameters):
    router, w_up, w_down = parameters
    return reference.experts(x, *reference.route(logits(x, router), 2, "softmax_topk"), w_up, w_down)


@functools.cache
def expected():
    return in_float64(with_gradients(plain), X, PARAMETERS)


each_layer = pytest.mark.parametrize("layer", [fused, in_parts])


def test_without_jit(device):
    with jax.disable_jit():
        assert_close(tj.route(X, 1).ids, X.argmax(-1, keepdims=True))


@each_layer
def test_vmap(device, layer):
    def mapped(x, parameters):
        return jax.vmap(layer, (1, None), 1)(x.reshape(8, 2, 8), parameters).reshape(x.shape)

    assert_close(jax.jit(with_gradients(mapped))(X, PARAMETERS), expected(), roundings=4)


@each_layer
def test_scan_with_remat(device, layer):
    def scanned(x, parameters):
        step = jax.checkpoint(lambda carry, chunk: (carry, layer(chunk, carry)))
        return jax.lax.scan(step, parameters, x.reshape(2, 8, 8))[1].reshape(x.shape)

    assert_close(jax.jit(with_gradients(scanned))(X, PARAMETERS), expected(), roundings=4)


@pytest.mark.parametrize(("layer", "check_vma"), [(fused, True), (in_parts, True), (fused, False)])
def test_shards_share_weights_and_sum_their_gradients(layer, check_vma):
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "data")
    sharded = jax.shard_map(
        layer, mesh=mesh, in_specs=(P("data"), P()), out_specs=P("data"), check_vma=check_vma
    )
    assert_close(jax.jit(with_gradients(sharded))(X, PARAMETERS), expected(), roundings=4)


@pytest.mark.parametrize("mode", ["ring", "all_to_all"])
def test_a_router_learns_through_expert_parallelism(mode):
    @functools.partial(
        jax.shard_map,
        mesh=jax.sharding.Mesh(jax.devices("cpu")[:4], "experts"),
        in_specs=(P("experts"), (P(), P("experts"), P("experts"))),
        out_specs=P("experts"),
    )
    @jax.checkpoint
    def layer(x, parameters):
        router, *own = parameters
        ids, weights, _ = tj.route(logits(x, router), 2)
        return tj.expert_parallel(x, ids, weights, *own, group="experts", mode=mode, capacity_factor=3.7)[0]

    assert_close(jax.jit(with_gradients(layer))(X, PARAMETERS), expected(), roundings=4)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_sharded_arrays_outside_shard_map(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,), devices=jax.devices("cpu")[:2])
    _, w_up, w_down = PARAMETERS
    ids, weights = np.arange(32, dtype=np.int32).reshape(16, 2) % 4, normal(16, 2)
    want = in_float64(with_gradients(lambda x: reference.experts(x, ids, weights, w_up, w_down)), X)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, NamedSharding(mesh, P("data")))
        got = jax.jit(with_gradients(lambda x: tj.experts(x, ids, weights, w_up, w_down)))(x)
    assert_close(got, want, roundings=4)


def test_64_bit_mode(device):
    with jax.enable_x64(True):
        ids = np.arange(32).reshape(16, 2) % 4
        got = tj.experts(X, ids, np.ones((16, 2)), *PARAMETERS[1:], expert_offset=jnp.int64(0))
    want = in_float64(lambda x, *w: reference.experts(x, ids, np.ones((16, 2)), *w), X, *PARAMETERS[1:])
    assert_close(got, want, roundings=4)


def test_subnormal_numbers_survive_on_xla_threads(cpu):
    tiny = np.full((1, 4), 2.0**-130, np.float32)
    got = tj.ragged_gather_reduce(tiny, np.zeros(2, np.int32), None, None, 2)
    assert np.asarray(got).tobytes() == np.full((1, 4), 2.0**-129, np.float32).tobytes()


def run_python(program, **environment):
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | environment)


def test_pytorch_is_not_imported():
    run_python("import sys, turnout.jax, turnout.te.jax; assert 'torch' not in sys.modules")


# With TURNOUT_CHECK=1 a call raises on bad sizes, unless it is captured. So a graph shows by not raising.
IN_A_GRAPH = """
import jax, numpy as np, pytest
import turnout.jax as tj

def step(x, w, ids, sizes):
    def loss(x):
        y = tj.experts(x, ids, tj.route(x, 2).weights, w, w, activation="relu")
        return tj.grouped_gemm(y, w, sizes).astype("float32").sum()
    return jax.value_and_grad(loss)(x)

random = np.random.default_rng(0)
x, w = (jax.numpy.asarray(random.integers(-2, 3, shape), "bfloat16") for shape in ((256, 64), (4, 64, 64)))
graph = jax.jit(step, compiler_options={"xla_gpu_graph_min_graph_size": 1})
launches = jax.jit(step, compiler_options={"xla_gpu_enable_command_buffer": ""})
for _ in range(4):
    ids, sizes = random.integers(0, 4, (256, 2)), random.integers(0, 64, 4)
    np.testing.assert_array_equal(graph(x, w, ids, sizes)[1], launches(x, w, ids, sizes)[1])
bad, clamped = np.array([-5, 9, 9, 9]), np.array([0, 9, 9, 9])
np.testing.assert_array_equal(graph(x, w, ids, bad)[1], launches(x, w, ids, clamped)[1])
with pytest.raises(Exception, match="group_sizes must not be negative"):
    jax.block_until_ready(launches(x, w, ids, bad))
"""


def test_calls_run_inside_cuda_graphs(gpu):
    run_python(IN_A_GRAPH, TURNOUT_CHECK="1")


@pytest.mark.parametrize("name", _private.NAMES.values())
def test_jax_still_has(name):
    assert pkgutil.resolve_name(name) is not None
