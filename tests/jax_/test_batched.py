import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.jax_.checks import assert_close, assert_matches, in_float64, integers, normal, with_gradients
from turnout.jax import batched_gemm, quantize


def operands(dtype=np.float32, batch_dim=-2, transpose_w=False, leading=(2, 21)):
    x = normal(*((3, *leading) if batch_dim == 0 else (*leading, 3)), 72, dtype=dtype)
    return x, normal(3, *((40, 72) if transpose_w else (72, 40)), dtype=dtype), normal(3, 40, dtype=dtype)


def reference(x, w, bias, batch_dim=-2, transpose_w=False):
    out = jnp.einsum("...gi,gio->...go", jnp.moveaxis(x, batch_dim, -2), w.mT if transpose_w else w)
    return jnp.moveaxis(out + bias, -2, batch_dim)


def ours(x, w, bias, **options):
    return batched_gemm(x, w, bias=bias, **options)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("batch_dim", [-2, 0])
@pytest.mark.parametrize("transpose_w", [False, True])
def test_all_three_passes(device, dtype, batch_dim, transpose_w):
    options = {"batch_dim": batch_dim, "transpose_w": transpose_w}
    function, exact = (functools.partial(f, **options) for f in (ours, reference))
    assert_matches(function, exact, *operands(dtype, **options))


@pytest.mark.parametrize("leading", [(), (0,)])
def test_one_row_and_none(device, leading):
    assert_matches(ours, reference, *operands(leading=leading))


def test_second_derivatives_and_vmap(device):
    def curvature(function):
        def size_of_gradients(*arguments):
            grads = jax.grad(lambda *a: jnp.square(function(*a)).sum(), (0, 1, 2))(*arguments)
            return sum(jnp.square(grad).sum() for grad in grads)

        return jax.vmap(jax.grad(size_of_gradients, (0, 1, 2)), (0, None, None))

    assert_close(jax.jit(curvature(ours))(*operands()), in_float64(curvature(reference), *operands()), 2)


def rounded(values, axis):
    """float64 [G, rows, cols] as it enters an MXFP8 product that sums over `axis`."""
    decoded = quantize(np.moveaxis(values, axis, -1).astype(np.float32), "mxfp8", batch_dim=0).dequantize()
    return np.moveaxis(np.asarray(decoded, np.float64), -1, axis)


def mxfp8_product(left, right):
    return rounded(left, -1) @ rounded(right, -2)


@pytest.mark.parametrize(("batch_dim", "transpose_w"), [(-2, True), (-2, False), (0, True)])
def test_the_recipe_quantizes_all_three_passes(device, batch_dim, transpose_w):
    x, w, bias = operands(np.float32, batch_dim, transpose_w, (42,))
    function = functools.partial(ours, batch_dim=batch_dim, transpose_w=transpose_w, recipe="mxfp8")
    grad = normal(*x.shape[:-1], 40)

    def run(*arguments):
        out, pull_back = jax.vjp(function, *arguments)
        return out, *pull_back(grad)

    rows, grad_rows, weight = (
        np.moveaxis(x, batch_dim, 0),
        np.moveaxis(grad, batch_dim, 0),
        w.mT if transpose_w else w,
    )
    grad_w = mxfp8_product(rows.mT, grad_rows)
    want = (
        np.moveaxis(mxfp8_product(rows, weight) + bias[:, None], 0, batch_dim),
        np.moveaxis(mxfp8_product(grad_rows, weight.mT), 0, batch_dim),
        grad_w.mT if transpose_w else grad_w,
        grad_rows.sum(1, np.float64),
    )
    assert_close(jax.jit(run)(x, w, bias), want)
    assert_close(jax.vmap(function, (0, None, None))(np.stack([x, x]), w, bias)[1], want[0])


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_a_quantized_weight_passes_gradients_to_the_rest(device, format):
    x, w, bias = operands(jnp.bfloat16, transpose_w=True)
    packed = quantize(w, format, columnwise=True, batch_dim=0)
    decoded = np.asarray(packed.dequantize(jnp.float32))

    def run(x, packed, bias):
        return with_gradients(lambda x, bias: ours(x, packed, bias, transpose_w=True))(x, bias)

    want = in_float64(with_gradients(lambda x, bias: reference(x, decoded.mT, bias)), x, bias)
    assert_close(jax.jit(run)(x, packed, bias), want)


def test_both_operands_already_quantized(device):
    x, w, _ = operands(transpose_w=True, leading=(42,))
    out = jax.jit(batched_gemm)(quantize(x, "mxfp8", batch_dim=-2), quantize(w, "mxfp8", batch_dim=0).mT)
    assert_close(out, mxfp8_product(x.swapaxes(0, 1), w.mT).swapaxes(0, 1))


def test_nothing_is_permuted():
    x, w, bias = operands(transpose_w=True)
    text = jax.jit(with_gradients(functools.partial(ours, transpose_w=True))).lower(x, w, bias).as_text()
    assert text.count("stablehlo.custom_call") == 3
    assert "stablehlo.transpose" not in text


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"recipe": "fp8"}, ValueError, "recipe must be None or 'mxfp8' .* got 'fp8'"),
        ({"transpose_w": True}, ValueError, r"x must have shape \[..., 3, 40\]"),
        ({"w": integers(0, 2, 3, 72, 40)}, TypeError, "w must be bfloat16, float16 or float32, got int32"),
        ({"bias": [0.0]}, TypeError, "bias must be an array"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    x, w, _ = operands()
    with pytest.raises(error, match=message):
        batched_gemm(**{"x": x, "w": w} | change)
