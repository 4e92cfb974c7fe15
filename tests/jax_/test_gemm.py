import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import turnout.jax as tj
import turnout.te.jax as te
from tests.jax_ import reference
from tests.jax_.checks import assert_close, assert_matches, in_float64, normal, with_gradients

SIZES = np.array([130, 0, 65, 7], np.int32)


def operands(dtype=np.float32, groups=4, fan_in=64, fan_out=40):
    shapes = (210, fan_in), (groups, fan_in, fan_out), (groups, fan_out)
    return [normal(*shape, dtype=dtype) for shape in shapes]


@pytest.mark.parametrize(
    ("dtype", "transpose_w", "fan_out"),
    [(jnp.bfloat16, False, 40), (jnp.float16, True, 40), (np.float32, True, 43)],
)
def test_product_and_gradients(device, dtype, transpose_w, fan_out):
    x, w, bias = operands(dtype, fan_out=fan_out)
    x[SIZES.sum() :] = np.nan
    assert_matches(
        lambda x, w, bias: tj.grouped_gemm(x, w, SIZES, bias=bias, transpose_w=transpose_w),
        lambda x, w, bias: reference.grouped_gemm(x, w.mT if transpose_w else w, SIZES, bias),
        x,
        w.mT if transpose_w else w,
        bias,
    )


def test_one_compilation_serves_any_sizes_and_offset(device):
    x, w, _ = operands(groups=2)
    product = jax.jit(lambda sizes, offset: tj.ragged_dot(x, w, sizes, group_offset=offset))
    for sizes, offset in ((SIZES, 2), (SIZES[::-1], 0)):
        want = in_float64(lambda x, w, s=sizes, o=offset: reference.grouped_gemm(x, w, s, offset=o), x, w)
        assert_close(product(sizes, np.array([offset], np.int32)), want)


def test_no_rows(device):
    x, w, bias = operands()
    product = with_gradients(lambda x, w, bias: tj.grouped_gemm(x, w, 0 * SIZES, bias=bias))
    assert_close(jax.jit(product)(x[:0], w, bias), (np.zeros((0, 40)), (x[:0], 0 * w, 0 * bias)))


def test_forward_mode_and_second_derivatives(device):
    def derivatives(product):
        def loss(*arrays):
            return jnp.square(product(*arrays)).sum()

        def penalty(*arrays):
            return sum(jnp.square(grad).sum() for grad in jax.grad(loss, (0, 1, 2))(*arrays))

        return lambda *arrays: (jax.jvp(product, arrays, arrays)[1], jax.grad(penalty, (0, 1, 2))(*arrays))

    ours = derivatives(lambda x, w, bias: tj.grouped_gemm(x, w, SIZES, bias=bias))
    want = in_float64(derivatives(lambda x, w, bias: reference.grouped_gemm(x, w, SIZES, bias)), *operands())
    assert_close(jax.jit(ours)(*operands()), want, roundings=3)


def test_ragged_dot_is_a_drop_in(device):
    ours, theirs = (list(inspect.signature(f).parameters) for f in (tj.ragged_dot, jax.lax.ragged_dot))
    assert ours[: len(theirs)] == theirs  # Older releases of JAX lack the last ones.
    x, w, _ = operands(jnp.bfloat16)
    got = tj.ragged_dot(x, w, SIZES.astype(np.uint8), preferred_element_type=jnp.float32)
    assert got.dtype == jnp.float32
    assert_close(got, in_float64(lambda x, w: jax.lax.ragged_dot(x, w, SIZES), x, w))
    assert jax.eval_shape(tj.ragged_dot, x, w.astype(np.float32), SIZES).dtype == jnp.float32
    with pytest.raises(ValueError, match="reduction_order must be None"):
        tj.ragged_dot(x, w, SIZES, reduction_order="sequential")


def test_transformer_engine_names(device):
    x, w, bias = operands()
    y, (grad_x, grad_w, _) = assert_matches(
        lambda x, w, bias: te.grouped_dense(x, w, SIZES, bias=bias),
        lambda x, w, bias: reference.grouped_gemm(x, w, SIZES, bias),
        x,
        w,
        bias,
    )
    grad_y = with_gradients(lambda y: y)(y)[1][0]
    assert_close(te.grouped_gemm(grad_y, w, SIZES), grad_x)
    assert_close(te.grouped_gemm(x, grad_y, SIZES, ((0,), (0,))), grad_w)
    with pytest.raises(ValueError, match="bias must be None in weight-gradient mode"):
        te.grouped_gemm(x, grad_y, SIZES, ((0,), (0,)), bias=bias)
    with pytest.raises(ValueError, match="contracting_dims"):
        te.grouped_gemm(x, w, SIZES, ((1,), (0,)))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be an array, got list"),
        ({"x": normal(5, 3)}, ValueError, r"w must have shape \[any, 3, any\], got \[4, 64, 40\]"),
        ({"w": normal(64)}, ValueError, "w must have shape"),
        ({"x": normal(5, 64, dtype=np.float16)}, TypeError, "w must have the type of x"),
        ({"x": normal(5, 64, dtype=np.complex64)}, TypeError, "x has an unsupported element type"),
        ({"group_offset": 1}, ValueError, "group_sizes must cover the 4 local groups"),
        ({"group_offset": 0.5}, TypeError, "group_offset must be an integer"),
        ({"transpose_w": True}, ValueError, "w must have shape"),
    ],
)
def test_bad_arguments_are_refused_while_tracing(change, error, message):
    x, w, _ = operands()
    with pytest.raises(error, match=message):
        jax.eval_shape(lambda: tj.grouped_gemm(**{"x": x, "w": w, "group_sizes": SIZES} | change))


def test_the_cpu_refuses_bad_sizes(cpu):
    x, w, _ = operands()
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="group_sizes must not be negative"):
        tj.grouped_gemm(x, w, -SIZES).block_until_ready()


def test_type_errors_of_ragged_dot_name_its_own_arguments(cpu):
    lhs, rhs, sizes = np.ones((4, 8), np.int32), np.ones((1, 8, 8), np.int32), np.array([4])
    with pytest.raises(TypeError, match=r"^ragged_dot: the promoted type of lhs and rhs .* got int32"):
        tj.ragged_dot(lhs, rhs, sizes)
    with pytest.raises(TypeError, match=r"^ragged_dot: preferred_element_type .* got int32"):
        tj.ragged_dot(lhs.astype(np.float32), rhs, sizes, preferred_element_type=jnp.int32)
