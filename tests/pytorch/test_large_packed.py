"""Packed weights with many rows, which Hopper dequantizes inside full-size tiles, in both passes."""

import pytest
import torch

import turnout
from turnout.torch import Quantized, experts, grouped_gemm, quantize

from .checks import assert_close
from .experts_reference import differentiate, random_layer, reference
from .quantized_reference import FORMATS as COMMON_FORMATS
from .quantized_reference import WEIGHT_FORMATS, checkpoint_weight, exact, grouped_product, relative_error

FORMATS = COMMON_FORMATS | WEIGHT_FORMATS
FORMATS["nvfp4 swizzled"] = {"format": "nvfp4", "swizzle": True}
FORMATS["fp8_e5m2 rows"] = {"format": "fp8_e5m2", "block": (1, None)}
HALVES = [torch.bfloat16, torch.float16]
SIZES = [1, 64, 0, 65, 128, 129, 300]

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.filterwarnings("ignore:.*multiple"),
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="no Hopper GPU"
    ),
]


def uneven(groups, fan_in, fan_out):
    """Magnitudes differ between groups, lines and blocks, so that a wrong scale shows."""
    w = torch.randn(groups, fan_in, fan_out, device="cuda") * fan_in**-0.5
    for shape in ((groups, 1, 1), (1, fan_in, 1), (1, 1, fan_out)):
        w *= 2 ** (3 * torch.rand(shape, device="cuda") - 2)
    return w.bfloat16()


def packed(w, name):
    return quantize(w.mT.contiguous(), batch_dim=0, **FORMATS[name]).mT


def values(w, dtype):
    return w.dequantize(dtype).double() if w.format == "int4" else exact(w)


def check_both_passes(w, dtype, want, dgrad=True):
    x = torch.randn(sum(SIZES) + 5, w.shape[1], device="cuda").to(dtype)
    x[-5:] = torch.nan
    out = grouped_gemm(x.requires_grad_(), w, torch.tensor(SIZES, device="cuda"))
    assert_close(out, grouped_product(x.double(), want, SIZES))
    if dgrad:
        want = w.dequantize(dtype).double() if w.block == (1, None) else want
        grad = torch.randn_like(out)
        assert_close(torch.autograd.grad(out, x, grad)[0], grouped_product(grad.double(), want.mT, SIZES))


@pytest.mark.parametrize(("fan_in", "fan_out"), [(1024, 512), (704, 200), (64, 8), (320, 392)])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", FORMATS)
def test_both_passes(name, dtype, fan_in, fan_out):
    w = packed(uneven(len(SIZES), fan_in, fan_out), name)
    # The dgrad of float32 scales in 1x128 blocks goes through scratch.
    check_both_passes(w, dtype, values(w, dtype), dgrad=name != "fp8_e5m2 1x128")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("made_from", HALVES)
@pytest.mark.parametrize("rows", [3, 100])
def test_int4_scales_of_either_type(rows, made_from, dtype):
    w = packed(uneven(2, 576, 200).to(made_from), "int4 1x64 zero points")
    x, sizes = torch.randn(2 * rows, 576, device="cuda").to(dtype).requires_grad_(), [rows, rows]
    out = grouped_gemm(x, w, torch.tensor(sizes, device="cuda"))
    assert_close(out, grouped_product(x.double(), values(w, dtype), sizes))
    assert_close(
        torch.autograd.grad(out, x, out)[0], grouped_product(out.double(), values(w, dtype).mT, sizes)
    )


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("kind", ["mxfp4", "mxfp8"])
def test_unpadded_scales_of_every_size(kind, dtype):
    """25 to a line, so lines start anywhere in a word. The largest and the smallest take a second product."""
    shape = len(SIZES), 200
    magnitudes = torch.randint(0x40, (*shape, 800), dtype=torch.uint8)
    codes = torch.randint(256, (*shape, 400), dtype=torch.uint8) if kind == "mxfp4" else magnitudes
    scales = torch.randint(122, 129, (*shape, 25), dtype=torch.uint8)
    scales[torch.rand(scales.shape) < 0.01] = 134
    scales[torch.rand(scales.shape) < 0.01] = 100
    w = Quantized.from_parts(kind, codes.cuda(), scales.cuda(), batch_dim=0).mT
    check_both_passes(w, dtype, exact(w))


def test_float32_scales_of_every_size():
    codes = torch.randint(0x7F, (len(SIZES), 384, 640), dtype=torch.uint8).view(torch.float8_e4m3fn)
    scales = torch.rand(len(SIZES), 3, 5) * 2.0 ** torch.randint(-100, 60, (len(SIZES), 3, 5))
    scales[:, 1, 2] = 0
    scales[:, 2, 0] *= -1
    w = Quantized.from_parts("fp8", codes.cuda(), scales.cuda(), block=(128, 128), batch_dim=0).mT
    check_both_passes(w, torch.bfloat16, exact(w))


@pytest.mark.parametrize("unusual", [0.0, 17.0, -9.0])
@pytest.mark.parametrize("lines", [1, 128])
@pytest.mark.parametrize("rows", [1, 100])
@pytest.mark.parametrize("dtype", HALVES)
def test_one_unusual_scale_anywhere_along_the_sum(dtype, rows, lines, unusual):
    """The loops that leave moderate scales to the accumulators hand over there, in one warp or warpgroup."""
    groups, blocks, width = 25, 5, 576
    codes = torch.randint(0x7F, (groups, width, width), dtype=torch.uint8).view(torch.float8_e4m3fn)
    scales = 1 + 14 * torch.rand(groups, -(-width // lines), blocks)
    for group in range(groups):
        scales[group, group // blocks * (100 if lines == 1 else 1), group % blocks] = unusual
    stored = scales.mT.contiguous() if lines == 1 else scales
    w = Quantized.from_parts("fp8", codes.cuda(), stored.cuda(), block=(lines, 128), batch_dim=0).mT
    x = (torch.randn(groups * rows, width, device="cuda") / 64).to(dtype).requires_grad_()
    out = grouped_gemm(x, w, torch.full((groups,), rows, device="cuda"))
    assert_close(out, grouped_product(x.double(), exact(w), [rows] * groups))
    grad = torch.randn_like(out) / 64
    want = grouped_product(grad.double(), exact(w).mT, [rows] * groups)
    assert_close(torch.autograd.grad(out, x, grad)[0], want)


@pytest.mark.parametrize("kind", ["multiplier", "divisor"])
def test_a_global_scale_for_each_half_of_the_sum(kind):
    w = checkpoint_weight(uneven(len(SIZES), 256, 2 * 160), kind, 2)
    check_both_passes(w, torch.bfloat16, exact(w))


@pytest.mark.parametrize("gates", ["first", "interleaved", "pair", "none"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "int4 1x64 zero points", "fp8 128x128"])
def test_layer(name, dtype, gates):
    d, n, count = 448, 192, 3
    layer = random_layer(torch.device("cuda"), dtype, tokens=300, d=d, n=n, experts=count, bias=True)
    del layer["w_up"], layer["w_down"]
    if gates == "none":
        layer["b_up"] = layer["b_up"][:, :n].contiguous()
    ups = [packed(uneven(count, d, n if gates in ("pair", "none") else 2 * n), name) for _ in range(2)]
    w_down = packed(uneven(count, n, d), name)
    options = {"activation": "gelu" if gates == "none" else "swiglu", "interleaved": gates == "interleaved"}
    grad_out = torch.randn_like(layer["x"])

    def weights(convert):
        return {
            "w_up": tuple(map(convert, ups)) if gates == "pair" else convert(ups[0]),
            "w_down": convert(w_down),
        }

    got = differentiate(experts, layer, grad_out, **weights(lambda w: w), **options)
    exactly = {"dtype": torch.float64, "stored_as": dtype} | weights(lambda w: values(w, dtype))
    want = differentiate(reference, layer, grad_out, **exactly, **options)
    for key in ("out", "x", "weights"):
        assert_close(got[key], want[key], roundings=4, dtype=dtype)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", FORMATS)
def test_a_token_has_the_same_bits_in_every_tile(name, dtype):
    layer = random_layer(torch.device("cuda"), dtype, tokens=700, d=448, n=192, experts=4, bias=True)
    layer |= {"w_up": packed(uneven(4, 448, 384), name), "w_down": packed(uneven(4, 192, 448), name)}
    whole = experts(**layer, batch_invariant=True)
    for count in (1, 20, 48, 100):
        part = layer | {key: layer[key][-count:] for key in ("x", "ids", "weights")}
        assert torch.equal(experts(**part, batch_invariant=True), whole[-count:])


@pytest.mark.parametrize("rows", [3, 100])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp8"])
def test_swizzled_scales_at_an_odd_address(name, rows):
    w = quantize(uneven(2, 512, 256).mT.contiguous(), name, batch_dim=0, swizzle=True)
    scales = w.row.scale.view(torch.uint8)
    shifted = scales.new_empty(scales.numel() + 1)[1:].view(scales.shape).copy_(scales)
    moved = Quantized.from_parts(name, w.row.data, shifted, batch_dim=0, swizzled=True)
    x, sizes = torch.randn(2 * rows, 512, device="cuda").bfloat16(), torch.tensor([rows, rows], device="cuda")
    assert torch.equal(grouped_gemm(x, moved.mT, sizes), grouped_gemm(x, w.mT, sizes))


def test_rows_outside_the_groups_are_zero_beside_an_infinite_scale():
    parts = quantize(uneven(40, 512, 256).mT.contiguous(), "nvfp4", batch_dim=0).row
    infinite = torch.full((40,), torch.inf, device="cuda")
    w = Quantized.from_parts("nvfp4", parts.data, parts.scale, batch_dim=0, multiplier=infinite).mT
    x = torch.randn(35000, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    out = grouped_gemm(x, w, torch.full((40,), 500, device="cuda"))
    assert not torch.autograd.grad(out, x, torch.ones_like(out))[0][20000:].any()


@pytest.mark.parametrize("tokens", [5, 300])
@pytest.mark.parametrize("name", ["mxfp4", "fp8 128x128"])
def test_strides_of_the_tokens_change_no_bit(name, tokens):
    layer = random_layer(torch.device("cuda"), tokens=tokens, d=256, n=128, experts=4)
    layer |= {"w_up": packed(uneven(4, 256, 256), name), "w_down": packed(uneven(4, 128, 256), name)}
    stepped = layer["x"].new_empty(tokens, 513)[:, 1::2].copy_(layer["x"])
    assert torch.equal(experts(**layer | {"x": stepped}), experts(**layer))


@pytest.mark.parametrize("name", ["mxfp4", "fp8 rows"])
def test_no_weights_go_to_scratch(name):
    w = packed(uneven(16, 2048, 2048), name)
    x = torch.randn(16 * 300, 2048, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    sizes = torch.full((16,), 300, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = grouped_gemm(x, w, sizes)
    torch.autograd.grad(out, x, out)
    assert torch.cuda.max_memory_allocated() - before < 16 * 2048 * 2048 * 2 / 2


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("tokens", [1, 4])
def test_few_tokens_are_rounded_as_the_recipe_says(tokens, portable):
    layer = random_layer(torch.device("cuda"), torch.bfloat16, tokens=tokens, d=384, n=256, experts=8)
    layer |= {
        "w_up": packed(uneven(8, 384, 512), "fp8 128x128"),
        "w_down": packed(uneven(8, 256, 384), "fp8 128x128"),
    }
    want = experts(**layer, recipe="fp8_block", batch_invariant=True).double()
    turnout.force_portable(portable)
    try:
        got = experts(**layer, recipe="fp8_block")
        assert relative_error(got, want) < relative_error(experts(**layer), want) / 3
        layer["x"][0, 5] = torch.inf
        assert not experts(**layer, recipe="fp8_block")[0].isfinite().all()
    finally:
        turnout.force_portable(False)
