"""`lora_up` and `lora_down`, against the reference on weights that have the adapters merged in."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import turnout.jax as tj
from tests.jax_ import reference
from tests.jax_.checks import assert_close, assert_matches, in_float64, integers, normal, with_gradients

IDS = integers(-1, 4, 40, 2)
W_UP, W_DOWN = normal(4, 32, 64, std=0.2), normal(4, 32, 32, std=0.2)
ROUNDINGS = 6


def trained(dtype=np.float32):
    """x, the routing weights, and the a and b of each adapter."""
    factors = [normal(4, *shape, std=0.2) for shape in ((32, 16), (16, 64), (32, 20), (20, 32))]
    return normal(40, 32, dtype=dtype), normal(40, 2), *factors


def ours(x, weights, up_a, up_b, down_a, down_b, w=(W_UP, W_DOWN), ids=IDS, **options):
    return tj.experts(
        x, ids, weights, *w, lora_up=(up_a, up_b, 2), lora_down=(down_a, down_b, -0.5), **options
    )


def theirs(x, weights, up_a, up_b, down_a, down_b, w=(W_UP, W_DOWN), ids=IDS, **options):
    return reference.experts(x, ids, weights, w[0] + 2 * up_a @ up_b, w[1] - 0.5 * down_a @ down_b, **options)


@pytest.mark.parametrize("weight_inputs", [False, True])
def test_gradients(device, weight_inputs):
    functions = (functools.partial(f, weight_inputs=weight_inputs) for f in (ours, theirs))
    assert_matches(*functions, *trained(), roundings=ROUNDINGS)


def test_float32_adapters_on_packed_weights(device):
    packed = [tj.quantize(jnp.asarray(w.mT, jnp.bfloat16), "mxfp4", batch_dim=0).mT for w in (W_UP, W_DOWN)]
    values = [np.asarray(w.dequantize(jnp.float32)) for w in packed]
    got = jax.jit(with_gradients(functools.partial(ours, w=packed)))(*trained(jnp.bfloat16))
    assert [grad.dtype for grad in got[1][2:]] == [np.float32] * 4
    want = in_float64(with_gradients(functools.partial(theirs, w=values)), *trained(jnp.bfloat16))
    assert_close(jax.tree.map(lambda array: np.asarray(array).astype(jnp.bfloat16), got), want, ROUNDINGS)


def test_sorted_rows_with_a_traced_scale(device):
    sizes = np.array([7, 0, 20, 9], np.int32)
    ids = np.repeat(np.arange(5), [*sizes, 4])[:, None]
    x, weights, a, b, *_ = trained()

    def presorted(x, weights, a, b, scale):
        return tj.sorted_experts(x, sizes, W_UP, W_DOWN, row_weights=weights, lora_up=(a, b, scale[0]))

    def merged(x, weights, a, b, scale):
        return reference.experts(x, ids, weights[:, None], W_UP + scale * a @ b, W_DOWN)

    assert_matches(presorted, merged, x, weights[:, 0], a, b, np.float32([0.3]), roundings=2 * ROUNDINGS)


def test_only_training_keeps_rows_and_no_weight_gets_a_gradient(cpu):
    def results(function):
        text = jax.jit(function).lower(*trained()).as_text()
        return [set(names.split()) - {"row_scratch"} for names in re.findall(r'results = "([\w .]+)"', text)]

    assert results(ours) == [{"out"}]
    assert results(lambda *arrays: jax.vjp(ours, *arrays)[0]) == [{"out"}]
    assert results(with_gradients(ours)) == [
        {"out", "preactivation", "lora_up_hidden", "lora_down_hidden"},
        {"grad_preactivation", "grad_weights", "grad_lora_down_a", "grad_lora_down_b"},
        {"grad_x", "grad_lora_up_a", "grad_lora_up_b"},
    ]


def test_vmap_and_checkpoint(device):
    def mapped(x, weights, *factors):
        one = jax.checkpoint(lambda x, weights, ids: ours(x, weights, *factors, ids=ids))
        return jax.vmap(one)(x.reshape(5, 8, 32), weights.reshape(5, 8, 2), IDS.reshape(5, 8, 2)).reshape(
            40, 32
        )

    assert_matches(mapped, theirs, *trained(), roundings=ROUNDINGS)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_tokens_that_are_split_over_devices(cpu, axis_type):
    mesh = jax.make_mesh((2,), ("a",), axis_types=(axis_type,), devices=jax.devices("cpu")[:2])
    x, weights, *factors = trained()

    def loss(function, *arrays):
        return jnp.sin(function(*arrays)).sum()

    with jax.set_mesh(mesh):
        tokens = jax.device_put((x, weights), NamedSharding(mesh, P("a")))
        got = jax.jit(jax.grad(functools.partial(loss, ours), range(6)))(*tokens, *factors)
    assert_close(got, jax.jit(jax.grad(functools.partial(loss, ours), range(6)))(*trained()), ROUNDINGS)


def test_a_bad_adapter_is_refused_at_its_call(cpu):
    x, weights, a, b, *_ = trained()
    with pytest.raises(ValueError, match=r"lora_down_b must have shape \[4, 16, 32\], got \[4, 16, 64\]"):
        tj.experts(x, IDS, weights, W_UP, W_DOWN, lora_down=(a, b, 1))
