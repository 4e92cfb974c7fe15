import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import turnout.jax as tj
from tests.jax_ import reference
from tests.jax_.checks import assert_close, assert_matches, in_float64, integers, normal, with_gradients

IDS = integers(-1, 4, 40, 2)


def layer(dtype=np.float32, gated=True):
    """x, weights, w_up, w_down, b_up and b_down."""
    wide = 48 if gated else 24
    parameters = [
        normal(*shape, dtype=dtype, std=0.2) for shape in ((4, 32, wide), (4, 24, 32), (4, wide), (4, 32))
    ]
    return normal(40, 32, dtype=dtype), normal(40, 2), *parameters


def ours(x, weights, w_up, w_down, b_up=None, b_down=None, ids=IDS, **options):
    return tj.experts(x, ids, weights, w_up, w_down, b_up=b_up, b_down=b_down, **options)


def theirs(x, *arrays, **options):
    return reference.experts(x, IDS, *arrays, **options)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_layer_and_gradients(device, dtype):
    got = jax.jit(with_gradients(ours))(*layer(dtype))
    # The routing weights are float32, but their gradient comes from rounded activations.
    got = jax.tree.map(lambda array: np.asarray(array).astype(dtype), got)
    assert_close(got, in_float64(with_gradients(theirs), *layer(dtype)), roundings=4)


def test_transposed_pair_with_an_offset(device):
    def pair(x, weights, w_up, w_down):
        halves = tuple(jnp.split(w_up.mT, 2, axis=1))
        return ours(x, weights, halves, w_down.mT, ids=IDS + 3, expert_offset=jnp.int32(3), transpose_w=True)

    assert_matches(pair, theirs, *layer()[:4], roundings=4)


def test_weighted_inputs(device):
    assert_matches(
        functools.partial(ours, activation="silu", weight_inputs=True),
        functools.partial(theirs, activation=jax.nn.silu, weight_inputs=True),
        *layer(gated=False),
        roundings=4,
    )


def test_inference_with_the_options_of_gpt_oss(device):
    def activation(hidden):
        gate, up = jnp.minimum(hidden[..., ::2], 1), jnp.clip(hidden[..., 1::2], -1, 1)
        return gate * jax.nn.sigmoid(1.5 * gate) * (up + 1)

    x, weights, *parameters = layer()
    options = {
        "activation": "swiglu_oai",
        "alpha": 1.5,
        "limit": 1,
        "interleaved": True,
        "batch_invariant": True,
    }
    got = ours(
        x.reshape(5, 8, 32), weights.reshape(5, 8, 2), *parameters, ids=IDS.reshape(5, 8, 2), **options
    )
    want = in_float64(functools.partial(theirs, activation=activation), *layer())
    assert_close(got, want.reshape(5, 8, 32), roundings=4)


@pytest.mark.parametrize("name", ["gelu_tanh", "geglu_tanh"])
def test_the_tanh_gelu(device, name):
    def gated(hidden):
        return jax.nn.gelu(hidden[..., :24]) * hidden[..., 24:]

    exact = functools.partial(theirs, activation=gated if name == "geglu_tanh" else jax.nn.gelu)
    assert_matches(
        functools.partial(ours, activation=name), exact, *layer(gated=name == "geglu_tanh"), roundings=4
    )


def test_a_map_of_a_shards_experts(device):
    ids = np.int32([5, 0, 7, 2, 1])[IDS]  # Id 1 is another shard's.
    expert_map = np.int32([1, -1, 3, -1, -1, 0, -1, 2])
    assert_matches(
        functools.partial(ours, ids=ids, expert_map=expert_map, total_experts=8),
        theirs,
        *layer(),
        roundings=4,
    )


def test_total_experts_drops_nothing(device):
    assert_matches(functools.partial(ours, total_experts=256), theirs, *layer(), roundings=4)


@pytest.mark.parametrize("weighted", [True, False])
def test_sorted_experts(device, weighted):
    def in_parts(x, weights, w_up, w_down, b_up, b_down):
        routes = tj.plan(IDS, 4)
        row_weights = weights.ravel()[routes.order] if weighted else None
        rows = tj.sorted_experts(
            tj.dispatch(x, routes),
            routes.group_sizes,
            w_up,
            w_down,
            row_weights=row_weights,
            b_up=b_up,
            b_down=b_down,
        )
        return tj.combine(rows, routes, None if weighted else weights)

    assert_matches(in_parts, theirs, *layer(), roundings=4)


def all_products(x, weights, w_up, w_down, precision):
    sizes = np.int32([10, 0, 20, 10])
    y = ours(x, weights, w_up, w_down, precision=precision) + tj.sorted_experts(
        x, sizes, w_up, w_down, precision=precision
    )
    for batch_dim, shape in ((0, (4, 10, 32)), (-2, (10, 4, 32))):
        y += tj.batched_gemm(
            x.reshape(shape), w_up[..., :32], batch_dim=batch_dim, precision=precision
        ).reshape(y.shape)
    return y + tj.ragged_dot(x, w_up[..., :32], sizes, precision)


@pytest.mark.parametrize(
    ("precision", "setting", "allowed"),
    [
        (None, None, False),
        (None, "tensorfloat32", True),
        (None, "TF32_TF32_F32", True),
        (None, "highest", False),
        ("highest", "tensorfloat32", False),
        (jax.lax.Precision.DEFAULT, "highest", True),
        (("high", "highest"), None, False),
        (jax.lax.DotAlgorithmPreset.TF32_TF32_F32_X3, None, False),
    ],
)
def test_tf32_is_allowed_exactly_when_jax_asks(precision, setting, allowed):
    with jax.default_matmul_precision(setting):
        text = (
            jax.jit(with_gradients(functools.partial(all_products, precision=precision)))
            .lower(*layer()[:4])
            .as_text()
        )
    calls = [line for line in text.splitlines() if "@turnout" in line]
    assert ["allow_tf32" in call for call in calls] == [allowed] * 17


def test_tf32_rounds_on_the_gpu_and_float32_does_not(gpu):
    x, w, sizes = normal(512, 256), normal(2, 256, 256), np.int32([256, 256])
    want = in_float64(lambda x, w: reference.grouped_gemm(x, w, sizes), x, w)
    exact, rounded = (np.abs(tj.grouped_gemm(x, w, sizes, precision=p) - want).max() for p in (None, "high"))
    assert exact < 1e-3 < rounded < 0.3


def test_gradients_that_nobody_needs_are_not_computed():
    def results(argument):
        gradient = jax.jit(jax.grad(lambda *arrays: ours(*arrays).sum(), argument))
        return re.findall(r'results = "([^"]*)"', gradient.lower(*layer()).as_text())

    assert results(0) == ["out preactivation", "grad_preactivation", "grad_x"]
    assert results(3) == ["out preactivation", "grad_w_down"]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"activation": "tanh"}, ValueError, "activation must be one of"),
        ({"activation": "geglu", "alpha": 1.0}, ValueError, "alpha applies only to swiglu_oai"),
        ({"precision": "low"}, ValueError, "precision must be one that"),
        ({"limit": 0}, ValueError, "limit must be positive"),
        ({"transpose_w": True}, ValueError, "w_down must have shape"),
        ({"ids": IDS[:3]}, ValueError, "with the same leading axes"),
        ({"ids": IDS.astype(np.float32)}, TypeError, "ids must be int32 or int64"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(functools.partial(ours, **options), *layer())
