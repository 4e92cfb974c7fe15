import pytest
import torch

import turnout.te.pytorch as te
from tests.pytorch.quant_reference import assert_same, uneven
from turnout.torch import quantize

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes")

SIZES = [32, 0, 80]
QUANTIZERS = [
    (te.MXFP8Quantizer(te.DType.kFloat8E4M3), {"format": "mxfp8", "columnwise": True}),
    (te.MXFP8Quantizer(te.DType.kFloat8E5M2, columnwise=False), {"format": "mxfp8_e5m2"}),
    (
        te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True),
        {"format": "nvfp4", "columnwise": True, "rht": True},
    ),
    (te.NVFP4Quantizer(columnwise=False, with_2d_quantization=True), {"format": "nvfp4", "block": (16, 16)}),
]


@pytest.mark.parametrize("bulk", [True, False])
@pytest.mark.parametrize(("quantizer", "options"), QUANTIZERS)
def test_each_split_is_quantized_as_if_alone(device, quantizer, options, bulk):
    x = uneven(120, 320, device=device).bfloat16()
    splits = te.split_quantize(x, SIZES, [quantizer.copy() for _ in SIZES], disable_bulk_allocation=not bulk)
    for got, rows in zip(splits, x[:112].split(SIZES), strict=True):
        assert_same(got, quantize(rows, **options))
    assert len({splits[i].row.data.untyped_storage().data_ptr() for i in (0, 2)}) == (1 if bulk else 2)


def test_splits_follow_their_own_quantizers():
    x, changed = uneven(112, 64).bfloat16(), QUANTIZERS[0][0].copy()
    changed.set_usage(rowwise=False)
    changed.optimize_for_gemm = True
    first, plain, last = te.split_quantize(x, [32, 16, 64], [QUANTIZERS[0][0], None, changed])
    assert_same(first, quantize(x[:32], **QUANTIZERS[0][1]))
    assert torch.equal(plain, x[32:48])
    assert_same(last, quantize(x[48:], "mxfp8", rowwise=False, columnwise=True, swizzle=True))


def test_stochastic_rounding_follows_pytorchs_generator():
    x, quantizer = torch.randn(32, 64), te.NVFP4Quantizer(stochastic_rounding=True)
    torch.manual_seed(1)
    first, second = quantizer(x).row.data, quantizer(x).row.data
    torch.manual_seed(1)
    assert torch.equal(quantizer(x).row.data, first)
    assert not torch.equal(first, second)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: te.MXFP8Quantizer(te.DType.kFloat4E2M1), NotImplementedError, "fp8_dtype"),
        (lambda: te.NVFP4Quantizer(with_rht=True), NotImplementedError, "with_post_rht_amax"),
        (lambda: te.NVFP4Quantizer(nvfp4_use_4over6=True), NotImplementedError, "nvfp4_use_4over6"),
        (lambda: te.NVFP4Quantizer().quantize(torch.ones(16, 16), out=1), NotImplementedError, "out=None"),
        (
            lambda: te.split_quantize(torch.ones(4, 16), [5], [None]),
            ValueError,
            "split_sections must count rows",
        ),
        (
            lambda: te.split_quantize(torch.ones(4, 16), [4], []),
            ValueError,
            "quantizer_list must have one entry",
        ),
    ],
)
def test_what_is_unsupported_or_wrong_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
