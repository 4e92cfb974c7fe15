"""Every operation behaves as PyTorch's own do. The other rules' tests all go through autograd."""

import functools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

from tests.pytorch.contract.problem import Case, assert_same_bits, noting, place
from tests.pytorch.contract.table import each_operation

pytestmark = [pytest.mark.filterwarnings("ignore:turnout quantizes"), pytest.mark.usefixtures("fixed_seed")]
QUICK_CHECKS = ("test_schema", "test_autograd_registration", "test_faketensor")
WEIGHTS = {"w", "w_up", "w_gate", "w_down", "mat_b"}
each_with_gradients = each_operation(lambda operation: operation.trainable(operation.arguments(Case())))


class Recorder(TorchDispatchMode):
    """Keeps each call of turnout's operators: its arguments, its results and whether it went forward."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **(kwargs or {}))
        if function.namespace == "turnout":
            self.calls.append((function, args, results, torch._C._current_graph_task_id() == -1))
        return results


@each_operation()
def test_autocast_narrows_products_and_nothing_else(device, operation):
    narrow = operation.arguments(Case(options={"bias": False}))
    wide = place(narrow | {name: narrow[name].float() for name in operation.trainable(narrow)}, device)
    got = operation.run(wide, call=torch.autocast(device.type, torch.bfloat16)(operation.call))
    want = operation.run(place(narrow, device) if operation.is_product else wide)
    gradients = {name: result.float() for name, result in want.items() if name.startswith("grad_")}
    assert_same_bits(got, want | gradients)


@each_with_gradients
def test_checkpointing(device, operation):
    arguments = place(operation.arguments(Case()), device)
    got = operation.run(arguments, call=functools.partial(checkpoint, operation.call, use_reentrant=False))
    assert_same_bits(got, operation.run(arguments))


@each_operation()
def test_compiles_as_one_graph_for_any_number_of_tokens(cpu_or_gpu, operation):
    torch._dynamo.reset()
    compiled = torch.compile(operation.call, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (37, 41):
        arguments = place(operation.arguments(Case(tokens=tokens)), cpu_or_gpu)
        assert_same_bits(operation.run(arguments, call=compiled), operation.run(arguments))


def as_leaf(tensor, trained):
    return tensor.detach().requires_grad_(trained and tensor.requires_grad)


@each_operation()
def test_opcheck_of_each_operator_in_both_passes(cpu_or_gpu, operation):
    arguments = place(operation.arguments(Case(outsiders=False)), cpu_or_gpu)
    with Recorder() as recorder:
        operation.run(arguments)
    calls = {(function, forward): args for function, args, _, forward in recorder.calls}
    if operation.is_product:  # The quantizer has entries of its own.
        calls.pop((torch.ops.turnout.quantize.default, True), None)
    assert calls
    for (function, forward), args in calls.items():
        trained = functools.partial(as_leaf, trained=forward)
        # Tracing takes seconds, so for backward operators and variants only the test of compile does it.
        options = {} if forward and "-" not in operation.name else {"test_utils": QUICK_CHECKS}
        torch.library.opcheck(function, tree_map_only(torch.Tensor, trained, args), **options)


@each_operation(lambda operation: WEIGHTS & set(operation.trainable(operation.arguments(Case()))))
@pytest.mark.parametrize("out_in", [False, True])
def test_a_weights_gradient_has_the_weights_strides(device, operation, out_in):
    arguments = place(operation.arguments(Case(options={"gates": "pair", "out_in": out_in})), device)
    got = operation.run(arguments)
    for name in WEIGHTS & set(operation.trainable(arguments)):
        assert got[f"grad_{name}"].stride() == arguments[name].stride(), name


@each_with_gradients
def test_gradients_that_nobody_needs_are_not_computed(device, operation):
    case = Case()  # No two of its arguments share a shape.
    arguments = place(operation.arguments(case), device)
    want = operation.run(arguments)
    trainable = operation.trainable(arguments)
    for name in trainable:
        with Recorder() as recorder:
            got = operation.run(arguments, trained=[name])
        backward = [results for _, _, results, forward in recorder.calls if not forward]
        made = [sorted(tensor.shape) for tensor in tree_leaves(backward) if tensor.is_floating_point()]
        with noting(f"with only {name} trained"):
            assert_same_bits(got, want)
            assert {other for other in trainable if sorted(arguments[other].shape) in made} <= {name}
