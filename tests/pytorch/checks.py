"""The one table of tolerances, and comparisons that use it."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

FLOAT_TYPES = [torch.float32, torch.bfloat16, torch.float16]

# Of one rounding to the type, or of a float32 sum, relative to the size of a row or column.
TOLERANCE = {torch.float32: 4e-6, torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}
# Of a sum on FP8 tensor cores, which keep fewer bits than float32 until a block of terms is done.
FP8_TENSOR_CORE_TOLERANCE = 1e-3


def assert_close(got, want, *, roundings=1, dtype=None, terms=0.0, fp8=False):
    """Each row and each column of `got` has a small error for its own size, so no bad tile can hide.

    `want` is a float64 reference, and `roundings` counts how often a value is rounded on its way to `got`.
    A row or column that should be all zero must be exactly zero. `terms` is the size of what was summed, for
    a result so small that all of it may have cancelled. `fp8` says that both operands were FP8.
    """
    assert got.shape == want.shape
    if got.numel() == 0:
        return
    tolerance = roundings * TOLERANCE[dtype or got.dtype] + (
        FP8_TENSOR_CORE_TOLERANCE if fp8 and got.is_cuda else 0
    )
    want = torch.atleast_2d(want.detach().to(got.device, torch.float64))
    error = torch.atleast_2d(got.detach().double()) - want
    assert error.isfinite().all(), f"{(~error.isfinite()).sum()} values are not finite"
    typical = (want.square().sum() / want.count_nonzero().clamp(min=1)).sqrt().clamp(min=terms)
    for axis in (-1, -2):
        size = want.norm(dim=axis)
        # A short line can cancel to nearly nothing, so one typical element is allowed for on top.
        excess = error.norm(dim=axis) - tolerance * (size + typical * (size > 0))
        worst = torch.unravel_index(excess.argmax(), excess.shape)
        assert excess.max() <= 0, (
            f"along axis {axis} at {[int(i) for i in worst]}: error {error.norm(dim=axis)[worst]:.3g}, "
            f"size {size[worst]:.3g}, tolerance {tolerance:.3g}"
        )


def assert_same_bits(got, want):
    """Each of the named results in `got`."""
    assert [name for name in got if not torch.equal(got[name], want[name])] == []


def opcheck_calls(function):
    """Runs `function`, and then PyTorch's checks on the first call of each of turnout's operators.

    Returns their names. Only the forward pass's arguments require gradients.
    """
    calls = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "turnout" and operator not in calls:
                trains = torch._C._current_graph_task_id() == -1
                calls[operator] = args, trains
            return operator(*args, **(kwargs or {}))

    with Recorder():
        function()
    for operator, (args, trains) in calls.items():

        def leaf(tensor, trains=trains):
            return tensor.detach().clone().requires_grad_(trains and tensor.requires_grad)

        torch.library.opcheck(operator, tree_map_only(torch.Tensor, leaf, args))
    return {operator.name().removeprefix("turnout::") for operator in calls}
