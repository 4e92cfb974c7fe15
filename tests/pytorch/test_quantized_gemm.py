"""`grouped_gemm` on operands that are already quantized."""

import os
import subprocess
import sys

import pytest
import torch

from turnout import _C
from turnout.torch import grouped_gemm, quantize, split_quantize
from turnout.torch._operands import quantized_fields

from .checks import assert_close, opcheck_calls
from .quantized_reference import (
    FORMATS,
    checkpoint_weight,
    exact,
    grouped_product,
    quantize_weight,
    relative_error,
    uneven,
)

pytestmark = pytest.mark.filterwarnings("ignore:turnout quantizes x")

BF16, FP32 = torch.bfloat16, torch.float32
# Sizes, in and out. A GPU widens the weights of the first two in registers, and the others' into scratch.
SHAPES = {
    "few rows": ([5, 0, 33, 1], 288, 136),
    "few rows, odd": ([0, 17, 3], 133, 67),
    "many rows": ([700, 0, 129, 200], 272, 264),
    "many rows, odd": ([131, 650, 0], 45, 131),
}


def operands(shape, device, dtype=BF16):
    """Three rows lie past the last group."""
    sizes, width, outputs = SHAPES[shape]
    x = uneven(sum(sizes) + 3, width, device=device, dtype=dtype)
    return (
        x,
        uneven(len(sizes), width, outputs, device=device, dtype=dtype),
        sizes,
        torch.tensor(sizes, device=device),
    )


def check_both_passes(x, w, sizes, device_sizes, exact_passes=()):
    x = x.requires_grad_()
    bias = torch.randn(len(sizes), w.shape[2], device=x.device, requires_grad=True)
    out = grouped_gemm(x, w, device_sizes, bias=bias, out_dtype=FP32)
    values, transposed = (
        exact(w) if name in exact_passes or x.dtype == BF16 else w.dequantize(x.dtype).double()
        for name in ("fprop", "dgrad")
    )
    ones = x.new_ones((len(x), 1), dtype=torch.float64)
    assert_close(
        out, grouped_product(x.double(), values, sizes) + grouped_product(ones, bias.double()[:, None], sizes)
    )
    grad = torch.randn_like(out).to(x.dtype).float()
    grad_x, grad_bias = torch.autograd.grad(out, (x, bias), grad)
    assert_close(grad_x, grouped_product(grad.double(), transposed.mT, sizes))
    assert_close(grad_bias, torch.stack([rows.sum(0) for rows in grad.double()[: sum(sizes)].split(sizes)]))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("format", FORMATS)
def test_quantized_weights(device, format, shape):
    x, w, sizes, device_sizes = operands(shape, device)
    quantized = quantize_weight(w, **FORMATS[format])
    check_both_passes(x, quantized, sizes, device_sizes)
    assert relative_error(grouped_gemm(x, quantized, device_sizes), grouped_gemm(x, w, device_sizes)) > 0.01


@pytest.mark.parametrize("shape", ["few rows", "many rows"])
@pytest.mark.parametrize("kind", ["amax", "multiplier", "divisor"])
@pytest.mark.parametrize("runs", [1, 2, 4])
def test_checkpoint_scales(device, shape, kind, runs):
    x, w, sizes, device_sizes = operands(shape, device)
    check_both_passes(x, checkpoint_weight(w, kind, runs), sizes, device_sizes)


@pytest.mark.parametrize("dtype", [torch.float16, FP32])
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8 128x128"])
def test_other_types_take_weights_dequantized_to_them(device, dtype, format, request):
    x, w, sizes, device_sizes = operands("few rows", device, dtype)
    packed_in = {"cpu": (), "portable": ("fprop",), "hopper": ("fprop", "dgrad")}
    exact_passes = packed_in[request.node.callspec.params["device"]] if dtype == torch.float16 else ()
    check_both_passes(x, quantize_weight(w, **FORMATS[format]), sizes, device_sizes, exact_passes)


@pytest.mark.parametrize("shape", ["few rows, odd", "many rows"])
@pytest.mark.parametrize("x_format", FORMATS)
def test_both_operands_quantized(device, shape, x_format):
    x, w, sizes, device_sizes = operands(shape, device)
    rows = split_quantize(x, device_sizes, **FORMATS[x_format])
    for options in [None, *FORMATS.values()]:
        weight = w if options is None else quantize_weight(w, **options)
        want = grouped_product(exact(rows), w.double() if options is None else exact(weight), sizes)
        got = grouped_gemm(rows, weight, rows.group_sizes, out_dtype=FP32)
        fp8 = options is not None and options["format"].startswith("fp8") and x_format.startswith("fp8")
        assert_close(got, want, fp8=fp8)
        assert relative_error(got, grouped_product(x.double(), w.double(), sizes)) > 0.01


@pytest.mark.parametrize("format", ["mxfp8", "nvfp4", "fp8", "fp8_e5m2 1x128"])
def test_groups_need_not_be_the_splits(device, format):
    x, w, _, device_sizes = operands("many rows", device)
    rows = split_quantize(x, device_sizes, **FORMATS[format])
    other = [100, 650, 40, 242]  # The last takes in the rows past the last split.
    other_sizes = torch.tensor(other, device=device)
    assert_close(
        grouped_gemm(rows, w, other_sizes, out_dtype=FP32),
        grouped_product(rows.dequantize().double(), w.double(), other),
    )
    if not format.endswith("128"):
        assert torch.equal(
            grouped_gemm(rows, w, other_sizes), grouped_gemm(rows.dequantize(), w, other_sizes)
        )
    weight = quantize_weight(w, **FORMATS[format])
    want = grouped_product(exact(rows), exact(weight), other)
    assert_close(grouped_gemm(rows, weight, other_sizes), want, roundings=2, fp8=format.startswith("fp8"))


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8", "fp8 128x128"])
def test_splits_bring_their_groups_to_the_c_api(device, format):
    x, w, sizes, device_sizes = operands("many rows", device)
    rows, weight = (
        split_quantize(x, device_sizes, **FORMATS[format]),
        quantize_weight(w[2:], **FORMATS[format]),
    )
    fields = {"out": x.new_empty(len(x), w.shape[2])}
    for part in (*quantized_fields("x", rows), *quantized_fields("w", weight)):
        fields |= part
    _C.grouped_gemm(group_offset=1, group_offset_tensor=torch.tensor(1, device=device), **fields)
    want = grouped_product(exact(rows), torch.cat([0 * w[:2].double(), exact(weight)]), sizes)
    assert_close(fields["out"], want, fp8=format.startswith("fp8"))
    assert torch.equal(grouped_gemm(rows, weight, device_sizes, group_offset=2), fields["out"])
    with pytest.raises(ValueError, match="quantized_w must have its blocks along `in`"):
        _C.grouped_gemm(**fields | {"quantized_w_transposed": False})
    with pytest.raises(ValueError, match="one of w and quantized_w must be left out"):
        _C.grouped_gemm(**fields | {"w": w})


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("copy", ["rowwise", "columnwise"])
def test_a_weight_has_a_gradient_beside_quantized_rows(device, dtype, copy):
    x, w, _, sizes = operands("few rows", device, dtype)
    rows = split_quantize(x, sizes, "nvfp4", rowwise=copy == "rowwise", columnwise=copy == "columnwise")
    grad = uneven(len(x), w.shape[2], device=device, dtype=dtype)
    got, want = (
        torch.autograd.grad(grouped_gemm(a, w.requires_grad_(), sizes), w, grad)
        for a in (rows, rows.dequantize())
    )
    assert torch.equal(got[0], want[0])


def test_quantized_weights_have_second_derivatives(device):
    x, w, sizes, device_sizes = operands("few rows", device, FP32)
    weight = quantize_weight(w, format="nvfp4")
    out = grouped_gemm(x.requires_grad_(), weight, device_sizes)
    (grad,) = torch.autograd.grad(out.square().sum() / 2, x, create_graph=True)
    (second,) = torch.autograd.grad(grad, x, x.detach())
    assert_close(second, grouped_product(x.double(), exact(weight) @ exact(weight).mT, sizes), roundings=2)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8 128x128"])
@pytest.mark.parametrize("shape", [(0, 2, 32, 16), (5, 0, 32, 16), (5, 2, 0, 16), (5, 2, 32, 0)])
def test_empty_dimensions(device, format, shape):
    rows, groups, width, outputs = shape
    x, w = uneven(rows, width, device=device), uneven(groups, width, outputs, device=device)
    sizes, bias = (
        torch.tensor([rows, 0][:groups], dtype=torch.int32, device=device),
        w.new_ones(groups, outputs),
    )
    weight, want = quantize_weight(w, **FORMATS[format]), grouped_gemm(x, w, sizes, bias=bias)
    assert torch.equal(
        grouped_gemm(split_quantize(x, sizes, **FORMATS[format]), weight, sizes, bias=bias), want
    )
    out = grouped_gemm(x.requires_grad_(), weight, sizes, bias=bias)
    assert torch.equal(out, want)
    assert not torch.autograd.grad(out.sum(), x)[0].any()


def test_autocast_sets_the_type():
    x, w, _, sizes = operands("few rows", "cpu", FP32)
    rows, weight = split_quantize(x, sizes, "mxfp8"), quantize_weight(w, format="mxfp4")
    assert grouped_gemm(rows, weight, sizes).dtype == FP32
    with torch.autocast("cpu", BF16):
        assert torch.equal(grouped_gemm(x, weight, sizes), grouped_gemm(x.bfloat16(), weight, sizes))
        assert grouped_gemm(rows, weight, sizes).dtype == BF16


def test_bad_weights_are_refused():
    x, w, _, sizes = operands("few rows", "cpu")
    good = quantize_weight(w, format="mxfp4")
    for weight, message in [
        (quantize(w, "mxfp4", batch_dim=0), "w must have row-wise blocks along `in`.*got blocks along `out`"),
        (quantize_weight(w, format="mxfp8", rowwise=False, columnwise=True), "got only a column-wise copy"),
        (quantize(w, "mxfp4"), "w must be quantized from three axes with batch_dim=0"),
        (
            quantize_weight(w[:, 32:], format="mxfp4"),
            r"w must have shape \[any, 288, any\], got \[4, 256, 136\]",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            grouped_gemm(x, weight, sizes)
    with pytest.raises(ValueError, match="a quantized w has no gradient"):
        grouped_gemm(x, good, sizes, main_grad=w.float())


def test_compiles_as_one_graph(device):
    def products(x, w, sizes):
        rows = split_quantize(x, sizes, "nvfp4")
        return grouped_gemm(x, w, sizes) + grouped_gemm(rows, w, rows.group_sizes)

    torch._dynamo.reset()
    compiled = torch.compile(products, fullgraph=True, backend="aot_eager")
    x, w, _, sizes = operands("few rows, odd", device)
    arguments = (x.requires_grad_(), quantize_weight(w, format="nvfp4"), sizes)
    got, want = compiled(*arguments), products(*arguments)
    assert torch.equal(got, want)
    assert torch.equal(torch.autograd.grad(got.sum(), x)[0], torch.autograd.grad(want.sum(), x)[0])


def test_opcheck():
    x, w, _, sizes = operands("few rows, odd", "cpu")
    rows, weight = split_quantize(x, sizes, "nvfp4"), quantize_weight(w, format="nvfp4")
    assert opcheck_calls(lambda: grouped_gemm(x.requires_grad_(), weight, sizes)) == {"grouped_gemm"}
    assert opcheck_calls(lambda: grouped_gemm(rows, w.requires_grad_(), sizes)) == {"grouped_gemm"}


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8 128x128"])
def test_a_graph_follows_new_sizes(gpu, format):
    x, w, _, sizes = operands("many rows", gpu)
    weight = quantize_weight(w, **FORMATS[format])

    def products():
        rows = split_quantize(x, sizes, **FORMATS[format])
        return torch.stack([grouped_gemm(x, weight, sizes), grouped_gemm(rows, weight, sizes)])

    products()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = products()
    for new_sizes in ([0, 600, 1, 7], [0, 0, 0, 0]):
        sizes.copy_(torch.tensor(new_sizes))
        graph.replay()
        assert torch.equal(captured, products())


def test_widened_weights_stay_within_their_bound():
    def workspace(groups):
        """Of a query for the GPU, on 32 MiB weights."""
        codes, scale = (_C.TensorSpec([groups, 4096, width], 1, 8, True) for width in (2048, 128))
        rows = _C.TensorSpec([2**16, 4096], 4, 16, True)
        floats = _C.TensorSpec([2**16, 4096], 2, 32, True)  # which Hopper's large tiles do not store
        layout = {
            "format": "mxfp4",
            "arrangement": "batches",
            "transposed": 1,
            "num_parts": groups,
            "rows": 4096,
            "cols": 4096,
            "row_data": codes,
            "row_scale": scale,
        }
        fields = {f"quantized_w_{name}": value for name, value in layout.items()}
        return _C.grouped_gemm.workspace_bytes(
            x=rows, out=floats, group_sizes=_C.TensorSpec([groups], 0, 32, True), **fields
        )

    bound = max(int(os.environ.get("TURNOUT_WIDENED_BYTES", 2**29)), 2**25)
    assert bound / 2 < workspace(100) < bound + 2**16
    assert workspace(256) < 2**16  # At 256 rows a group, nothing is widened into scratch.


@pytest.mark.parametrize("backend", ["cpu", pytest.param("hopper", marks=pytest.mark.gpu)])
def test_weights_are_widened_in_batches(backend):
    """Other tests again, under a bound that holds one to three of their weights."""
    folder = os.path.dirname(__file__)
    tests = [
        f"{__file__}::test_quantized_weights",
        f"{__file__}::test_checkpoint_scales",
        f"{__file__}::test_widened_weights_stay_within_their_bound",
    ]
    tests += [
        f"{folder}/test_quantized_experts.py::test_gate_and_up",
        f"{folder}/test_recipes.py::test_three_passes",
        f"{folder}/test_weight_formats.py::test_a_layer_follows_its_dequantized_weights",
        f"{folder}/test_lora.py::test_dequantized_weights_meet_their_own_adapters",
    ]
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-qx",
        "-p",
        "no:cacheprovider",
        "-m",
        "gpu or not gpu",
        "-k",
        f"{backend} or bound",
        *tests,
    ]
    result = subprocess.run(
        command,
        env=os.environ | {"TURNOUT_WIDENED_BYTES": "250000"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-4000:]
