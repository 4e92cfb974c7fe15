"""Rules 1 to 9 of "What every operation promises" in docs/architecture.md, over the table of operations."""

import contextlib
import inspect
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import turnout.torch
from tests.pytorch.checks import FLOAT_TYPES
from tests.pytorch.contract.problem import LAYOUTS, Case, assert_same_bits, limited, noting, place, tensors_of
from tests.pytorch.contract.table import OPERATIONS, each_operation
from turnout import _C

pytestmark = [pytest.mark.filterwarnings("ignore:turnout quantizes"), pytest.mark.usefixtures("fixed_seed")]

# More than one tile, block or thread in every kernel.
BUSY = Case(tokens=300, width=136, inner=136, experts=6, k=3)


def test_the_table_has_every_public_function():
    functions = {name for name in turnout.torch.__all__ if inspect.isfunction(getattr(turnout.torch, name))}
    untabled = functions - {operation.function_name for operation in OPERATIONS.values()}
    # dequantize is part of the entries that quantize, and expert_parallel needs ranks (test_parallel.py).
    assert {name for name in untabled if not name.startswith(("load_", "save_"))} == {
        "cached_weights",
        "dequantize",
        "expert_parallel",
    }


def test_the_fixture_poisons_outputs_and_workspaces(cpu_or_gpu):
    ids = torch.zeros(9, 1, dtype=torch.int32, device=cpu_or_gpu)
    x, w = torch.ones(9, 8, device=cpu_or_gpu), torch.ones(1, 8, 8, device=cpu_or_gpu)
    fields = {"x": x, "w": w, "group_sizes": ids[0], "out": torch.empty_like(x)}
    assert fields["out"].isnan().all()
    fresh = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            fresh.append(result.clone())
            return result

    with Recorder():
        _C.grouped_gemm(**fields)
    (workspace,) = fresh
    assert workspace.nbytes == _C.grouped_gemm.workspace_bytes(**fields) > 0
    assert workspace.view(torch.float32).isnan().all()


@each_operation()
def test_rule_1_no_value_is_read_on_the_host(operation):
    arguments = operation.arguments(Case())
    got, want = (operation.run(place(arguments, device)) for device in ("meta", "cpu"))
    for name, result in want.items():
        assert (got[name].shape, got[name].dtype) == (result.shape, result.dtype), name


@each_operation()
def test_rule_1_a_graph_replays_with_new_values(gpu, operation):
    """A capture fails if anything waits for the device or allocates on it."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        arguments = place(operation.arguments(BUSY), gpu)
        operation.run(arguments)
        graph.capture_begin()
        try:
            captured = operation.run(arguments)
        finally:
            graph.capture_end()
        for case in (replace(BUSY, seed=1), replace(BUSY, seed=2)):
            fresh = operation.arguments(case)
            for name, tensor in tensors_of(fresh).items():
                arguments[name].copy_(tensor)
            graph.replay()
            operation.compare(case, captured, operation.expected(case, fresh))


@each_operation()
def test_rule_2_the_same_inputs_give_the_same_bits(device, operation):
    arguments = operation.arguments(BUSY)
    for tensor in tensors_of(arguments).values():
        if tensor.is_floating_point():
            tensor.mul_(1 + torch.rand(tensor.shape))  # Off the grid, the order of a sum shows.
    arguments = place(arguments, device)
    want = operation.run(arguments)
    for limit in (None, None, 1, 3):
        # cuBLASLt chooses its kernel by the number of SMs too.
        with limited(sms=None if "batched" in operation.name else limit, threads=limit):
            assert_same_bits(operation.run(arguments), want)


@each_operation()
def test_rule_3_the_caller_pads_nothing(device, operation):
    odd = Case(tokens=131, width=43, inner=21, experts=7, k=5, index_dtype=torch.int64)
    for case in (odd, Case(tokens=0), Case(tokens=1), Case(k=0), Case(width=0), Case(inner=0)):
        operation.check(case, device)
    for layout in LAYOUTS[1:]:
        operation.check(Case(layouts=(layout,)), device)


@each_operation()
def test_rule_3_offsets_are_64_bit(device, operation):
    """Each argument in turn has its rows so far apart that the last starts past element 2^31.

    Wider types are left out, since the CPU may refuse to map that much.
    """
    case = Case(tokens=9, experts=4, k=2, outsiders=False)
    arguments = operation.arguments(case)
    want = operation.expected(case, arguments)
    arguments = place(arguments, device)
    for name, tensor in tensors_of(arguments).items():
        if tensor.dim() < 2 or (tensor.itemsize > 2 and (name != "ids" or device.type == "cpu")):
            continue
        stride = (2**31 // (len(tensor) - 1) // 64 + 1) * 64
        # A storage is not poisoned, so the CPU maps only the pages that are touched.
        storage = torch.UntypedStorage(
            (stride * (len(tensor) - 1) + tensor[0].numel()) * tensor.itemsize, device=device
        )
        spread = tensor.new_empty(0).set_(storage, 0, tensor.shape, (stride, *tensor.stride()[1:]))
        with noting(f"with the rows of {name} far apart"):
            operation.compare(case, operation.run(arguments | {name: spread.copy_(tensor)}), want)
        del storage, spread
        torch.cuda.empty_cache()


def assert_unread_values_get_no_gradient(arguments, results):
    for name, tensor in tensors_of(arguments).items():
        if f"grad_{name}" in results:
            assert not results[f"grad_{name}"].cpu()[tensor.isnan()].any(), name


@each_operation()
def test_rule_4_every_element_is_written_and_outsiders_are_not_read(device, operation):
    for case in (BUSY, Case(tokens=6, experts=40)):
        assert_unread_values_get_no_gradient(*operation.check(case, device))


@each_operation(lambda operation: operation.has_ids)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_rule_5_a_foreign_id_is_a_dropped_slot(device, operation, index_dtype):
    for on_device in (False, True):
        case = Case(tokens=90, index_dtype=index_dtype, options={"expert_offset": on_device})
        assert_unread_values_get_no_gradient(*operation.check(case, device))


@each_operation()
@pytest.mark.parametrize("dtype", FLOAT_TYPES, ids=str)
def test_rule_6_sums_are_float32_and_rounded_once(device, operation, dtype):
    """Over this many terms, a sum that is kept in 16 bits is several roundings off."""
    for long in ({"width": 1024}, {"tokens": 700, "experts": 2}, {"tokens": 12, "experts": 64, "k": 64}):
        operation.check(Case(dtype=dtype, **long), device)


@pytest.fixture
def no_refused_call_writes(monkeypatch):
    """Puts a witness between the operations and the C API."""

    def bits(tensor):
        return tensor.detach().flatten().contiguous().view(torch.uint8).clone()

    def witnessed(function):
        def call(*more, **keywords):
            fields = {name: value for given in (keywords, *more) for name, value in given.items()}
            before = {name: bits(tensor) for name, tensor in tensors_of(fields).items()}
            try:
                function(*more, **keywords)
            except (TypeError, ValueError):
                assert [name for name in before if not torch.equal(bits(fields[name]), before[name])] == []
                raise

        return call

    class Witness:
        def __getattr__(self, name):
            return witnessed(getattr(_C, name))

    monkeypatch.setattr("turnout.torch._operator._LIBRARY", Witness())


def refusal(operation, arguments):
    try:
        operation.run(arguments, trained=[])
    except (TypeError, ValueError) as error:
        return str(error)
    except Exception as error:
        return f"a {type(error).__name__} instead"
    return "it was taken"


@each_operation(lambda operation: not operation.is_adapter)
@pytest.mark.usefixtures("no_refused_call_writes")
def test_rule_7_a_bad_argument_is_named_and_nothing_is_written(device, operation):
    arguments = place(operation.arguments(Case()), device)
    arguments.pop("grad_out", None)
    unclear = []
    for name, tensor in tensors_of(arguments).items():
        if (operation.name, name) == ("combine", "order"):  # Only the backward pass reads it.
            continue
        if name in operation.quantized:
            continue
        named = rf"\b(given_)?{name}(_tensor)?\b.*must .*got "
        mistakes = [(1.5, named + ".*(float|1.5)"), (tensor.to(torch.complex64), named + "complex64")]
        if operation.name not in ("quantize", "plan"):  # They take any shape.
            # Either of two arguments whose shapes disagree may be the one that is named.
            mistakes.append((tensor.new_zeros(2, 7, 1, 11), r".*must .*got .*\d"))
        for value, pattern in mistakes:
            with noting(f"with a bad {name}"):
                message = refusal(operation, arguments | {name: value})
            if not re.search(f"{operation.function_name}: .*{pattern}", message):
                unclear.append(f"{name}: {message}")
    assert not unclear, "\n".join(unclear)


@each_operation(lambda operation: operation.past_limit)
@pytest.mark.usefixtures("no_refused_call_writes")
def test_rule_7_a_limit_is_refused_the_same_way(device, operation):
    changes, message = operation.past_limit
    arguments = place(operation.arguments(Case(**changes)), device)
    assert re.search(f"{operation.function_name}: .*{message}", refusal(operation, arguments))


@each_operation(lambda operation: operation.corrupt)
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64], ids=str)
def test_rule_8_bad_values_are_clamped_on_the_gpu_and_refused_on_the_cpu(device, operation, index_dtype):
    operation.check_corrupt(replace(BUSY, index_dtype=index_dtype), device, refused=device.type == "cpu")


REFUSES_BAD_VALUES = """
import sys
from tests.pytorch.contract.problem import Case, place
from tests.pytorch.contract.table import OPERATIONS

for operation in OPERATIONS.values():
    operation.run(place(operation.arguments(Case()), sys.argv[1]))
    if operation.corrupt:
        operation.check_corrupt(Case(), sys.argv[1], refused=True)
"""


def test_rule_8_the_gpu_refuses_them_too_with_turnout_check(cpu_or_gpu):
    command = [sys.executable, "-W", "ignore", "-c", REFUSES_BAD_VALUES, cpu_or_gpu.type]
    environment = os.environ | {"TURNOUT_CHECK": "1"}
    assert (
        subprocess.run(command, env=environment, cwd=Path(__file__).parents[3], check=False).returncode == 0
    )


@each_operation()
def test_rule_9_threads_streams_and_devices_run_at_once(device, operation):
    threads = 4
    on_gpu = device.type == "cuda"
    devices = [
        torch.device("cuda", i % torch.cuda.device_count()) if on_gpu else device for i in range(threads)
    ]
    problems = [
        place(operation.arguments(Case(tokens=40 + 70 * i, seed=i)), own) for i, own in enumerate(devices)
    ]
    # Reading these back also waits for the arguments to be in place.
    alone = [place(operation.run(arguments), "cpu") for arguments in problems]
    start = threading.Barrier(threads)

    def work(own, arguments, want):
        start.wait()
        with torch.cuda.stream(torch.cuda.Stream(own)) if on_gpu else contextlib.nullcontext():
            for got in [operation.run(arguments) for _ in range(5)]:
                assert_same_bits(got, want)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(work, devices, problems, alone))
