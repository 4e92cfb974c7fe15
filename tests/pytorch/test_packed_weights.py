"""The kernels that widen weights in registers: every format, tile height and layout that they tell apart."""

import pytest
import torch

from turnout.torch import Quantized, experts, grouped_gemm, quantize

from .quantized_reference import FORMATS as COMMON_FORMATS
from .quantized_reference import relative_error

FORMATS = COMMON_FORMATS | {"mxfp4 swizzled": {"format": "mxfp4", "swizzle": True}}
SIZES = [1, 8, 0, 9, 16, 17, 32, 33, 70]
TALL_SIZES = [1, 16, 0, 17, 40, 41, 64, 65, 150]

pytestmark = pytest.mark.filterwarnings("ignore:.*multiple")


def weight(name, groups, fan_in, fan_out, device):
    """Magnitudes differ between groups, rows and blocks, so that a wrong scale shows."""
    w = torch.randn(groups, fan_out, fan_in, device=device) * fan_in**-0.5
    for shape in ((groups, 1, 1), (1, fan_out, 1), (1, 1, fan_in)):
        w *= 2 ** (3 * torch.rand(shape, device=device) - 2)
    return quantize(w.bfloat16(), batch_dim=0, **FORMATS[name]).mT


def product(x, w, sizes, bias):
    parts = x[: sum(sizes)].double().split(sizes)
    w = w.dequantize(torch.float32).double()
    return torch.cat([rows @ w[g] + bias[g].double() for g, rows in enumerate(parts)])


@pytest.mark.parametrize(("fan_in", "fan_out"), [(1024, 256), (672, 200), (32, 1), (304, 130), (77, 19)])
@pytest.mark.parametrize("sizes", [SIZES, TALL_SIZES], ids=["low", "tall"])
@pytest.mark.parametrize("name", FORMATS)
def test_product_is_exact(device, name, sizes, fan_in, fan_out):
    w = weight(name, len(sizes), fan_in, fan_out, device)
    x = torch.randn(sum(sizes) + 5, fan_in, device=device).bfloat16()
    x[-5:] = torch.nan
    bias = torch.randn(len(sizes), fan_out, device=device) / 8
    got = grouped_gemm(x, w, torch.tensor(sizes, device=device), bias=bias, out_dtype=torch.float32)
    assert relative_error(got[:-5], product(x, w, sizes, bias)) < 2e-6
    assert not got[-5:].any()


@pytest.mark.parametrize("name", ["mxfp4", "fp8 128x128"])
def test_alignment_of_x_changes_no_bit(gpu, name):
    w, sizes = weight(name, len(SIZES), 320, 72, gpu), torch.tensor(SIZES, device=gpu)
    x = torch.randn(sum(SIZES), 641, device=gpu).bfloat16()[:, 1::2]
    assert torch.equal(grouped_gemm(x, w, sizes), grouped_gemm(x.contiguous(), w, sizes))


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4", "nvfp4", "fp8 128x128"])
def test_tile_height_changes_no_bit(gpu, name):
    w, x = weight(name, 1, 672, 200, gpu), torch.randn(100, 672, device=gpu).bfloat16()
    counts = (100, 1, 9, 17, 25, 41)
    results = [grouped_gemm(x[:n], w, torch.tensor([n], device=gpu), out_dtype=torch.float32) for n in counts]
    assert all(torch.equal(result, results[0][: len(result)]) for result in results)


@pytest.mark.parametrize("kind", ["mxfp4", "mxfp8"])
def test_extreme_scales(device, kind):
    codes = torch.full((1, 4, 16 if kind == "mxfp4" else 32), 0x22 if kind == "mxfp4" else 0x38)  # all ones
    scales = torch.tensor([1, 200, 240, 255]).view(1, 4, 1)
    w = Quantized.from_parts(kind, codes.byte().to(device), scales.byte().to(device), batch_dim=0).mT
    x = torch.ones(1, 32, device=device, dtype=torch.bfloat16)
    got = grouped_gemm(x, w, torch.tensor([1], device=device), out_dtype=torch.float32)[0].cpu()
    assert got[:3].tolist() == [2.0**-121, 2.0**78, 2.0**118]
    assert got[3].isnan()


@pytest.mark.parametrize("rows", [1, 20, 50])
def test_large_scales_among_small_ones(device, rows):
    """MXFP4's scales above 64 take a second product, in those steps of a warp that have one."""
    codes = torch.randint(256, (2, 200, 400), dtype=torch.uint8)
    scales = torch.randint(128, 134, (2, 200, 25), dtype=torch.uint8)
    scales[torch.rand(scales.shape) < 0.01] += 5
    w = Quantized.from_parts("mxfp4", codes.to(device), scales.to(device), batch_dim=0).mT
    x, sizes = torch.randn(2 * rows, 800, device=device).bfloat16(), [rows, rows]
    got = grouped_gemm(x, w, torch.tensor(sizes, device=device), out_dtype=torch.float32)
    assert relative_error(got, product(x, w, sizes, x.new_zeros(2))) < 2e-6


@pytest.mark.parametrize("gates", ["first", "interleaved", "pair", "none"])
@pytest.mark.parametrize("name", ["mxfp4", "nvfp4", "fp8 128x128"])
def test_activation_of_each_gate_layout(device, name, gates):
    count, d, n = 5, 288, 160
    x = torch.randn(37, d, device=device).bfloat16()
    ids = torch.rand(37, count, device=device).topk(2).indices
    weights = torch.rand(37, 2, device=device)
    ups = [weight(name, count, d, n if gates in ("pair", "none") else 2 * n, device) for _ in range(2)]
    ups = ups if gates == "pair" else ups[:1]
    w_down = weight(name, count, n, d, device)
    b_up = torch.randn(count, n if gates == "none" else 2 * n, device=device).bfloat16()
    options = {"activation": "gelu" if gates == "none" else "swiglu", "interleaved": gates == "interleaved"}
    got = experts(x, ids, weights, tuple(ups) if gates == "pair" else ups[0], w_down, b_up=b_up, **options)
    wide_up = torch.cat([w.dequantize(torch.float32) for w in ups], 2)
    want = experts(
        x.float(), ids, weights, wide_up, w_down.dequantize(torch.float32), b_up=b_up.float(), **options
    )
    assert relative_error(got, want.double()) < 2**-7
