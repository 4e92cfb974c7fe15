import itertools

import pytest
import torch

import turnout
from tests.pytorch.checks import FLOAT_TYPES, assert_close
from turnout._cards import BATCHED_MXFP8
from turnout.torch import quantize, strided_batched_gemm
from turnout.torch._cards import verdict_on

TRANSPOSES = list(itertools.product([False, True], repeat=2))


class Matrices:
    """Column-major matrices in a buffer that just holds them, with NaN between them."""

    def __init__(self, count, rows, cols, device, dtype, *, gap=0, interleaved=False, offset=0):
        self.ld = count * (rows + gap) if interleaved else rows + gap
        self.stride = rows + gap if interleaved else self.ld * cols + gap
        size = max((count - 1) * self.stride + (cols - 1) * self.ld + rows, 0) if count * rows * cols else 0
        self.buffer = torch.full((offset + size,), torch.nan, device=device, dtype=dtype)[offset:]
        self.view = self.buffer.as_strided((count, rows, cols), (self.stride, 1, self.ld)).normal_()

    def steps(self, name):
        return {f"ld{name}": self.ld, f"stride_{name}": self.stride}


def sized(sizes, transposes):
    names = ("batch_count", "m", "n", "k", "transpose_a", "transpose_b")
    return dict(zip(names, (*sizes, *transposes), strict=True))


def problem(device, dtype, sizes, transposes=(False, False), out_dtype=None, **layout):
    """A, B and D, the call's keywords and the exact op(A) op(B)."""
    count, m, n, k = sizes
    a = Matrices(count, *((k, m) if transposes[0] else (m, k)), device, dtype, **layout)
    b = Matrices(count, *((n, k) if transposes[1] else (k, n)), device, dtype, **layout)
    d = Matrices(count, m, n, device, out_dtype or dtype, **layout)
    options = sized(sizes, transposes)
    left, right = (t.view.mT if flag else t.view for t, flag in zip((a, b), transposes, strict=True))
    return a, b, d, options | a.steps("a") | b.steps("b") | d.steps("d"), left.double() @ right.double()


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize(
    ("sizes", "layout"),
    [
        ((3, 136, 200, 72), {"interleaved": True}),
        ((2, 37, 19, 1100), {"gap": 3, "offset": 1}),
        ((5, 1, 7, 33), {"gap": 1, "interleaved": True}),
        ((2, 64, 1, 1), {}),
    ],
)
def test_every_matrix_has_its_own_steps(device, dtype, transposes, sizes, layout):
    a, b, d, options, product = problem(device, dtype, sizes, transposes, **layout)
    c = Matrices(*sizes[:3], device, dtype, gap=8)
    gaps = d.buffer.isnan()
    d.view.fill_(torch.nan)
    strided_batched_gemm(
        a.buffer, b.buffer, d.buffer, alpha=0.5, beta=-2, c=c.buffer, **c.steps("c"), **options
    )
    assert_close(d.view, 0.5 * product - 2 * c.view.double())
    assert torch.equal(d.buffer.isnan(), gaps)


@pytest.mark.parametrize(("dtype", "c_dtype", "d_dtype"), list(itertools.product(FLOAT_TYPES, repeat=3)))
def test_c_and_d_have_any_float_type(device, dtype, c_dtype, d_dtype):
    a, b, d, options, product = problem(device, dtype, (2, 600, 24, 64), (True, False), d_dtype)
    c = Matrices(2, 600, 24, device, c_dtype)
    strided_batched_gemm(a.buffer, b.buffer, d.buffer, alpha=3, beta=1, c=c.buffer, **options)
    assert_close(d.view, 3 * product + c.view.double())


@pytest.mark.parametrize("d_dtype", FLOAT_TYPES)
def test_c_may_be_d(device, d_dtype):
    a, b, d, options, product = problem(device, torch.bfloat16, (3, 40, 24, 64), out_dtype=d_dtype, gap=8)
    want = product + 2 * d.view.double()
    assert strided_batched_gemm(a.buffer, b.buffer, d.buffer, beta=2, c=d.buffer, **options) is d.buffer
    assert_close(d.view, want)


def test_one_matrix_serves_every_batch(device):
    a, b, d, options, _ = problem(device, torch.bfloat16, (3, 40, 24, 64))
    c = torch.randn(40, device=device, dtype=torch.bfloat16)
    options |= {"stride_a": 0, "c": c, "ldc": 0, "stride_c": 0, "beta": 0.5}
    strided_batched_gemm(a.buffer, b.buffer, d.buffer, **options)
    assert_close(d.view, a.view[:1].double() @ b.view.double() + 0.5 * c.double()[:, None])


def test_a_factor_of_zero_hides_nan(device):
    a, b, d, options, product = problem(device, torch.float32, (2, 8, 8, 8))
    c = torch.full_like(d.buffer, torch.nan)
    strided_batched_gemm(a.buffer, b.buffer, d.buffer, c=c, **options)
    assert_close(d.view, product)
    strided_batched_gemm(
        a.buffer.fill_(torch.nan), b.buffer, d.buffer, alpha=0, beta=2, c=d.buffer, **options
    )
    assert_close(d.view, 2 * product)


@pytest.mark.parametrize("sizes", [(0, 4, 4, 4), (2, 0, 4, 4), (2, 4, 0, 4), (2, 4, 4, 0)])
def test_any_size_may_be_zero(device, sizes):
    a, b, d, options, product = problem(device, torch.bfloat16, sizes)
    strided_batched_gemm(a.buffer, b.buffer, d.buffer, **options)
    assert_close(d.view, product)


def test_more_batches_than_a_grid_has_layers(device):
    a, b, d, options, product = problem(device, torch.float32, (70000, 4, 4, 4))
    strided_batched_gemm(a.buffer, b.buffer, d.buffer, **options)
    assert_close(d.view.flatten(1), product.flatten(1))


def test_a_long_sum_is_rounded_once(device):
    """Float32 holds every partial sum of these integers, and the two halves nearly cancel."""
    a, b, d, options, _ = problem(device, torch.bfloat16, (1, 16, 16, 1 << 16), (True, False))
    a.view.copy_(torch.randint(0, 4, a.view.shape))
    b.view.copy_(torch.randint(0, 4, b.view.shape))[:, 1 << 15 :].neg_()
    product = a.view.double().mT @ b.view.double()
    strided_batched_gemm(a.buffer, b.buffer, d.buffer, **options)
    assert torch.equal(d.view, product.bfloat16())


def mxfp8_problem(device, transposes, sizes=(3, 160, 144, 96), formats=("mxfp8", "mxfp8"), swizzle=True):
    """Interleaved `Quantized` A and B, the call's keywords, and the row-major products with and without."""
    count, m, n, k = sizes
    operands, factors = [], []
    for lines, rowwise, format in zip((m, n), (transposes[0], not transposes[1]), formats, strict=True):
        values = torch.randn((lines, count, k) if rowwise else (k, count, lines), device=device)
        values *= 2.0 ** torch.randint(-3, 4, values.shape, device=device)
        operands.append(quantize(values, format, columnwise=True, swizzle=swizzle, batch_dim=-2))
        decoded = operands[-1].dequantize(columnwise=not rowwise)
        factors.append([t.double().permute((1, 0, 2) if rowwise else (1, 2, 0)) for t in (decoded, values)])
    options = sized(sizes, transposes)
    for name, operand in zip("ab", operands, strict=True):
        options |= {f"ld{name}": count * operand.shape[-1], f"stride_{name}": operand.shape[-1]}
    products = [b @ a.mT for a, b in zip(*factors, strict=True)]
    return *operands, options | {"ldd": m, "stride_d": m * n}, *products


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("sizes", [(3, 160, 144, 96), (2, 45, 7, 170)])
@pytest.mark.parametrize("formats", [("mxfp8", "mxfp8"), ("mxfp8", "mxfp8_e5m2"), ("mxfp8_e5m2", "mxfp8")])
def test_mxfp8_is_the_product_of_the_decoded_operands(device, transposes, swizzle, sizes, formats):
    a, b, options, want, unquantized = mxfp8_problem(device, transposes, sizes, formats, swizzle)
    d = strided_batched_gemm(a, b, torch.empty(want.shape, device=device), **options)
    assert_close(d, want)
    assert (d - unquantized).norm() > 0.01 * want.norm()


def test_mxfp8_as_bare_codes_and_swizzled_scales(device):
    a, b, options, want, _ = mxfp8_problem(device, (False, False), formats=("mxfp8", "mxfp8_e5m2"))
    d = torch.ones_like(want, dtype=torch.bfloat16)
    scales = {"a_scale": a.col.scale.flatten(), "b_scale": b.row.scale.view(torch.float8_e8m0fnu)}
    strided_batched_gemm(a.col.data, b.row.data.view(torch.float8_e5m2), d, beta=4, c=d, **scales, **options)
    assert_close(d, want + 4)


@pytest.mark.parametrize("transposes", [(True, False), (False, False), (False, True)])
def test_native_mxfp8_runs_on_blackwell_and_is_refused_elsewhere(gpu, transposes):
    a, b, options, want, _ = mxfp8_problem(gpu, transposes, (3, 160, 160, 96))
    d = torch.zeros_like(want, dtype=torch.bfloat16)
    turnout.use_native_mxfp8()
    try:
        if verdict_on(d.device).offered & BATCHED_MXFP8:
            assert_close(strided_batched_gemm(a, b, d, **options), want)
        else:
            with pytest.raises(RuntimeError, match="native_mxfp8 needs a Blackwell GPU"):
                strided_batched_gemm(a, b, d, **options)
            assert not d.any()
    finally:
        turnout.use_native_mxfp8(None)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lda": 7}, ValueError, "lda must be at least the 8 rows"),
        ({"lda": 9}, ValueError, "a must hold 2 matrices of 8 by 4 at lda = 9"),
        ({"stride_b": 25}, ValueError, "b must hold .* got a buffer of 48"),
        ({"stride_b": 2**62, "ldb": 2**62}, ValueError, "b must hold"),
        ({"stride_d": 49}, ValueError, "d must hold"),
        ({"stride_a": -1}, ValueError, "stride_a must not be negative, got -1"),
        ({"stride_d": 47}, ValueError, "must not overlap itself"),
        ({"stride_d": 0}, ValueError, "must not overlap itself"),
        ({"stride_d": 7, "ldd": 16}, ValueError, "must not overlap itself"),
        ({"k": -1}, ValueError, "k must be between 0 and"),
        ({"m": 2**31}, ValueError, "m must be between 0 and"),
        ({"n": 2.0}, TypeError, "n must be an integer"),
        ({"beta": 1}, ValueError, "c is required unless beta is 0"),
        ({"beta": 1, "c": "d", "stride_c": 0}, ValueError, "c must have the type, ldd = 8 and stride_d = 48"),
        ({"beta": 1, "c": "a"}, ValueError, "c must hold"),
        ({"a": "d"}, ValueError, "d must not overlap a or b"),
        ({"alpha": None}, TypeError, "alpha must be a number"),
        ({"a": [1.0]}, TypeError, "a must be a tensor"),
    ],
)
def test_bad_calls_are_refused_before_anything_is_written(device, change, error, message):
    a, b, d, options, _ = problem(device, torch.float32, (2, 8, 6, 4))
    tensors = {"a": a.buffer, "b": b.buffer, "d": d.buffer.fill_(7)}
    change = {name: tensors[value] if isinstance(value, str) else value for name, value in change.items()}
    with pytest.raises(error, match=message):
        strided_batched_gemm(**tensors | options | change)
    assert (d.buffer == 7).all()


def test_bad_operands_are_refused(device):
    a, b, options, want, _ = mxfp8_problem(device, (True, False))
    d = torch.empty(want.shape, device=device)
    values = b.dequantize()
    for operands, change, error, message in [
        (
            (a.row.data, b),
            {"a_scale": a.row.scale.flatten()[:-1]},
            ValueError,
            "a_scale must have 1024 swizzled",
        ),
        ((a.row.data, b), {}, ValueError, "a_scale is required"),
        ((a, b), {"a_scale": a.row.scale}, ValueError, "a_scale must be None"),
        ((a, values), {}, TypeError, "b must be bfloat16 or MXFP8"),
        ((a.dequantize(torch.bfloat16), values), {}, TypeError, "b must have the type of a"),
        ((a, b), {"lda": 96, "stride_a": 96 * 160}, ValueError, "must be read as it was quantized"),
        ((a, quantize(values, "nvfp4")), {}, ValueError, "must be MXFP8"),
        ((a, quantize(values, "mxfp8", rowwise=False, columnwise=True)), {}, ValueError, "row-wise copy"),
        ((a, values.bfloat16().requires_grad_()), {}, ValueError, "b must not require a gradient"),
    ]:
        with pytest.raises(error, match=message):
            strided_batched_gemm(*operands, d, **options | change)


def test_compiles_whole(device):
    a, b, options, want, _ = mxfp8_problem(device, (True, False))

    def add_twice(d):
        for _ in range(2):
            strided_batched_gemm(a, b, d, beta=1, c=d, **options)
        return -d

    d = torch.zeros_like(want, dtype=torch.float32)
    assert_close(torch.compile(add_twice, fullgraph=True, backend="aot_eager")(d), -2 * want)
    assert_close(d, 2 * want)


@pytest.mark.parametrize("swizzle", [False, True])
@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("side_by_side", [False, True])
def test_batches_may_lie_in_an_operand_that_was_quantized_whole(device, side_by_side, transpose, swizzle):
    values = torch.randn(3, 96, 160, device=device) * 2.0 ** torch.randint(-4, 4, (3, 96, 160), device=device)
    stored = values.transpose(0, 1).reshape(96, 480) if side_by_side else values
    w = quantize(stored, "mxfp8", columnwise=True, swizzle=swizzle)
    m, k = (96, 160) if transpose else (160, 96)
    x, d = torch.randn(3, 5, k, device=device).bfloat16(), torch.empty(3, 5, m, device=device)
    steps = {"lda": 480, "stride_a": 160} if side_by_side else {"lda": 160, "stride_a": 96 * 160}
    steps |= {"ldb": k, "stride_b": 5 * k, "ldd": m, "stride_d": 5 * m}
    strided_batched_gemm(w, x, d, **sized((3, m, 5, k), (transpose, False)), **steps)
    exact = (
        quantize(values, "mxfp8", columnwise=True, batch_dim=0).dequantize(columnwise=not transpose).double()
    )
    assert_close(d, x.double() @ (exact.mT if transpose else exact))


def test_batches_that_share_a_block_are_refused():
    w, x = quantize(torch.randn(3, 40, 64), "mxfp8", columnwise=True), torch.randn(3, 5, 40).bfloat16()
    steps = {"lda": 64, "stride_a": 40 * 64, "ldb": 40, "stride_b": 200, "ldd": 64, "stride_d": 320}
    with pytest.raises(ValueError, match="must be read as it was quantized"):
        strided_batched_gemm(w, x, torch.empty(3, 5, 64), **sized((3, 64, 5, 40), (False, False)), **steps)
