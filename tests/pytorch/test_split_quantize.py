import warnings
from unittest import mock

import pytest
import torch

from tests.pytorch.checks import assert_close
from tests.pytorch.quant_reference import RECIPES, assert_equal, assert_same, buffers_of, uneven
from turnout._quant import base
from turnout.torch import grouped_gemm, quantize, split_quantize

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes")
WITH_SEED = RECIPES | {"nvfp4-stochastic": ("nvfp4", {"rht": True, "seed": 7})}


def check_as_if_alone(got, x, sizes, format, options):
    pieces = x[: sum(sizes)].split(sizes)
    alone = [quantize(piece, format, **options) for piece in pieces]
    assert got.group_sizes.tolist() == sizes
    for split, want in zip(got, alone, strict=True):
        assert_same(split, want)
    for columnwise in (False, True):
        want = [split.dequantize(columnwise=columnwise) for split in alone] + [
            torch.zeros_like(x[sum(sizes) :])
        ]
        assert_equal(got.dequantize(columnwise=columnwise), torch.cat(want))


@pytest.mark.parametrize(("format", "options"), WITH_SEED.values(), ids=WITH_SEED)
@pytest.mark.parametrize("width", [131, 160])
def test_each_split_is_quantized_as_if_alone(device, format, options, width):
    sizes = [0, 1, 130, 0, 0, 44, 128, 17, 0]
    x = uneven(500, width, device=device)
    x[sum(sizes) :] = torch.nan
    options = options | {"columnwise": True}
    from_list = split_quantize(x, sizes, format, **options)
    check_as_if_alone(from_list, x, sizes, format, options)
    for dtype in (torch.int32, torch.int64):
        strided = torch.tensor(sizes, dtype=dtype, device=device).repeat_interleave(2)[::2]
        assert_same(split_quantize(x, strided, format, **options), from_list)

    # Whatever belongs to no split is zero.
    views = [buffers_of(split) for split in from_list]
    for name, bulk in buffers_of(from_list).items():
        assert bulk.count_nonzero() == sum(own[name].count_nonzero() for own in views), name
    if not format.startswith("fp8"):
        other = split_quantize(x, sizes, format, **options | {"swizzle": not from_list.swizzled})
        assert_same(other.swizzle() if from_list.swizzled else other.unswizzle(), from_list)


@pytest.mark.parametrize("rht", [False, True])
def test_width_320_takes_the_fused_path(device, rht):
    sizes = [100, 0, 333, 7, 256, 328]
    x = uneven(1024, 320, device=device)
    options = {"columnwise": True, "rht": rht}
    with warnings.catch_warnings(action="error"):
        got = split_quantize(x, sizes, "nvfp4", **options)
    check_as_if_alone(got, x, sizes, "nvfp4", options)
    assert got[3].col.data.shape == (320, 8 if rht else 4)
    assert len({buffer.untyped_storage().data_ptr() for buffer in buffers_of(got).values()}) == 1


def test_1024_splits(device):
    sizes = torch.randint(0, 4, (1024,))
    x = uneven(int(sizes.sum()), 16, device=device)
    got = split_quantize(x, sizes.to(device), "nvfp4")
    assert_same(split_quantize(x, sizes.tolist(), "nvfp4"), got)
    for index, piece in list(enumerate(x.split(sizes.tolist())))[::-37]:
        assert_same(got[index], quantize(piece, "nvfp4"))


@pytest.mark.parametrize(("rows", "sizes"), [(0, []), (5, []), (0, [0, 0]), (200, [0]), (3, [1, 1, 1, 0, 0])])
@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8"])
def test_little_or_nothing_to_split(device, rows, sizes, format):
    x = uneven(rows, 32, device=device)
    for given in (sizes, torch.tensor(sizes, dtype=torch.int32, device=device)):
        got = split_quantize(x, given, format, columnwise=True)
        assert len(got) == len(sizes)
        if sizes:
            check_as_if_alone(got, x, sizes, format, {"columnwise": True})
        else:
            assert not got.dequantize().any()


def test_no_block_spans_two_splits(device):
    x = torch.cat([torch.full((44, 32), 2.0**10), torch.full((20, 32), 2.0**-10)]).to(device)
    assert_equal(split_quantize(x, [44, 20], "mxfp8", rowwise=False, columnwise=True).dequantize(), x)


def test_indexing(device):
    got = split_quantize(uneven(10, 32, device=device), [3, 7], "mxfp8")
    assert_same(got[-1], got[1])
    assert got.offsets.tolist() == [[0, 3, 10], [0, 1, 2]]
    with pytest.raises(IndexError, match="there are 2 splits, got index 2"):
        got[2]


def test_a_graph_follows_new_sizes_and_seeds(gpu):
    x = uneven(600, 320, device=gpu)
    sizes, seed = torch.tensor([600, 0, 0], device=gpu), torch.tensor(1, device=gpu)
    options = {"columnwise": True, "rht": True, "swizzle": True}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = split_quantize(x, sizes, "nvfp4", seed=seed, **options)
        listed = split_quantize(x, [1, 299, 300], "nvfp4", seed=seed, **options)
    for new_seed, new_sizes in enumerate([[129, 130, 341], [0, 5, 300], [1, 299, 300]]):
        sizes.copy_(torch.tensor(new_sizes))
        seed.fill_(new_seed)
        graph.replay()
        check_as_if_alone(got, x, new_sizes, "nvfp4", options | {"seed": new_seed})
    assert_same(listed, got)


def loop_product(x, sizes, w, format):
    pieces = [quantize(piece, format).dequantize(torch.float32) for piece in x.split(sizes)]
    return torch.cat([piece.double() @ weight.double() for piece, weight in zip(pieces, w, strict=True)])


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4"])
def test_the_result_goes_into_a_product(device, format):
    x, w = torch.randn(300, 320, device=device).bfloat16(), torch.randn(3, 320, 64, device=device).bfloat16()
    splits = split_quantize(x, torch.tensor([129, 0, 171], device=device), format)
    got = grouped_gemm(splits, w, splits.group_sizes)
    assert_close(got, loop_product(x, [129, 0, 171], w, format))


def test_a_graph_quantizes_and_multiplies_with_new_sizes(gpu):
    x, w = torch.randn(300, 320, device=gpu).bfloat16(), torch.randn(3, 320, 64, device=gpu).bfloat16()
    sizes = torch.tensor([300, 0, 0], device=gpu)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        splits = split_quantize(x, sizes, "mxfp8")
        got = grouped_gemm(splits, w, splits.group_sizes)
    sizes.copy_(torch.tensor([7, 200, 93]))
    graph.replay()
    assert_close(got, loop_product(x, [7, 200, 93], w, "mxfp8"))


def test_launches_do_not_grow_with_the_splits(gpu):
    x = uneven(2048, 320, device=gpu)

    def kernels(sizes):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            split_quantize(x, sizes, "nvfp4", columnwise=True, rht=True)
            torch.cuda.synchronize()
        return sum("turnout::quant::" in event.name for event in profile.events())

    assert kernels([2048]) == kernels([2] * 1024) == kernels(torch.full((1024,), 2, device=gpu)) == 4


def test_bad_sizes_on_the_gpu_are_clamped(gpu):
    x = uneven(300, 64, device=gpu)
    got = split_quantize(x, torch.tensor([-4, 100, 2**62, 2**62, 9], device=gpu), "nvfp4", columnwise=True)
    check_as_if_alone(got, x, [0, 100, 200, 0, 0], "nvfp4", {"columnwise": True})


def test_bad_offsets_stay_in_bounds_or_are_refused(device):
    got = split_quantize(uneven(300, 64, device=device), [100, 200], "nvfp4", columnwise=True)
    want = got.dequantize(columnwise=True)
    got.offsets[0, 2] = 2**31 - 1
    if device.type == "cpu":
        with pytest.raises(ValueError, match="offsets must rise from 0 to at most the 300 rows"):
            got.dequantize()
    else:
        assert_equal(got.dequantize(columnwise=True), want)


@pytest.mark.parametrize(
    ("sizes", "error", "message"),
    [
        ([4, -1], ValueError, "sizes must not be negative, got -1 for split 1"),
        (torch.tensor([4, -1]), ValueError, "sizes must not be negative, got -1 for split 1"),
        ([4, 5], ValueError, "at most the 8 rows, got 5 for split 1 with 4 rows left"),
        ([4.0], TypeError, "each of sizes must be an integer, got 4.0"),
        (4, TypeError, "sizes must be a list or a tensor, got 4"),
        (torch.ones(2), TypeError, "sizes must be int32 or int64, got float32"),
        (torch.tensor(2), ValueError, "sizes must have one axis"),
        ([0] * 4097, ValueError, "at most 4096 sizes"),
        (torch.zeros(8193).int(), ValueError, "at most 8192 splits, got 8193"),
    ],
)
def test_bad_sizes_are_refused(sizes, error, message):
    with pytest.raises(error, match=f"^split_quantize: .*{message}"):
        split_quantize(torch.ones(8, 32), sizes, "mxfp8")


@pytest.mark.parametrize("on_device", [False, True])
def test_indexing_looks_at_one_split(device, on_device, monkeypatch):
    sizes = [index % 3 for index in range(1000)]
    x = torch.randn(sum(sizes), 32, device=device)
    grouped = split_quantize(x, torch.tensor(sizes, device=device) if on_device else sizes, "mxfp8")
    want, split, offsets = list(grouped), mock.Mock(wraps=base.Split), mock.Mock(wraps=base.split_offsets)
    monkeypatch.setattr(base, "Split", split)
    monkeypatch.setattr(base, "split_offsets", offsets)
    got = [grouped[index - 1000 * (index % 2)] for index in range(len(grouped))]
    assert (split.call_count, offsets.call_count) == (1000, 0)
    for part, expected, size in zip(got, want, sizes, strict=True):
        assert (part.shape[0], part.row.scale.data_ptr()) == (size, expected.row.scale.data_ptr())
