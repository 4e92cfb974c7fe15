from dataclasses import dataclass, replace

import pytest
import torch

import turnout
from tests.pytorch.checks import FLOAT_TYPES, assert_close, opcheck_calls
from turnout import _C
from turnout.torch import grouped_gemm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@dataclass(frozen=True)
class Shape:
    sizes: list[int]
    inputs: int
    outputs: int
    spare_rows: int = 0


SHAPES = {
    "one-tile": Shape([128], 64, 128),
    "one-row": Shape([0, 1, 0], 72, 264),
    "unpadded": Shape([128, 130, 65], 128, 128),
    "spare-rows": Shape([5, 6], 32, 32, spare_rows=5),
    "narrow": Shape([9, 200], 8, 8, spare_rows=300),
    "ragged": Shape([257, 0, 63, 1, 384, 0, 127, 64, 13], 200, 520, spare_rows=70),
    "odd-tiles": Shape([380, 129], 384, 768),
    "deep": Shape([140, 3], 2120, 136),
    "tall": Shape([2200, 70], 136, 264),
    "trailing-empty-groups": Shape([6, 6, 5, 5, 5, 5] + [0] * 12, 64, 43),
    "odd-widths": Shape([2, 2, 2, 2], 1025, 512),
    "odd-everything": Shape([131, 17, 0, 1], 37, 131, spare_rows=3),
    "single-column": Shape([20, 3], 1, 1),
    "many-groups": Shape([i * 7 % 5 for i in range(300)], 16, 24),
    "no-rows": Shape([0, 0, 0, 0], 64, 32),
    "only-spare-rows": Shape([0, 0], 64, 32, spare_rows=9),
    "no-groups": Shape([], 16, 16, spare_rows=4),
    "no-inputs": Shape([20, 3], 0, 16),
    "no-outputs": Shape([20, 3], 16, 0),
}
RAGGED = SHAPES["ragged"]
SMALL = Shape([20, 0, 7], 16, 24, spare_rows=2)

# With more tiles than a GPU has SMs.
LARGE_SHAPES = {
    "wide": Shape([1500, 0, 700, 129, 2048, 1, 333], 1032, 2312, spare_rows=200),
    "shallow": Shape([3000, 5000, 4100], 64, 1024),
    "many-groups": Shape([i * 37 % 300 for i in range(150)], 256, 384),
    "uneven": Shape([9000, 3, 0, 40], 520, 512),
}


def spans(sizes, offset, count):
    """Each local group and its rows."""
    begins = [sum(sizes[:index]) for index in range(offset, offset + count + 1)]
    return [(group, slice(begins[group], begins[group + 1])) for group in range(count)]


class Problem:
    """Random operands, with NaN in every row that must not be read."""

    def __init__(self, shape, device, dtype, *, transposed=False, bias=True, local=None, out_dtype=None):
        self.offset, count = local or (0, len(shape.sizes))
        self.spans = spans(shape.sizes, self.offset, count)
        self.sizes = torch.tensor(shape.sizes, dtype=torch.int32, device=device)
        self.out_dtype = out_dtype
        rows = sum(shape.sizes) + shape.spare_rows
        self.x = self.random_rows(rows, shape.inputs, dtype).requires_grad_()
        self.grad_out = self.random_rows(rows, shape.outputs, dtype).to(out_dtype or dtype)
        w = torch.randn(count, shape.inputs, shape.outputs, device=device) / max(shape.inputs, 1) ** 0.5
        self.w = (w.mT.contiguous().mT if transposed else w).to(dtype).requires_grad_()
        self.bias = (
            torch.randn(count, shape.outputs, device=device).to(dtype).requires_grad_() if bias else None
        )

    def random_rows(self, rows, width, dtype):
        values = torch.full((rows, width), torch.nan, dtype=dtype, device=self.sizes.device)
        if self.spans:
            values[self.spans[0][1].start : self.spans[-1][1].stop].normal_()
        return values

    def forward(self, function=grouped_gemm, **options):
        options = {"bias": self.bias, "group_offset": self.offset, "out_dtype": self.out_dtype} | options
        return function(self.x, self.w, self.sizes, **options)

    def run(self, function=grouped_gemm, **options):
        """The result, then the gradients of x, w and the bias."""
        out = self.forward(function, **options)
        leaves = [self.x, self.w] + ([] if self.bias is None else [self.bias])
        return [out.detach(), *torch.autograd.grad(out, leaves, self.grad_out)]

    def reference(self):
        x, w, grad_out = (tensor.detach().double() for tensor in (self.x, self.w, self.grad_out))
        out, grad_x, grad_w = (torch.zeros_like(tensor) for tensor in (grad_out, x, w))
        grad_bias = w.new_zeros(w.shape[0], w.shape[2])
        for group, rows in self.spans:
            out[rows] = x[rows] @ w[group] + (0 if self.bias is None else self.bias[group].detach())
            grad_x[rows] = grad_out[rows] @ w[group].T
            grad_w[group] = x[rows].T @ grad_out[rows]
            grad_bias[group] = grad_out[rows].sum(0)
        return [out, grad_x, grad_w] + ([] if self.bias is None else [grad_bias])

    def check(self, results=None):
        names = ["out", "grad_x", "grad_w", "grad_bias"]
        for name, got, want in zip(names, results or self.run(), self.reference(), strict=False):
            try:
                assert_close(got, want, roundings=self.roundings(got))
            except AssertionError as error:
                error.add_note(f"in {name}")
                raise

    def roundings(self, result):
        """Tensor cores truncate their float32 sums, which shows in a result that is not rounded further."""
        return 3 if result.is_cuda and result.dtype == FP32 and self.x.dtype != FP32 else 1


both_orders = pytest.mark.parametrize("transposed", [False, True], ids=["in-out", "out-in"])
each_type = pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)


@each_type
@both_orders
@pytest.mark.parametrize("name", SHAPES)
def test_all_passes_match_the_loop(device, name, transposed, dtype):
    problem = Problem(SHAPES[name], device, dtype, transposed=transposed)
    results = problem.run()
    problem.check(results)
    assert [result.dtype for result in results] == [dtype] * 4
    if min(problem.w.shape) > 1:
        assert results[2].stride() == problem.w.stride()


@both_orders
@pytest.mark.parametrize(("dtype", "bias"), [(BF16, False), (FP16, True), (FP32, False)], ids=str)
@pytest.mark.parametrize("name", LARGE_SHAPES)
def test_more_tiles_than_sms(gpu, name, transposed, dtype, bias):
    Problem(LARGE_SHAPES[name], gpu, dtype, transposed=transposed, bias=bias).check()


@pytest.mark.parametrize("limit", [1, 2, 7])
def test_sm_limit_changes_no_bits(gpu, limit):
    problem = Problem(RAGGED, gpu, BF16)
    turnout.set_sm_limit(limit)
    try:
        limited = problem.run()
    finally:
        turnout.set_sm_limit(None)
    problem.check(limited)
    assert all(map(torch.equal, limited, problem.run()))


@each_type
def test_thread_count_changes_no_bits(dtype):
    problem = Problem(RAGGED, "cpu", dtype)
    results = []
    for threads in (1, 3, None):
        turnout.set_num_threads(threads)
        results.append(problem.run())
    assert all(all(map(torch.equal, results[0], other)) for other in results[1:])


def test_repeated_runs_give_the_same_bits(gpu):
    problem = Problem(LARGE_SHAPES["wide"], gpu, BF16)
    first = problem.run()
    assert all(all(map(torch.equal, first, problem.run())) for _ in range(20))


@both_orders
@pytest.mark.parametrize(("dtype", "out_dtype"), [(BF16, FP32), (FP16, FP32), (FP32, BF16)], ids=str)
def test_out_dtype(device, dtype, out_dtype, transposed):
    problem = Problem(RAGGED, device, dtype, transposed=transposed, out_dtype=out_dtype)
    results = problem.run()
    assert results[0].dtype == out_dtype
    problem.check(results)


def test_float32_bias_is_added_before_rounding(device):
    x, w = (
        torch.ones(40, 8, dtype=BF16, device=device),
        torch.full((1, 8, 8), 32.0, dtype=BF16, device=device),
    )
    bias = torch.full((1, 8), -255.875, device=device, requires_grad=True)
    out = grouped_gemm(x, w, torch.tensor([40], device=device), bias=bias)
    assert out.dtype == BF16
    assert (out == 0.125).all()
    out.sum().backward()
    assert torch.equal(bias.grad, torch.full_like(bias, 40))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("local", [(0, 3), (2, 4), (5, 4), (1, 1)])
def test_group_offset(device, local, on_device):
    problem = Problem(RAGGED, device, BF16, local=local)
    problem.sizes = problem.sizes.long()
    problem.check(problem.run(group_offset=torch.tensor(local[0], device=device) if on_device else local[0]))


def embedded(tensor, padding, step):
    """The same values as a view into a larger tensor of NaN."""
    *leading, width = tensor.shape
    view = tensor.new_full((*leading, step * width + 2 * padding), torch.nan)[..., padding::step][..., :width]
    return view.copy_(tensor.detach()).requires_grad_()


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
@both_orders
@pytest.mark.parametrize(("padding", "step"), [(8, 1), (1, 1), (4, 1), (0, 2)])
def test_views(device, padding, step, transposed, dtype):
    problem = Problem(Shape([150, 3, 40], 72, 136, spare_rows=2), device, dtype)
    problem.x, problem.bias = embedded(problem.x, padding, step), embedded(problem.bias, padding, step)
    problem.w = embedded(problem.w.mT, padding, step).mT if transposed else embedded(problem.w, padding, step)
    problem.sizes = problem.sizes.repeat_interleave(2)[::2]
    problem.check()


def test_column_major_and_broadcast_operands(device):
    problem = Problem(SHAPES["unpadded"], device, BF16)
    problem.x = problem.x.detach().T.contiguous().T.requires_grad_()
    problem.w = problem.w[:1].expand_as(problem.w)
    problem.grad_out = problem.grad_out[:1, :1].expand_as(problem.grad_out)
    problem.check()


def test_a_group_never_sees_its_neighbours(device):
    problem = Problem(SHAPES["unpadded"], device, BF16)
    clean = problem.run()
    with torch.no_grad():
        for tensor in (problem.x[128:258], problem.grad_out[128:258], problem.w[1], problem.bias[1]):
            tensor.fill_(torch.nan)
    for got, want, middle in zip(problem.run(), clean, [slice(128, 258)] * 2 + [1, 1], strict=True):
        assert got[middle].isnan().all()
        got[middle] = want[middle]
        assert torch.equal(got, want)


@each_type
@both_orders
@pytest.mark.parametrize("name", ["ragged", "odd-everything", "no-rows"])
def test_main_grad_accumulates(device, name, transposed, dtype):
    problem = Problem(SHAPES[name], device, dtype, transposed=transposed)
    main_grad = torch.randn_like(problem.w, dtype=FP32)
    want = main_grad + 2 * problem.reference()[2]
    for out in [problem.forward(main_grad=main_grad) for _ in range(2)]:
        out.backward(problem.grad_out)
    assert problem.w.grad is None
    assert_close(main_grad, want, roundings=problem.roundings(main_grad))


def test_main_grad_with_other_strides_than_the_weight(device):
    problem = Problem(SMALL, device, BF16)
    main_grad = embedded(torch.ones_like(problem.w, dtype=FP32), 1, 2).detach()
    problem.forward(main_grad=main_grad).backward(problem.grad_out)
    assert_close(main_grad, 1 + problem.reference()[2])


def test_autocast(device):
    x = torch.randn(4, 64, device=device, requires_grad=True)
    w = torch.randn(2, 64, 128, device=device, dtype=BF16, requires_grad=True)
    sizes = torch.tensor([2, 2], device=device)
    with torch.autocast(device.type, dtype=BF16):
        out = grouped_gemm(x, w, sizes)
    assert out.dtype == BF16
    assert torch.equal(out, grouped_gemm(x.to(BF16), w, sizes))
    out.sum().backward()
    assert (x.grad.dtype, w.grad.dtype) == (FP32, BF16)


@pytest.mark.parametrize(
    ("leaf", "operator"), [("x", ""), ("w", "_weight_grad"), ("bias", "_bias_grad")], ids=["x", "w", "bias"]
)
def test_unneeded_gradients_are_skipped(leaf, operator):
    problem = Problem(SMALL, "cpu", FP32)
    for name in {"x", "w", "bias"} - {leaf}:
        getattr(problem, name).requires_grad_(False)
    out = problem.forward()
    seen = []

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function.name())
            return function(*args, **(kwargs or {}))

    with Recorder():
        out.backward(problem.grad_out)
    assert [name for name in seen if name.startswith("turnout")] == [f"turnout::grouped_gemm{operator}"]


def test_second_derivatives(device):
    problem = Problem(replace(SMALL, spare_rows=0), device, FP32)
    leaves = [problem.x, problem.w, problem.bias]

    def second_derivatives(out):
        grads = torch.autograd.grad(out.square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(grad.square().sum() for grad in grads), leaves)

    x, w, bias = (leaf.double() for leaf in leaves)
    loop = torch.cat([x[rows] @ w[group] + bias[group] for group, rows in problem.spans])
    for got, want in zip(second_derivatives(problem.forward()), second_derivatives(loop), strict=True):
        assert_close(got, want, roundings=4)


def test_compile_with_main_grad_and_autocast(device):
    problem = Problem(SMALL, device, BF16)
    want = 2 * problem.reference()[2]
    problem.w = problem.w.detach().float().requires_grad_()
    main_grad = torch.zeros_like(problem.w)
    compiled = torch.compile(grouped_gemm, fullgraph=True, backend="aot_eager")
    for _ in range(2):
        with torch.autocast(device.type, dtype=BF16):
            out = problem.forward(compiled, main_grad=main_grad)
        out.backward(problem.grad_out)
    assert problem.w.grad is None
    assert_close(main_grad, want)


def test_opcheck():
    problem = Problem(replace(SMALL, spare_rows=0), "cpu", FP32, transposed=True)

    def steps():
        for main_grad in (None, torch.zeros_like(problem.w)):
            problem.forward(main_grad=main_grad).backward(problem.grad_out)

    assert len(opcheck_calls(steps)) == 4


def test_graph_replays_with_other_sizes(gpu):
    problem = Problem(Shape([300, 200, 100, 400], 136, 264), gpu, BF16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        problem.run()
    with torch.cuda.graph(graph, stream=stream):
        results = problem.run()
    for sizes in ([0, 1000, 0, 0], [1, 129, 500, 7], [0, 0, 0, 0], [250] * 4):
        problem.sizes.copy_(torch.tensor(sizes))
        problem.spans = spans(sizes, 0, 4)
        graph.replay()
        problem.check(results)


@pytest.mark.parametrize(
    ("sizes", "offset", "local_sizes"),
    [
        ([-5, 100, 50], 0, [0, 100, 50]),
        ([200, 200, 200], 0, [200, 100, 0]),
        ([2**40, 2**62, 1], 0, [300, 0, 0]),
        ([0, 100, 50], 1, [100, 50, 0]),
        ([100, 50, 9], -1, [0, 100, 50]),
        ([100, 50, 9], 2**62, [0, 0, 0]),
    ],
)
def test_corrupt_sizes_are_clamped_on_the_gpu_and_refused_on_the_cpu(device, sizes, offset, local_sizes):
    problem = Problem(Shape(local_sizes, 64, 136, spare_rows=300 - sum(local_sizes)), device, BF16)
    problem.sizes, problem.offset = torch.tensor(sizes, device=device), torch.tensor(offset, device=device)
    if device.type == "cpu":
        with pytest.raises(ValueError, match=r"group_(sizes|offset) must"):
            problem.run()
    else:
        problem.check()


def test_operands_with_unmapped_memory_before_them(gpu):
    """Boxes past the last column or row make TMA touch its map's base, which must lie inside the tensor."""
    sizes = torch.tensor([100, 0, 91], device=gpu)
    w = torch.randn(3, 8, 8, device=gpu).bfloat16().requires_grad_()
    torch.cuda.empty_cache()
    newest = torch.empty(200, 2**24, dtype=torch.bfloat16, device=gpu)  # Allocations go downwards.
    x = newest[:, :8].normal_()
    out = grouped_gemm(x, w, sizes)
    (grad_w,) = torch.autograd.grad(out, w, torch.ones_like(out))
    assert_close(out[100:191], x[100:191].double() @ w[2].double())
    assert not out[191:].any()
    assert_close(grad_w[0], x[:100].double().sum(0)[:, None].expand(8, 8))


@pytest.mark.parametrize(("inputs", "outputs"), [(2048, 64), (64, 2048)])
def test_more_than_2_to_the_31_elements(gpu, inputs, outputs):
    rows, tail = 135_000 * 8, 300
    last = Problem(Shape([0, tail], inputs, outputs), gpu, BF16)
    x, grad_out = (torch.zeros(rows, width, dtype=BF16, device=gpu) for width in (inputs, outputs))
    x[-tail:], grad_out[-tail:] = last.x.detach(), last.grad_out
    out = grouped_gemm(
        x.requires_grad_(), last.w, torch.tensor([rows - tail, tail], device=gpu), bias=last.bias
    )
    grad_x, *others = torch.autograd.grad(out, [x, last.w, last.bias], grad_out)
    last.check([out[-tail:], grad_x[-tail:], *others])
    assert torch.equal(out[-tail - 1], last.bias[0])
    del x, grad_out, out, grad_x
    torch.cuda.empty_cache()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"x": torch.zeros(2, 4, 8)}, ValueError, r"x must have shape \[any, any\], got \[2, 4, 8\]"),
        ({"x": torch.zeros(())}, ValueError, "x must have shape"),
        ({"x": torch.zeros(4, 8).double()}, TypeError, "x must be float32, bfloat16 or float16, got float64"),
        ({"w": torch.zeros(2, 7, 3)}, ValueError, r"w must have shape \[any, 8, any\], got \[2, 7, 3\]"),
        ({"w": torch.zeros(2, 8, 3).half()}, TypeError, "w must have the type of x"),
        ({"w": torch.zeros(8193, 8, 3)}, ValueError, "at most 8192 groups"),
        ({"group_sizes": [2, 2]}, TypeError, "group_sizes must be a tensor, got list"),
        ({"group_sizes": torch.ones(2)}, TypeError, "group_sizes must be int32 or int64"),
        ({"group_sizes": torch.tensor([4])}, ValueError, "group_sizes must cover the 2 local groups"),
        ({"group_offset": -1}, ValueError, "group_offset must not be negative"),
        ({"bias": torch.zeros(3)}, ValueError, r"bias must have shape \[2, 3\]"),
        ({"out_dtype": torch.int32}, TypeError, "must be float32, bfloat16 or float16, got int32"),
        ({"main_grad": torch.zeros(2, 8, 3).half()}, TypeError, "main_grad must be float32"),
        ({"main_grad": torch.zeros(2, 3, 8)}, ValueError, "main_grad must have its weight's shape"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"x": torch.zeros(4, 8), "w": torch.zeros(2, 8, 3), "group_sizes": torch.tensor([2, 2])}
    with pytest.raises(error, match=message):
        grouped_gemm(**arguments | change)


def test_weight_gradient_refuses_a_bias():
    x, grad_w = torch.zeros(4, 8), torch.zeros(1, 8, 8)
    with pytest.raises(ValueError, match="bias must be left out"):
        _C.grouped_gemm_weight_grad(x=x, grad_out=x, group_sizes=torch.tensor([4]), grad_w=grad_w, bias=x[:1])
