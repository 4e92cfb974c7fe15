"""The lowering for platforms with no kernel of ours: lowered for a TPU, and run on the CPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import turnout.jax as tj
import turnout.te.jax as te
from tests.jax_.checks import assert_close, integers, normal, with_gradients

pytestmark = pytest.mark.usefixtures("cpu")

SIZES = np.array([5, 0, 7, 3, 4], np.int32)
INDICES = integers(0, 9, 24)
VALID = integers(0, 3, 24) > 0


@pytest.fixture(autouse=True)
def without_the_ragged_dot_instruction():
    """The CPU cannot run it, so JAX has to write it out."""
    jax.config.update("jax_ragged_dot_use_ragged_dot_instruction", False)
    yield
    jax.config.update("jax_ragged_dot_use_ragged_dot_instruction", True)


def as_on_a_tpu(function, *arguments):
    anywhere = [jax.export.DisabledSafetyCheck.platform()]
    exported = jax.export.export(jax.jit(function), platforms=["tpu"], disabled_checks=anywhere)(*arguments)
    assert "@turnout" not in exported.mlir_module()
    return exported.call(*arguments)


def assert_same_as_the_library(function, *arguments, roundings=1):
    function = with_gradients(function)
    assert_close(as_on_a_tpu(function, *arguments), jax.jit(function)(*arguments), roundings)


def test_ragged_gather():
    assert_same_as_the_library(
        lambda x, weights: tj.ragged_gather(x, INDICES, 3, jnp.int32(17), weights=weights),
        normal(9, 12, dtype=jnp.bfloat16),
        np.where(np.arange(24) < 3, np.float32("nan"), normal(24)),
    )


def test_ragged_gather_reduce():
    x = normal(10, 12)
    x[9] = np.nan
    assert_same_as_the_library(
        lambda x, weights: tj.ragged_gather_reduce(x, np.where(VALID, INDICES, 9), weights, VALID, 4),
        x,
        np.where(VALID, normal(24), np.float32("nan")),
    )


def test_ragged_dot_with_an_offset():
    x = normal(21, 8, dtype=jnp.bfloat16)
    x[:5] = x[15:] = np.nan
    assert_same_as_the_library(
        lambda x, w: tj.ragged_dot(x, w, SIZES, group_offset=jnp.array([1])),
        x,
        normal(3, 8, 6, dtype=jnp.bfloat16),
    )


def test_grouped_gemm_with_a_bias():
    assert_same_as_the_library(
        lambda x, w, bias: tj.grouped_gemm(x, w, SIZES, bias=bias, transpose_w=True),
        normal(21, 8),
        normal(5, 6, 8),
        normal(5, 6),
    )


def test_bad_values_are_clamped_as_on_the_gpu():
    x, w = normal(9, 4), normal(3, 4, 4)
    got = as_on_a_tpu(lambda x: tj.ragged_gather(x, np.array([-1, 9, 2]), *jnp.array([-4, 7])), x)
    assert_close(got, x[[0, 0, 2]] * [[0], [0], [1]])
    got = as_on_a_tpu(lambda x: tj.ragged_dot(x, w, np.array([-3, 2**31 - 1, 2**31 - 1], np.int32)), x)
    assert_close(got, x @ w[1])


LOGITS = normal(3, 6, 16, std=2)
MASK = integers(0, 4, 3, 6) > 0
MASKED_LOGITS = np.where(MASK[..., None], LOGITS, np.float32("nan"))
BIAS = normal(16, std=0.1)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 2.5},
        {"score": "softmax", "scale": 0.5},
        {"score": "softmax", "normalize": True, "bias": BIAS},
        {"score": "sigmoid", "normalize": True, "bias": BIAS, "num_groups": 4, "group_topk": 2},
        {"score": "sqrtsoftplus", "num_groups": 4, "group_topk": 1, "group_score_top": 1},
        {"score": "softmax", "ids": integers(-1, 18, 3, 6, 4)},
    ],
)
def test_route(options):
    route = functools.partial(tj.route, k=4, mask=MASK, **options)
    assert_close(as_on_a_tpu(lambda x: tuple(route(x)), MASKED_LOGITS), tuple(route(MASKED_LOGITS)))
    assert_same_as_the_library(lambda logits: route(logits).weights, MASKED_LOGITS, roundings=2)


def test_ties_and_nan_rank_as_in_the_library():
    logits = np.float32([[np.nan, -np.inf, -0.0, 0.0, 0.0, np.nan, np.inf, -1]])
    assert as_on_a_tpu(lambda logits: tj.route(logits, 8).ids, logits).tolist() == [[6, 2, 3, 4, 7, 1, 0, 5]]


def test_dense_routing():
    assert_same_as_the_library(lambda logits: te.fused_topk_with_score_function(logits, 3)[0], LOGITS)


def test_losses_and_the_bias_update():
    def losses(logits):
        given = {"counts": integers(0, 9, 16), "total_tokens": jnp.int32(40)}
        return jnp.stack(
            [
                tj.balance_loss(logits, 2, mask=MASK, coeff=0.5),
                tj.balance_loss(logits, 2, mask=MASK, score="sigmoid", per_sequence=True),
                tj.balance_loss(logits, 2, mask=MASK, score="sqrtsoftplus", **given),
                tj.z_loss(logits, mask=MASK, coeff=0.1),
            ]
        )

    assert_same_as_the_library(losses, MASKED_LOGITS, roundings=2)
    counts = np.int32([[2**30, 2**30 + 1, 2**30 + 2], [1, 1, 2]])
    moved = as_on_a_tpu(lambda counts: tj.update_bias(jnp.ones((2, 3)), counts, 0.25), counts)
    assert moved.tolist() == [[1.25, 1, 0.75], [1.25, 1.25, 0.75]]


IDS = integers(0, 7, 12, 2)


def test_plan_dispatch_and_combine():
    assert_close(
        as_on_a_tpu(lambda ids: tuple(tj.plan(ids, 4, expert_offset=2)), IDS),
        tuple(tj.plan(IDS, 4, expert_offset=2)),
    )

    def there_and_back(x, weights):
        routes = tj.plan(IDS, 4, expert_offset=jnp.int32(2))
        return tj.combine(jnp.sin(tj.dispatch(x, routes) + 1), routes, weights)

    weights = np.where((IDS >= 2) & (IDS < 6), normal(12, 2), np.float32("nan"))
    assert_same_as_the_library(there_and_back, normal(12, 8), weights)


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, jnp.bfloat16),
        ({"activation": "swiglu_oai", "alpha": 1.5, "limit": 1, "interleaved": True}, np.float32),
        ({"activation": "geglu", "weight_inputs": True}, np.float32),
        ({"activation": "geglu_tanh", "expert_map": np.int32([3, -1, 0, -1, 2, 1])}, np.float32),
        *(({"activation": name}, np.float32) for name in ("gelu", "gelu_tanh", "silu", "relu", "relu2")),
    ],
)
def test_experts(options, dtype):
    wide = 16 if "glu" in options.get("activation", "swiglu") else 8

    def layer(x, weights, w_up, w_down, b_up, b_down):
        w_up = tuple(jnp.split(w_up, 2, axis=1)) if options.get("weight_inputs") else w_up
        return tj.experts(
            x,
            IDS,
            weights,
            w_up,
            w_down,
            b_up=b_up,
            b_down=b_down,
            expert_offset=0 if "expert_map" in options else 2,
            transpose_w=True,
            **options,
        )

    shapes = (12, 8), (12, 2), (4, wide, 8), (4, 8, 8), (4, wide), (4, 8)
    assert_same_as_the_library(
        layer, *(normal(*shape, dtype=dtype, std=0.7) for shape in shapes), roundings=4
    )


@pytest.mark.parametrize("weight_inputs", [False, True])
def test_adapters(weight_inputs):
    def layer(x, weights, w_up, w_down, up_a, up_b, down_a, down_b):
        adapters = {"lora_up": (up_a, up_b, 0.5), "lora_down": (down_a, down_b, 2)}
        pair = tuple(jnp.split(w_up, 2, axis=2))
        return tj.experts(
            x, IDS, weights, pair, w_down, expert_offset=2, weight_inputs=weight_inputs, **adapters
        )

    shapes = (12, 8), (12, 2), (4, 8, 16), (4, 8, 8), (4, 8, 3), (4, 3, 16), (4, 8, 17), (4, 17, 8)
    assert_same_as_the_library(layer, *(normal(*shape, std=0.5) for shape in shapes), roundings=6)


@pytest.mark.parametrize("weight_inputs", [False, True])
def test_sorted_experts(weight_inputs):
    def layer(rows, weights, w_up, w_down, b_up, b_down):
        return tj.sorted_experts(
            rows,
            SIZES,
            w_up,
            w_down,
            row_weights=weights,
            b_up=b_up,
            b_down=b_down,
            weight_inputs=weight_inputs,
            expert_offset=jnp.int32(2 * weight_inputs),
        )

    rows, weights, *rest = (
        normal(*shape, std=0.7) for shape in ((21, 8), (21,), (3, 8, 16), (3, 8, 8), (3, 16), (3, 8))
    )
    rows[19:] = weights[19:] = np.nan
    assert_same_as_the_library(layer, rows, weights, *rest, roundings=4)


@pytest.mark.parametrize(("mode", "factor"), [("ring", None), ("ring", 0.9), ("all_to_all", 0.9)])
def test_the_whole_layer_on_shards(mode, factor):
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:4], "experts")

    @jax.shard_map(mesh=mesh, in_specs=P("experts"), out_specs=P("experts"))
    def layer(x, logits, w_up, w_down):
        ids, weights, _ = tj.route(logits, 2)
        return tj.expert_parallel(
            x, ids, weights, w_up, w_down, group="experts", mode=mode, capacity_factor=factor
        )[0]

    arrays = normal(24, 8), normal(24, 8, seed=1), normal(8, 8, 16, std=0.3), normal(8, 8, 8, std=0.3)
    assert_same_as_the_library(
        layer, *jax.device_put(arrays, jax.NamedSharding(mesh, P("experts"))), roundings=4
    )


def test_other_operations_say_where_they_run():
    with pytest.raises(NotImplementedError, match="turnout_quantize runs only on CPUs and NVIDIA GPUs"):
        as_on_a_tpu(lambda x: tj.quantize(x, "mxfp8").row.data, normal(32, 32))
    with pytest.raises(
        NotImplementedError, match="turnout_grouped_gemm with a recipe or a quantized operand"
    ):
        as_on_a_tpu(
            lambda x, w: tj.grouped_gemm(x, w, SIZES, recipe="mxfp8"),
            normal(21, 32, dtype=jnp.bfloat16),
            normal(5, 32, 32, dtype=jnp.bfloat16),
        )
