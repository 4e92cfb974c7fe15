import jax
import jax.numpy as jnp
import numpy as np
import pytest

import turnout.jax as tj
from tests.jax_.checks import integers, normal

# Every format holds these exactly: each is a 4-bit value, and each block has the largest.
X = np.array([0, 0.5, -1, 1.5, 2, -3, 4, 6], np.float32)[integers(0, 8, 96, 64)]
X[::4], X[:, ::4] = 6, -6


def assert_same_bytes(got, want):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("format", "shape", "options"),
    [
        ("mxfp8", (2, 48, 64), {"swizzle": True}),
        ("mxfp4", (96, 64), {}),
        ("nvfp4", (3, 2, 16, 64), {"batch_dim": 0}),
        ("fp8", (48, 2, 64), {"batch_dim": -2, "block": (1, 128), "pow2": True}),
    ],
)
def test_both_copies_cross_jit_and_round_trip(device, format, shape, options):
    x = X.reshape(shape).astype(jnp.bfloat16)
    quantized = jax.jit(lambda x: tj.quantize(x, format, columnwise=True, **options))(x)
    assert (quantized.shape, quantized.dtype, quantized.format) == (shape, x.dtype, format)
    decoded = jax.jit(lambda q: (q.dequantize(), tj.dequantize(q, columnwise=True)))(quantized)
    assert_same_bytes(decoded, (x, x))


@pytest.mark.parametrize(
    "options",
    [
        {"format": "int4"},
        {"format": "int4", "block": (1, 64), "zero_point": True},
        {"format": "fp8", "block": (1, None)},
    ],
    ids=str,
)
def test_weight_formats(device, options, tmp_path):
    w, x = normal(2, 24, 128).astype(np.float16), normal(9, 128).astype(np.float32)
    quantized = jax.jit(lambda w: tj.quantize(w, batch_dim=0, **options))(w)
    values, row = np.asarray(quantized.dequantize(jnp.float32)), quantized.row
    assert np.linalg.norm(values - w) < 0.11 * np.linalg.norm(values)
    parts = {"block": quantized.block, "batch_dim": 0, "zero_point": row.zero_point}
    tj.save_quantized({"w": tj.Quantized.from_parts(quantized.format, *row[:2], **parts).mT}, tmp_path / "w")
    weight = tj.load_quantized(tmp_path / "w")["w"]
    out, backward = jax.vjp(lambda x: tj.grouped_gemm(x, weight, jnp.array([0, 9])), x)
    np.testing.assert_allclose(out, x @ values[1].T, atol=1e-4)
    np.testing.assert_allclose(backward(out)[0], np.asarray(out) @ values[1], atol=1e-3)


def test_mxfp8_bytes(device):
    codes, scales, _ = tj.quantize(X, "mxfp8").row
    assert_same_bytes(codes, (X * 64).astype(jnp.float8_e4m3fn).view(np.uint8))
    assert_same_bytes(scales, np.pad(np.full((96, 2), 127 - 6, np.uint8), ((0, 32), (0, 2))))


def test_subnormal_rows_round_trip(device):
    tiny = np.full((4, 32), 2.0**-130, np.float32)
    assert np.asarray(tj.quantize(tiny, "mxfp8").dequantize()).tobytes() == tiny.tobytes()


def test_swizzle_and_transpose(device):
    x = normal(40, 64)
    swizzled = tj.quantize(x, "nvfp4", swizzle=True)
    assert_same_bytes(swizzled.unswizzle(), tj.quantize(x, "nvfp4"))
    assert swizzled.mT.shape == (64, 40)
    assert_same_bytes(swizzled.mT.dequantize(), np.asarray(swizzled.dequantize()).T)


def test_a_traced_seed_acts_like_an_int(device):
    def codes(seed):
        return tj.quantize(normal(32, 64), "nvfp4", seed=seed).row.data

    assert_same_bytes(jax.jit(codes)(7), codes(7))
    assert not np.array_equal(codes(7), codes(2**64 - 1))


@pytest.mark.parametrize("traced", [False, True])
def test_splits_are_quantized_as_if_alone(device, traced):
    x, sizes = normal(70, 32), [44, 0, 20]
    split = jax.jit(lambda array: tj.split_quantize(x, array if traced else sizes, "mxfp8", columnwise=True))
    grouped = split(np.array(sizes))
    assert (len(grouped), grouped.group_sizes.tolist()) == (3, sizes)
    assert_same_bytes(jax.device_get(grouped)[2], tj.quantize(x[44:64], "mxfp8", columnwise=True))
    assert not np.asarray(grouped.dequantize())[64:].any()


def test_no_gradient_flows_back(cpu):
    gradient = jax.jit(jax.grad(lambda x: (x * tj.quantize(x, "fp8", pow2=True).dequantize()).sum()))(X)
    assert_same_bytes(gradient, X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tj.quantize(X, "int3"), ValueError, "format must be one of"),
        (lambda: tj.quantize(X, "fp8", rowwise=False), ValueError, "rowwise or columnwise"),
        (lambda: tj.quantize(X, "fp8").dequantize(columnwise=True), ValueError, "no column-wise copy"),
        (lambda: tj.split_quantize(X, [90, 7], "fp8"), ValueError, "^split_quantize: sizes"),
        (lambda: tj.split_quantize(X, [9], "mxfp4", seed=True), TypeError, "^split_quantize: seed"),
        (lambda: tj.dequantize(X), TypeError, "must be a quantized array"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(call)


def test_splits_go_into_a_product(device):
    w, sizes = jnp.asarray(integers(-2, 3, 2, 64, 8), jnp.float32), jnp.array([32, 64])

    @jax.jit
    def multiply(x, sizes):
        splits = tj.split_quantize(x, sizes, "mxfp8")
        return tj.grouped_gemm(splits, w, splits.group_sizes)

    want = np.concatenate([X[:32] @ np.asarray(w[0]), X[32:] @ np.asarray(w[1])])
    np.testing.assert_array_equal(multiply(X, sizes), want)


def test_a_flag_is_no_seed():
    with pytest.raises(TypeError, match="seed must be an integer, got False"):
        tj.quantize(X, "nvfp4", seed=False)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: tj.quantize(x, "nvfp4", columnwise=True).mT,
        lambda x: tj.quantize(x.reshape(2, 48, 64), "mxfp8", batch_dim=0, rowwise=False, columnwise=True),
        lambda x: tj.split_quantize(x, jnp.array([40, 50]), "mxfp4"),
    ],
)
def test_what_vmap_stacks_decodes_as_a_stack(cpu, make):
    @jax.jit
    def decode(x):
        stack = jax.vmap(jax.vmap(make))(x)
        want = jax.vmap(jax.vmap(lambda x: make(x).dequantize()))(x)
        assert stack.shape == want.shape
        return stack.dequantize(), stack.swizzle().dequantize(), want

    got, swizzled, want = decode(normal(2, 3, 96, 64))
    assert_same_bytes([got, swizzled], [want, want])


def test_a_stack_along_another_axis_is_refused(cpu):
    with pytest.raises(ValueError, match="vmap's axis must be the first of every buffer"):
        jax.vmap(lambda x: tj.quantize(x, "mxfp8"), out_axes=1)(X.reshape(3, 32, 64)).dequantize()
