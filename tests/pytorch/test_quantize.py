import warnings

import pytest
import torch

from tests.pytorch.checks import FLOAT_TYPES
from tests.pytorch.quant_reference import (
    GRIDS,
    RECIPES,
    assert_equal,
    assert_same,
    buffers_of,
    element_type,
    encode,
    pack_nibbles,
    reference,
    uneven,
)
from turnout import _C
from turnout._quant.layout import Layout
from turnout.torch import Quantized, dequantize, quantize

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes")
recipes = pytest.mark.parametrize(("format", "options"), RECIPES.values(), ids=RECIPES)
ALL_BFLOAT16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16)


def check_against_reference(x, format, options):
    got = quantize(x, format, columnwise=True, **options)
    for columnwise, copy in ((False, got.row), (True, got.col)):
        buffers, values = reference(x, format, columnwise, **options)
        for name, want in buffers.items():
            assert_equal(getattr(copy, name), want, f"{list(x.shape)} {columnwise=} {name}")
        decoded = got.dequantize(torch.float32, columnwise=columnwise)
        if columnwise and got.rht:
            torch.testing.assert_close(decoded.cpu(), values, rtol=0, atol=2**-21 * values.abs().max().item())
        else:
            assert_equal(decoded, values, f"{list(x.shape)} {columnwise=} values")
        assert_equal(dequantize(got, columnwise=columnwise), decoded.to(x.dtype))


@recipes
def test_any_shape_and_type_matches_the_reference(device, format, options):
    for shape in [(1, 1), (3, 48), (37, 129), (130, 200), (272, 320)]:
        check_against_reference(uneven(*shape, device=device), format, options)
    for dtype in [] if "rht" in options else [torch.float16, torch.float32]:
        for shape in [(35, 67), (144, 272)]:
            check_against_reference(torch.randn(shape).to(device, dtype), format, options)


@recipes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_results_are_the_float32_ones_rounded(device, format, options, dtype):
    """Widths that are multiples of 8 take another kernel for them."""
    x = uneven(2, 141, 200, device=device)
    x[0, 3, 5], x[1, 140] = torch.inf, 2.0**-130
    quantized = quantize(x, format, columnwise=True, batch_dim=0, **options)
    for columnwise in (False, True):
        want = quantized.dequantize(torch.float32, columnwise=columnwise).to(dtype)
        torch.testing.assert_close(
            quantized.dequantize(dtype, columnwise=columnwise), want, rtol=0, atol=0, equal_nan=True
        )


@recipes
def test_each_copy_is_the_same_alone(device, format, options):
    x = uneven(150, 160, device=device)
    both = buffers_of(quantize(x, format, columnwise=True, **options))
    alone = buffers_of(quantize(x, format, **options | {"rht": False}))
    alone |= buffers_of(quantize(x, format, rowwise=False, columnwise=True, **options))
    assert alone.keys() == both.keys()
    for name in both:
        assert_equal(alone[name], both[name], name)


@recipes
def test_strides_do_not_matter(device, format, options):
    base = uneven(140, 336, device=device)
    for x in (base.T, base[:, :131], base[1:, 3:259], base[::2, ::2], base[:1].expand(20, -1)):
        want = quantize(x.contiguous(), format, columnwise=True, **options)
        assert_same(quantize(x, format, columnwise=True, **options), want)


@recipes
@pytest.mark.parametrize("batch_dim", [0, -2])
def test_batches_are_quantized_as_if_alone(device, format, options, batch_dim):
    x = uneven(3, 2, 70, 144, device=device).movedim(0, batch_dim).contiguous()
    got = quantize(x, format, columnwise=True, batch_dim=batch_dim, **options)
    assert got.shape == x.shape
    for batch in range(3):
        alone = quantize(x.select(batch_dim, batch), format, columnwise=True, **options)
        for name, want in buffers_of(alone).items():
            like_x = name == "row_data" or (name == "col_data" and format.startswith("mxfp8"))
            own = buffers_of(got)[name].select(batch_dim if like_x else 0, batch)
            assert_equal(own.view(1) if name.endswith("amax") else own, want, name)
        for columnwise in (False, True):
            values = got.dequantize(columnwise=columnwise).select(batch_dim, batch)
            assert_equal(values, alone.dequantize(columnwise=columnwise))


@recipes
@pytest.mark.parametrize("shape", [(0, 32), (5, 0), (0, 4, 32), (2, 0, 32)])
def test_no_elements(device, format, options, shape):
    x = torch.empty(shape, device=device, dtype=torch.bfloat16)
    got = quantize(x, format, columnwise=True, batch_dim=0 if len(shape) == 3 else None, **options)
    assert got.dequantize().shape == got.dequantize(columnwise=True).shape == shape
    for name, buffer in buffers_of(got).items():
        assert (buffer == (0 if name.endswith("amax") else 1)).all()


def test_leading_axes_are_rows(device):
    x = uneven(2, 3, 5, 48, device=device)
    got, flat = quantize(x, "nvfp4", columnwise=True), quantize(x.view(30, 48), "nvfp4", columnwise=True)
    assert_equal(got.row.data, flat.row.data.view(2, 3, 5, 24))
    assert_equal(got.col.data, flat.col.data)
    assert_equal(got.dequantize(), flat.dequantize().view(x.shape))
    assert quantize(x[0, 0, 0], "mxfp8").dequantize().shape == (48,)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("batch_dim", [None, 0, -2])
def test_scales_convert_both_ways(device, format, batch_dim):
    x = uneven(5, 33, 200, device=device)
    compact, swizzled = (
        quantize(x, format, columnwise=True, swizzle=on, batch_dim=batch_dim) for on in (False, True)
    )
    assert_same(compact.swizzle(), swizzled)
    assert_same(swizzled.unswizzle(), compact)


def test_scales_of_interleaved_batches_pack_batch_after_batch(device):
    x = uneven(40, 3, 64, device=device)
    wide = quantize(x.flatten(1), "mxfp8").row
    scale = wide.scale[:40, :6].unflatten(1, (3, 2)).transpose(0, 1)
    got = Quantized.from_parts("mxfp8", wide.data.view(x.shape), scale, batch_dim=-2).swizzle()
    assert_same(got, quantize(x, "mxfp8", batch_dim=-2, swizzle=True))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4"])
def test_every_bfloat16_rounds_to_the_nearest_code(device, format):
    """Under the floor rule, a block whose amax lies in the largest code's binade has the scale 1."""
    element = element_type(format)
    largest = GRIDS[element][-1]
    values = ALL_BFLOAT16[~(ALL_BFLOAT16.abs() >= 2 ** (largest.log2().floor() + 1))]
    x = torch.stack([values, torch.full_like(values, largest)], 1)
    got = quantize(x.to(device), format, scale_rule="floor").row
    codes = encode(x.float(), element)[0]
    assert (got.scale[: len(x), 0] == 127).all()
    assert_equal(got.data, pack_nibbles(codes) if element == "e2m1" else codes)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4"])
def test_every_finite_bfloat16_as_an_amax(device, format):
    x = torch.where(ALL_BFLOAT16.isfinite(), ALL_BFLOAT16, 0)[:, None]
    got = quantize(x.to(device), format).row
    for name, want in reference(x, format, False)[0].items():
        assert_equal(getattr(got, name), want, name)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_every_code_decodes(device, dtype):
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(1, 256)
    ones = torch.full((1, 16), 127, dtype=torch.uint8, device=device)
    for format, kind in (("mxfp8", torch.float8_e4m3fn), ("mxfp8_e5m2", torch.float8_e5m2)):
        got = Quantized.from_parts(format, codes.view(kind), ones[:, :8]).dequantize(dtype)
        assert_equal(got, codes.cpu().view(kind).to(dtype))
    values = torch.cat([GRIDS["e2m1"], -GRIDS["e2m1"]])
    want = torch.cartesian_prod(values, values).flip(1).view(1, 512)
    assert_equal(Quantized.from_parts("mxfp4", codes, ones).dequantize(dtype), want.to(dtype))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4"])
@pytest.mark.parametrize("columnwise", [False, True])
def test_stochastic_rounding_is_unbiased(device, format, columnwise):
    draws = 8192
    line = torch.cat([torch.full((14, 1), 6.0), torch.linspace(-6, 6, 14 * 15).view(14, 15)], 1).flatten()
    x = line.expand(draws, -1).to(device)
    got = quantize(x.T if columnwise else x, format, rowwise=not columnwise, columnwise=columnwise, seed=3)
    values = (got.dequantize().T if columnwise else got.dequantize()).cpu()
    grid = GRIDS["e2m1"]
    low = grid[torch.bucketize(line.abs(), grid, right=True) - 1]
    high = grid[torch.bucketize(line.abs(), grid)]
    assert (values.abs().isclose(low) | values.abs().isclose(high)).all()
    # Eight random bits, and 4.5 standard errors of the widest distribution on two points.
    assert (
        (values.double().mean(0) - line).abs() <= (high - low) * (1 / 512 + 2.25 / draws**0.5) + 1e-6
    ).all()
    errors = (values - line)[:, high > low]
    assert (errors.T.corrcoef() - torch.eye(errors.shape[1])).abs().max() < 0.08


def test_the_seed_alone_decides_the_random_bits(device):
    x = uneven(144, 144)
    x = x + x.T
    options = {"columnwise": True}
    want = quantize(x, "nvfp4", seed=2**64 - 5, **options)
    for seed in (-5, torch.tensor(-5, device=device), torch.tensor([-5], device=device).int()):
        assert_same(quantize(x.to(device), "nvfp4", seed=seed, **options), want)
    other, nearest = quantize(x.to(device), "nvfp4", seed=0, **options), quantize(x, "nvfp4", **options)
    assert_equal(other.row.scale, nearest.row.scale)
    assert_equal(nearest.row.data, nearest.col.data)
    for different in (want.row, nearest.row, other.col):
        assert (other.row.data.cpu() != different.data.cpu()).float().mean() > 0.2


def test_the_hadamard_transform_cancels_in_a_product(device):
    x, y = (uneven(40, 32, device=device) for _ in range(2))
    copies = [quantize(t, "nvfp4", rowwise=False, columnwise=True, rht=True) for t in (x, y)]
    a, b = (
        Quantized.from_parts("nvfp4", q.col.data, q.col.scale, amax=q.col.amax)
        .dequantize(torch.float32)
        .double()
        for q in copies
    )
    want = x.double().T @ y.double()
    assert a.shape == (32, 48)
    assert (a @ b.T - want).norm() < 0.2 * want.norm()


def test_scale_padding_is_zero_whatever_the_buffer_held(device):
    layout = Layout("nvfp4", (1, 16), True, False, None, (3, 48))
    scale = torch.full((128, 4), 0x7F, dtype=torch.uint8, device=device)
    out = {"row_data": scale.new_empty(3, 24), "row_scale": scale, "row_amax": torch.empty(1, device=device)}
    _C.quantize(x=torch.ones(3, 48, device=device), **layout.descriptor("out", out))
    assert (scale == 0).sum() == 503
    assert (scale == 0x7E).sum() == 9


@pytest.mark.parametrize("scale_rule", ["up", "floor"])
def test_mxfp8_keeps_what_is_not_finite(device, scale_rule):
    x = torch.ones(4, 32)
    x[0, 5], x[1, 7], x[2] = torch.nan, torch.inf, 2.0**-130
    got = quantize(x.to(device), "mxfp8", scale_rule=scale_rule)
    assert got.row.scale[:4, 0].tolist() == [119, 254, 0, 119]
    x[1, :7] = x[1, 8:] = 0
    assert_equal(got.dequantize(), x)


def test_nvfp4_of_a_zero_row(device):
    x = torch.tensor([[0.0], [0.01]]).expand(2, 16)
    got = quantize(x.to(device), "nvfp4")
    assert got.row.scale[:2, 0].tolist() == [0, 0x7E]
    assert got.dequantize()[:, 0].tolist() == [0, pytest.approx(0.01, rel=2**-22)]


def test_nvfp4_of_special_values(device):
    x = torch.zeros(2, 16, dtype=torch.bfloat16)
    x[0, :4] = torch.tensor([-0.0, -torch.nan, -1e-3, 6])
    x[1, :2] = torch.tensor([1e-9, -1e-9])
    got = quantize(x.to(device), "nvfp4").row
    assert got.data[:, :2].tolist() == [[0x78, 0x78], [0xF7, 0]]
    assert got.amax.item() == 6
    x[1, 2] = -torch.inf
    assert quantize(x.to(device), "nvfp4").row.amax.item() == torch.inf


def test_fp8_scales_at_the_ends_of_the_range(device):
    x = torch.tensor([[0.0], [torch.inf], [2.0**-130]], device=device)
    for dtype in (torch.bfloat16, torch.float32):
        want = 1 / torch.tensor([[1, 1, torch.finfo(dtype).max, torch.inf]])
        assert_equal(quantize(x.to(dtype), "fp8", block=(1, 128)).row.scale, want)
    assert_equal(quantize(x[2:].bfloat16(), "fp8").row.scale, want[0, 2:3])
    got = quantize(x.new_tensor([[0], [448], [449]]), "fp8", block=(1, 128), scale_rule="deepgemm", pow2=True)
    assert got.row.scale.tolist() == [[2.0**-22, 1, 2, 0]]


def test_a_slower_path_warns_once_per_shape(gpu, monkeypatch):
    monkeypatch.setattr("turnout.torch._quant_ops._warned", set())
    x = uneven(70, 336, device=gpu)
    slow = {
        "width, 330": x[:, :330],
        "row count, 70": x,
        "last dimension has stride 336": x[:64].T,
        "do not start on multiples of 16 bytes": x[:64, 1:321],
    }
    for message, values in slow.items():
        with pytest.warns(UserWarning, match=message):
            quantize(values, "nvfp4", columnwise=True)
    with warnings.catch_warnings(action="error"):
        for values in (*slow.values(), x[:64, :320]):
            quantize(values, "nvfp4", columnwise=True)


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("int3", {}, ValueError, "format must be one of 'mxfp8'.*got 'int3'"),
        ("mxfp8", {"block": (1, 16)}, ValueError, r"block must be \(1, 32\) for mxfp8, got \(1, 16\)"),
        ("nvfp4", {"block": 16}, ValueError, "block must be .* got 16"),
        ("mxfp8", {"rowwise": False}, ValueError, "rowwise or columnwise"),
        ("mxfp8", {"batch_dim": 1}, ValueError, "batch_dim must be None, 0 or -2, got 1"),
        ("mxfp8", {"rht": True, "columnwise": True}, ValueError, "Hadamard transform needs nvfp4"),
        ("nvfp4", {"rht": True}, ValueError, "column-wise copy, which is left out"),
        ("nvfp4", {"rht": True, "columnwise": True}, TypeError, "x must be bfloat16 .* got float32"),
        ("nvfp4", {"rht": True, "columnwise": True, "block": (16, 16)}, ValueError, "needs 1x16 blocks"),
        ("mxfp8", {"seed": 1}, ValueError, "seed .* needs nvfp4 or mxfp4"),
        ("nvfp4", {"seed": 1.5}, TypeError, "seed must be an integer, got 1.5"),
        ("nvfp4", {"seed": 2**64}, ValueError, "seed must be between"),
        ("nvfp4", {"seed": torch.ones(1)}, TypeError, "seed must be int64"),
        ("nvfp4", {"seed": torch.arange(2)}, ValueError, "seed must have one element"),
        ("nvfp4", {"scale_rule": "floor"}, ValueError, "'floor' needs one of the MX formats"),
        ("fp8", {"scale_rule": "deepgemm"}, ValueError, "'deepgemm' needs fp8 with"),
        ("mxfp8", {"scale_rule": "down"}, ValueError, "scale_rule must be one of 'up'"),
        ("mxfp8", {"pow2": True}, ValueError, "pow2 needs fp8"),
        ("fp8", {"swizzle": True}, ValueError, "only 8-bit scales can be swizzled"),
    ],
)
def test_an_option_that_does_not_apply_is_refused(format, options, error, message):
    with pytest.raises(error, match=message):
        quantize(torch.ones(4, 32), format, **options)


@pytest.mark.parametrize(
    ("x", "error", "message"),
    [
        ([1.0], TypeError, "x must be a tensor, got list"),
        (torch.tensor(1.0), ValueError, "x must have an axis"),
        (torch.ones(4, 4).double(), TypeError, "x must be float32, bfloat16 or float16, got float64"),
    ],
)
def test_bad_values_are_refused(x, error, message):
    with pytest.raises(error, match=message):
        quantize(x, "mxfp8")
