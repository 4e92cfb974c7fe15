"""The CPU dequantizes packed weights inside its loops, and gives the bits of a pass through scratch."""

import pytest
import torch

from turnout.torch import experts, grouped_gemm

from .quantized_reference import FORMATS as COMMON_FORMATS
from .quantized_reference import WEIGHT_FORMATS, checkpoint_weight, quantize_weight, uneven

FORMATS = COMMON_FORMATS | WEIGHT_FORMATS | {"mxfp4 swizzled": {"format": "mxfp4", "swizzle": True}}
NAMES = [*FORMATS, "nvfp4 with two divisors"]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
# On both sides of each threshold between the loops.
SIZES = [1, 2, 0, 3, 16, 17]
# So many rows outside the groups make the mean too large for the weights to stay packed.
SPARE_ROWS = 257 * len(SIZES)


def weight(name, fan_in, fan_out):
    w = uneven(len(SIZES), fan_in, fan_out, device="cpu") / (4 * fan_in**0.5)
    return quantize_weight(w, **FORMATS[name]) if name in FORMATS else checkpoint_weight(w, "divisor", 2)


@pytest.mark.parametrize(("fan_in", "fan_out"), [(1184, 138), (78, 6)])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_a_product_has_the_bits_of_the_fallback(name, dtype, fan_in, fan_out):
    w, sizes, rows = weight(name, fan_in, fan_out), torch.tensor(SIZES), sum(SIZES)
    x = torch.zeros(SPARE_ROWS, fan_in, dtype=dtype)
    x[:rows].normal_()
    options = {"bias": torch.randn(len(SIZES), fan_out), "out_dtype": torch.float32}
    got = grouped_gemm(x[:rows], w, sizes, **options)
    assert torch.equal(got, grouped_gemm(x, w, sizes, **options)[:rows])


@pytest.mark.parametrize("paired", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_a_layer_has_the_bits_of_the_fallback(name, dtype, paired):
    hidden, width, rows = 64, 160, sum(SIZES)
    w_up = tuple(weight(name, hidden, width) for _ in range(2)) if paired else weight(name, hidden, 2 * width)
    w_down = weight(name, width, hidden)
    ids = torch.full((SPARE_ROWS, 1), -1)
    ids[:rows, 0] = torch.repeat_interleave(torch.tensor(SIZES))
    x, weights = torch.randn(SPARE_ROWS, hidden).to(dtype), torch.rand(SPARE_ROWS, 1)
    got = experts(x[:rows], ids[:rows], weights[:rows], w_up, w_down)
    assert torch.equal(got, experts(x, ids, weights, w_up, w_down)[:rows])
