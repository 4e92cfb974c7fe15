"""INT4, and FP8 with a scale for each row: their bytes, their values and products with them."""

import json
import pickle

import pytest
import torch

from turnout.torch import (
    Quantized,
    experts,
    grouped_gemm,
    load_quantized,
    quantize,
    save_quantized,
    split_quantize,
)

from .checks import FLOAT_TYPES, assert_close
from .quant_reference import assert_equal, assert_same, pack_nibbles, pad
from .quantized_reference import (
    FORMATS,
    WEIGHT_FORMATS,
    exact,
    grouped_product,
    multiplied,
    quantize_weight,
    relative_error,
    uneven,
)


def int4_reference(x, length, zero_point):
    """The buffers of a matrix, and its values."""
    blocks = pad(x.cpu().float(), 1, length).unflatten(1, (-1, length))
    above, below = blocks.amax(-1, True).clamp(min=0), (-blocks).amax(-1, True).clamp(min=0)
    scale = (above + below) / 15 if zero_point else torch.maximum(above, below) / 7.5
    scale = scale.to(torch.float16 if x.dtype == torch.float16 else torch.bfloat16)
    zero = (below / scale).round().clamp(max=15) if zero_point else torch.full_like(below, 8)
    codes = ((blocks / scale).round() + zero).clamp(0, 15)
    values = ((codes - zero) * scale).flatten(1)[:, : x.shape[1]]
    buffers = {"data": pack_nibbles(codes.flatten(1)[:, : x.shape[1]].byte()), "scale": scale[..., 0]}
    return buffers | ({"zero_point": zero[..., 0].byte()} if zero_point else {}), values


@pytest.mark.parametrize("shape", [(130, 384), (5, 77)], ids=str)
@pytest.mark.parametrize(("length", "zero_point"), [(32, False), (32, True), (64, True), (128, False)])
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_int4_bytes_and_values(device, dtype, length, zero_point, shape):
    x = uneven(*shape, device=device, dtype=dtype)
    x[1], x[2] = x[1].abs(), -x[2].abs()
    quantized = quantize(x, "int4", block=(1, length), zero_point=zero_point)
    buffers, values = int4_reference(x, length, zero_point)
    for name, want in buffers.items():
        assert_equal(getattr(quantized.row, name), want, name)
    for to in FLOAT_TYPES:
        assert_equal(quantized.dequantize(to), values.to(to))


@pytest.mark.parametrize("shape", [(5, 1056), (9, 77)], ids=str)
@pytest.mark.parametrize("options", [{"format": "fp8"}, {"format": "fp8_e5m2", "pow2": True}], ids=str)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_a_row_is_quantized_like_a_matrix_of_its_own(device, dtype, options, shape):
    x = uneven(*shape, device=device, dtype=dtype)
    x[3] = 0
    rows, batches = quantize(x, block=(1, None), **options), quantize(x, batch_dim=0, **options)
    assert rows.block == (1, None)
    assert_equal(rows.row.data, batches.row.data)
    assert_equal(rows.row.scale, batches.row.scale)
    for to in FLOAT_TYPES:
        assert_equal(rows.dequantize(to), batches.dequantize(to))


@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_batches_and_strides(device, name):
    x, options = uneven(3, 20, 160, device=device), WEIGHT_FORMATS[name]
    want = torch.stack([quantize(matrix, **options).dequantize() for matrix in x])
    assert_equal(quantize(x.mT.contiguous().mT, batch_dim=0, **options).dequantize(), want)
    assert_equal(quantize(x.transpose(0, 1), batch_dim=-2, **options).dequantize(), want.transpose(0, 1))
    for shape in [(0, 4, 32), (2, 0, 32), (2, 4, 0)]:
        assert quantize(x.new_zeros(shape), batch_dim=0, **options).dequantize().shape == shape


@pytest.mark.parametrize("zero_point", [False, True])
def test_int4_keeps_zeros_and_faults(device, zero_point):
    x = torch.ones(4, 64, device=device)
    x[0, :32], x[1, 3], x[2, 3], x[3, 3] = 0, torch.nan, torch.inf, -torch.inf
    values = quantize(x, "int4", zero_point=zero_point).dequantize()
    assert not values[0, :32].any()
    assert values[1:, :32].isnan().all()
    assert values[:, 32:].isfinite().all()


def foreign_int4(groups, fan_in, fan_out, device, length=32):
    """As GPTQ has them: float16 scales that lie [blocks, out], and zero points up to 16."""
    codes = torch.randint(16, (groups, fan_out, fan_in))
    scale = (torch.rand(groups, fan_in // length, fan_out) / 64).half().mT
    zero = torch.randint(17, scale.shape, dtype=torch.uint8)
    values = ((codes.unflatten(2, (-1, length)) - zero[..., None]) * scale[..., None].float()).flatten(2)
    data = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
    parts = {"data": data.to(device), "scale": scale.to(device), "zero_point": zero.to(device)}
    return Quantized.from_parts("int4", **parts, block=(1, length), batch_dim=0).mT, values.mT


def test_from_parts(device):
    w, values = foreign_int4(2, 192, 24, device, 64)
    for dtype in FLOAT_TYPES:
        assert_equal(w.dequantize(dtype), values.to(dtype))
    codes, scales = torch.randn(2, 8, 48).to(device, torch.float8_e4m3fn), torch.rand(2, 8, 3, device=device)
    rows = Quantized.from_parts("fp8", codes, scales[..., 1:2], block=(1, None), batch_dim=0)
    assert_equal(rows.dequantize(), (codes.float() * scales[..., 1:2]).bfloat16())


@pytest.mark.parametrize("sizes", [[1, 0, 2], [40, 0, 131], [700, 0, 333]], ids=str)
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
@pytest.mark.parametrize("name", [*WEIGHT_FORMATS, "foreign"])
def test_both_passes_of_a_product(device, name, dtype, sizes):
    fan_in, fan_out = 320, 136
    if name == "foreign":
        w, _ = foreign_int4(3, fan_in, fan_out, device)
    else:
        w = quantize_weight(uneven(3, fan_in, fan_out, device=device) / 64, **WEIGHT_FORMATS[name])
    x = uneven(sum(sizes), fan_in, device=device, dtype=dtype).requires_grad_()
    out = grouped_gemm(x, w, torch.tensor(sizes, device=device))
    assert_close(out, grouped_product(x.double(), multiplied(w, dtype), sizes))
    out.backward(grad := torch.randn_like(out))
    # A kernel may apply a row's scale without the rounding.
    roundings = 2 if name == "fp8 rows" else 1
    want = grouped_product(grad.double(), multiplied(w, dtype, dgrad=True).mT, sizes)
    assert_close(x.grad, want, roundings=roundings)


@pytest.mark.parametrize("x_format", ["nvfp4", "fp8", "fp8_e5m2 1x128"])
@pytest.mark.parametrize("name", ["int4 1x64 zero points", "fp8 rows"])
def test_beside_quantized_rows(device, name, x_format):
    sizes = [40, 0, 131]
    w = quantize_weight(uneven(3, 256, 144, device=device), **WEIGHT_FORMATS[name])
    x = split_quantize(uneven(sum(sizes), 256, device=device), sizes, **FORMATS[x_format])
    out = grouped_gemm(x, w, torch.tensor(sizes, device=device))
    assert_close(out, grouped_product(exact(x), multiplied(w, torch.bfloat16), sizes), fp8=True)


@pytest.mark.parametrize("tokens", [2, 700])
@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("name", WEIGHT_FORMATS)
def test_a_layer_follows_its_dequantized_weights(device, name, paired, tokens):
    def weight(fan_in, fan_out):
        return quantize_weight(uneven(4, fan_in, fan_out, device=device) / 32, **WEIGHT_FORMATS[name])

    ups, w_down = [weight(128, 192), weight(128, 192)] if paired else [weight(128, 384)], weight(192, 128)
    x, grad = torch.randn(2, tokens, 128, device=device).bfloat16()
    weights, ids = torch.rand(tokens, 4, device=device).topk(2)

    def step(x, *layer):
        out = experts(x.requires_grad_(), ids, weights, *layer)
        return out, *torch.autograd.grad(out, x, grad.to(x.dtype))

    plain = torch.cat([w.dequantize(torch.float32) for w in ups], 2), w_down.dequantize(torch.float32)
    results = step(x.clone(), tuple(ups) if paired else ups[0], w_down), step(x.float(), *plain)
    for got, want in zip(*results, strict=True):
        assert relative_error(got, want) < 2**-6


def test_compiled(device):
    def product(x, w, sizes):
        packed = quantize(w, "int4", block=(1, 64), zero_point=True, batch_dim=0)
        rows = quantize(w, "fp8", block=(1, None), batch_dim=0)
        return grouped_gemm(x, packed.mT, sizes) + grouped_gemm(x, rows.mT, sizes)

    x, w = uneven(9, 128, device=device), uneven(2, 16, 128, device=device)
    arguments = x, w, torch.tensor([4, 5], device=device)
    assert_equal(torch.compile(product, backend="aot_eager", fullgraph=True)(*arguments), product(*arguments))


@pytest.mark.parametrize("name", [*WEIGHT_FORMATS, "mxfp4"])
def test_saved_in_the_first_version_that_has_the_format(tmp_path, name):
    w = quantize_weight(uneven(2, 96, 8, device="cpu"), **(FORMATS | WEIGHT_FORMATS)[name])
    save_quantized({"w": w}, tmp_path / "w.safetensors")
    assert_same(load_quantized(tmp_path / "w.safetensors")["w"], w)
    assert_same(pickle.loads(pickle.dumps(w)), w)
    header = json.loads(bytes(w.state_dict()["turnout_header"].tolist()))
    assert header["version"] == (2 if name in WEIGHT_FORMATS else 1)


X = torch.ones(4, 64)
CODES, SCALES = torch.zeros(4, 32).byte(), torch.ones(4, 2).half()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quantize(X, "int4", block=(1, 16)), r"block must be \(1, 32\) or"),
        (lambda: quantize(X, "int4", columnwise=True), "has no column-wise copy"),
        (lambda: split_quantize(X, [4], "fp8", block=(1, None)), "has no splits"),
        (lambda: quantize(X, "mxfp4", zero_point=True), "zero_point needs int4"),
        (lambda: quantize(X, "int4", swizzle=True), "only 8-bit scales can be swizzled"),
        (lambda: quantize(X, "int4").swizzle(), "must have 8-bit scales"),
        (lambda: quantize(X, "int4", seed=1), "needs nvfp4 or mxfp4"),
        (lambda: Quantized.from_parts("int4", CODES, SCALES.float()), "scale must be"),
        (lambda: Quantized.from_parts("int4", CODES, SCALES, block=(1, 64)), "scale must have shape"),
        (lambda: Quantized.from_parts("int4", CODES, SCALES, zero_point=SCALES), "zero_point must be"),
        (lambda: Quantized.from_parts("int4", CODES, SCALES, zero_point=CODES), "zero_point must have shape"),
        (lambda: Quantized.from_parts("mxfp4", CODES, SCALES.byte(), zero_point=CODES), "only int4 has"),
    ],
)
def test_refusals(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_a_pair_must_agree_on_zero_points():
    gate, up, down = (
        quantize_weight(torch.ones(1, 64, 64), format="int4", zero_point=z) for z in (True, False, True)
    )
    with pytest.raises(ValueError, match="must be quantized to one format"):
        experts(X, torch.zeros(4, 1).long(), torch.ones(4, 1), (gate, up), down)
