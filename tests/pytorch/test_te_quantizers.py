import pytest
import torch

import turnout.te.pytorch as te
from tests.pytorch.quant_reference import assert_same, uneven
from turnout.torch import Quantized, quantize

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
    (
        te.NVFP4Quantizer(
            te.DType.kFloat4E2M1, True, False, scale_dtype=te.DType.kFloat8E4M3, nvfp4_e4m3_max=0
        ),
        {"format": "nvfp4"},
    ),
    (
        te.Float8CurrentScalingQuantizer(te.DType.kFloat8E5M2, "cuda", force_pow_2_scales=True),
        {"format": "fp8_e5m2", "columnwise": True, "pow2": True},
    ),
    (
        te.Float8BlockQuantizer(te.DType.kFloat8E4M3, rowwise=True, columnwise=True, block_scaling_dim=1),
        {"format": "fp8", "columnwise": True, "block": (1, 128), "pow2": True},
    ),
    (
        te.Float8BlockQuantizer(
            te.DType.kFloat8E4M3, rowwise=True, columnwise=False, force_pow_2_scales=False
        ),
        {"format": "fp8", "block": (128, 128)},
    ),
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


@pytest.mark.parametrize(("dtype", "largest"), [(te.DType.kFloat8E4M3, 448), (te.DType.kFloat8E5M2, 57344)])
def test_a_given_scale_is_used_and_the_amax_recorded(cpu_or_gpu, dtype, largest):
    x = torch.tensor([1.0, -3.0, 0.5, -1e6], device=cpu_or_gpu).repeat(48, 4)
    quantizer = te.Float8Quantizer(torch.tensor([4.0], device=x.device), x.new_zeros(1), dtype)
    for quantized in (quantizer(x.view(3, 16, 16)), *te.split_quantize(x, [48], [quantizer])):
        assert quantized.row.scale.item() == 0.25
        for columnwise in (False, True):
            assert torch.equal(
                quantized.dequantize(columnwise=columnwise).view_as(x), x.clamp(min=-largest / 4)
            )
    quantizer(x / 2)
    assert quantizer.amax.item() == 1e6


def test_a_hadamard_transform_may_have_no_signs(device):
    """Negating the rows that the signs would negate cancels them."""
    x = uneven(48, 64, device=device).bfloat16()
    signs = torch.tensor([1 - 2 * (0xD7E8 >> (row % 16) & 1) for row in range(48)], device=device)[:, None]
    quantizer = te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True, with_random_sign_mask=False)
    want = quantize(x * signs, "nvfp4", columnwise=True, rht=True)
    for got in (quantizer(x), *te.split_quantize(x, [48], [quantizer])):
        assert torch.equal(got.row.data, quantize(x, "nvfp4").row.data)
        assert torch.equal(got.col.data, want.col.data)
        assert torch.equal(got.col.scale, want.col.scale)
        restored = Quantized.from_state_dict(got.state_dict())
        assert restored.rht == "unsigned"
        assert torch.equal(restored.dequantize(columnwise=True), want.dequantize(columnwise=True) * signs)


def test_every_format_is_available():
    for name in ("bf16", "fp8", "fp8_block_scaling", "mxfp8", "nvfp4"):
        is_available = getattr(te, f"is_{name}_available")
        assert (is_available(), is_available(return_reason=True)) == (True, (True, ""))
    assert te.get_default_recipe().mxfp8()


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
        (lambda: te.NVFP4Quantizer(scale_dtype=te.DType.kFloat8UE5M3), NotImplementedError, "scale_dtype"),
        (lambda: te.NVFP4Quantizer(te.DType.kFloat4E2M1, te.DType.kFloat8E4M3), TypeError, "by keyword"),
        (
            lambda: te.Float8CurrentScalingQuantizer(te.DType.kFloat8E4M3, amax_epsilon=1),
            NotImplementedError,
            "eps",
        ),
        (
            lambda: te.Float8Quantizer(torch.ones(2), torch.ones(1), te.DType.kFloat8E4M3),
            ValueError,
            "scale must",
        ),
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
