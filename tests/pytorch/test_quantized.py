"""`Quantized` as a weight, on other devices and under PyTorch's tracers."""

import pytest
import torch

from tests.pytorch.checks import opcheck_calls
from tests.pytorch.quant_reference import GRIDS, assert_equal, assert_same, buffers_of, uneven
from turnout.torch import GroupedQuantized, Quantized, quantize, split_quantize

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes")


def test_a_weight_is_a_transposed_batch(device):
    stored = quantize(uneven(3, 48, 64, device=device), "nvfp4", block=(16, 16), batch_dim=0)
    weight = stored.mT
    assert (weight.shape, weight.transposed, weight.batch_dim) == ((3, 64, 48), True, 0)
    assert weight.row.data is stored.row.data
    assert_equal(weight.dequantize(), stored.dequantize().mT)
    assert weight.swizzle().to("cpu").transposed
    assert_same(weight.mT, stored)


@pytest.mark.parametrize("batch_dim", [None, -2])
def test_only_matrices_can_be_transposed(batch_dim):
    with pytest.raises(ValueError, match="mT needs a matrix, or three axes with batch_dim=0"):
        _ = quantize(torch.ones(2, 3, 32), "mxfp8", batch_dim=batch_dim).mT


@pytest.mark.parametrize("kind", ["multiplier", "divisor"])
def test_each_expert_and_half_keeps_its_global_scale(device, kind):
    codes = torch.randint(0, 8, (3, 140, 16), dtype=torch.uint8)
    scale = (torch.rand(3, 140, 2) * 400).to(torch.float8_e4m3fn)
    halves = torch.rand(3, 2) + 0.1
    per_row = halves.repeat_interleave(70, 1)[..., None]
    factor = scale.float() * per_row if kind == "multiplier" else scale.float() / per_row
    want = torch.stack([GRIDS["e2m1"][codes.long()], torch.zeros(codes.shape)], -1).flatten(2)
    want *= factor.repeat_interleave(16, 2)

    codes, scale = codes.to(device), scale.to(device)
    got = Quantized.from_parts("nvfp4", codes, scale, batch_dim=0, **{kind: halves.to(device)})
    assert (got.row.data.data_ptr(), got.row.scale.data_ptr()) == (codes.data_ptr(), scale.data_ptr())
    assert_equal(got.dequantize(torch.float32), want)
    assert_equal(got.swizzle().dequantize(torch.float32), want)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (
            {"scale": torch.zeros(4, 3).byte()},
            ValueError,
            r"from_parts: scale must have shape .*got \[4, 3\]",
        ),
        ({"scale": torch.zeros(4, 2)}, TypeError, "from_parts: scale must be uint8 or float8_e4m3fn"),
        ({"scale": None}, TypeError, "from_parts: scale must be a tensor"),
        ({"data": torch.zeros(4, 16).long()}, TypeError, "from_parts: data must be .* got int64"),
        ({"amax": None}, ValueError, "from_parts: amax is required for nvfp4"),
        ({"divisor": torch.ones(1)}, ValueError, "from_parts: divisor must be left out"),
        ({"amax": torch.ones(1, 3)}, ValueError, "amax must divide the 4 rows into equal runs"),
        ({"swizzled": True}, ValueError, r"scale must have shape \[128, 4\], got \[4, 2\]"),
    ],
)
def test_parts_that_do_not_fit_are_refused(changes, error, message):
    parts = {"data": torch.zeros(4, 16).byte(), "scale": torch.zeros(4, 2).byte(), "amax": torch.ones(1)}
    with pytest.raises(error, match=message):
        Quantized.from_parts("nvfp4", **parts | changes)


def test_bad_requests_are_refused():
    quantized = quantize(torch.ones(4, 32), "fp8")
    with pytest.raises(ValueError, match="there is no column-wise copy"):
        quantized.dequantize(columnwise=True)
    with pytest.raises(TypeError, match=r"out must be float32, .* got int32"):
        quantized.dequantize(torch.int32)
    with pytest.raises(ValueError, match="must have 8-bit scales"):
        quantized.swizzle()
    with pytest.raises(TypeError, match="device must be a device"):
        quantized.to(torch.float16)


def test_moving_to_another_device(device):
    x = uneven(200, 64)
    grouped = split_quantize(x, torch.tensor([70, 130]), "nvfp4", columnwise=True, rht=True)
    for original in (quantize(x, "mxfp8", columnwise=True), grouped, grouped[1]):
        moved = original.to(device)
        assert moved.device.type == device.type
        assert_same(moved.to("cpu"), original)
        assert_equal(moved.dequantize(columnwise=True), original.dequantize(columnwise=True))
        assert original.to("meta").dequantize().shape == original.shape


def test_no_gradient_flows():
    assert not quantize(torch.nn.Parameter(torch.ones(4, 32)), "fp8").dequantize().requires_grad


def through_every_call(x, sizes, weight):
    whole = quantize(x, "nvfp4", columnwise=True, rht=True, seed=sizes[0])
    grouped = split_quantize(x, sizes, "fp8", block=(1, 128), columnwise=True)
    listed = split_quantize(x, [3, 20], "mxfp8").swizzle()
    return whole, grouped, listed[1], grouped.dequantize() @ weight.mT.dequantize()


def test_quantized_tensors_go_into_and_out_of_compiled_code(device):
    torch.compiler.reset()
    compiled = torch.compile(through_every_call, backend="aot_eager", fullgraph=True, dynamic=True)
    weight = quantize(uneven(16, 64, device=device), "mxfp4")
    for rows in (40, 170):
        arguments = (uneven(rows, 64, device=device), torch.tensor([7, 0, rows - 9], device=device), weight)
        *got, product = compiled(*arguments)
        *want, want_product = through_every_call(*arguments)
        assert [type(result) for result in got] == [Quantized, GroupedQuantized, Quantized]
        for result, expected in zip(got, want, strict=True):
            assert_same(result, expected)
        assert_equal(product, want_product)


def test_inductor_keeps_the_views_of_one_allocation(gpu):
    def split(x, sizes):
        return split_quantize(x * 2, sizes, "nvfp4", columnwise=True)

    arguments = (uneven(200, 64, device=gpu), torch.tensor([70, 130], device=gpu))
    assert_same(torch.compile(split, fullgraph=True)(*arguments)[1], split(*arguments)[1])


def test_a_quantized_tensor_is_a_pytree():
    quantized = quantize(uneven(4, 32), "nvfp4").mT
    leaves, structure = torch.utils._pytree.tree_flatten(quantized)
    assert [id(leaf) for leaf in leaves] == [id(buffer) for buffer in buffers_of(quantized).values()]
    assert_same(torch.utils._pytree.tree_unflatten(leaves, structure), quantized)


def test_opcheck(device):
    x = uneven(128, 64, device=device)
    names = opcheck_calls(lambda: quantize(x, "nvfp4", columnwise=True, seed=5).swizzle().dequantize())
    assert names == {"quantize", "convert_scales", "dequantize"}
