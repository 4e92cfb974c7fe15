import subprocess
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from tests.pytorch.checks import FLOAT_TYPES, assert_close, opcheck_calls
from turnout import _C
from turnout.torch import Quantized, _batched_ops, batched_gemm, quantize

BATCH_DIMS = [-2, 0]


def operands(device, dtype=torch.bfloat16, batch_dim=-2, leading=(5, 29), sizes=(3, 72, 40)):
    """x, a [G, out, in] parameter's transpose, a bias and a gradient for the result."""
    batches, fan_in, fan_out = sizes
    shape = (batches, *leading) if batch_dim == 0 else (*leading, batches)
    shapes = (*shape, fan_in), (batches, fan_out, fan_in), (batches, fan_out), (*shape, fan_out)
    x, w, bias, grad = (torch.randn(s, device=device, dtype=dtype) for s in shapes)
    return x.requires_grad_(), w.mT.requires_grad_(), bias.requires_grad_(), grad


def matrices(values, batch_dim):
    """float64 [G, rows, width]."""
    values = values.detach().double().movedim(batch_dim, 0)
    return values.flatten(1, -2) if values.ndim > 2 else values[:, None]


def rounded(values, axis, recipe):
    """[G, rows, cols] as it enters a product that sums over `axis`."""
    if recipe is None:
        return values
    lines = values.movedim(axis, -1).float().contiguous()
    return quantize(lines, recipe, batch_dim=0).dequantize().movedim(-1, axis).double()


def reference(x, w, bias, grad, batch_dim=-2, recipe=None):
    """The result and the three gradients. Activations are [G, rows, width]."""
    x, w, grad = matrices(x, batch_dim), matrices(w, 0), matrices(grad, batch_dim)

    def product(left, right):
        return rounded(left, -1, recipe) @ rounded(right, -2, recipe)

    out = product(x, w) + (0 if bias is None else bias.detach().double()[:, None])
    return out, product(grad, w.mT), product(x.mT, grad), grad.sum(1)


def assert_matches(function, x, w, bias, grad, batch_dim=-2, recipe=None):
    out = function(x, w, bias=bias, batch_dim=batch_dim, recipe=recipe)
    assert out.is_contiguous()
    assert (out.shape, out.dtype) == (grad.shape, grad.dtype)
    grads = torch.autograd.grad(out, (x, w, bias), grad)
    got = matrices(out, batch_dim), matrices(grads[0], batch_dim), *grads[1:]
    for ours, exact in zip(got, reference(x, w, bias, grad, batch_dim, recipe), strict=True):
        assert_close(ours, exact, dtype=x.dtype)
    return out, *grads


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("batch_dim", BATCH_DIMS)
@pytest.mark.parametrize("recipe", [None, "mxfp8"])
@pytest.mark.parametrize(
    ("leading", "sizes"),
    [((5, 32), (3, 96, 160)), ((), (4, 33, 17)), ((50,), (1, 1, 9)), ((31,), (2, 45, 1))],
)
def test_all_three_passes(device, dtype, batch_dim, recipe, leading, sizes):
    assert_matches(batched_gemm, *operands(device, dtype, batch_dim, leading, sizes), batch_dim, recipe)


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
@pytest.mark.parametrize(
    ("leading", "sizes"), [((0,), (3, 8, 8)), ((4,), (0, 8, 8)), ((4,), (3, 0, 8)), ((4,), (3, 8, 0))]
)
def test_empty_work(device, recipe, leading, sizes):
    assert_matches(batched_gemm, *operands(device, leading=leading, sizes=sizes), recipe=recipe)


def relaid(tensor, order):
    inverse = [order.index(axis) for axis in range(tensor.ndim)]
    return tensor.detach().permute(order).contiguous().permute(inverse).requires_grad_()


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2), (1, 2, 0), (2, 0, 1), (2, 1, 0)])
def test_any_stride_order_and_gradients_have_it_too(device, recipe, order):
    x, w, bias, grad = operands(device, leading=(48,))
    x, w, bias, grad = relaid(x, order), relaid(w, order), relaid(bias, (1, 0)), relaid(grad, order).detach()
    _, grad_x, grad_w, _ = assert_matches(batched_gemm, x, w, bias, grad, recipe=recipe)
    assert (grad_x.stride(), grad_w.stride()) == (x.stride(), w.stride())


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_slices_and_broadcasts(device, recipe):
    x, w, bias, grad = operands(device, leading=(48,))
    assert_matches(batched_gemm, x[:, :, 1:36], w[:1, 2:72:2].expand(3, -1, -1), bias, grad, recipe=recipe)
    ones = grad.new_ones(()).expand_as(grad)
    assert_matches(batched_gemm, x[:1].expand_as(x), w, bias[:1].expand(3, -1), ones, recipe=recipe)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function is not torch.ops.aten._unsafe_view.default:
            self.names.append(function.__name__.split(".")[0])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("batch_dim", BATCH_DIMS)
def test_nothing_is_copied_and_each_operand_is_quantized_once(device, batch_dim):
    x, w, _, grad = operands(device, batch_dim=batch_dim)
    mxfp8 = ["quantize"] * 2 + ["batched_gemm", "quantize"] + ["batched_gemm"] * 2
    for recipe, calls in [(None, ["batched_gemm"] * 3), ("mxfp8", mxfp8)]:
        with Recorder() as recorder:
            torch.autograd.grad(batched_gemm(x, w, batch_dim=batch_dim, recipe=recipe), (x, w), grad)
        assert recorder.names == calls


@pytest.mark.parametrize("frozen", [0, 1])
def test_the_recipe_keeps_one_copy_for_each_gradient(device, frozen):
    tensors = operands(device)[:2]
    tensors[frozen].requires_grad_(False)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        batched_gemm(*tensors, recipe="mxfp8")
    assert [t.dtype for t in saved] == [torch.uint8] * 2
    assert saved[0].numel() == tensors[frozen].numel()


def test_the_recipe_changes_the_result(device):
    x, w, _, _ = operands(device, torch.float32)
    exact = batched_gemm(x, w)
    assert 0.01 < (batched_gemm(x, w, recipe="mxfp8") - exact).norm() / exact.norm() < 0.06


@pytest.mark.parametrize("bias_dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (2, 64), (256, 256), (37, 21)])
def test_the_bias_is_added_before_the_rounding(device, bias_dtype, rows, width):
    x = torch.ones(rows, 2, 264, device=device, dtype=torch.bfloat16)
    w = torch.ones(2, width, 264, device=device, dtype=torch.bfloat16).mT
    w[:, 0] = 1.5
    bias = torch.tensor([[-264], [-256]], device=device, dtype=bias_dtype).repeat(1, width)
    assert torch.equal(batched_gemm(x, w, bias=bias), (264.5 + bias.float()).bfloat16().expand(rows, -1, -1))


@pytest.mark.parametrize("out_dtype", FLOAT_TYPES)
def test_out_dtype(device, out_dtype):
    x, w, bias, grad = operands(device)
    out = batched_gemm(x, w, bias=bias, out_dtype=out_dtype)
    want = reference(x, w, bias, grad)
    assert out.dtype == out_dtype
    assert_close(matrices(out, -2), want[0], dtype=out_dtype)
    assert_close(torch.autograd.grad(out, w, grad.to(out_dtype))[0], want[2])


@pytest.mark.parametrize("rows", [7, 200])
@pytest.mark.parametrize("columnwise", [False, True])
@pytest.mark.parametrize(("format", "swizzle"), [("mxfp8", False), ("mxfp8", True), ("mxfp8_e5m2", False)])
def test_a_quantized_weight_is_its_row_wise_copy_in_both_passes(device, rows, columnwise, format, swizzle):
    x, w, bias, grad = operands(device, leading=(rows,), sizes=(3, 200, 136))
    packed = quantize(w.mT, format, columnwise=columnwise, swizzle=swizzle, batch_dim=0).mT
    main_grad = torch.ones(w.shape, device=device)
    out = batched_gemm(x, packed, bias=bias, main_grad=main_grad)
    out.backward(grad)
    want = reference(x, packed.dequantize(torch.float32), bias, grad)
    assert_close(matrices(out, -2), want[0], dtype=x.dtype)
    assert_close(matrices(x.grad, -2), want[1], dtype=x.dtype)
    assert_close(main_grad, want[2] + 1)
    assert_close(bias.grad, want[3])


def test_a_checkpoint_has_unpadded_scales(device):
    x, w, _, _ = operands(device, sizes=(3, 96, 40))
    packed = quantize(w.mT, "mxfp8", batch_dim=0)
    scale = packed.row.scale[:, :40, :3].mT.contiguous().mT
    bare = Quantized.from_parts("mxfp8", packed.row.data, scale, batch_dim=0)
    assert torch.equal(batched_gemm(x, bare.mT), batched_gemm(x, packed.mT))


@pytest.mark.parametrize("batch_dim", BATCH_DIMS)
@pytest.mark.parametrize("leading", [(2, 8), (5, 32)])
def test_operands_that_are_already_quantized(device, batch_dim, leading):
    x, w, _, grad = operands(device, batch_dim=batch_dim, leading=leading)
    packed_x = quantize(x, "mxfp8", columnwise=True, batch_dim=batch_dim)
    packed_w = quantize(w.mT, "mxfp8", columnwise=True, batch_dim=0).mT
    want = reference(x, w, None, grad, batch_dim, "mxfp8")
    assert_close(
        matrices(batched_gemm(packed_x, packed_w, batch_dim=batch_dim), batch_dim), want[0], dtype=x.dtype
    )
    batched_gemm(packed_x, w, batch_dim=batch_dim, recipe="mxfp8").backward(grad)
    batched_gemm(x, packed_w, batch_dim=batch_dim, recipe="mxfp8").backward(grad)
    assert_close(matrices(x.grad, batch_dim), want[1], dtype=x.dtype)
    assert_close(w.grad, want[2])
    main_grad = torch.zeros(w.shape, device=device)
    batched_gemm(packed_x, packed_w, batch_dim=batch_dim, recipe="mxfp8", main_grad=main_grad).backward(grad)
    assert_close(main_grad, want[2])


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
@pytest.mark.parametrize("batch_dim", BATCH_DIMS)
def test_weights_in_other_formats(device, format, batch_dim):
    x, w, bias, grad = operands(device, batch_dim=batch_dim, sizes=(3, 64, 48))
    packed = quantize(w.mT, format, batch_dim=0).mT
    out = batched_gemm(x, packed, batch_dim=batch_dim, bias=bias)
    assert out.is_contiguous()
    out.backward(grad)
    want = reference(x, packed.dequantize(torch.float32), bias, grad, batch_dim)
    assert_close(matrices(out, batch_dim), want[0], dtype=x.dtype)
    assert_close(matrices(x.grad, batch_dim), want[1], dtype=x.dtype)


def test_the_native_path_is_handed_swizzled_scales_along_the_sum(monkeypatch):
    calls, real = [], _C.strided_batched_gemm

    def dequantize_instead(described, **fields):
        fields |= described
        calls.append(fields)
        real(**fields | {"native_mxfp8": False})

    monkeypatch.setattr(_batched_ops, "uses_native_mxfp8", lambda *tensors: True)
    monkeypatch.setattr(_C, "strided_batched_gemm", dequantize_instead)
    assert_matches(batched_gemm, *operands("cpu"), recipe="mxfp8")
    assert [(call["transpose_a"], call["transpose_b"]) for call in calls] == [(1, 0), (0, 0), (0, 1)]
    for call in calls:
        assert all(call[name] for name in ("native_mxfp8", "a_swizzled", "b_swizzled"))
        assert not any(call[name] for name in ("a_blocks_across", "b_blocks_across"))


def test_mxfp8_beyond_the_bound_on_scratch(gpu):
    x, w, bias, grad = operands(gpu, leading=(40000,), sizes=(2, 4096, 256))
    assert_matches(batched_gemm, x, w, bias, grad, recipe="mxfp8")


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 1, 0)])
def test_micro_batches_add_to_main_grad(device, recipe, order):
    x, w, bias, grad = operands(device)
    main_grad = relaid(torch.ones(w.shape, device=device), order).detach()
    outs = [batched_gemm(x, w, bias=bias, recipe=recipe, main_grad=main_grad) for _ in range(2)]
    for out in outs:
        out.backward(grad)
    assert w.grad is None
    assert_close(main_grad, 1 + 2 * reference(x, w, bias, grad, recipe=recipe)[2])


def test_second_derivatives(device):
    def curvature(function, x, w, bias):
        grads = torch.autograd.grad(function(x, w, bias).square().sum(), (x, w, bias), create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), (x, w, bias))

    tensors = operands(device, torch.float32)[:3]
    want = curvature(
        lambda x, w, b: torch.einsum("...gi,gio->...go", x, w) + b, *(t.double() for t in tensors)
    )
    for ours, exact in zip(
        curvature(lambda x, w, b: batched_gemm(x, w, bias=b), *tensors), want, strict=True
    ):
        assert_close(ours, exact, roundings=2)
    out = batched_gemm(*tensors[:2], recipe="mxfp8")
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(out.sum(), tensors[0], create_graph=True)


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_autocast_and_checkpointing(device, recipe):
    x, w, bias, grad = operands(device)
    want = assert_matches(batched_gemm, x, w, bias, grad, recipe=recipe)
    wide = [t.detach().float().requires_grad_() for t in (x, w, bias)]
    with torch.autocast(device.type, torch.bfloat16):
        out = checkpoint(batched_gemm, *wide[:2], bias=wide[2], recipe=recipe, use_reentrant=False)
    assert torch.equal(out, want[0])
    for ours, exact in zip(torch.autograd.grad(out, wide, grad), want[1:], strict=True):
        assert torch.equal(ours, exact.float())


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_compiles_whole(device, recipe):
    torch.compiler.reset()
    backend = "inductor" if device.type == "cuda" and recipe else "aot_eager"
    compiled = torch.compile(batched_gemm, fullgraph=True, backend=backend)
    for rows in (32, 50):
        assert_matches(compiled, *operands(device, leading=(2, rows)), recipe=recipe)


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_opcheck(device, recipe):
    x, w, bias, grad = operands(device, torch.float32, leading=(32,))

    def steps():
        for main_grad in (None, torch.zeros(w.shape, device=device)):
            batched_gemm(x, w, bias=bias, recipe=recipe, main_grad=main_grad).backward(grad)

    assert opcheck_calls(steps) - {"quantize"} == {"batched_gemm", "batched_gemm_add"}


@pytest.mark.parametrize("recipe", [None, "mxfp8"])
@pytest.mark.parametrize("rows", [16, 512])
def test_a_graph_replays_the_same_bits(gpu, recipe, rows):
    x, w, bias, grad = operands(gpu, leading=(rows,), sizes=(4, 256, 128))

    def step():
        out = batched_gemm(x, w, bias=bias, recipe=recipe)
        return out.detach(), *torch.autograd.grad(out, (x, w, bias), grad)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    for _ in range(3):
        x.detach().normal_()
        graph.replay()
        assert all(map(torch.equal, captured, step()))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_the_first_call_of_a_process_can_be_captured():
    script = """
import torch
from turnout.torch import batched_gemm
x, w = (torch.ones(shape, device="cuda", dtype=torch.bfloat16) for shape in [(256, 2, 64), (2, 64, 128)])
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = batched_gemm(x, w)
graph.replay()
assert (out == 64).all()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_bad_arguments_are_named(device):
    x, w, bias, _ = operands(device)
    packed = quantize(w.mT, "mxfp8", batch_dim=0).mT
    for change, error, message in [
        ({"recipe": "nvfp4"}, ValueError, "recipe must be None or 'mxfp8' .* got 'nvfp4'"),
        ({"batch_dim": 1}, ValueError, "batch_dim must be 0 or -2, got 1"),
        ({"batch_dim": 0}, ValueError, r"x must have shape \[3, ..., 72\]"),
        ({"x": [1.0]}, TypeError, "x must be a tensor, got list"),
        ({"x": x[0, 0, 0]}, ValueError, "x must have shape"),
        ({"w": w[0]}, ValueError, r"w must have shape \[G, in, out\]"),
        ({"w": w.float()}, TypeError, "w must have the type of x, bfloat16, got float32"),
        ({"w": w.to("meta")}, ValueError, "w must be on the device of x"),
        ({"bias": bias[0]}, ValueError, r"bias must have shape \[3, 40\]"),
        ({"bias": bias.double()}, TypeError, "bias must be bfloat16, float16 or float32"),
        ({"out_dtype": torch.int32}, TypeError, "out_dtype must be bfloat16"),
        ({"main_grad": torch.zeros(3, device=device)}, ValueError, "main_grad must have its weight's shape"),
        ({"w": quantize(w, "mxfp8", batch_dim=0)}, ValueError, "blocks along `in`"),
        ({"x": x.float(), "w": packed}, TypeError, "x must be bfloat16 beside a quantized operand"),
        ({"x": quantize(x, "mxfp8")}, ValueError, "a quantized x must have the row-wise copy"),
        ({"w": quantize(w.mT, "nvfp4", batch_dim=0).mT, "recipe": "mxfp8"}, ValueError, "w must be MXFP8"),
    ]:
        with pytest.raises(error, match=f"batched_gemm: .*{message}"):
            batched_gemm(**{"x": x, "w": w} | change)


@pytest.mark.parametrize("batch_dim", BATCH_DIMS)
@pytest.mark.parametrize("leading", [(), (1,), (5,), (2, 3)])
def test_inference_has_the_bits_of_training(device, batch_dim, leading):
    x, w, bias, _ = operands(device, batch_dim=batch_dim, leading=leading)
    for weight in (w.contiguous(), w.mT.contiguous().mT, w[:1].expand_as(w), torch.cat([w, w], 2)[..., ::2]):
        for options in ({}, {"bias": bias, "out_dtype": torch.float32}):
            want = batched_gemm(x, weight, batch_dim=batch_dim, **options)
            with torch.no_grad():
                got = batched_gemm(x, weight, batch_dim=batch_dim, **options)
            assert torch.equal(got, want)
            assert (got.dtype, got.is_contiguous()) == (want.dtype, True)
