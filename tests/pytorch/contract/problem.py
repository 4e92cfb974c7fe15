"""What the table of operations is made of, and how an entry is run and compared with its reference."""

import contextlib
import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import turnout
from tests.pytorch.checks import FP8_TENSOR_CORE_TOLERANCE, TOLERANCE, assert_close
from tests.pytorch.quant_reference import assert_equal

LAYOUTS = ["packed", "transposed", "padded", "shifted", "stepped"]


@dataclass(frozen=True)
class Case:
    """Each operation takes from this what applies to it. Only values change with the `seed`."""

    tokens: int = 37
    width: int = 64
    inner: int = 48
    experts: int = 5
    k: int = 3
    dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int32
    # Dropped slots, masked tokens and rows outside the local groups, with NaN in all that belongs to them.
    outsiders: bool = True
    layouts: tuple[str, ...] = ("packed",)  # Dealt out to the tensors in turn.
    variant: int | None = None  # Chooses the options. None takes the first of each.
    options: dict = field(default_factory=dict)  # By name, in place of those choices.
    seed: int = 0

    def pick(self, name, choices):
        if name in self.options:
            return self.options[name]
        return choices[0] if self.variant is None else random.Random(f"{name} {self.variant}").choice(choices)


@dataclass(frozen=True)
class Operation:
    """`call` and `reference` return tensors by name, or one that is "out". Only "out" has a gradient."""

    name: str  # The public function, and after a dash what sets this entry apart.
    build: Callable  # A case's arguments on the CPU, with "grad_out" if there is a gradient.
    call: Callable
    reference: Callable  # Takes the case, and then the arguments with floats as float64.
    roundings: int = 1  # 0 asks for the reference's bits.
    constants: tuple[str, ...] = ()  # Float arguments that get no gradient.
    quantized: tuple[str, ...] = ()  # Arguments that go to a quantizer first, which gives them none either.
    quantizes: bool = False  # Its sums are not exact, and are made on tensor cores whatever the type.
    fp8: bool = False  # Both operands are FP8.
    noise: float = 0.0  # In place of `roundings`, a bound on the relative error of a whole result.
    is_product: bool = False  # Follows autocast, and has other kernels on Hopper.
    is_adapter: bool = False  # `call` has another signature than the function that checks the arguments.
    has_ids: bool = False
    corrupt: Callable | None = None  # From arguments, changes to bad values and to what they amount to.
    past_limit: tuple[dict, str] | None = None  # Changes to a case, and how it is then refused.

    @property
    def function_name(self):
        return self.name.partition("-")[0]

    def arguments(self, case):
        torch.manual_seed(case.seed)
        return self.build(case)

    def trainable(self, arguments):
        floats = [name for name, value in tensors_of(arguments).items() if value.is_floating_point()]
        return [name for name in floats if name not in ("grad_out", *self.constants, *self.quantized)] * (
            "grad_out" in arguments
        )

    def run(self, arguments, *, call=None, trained=None):
        """The results, and "grad_x" and so on for each trained argument."""
        trained = self.trainable(arguments) if trained is None else trained
        leaves = {name: arguments[name].detach().requires_grad_() for name in trained}
        given = {name: value for name, value in arguments.items() if name != "grad_out"}
        results = (call or self.call)(**given | leaves)
        results = results if isinstance(results, dict) else {"out": results}
        if leaves:
            out = results["out"]
            grads = torch.autograd.grad(out, list(leaves.values()), arguments["grad_out"].to(out.dtype))
            results |= {f"grad_{name}": grad for name, grad in zip(leaves, grads, strict=True)}
        return {name: result.detach() for name, result in results.items()}

    def expected(self, case, arguments):
        exact = {
            name: value.nan_to_num(0).double()
            for name, value in tensors_of(arguments).items()
            if value.is_floating_point()
        }
        return self.run(arguments | exact, call=functools.partial(self.reference, case))

    def compare(self, case, got, want):
        assert got.keys() == want.keys()
        for name, result in got.items():
            with noting(f"in {name} of {self.name}, {case}"):
                if self.noise:
                    self.assert_near(result.cpu().double(), want[name])
                elif self.roundings and result.is_floating_point():
                    self.assert_close(case, result, want[name])
                else:
                    assert_equal(result, want[name].to(result.dtype))

    def assert_close(self, case, got, want):
        # A float32 result of a product is no better than the product's operands.
        dtype = case.dtype if self.is_product else got.dtype
        roundings = self.roundings
        if got.is_cuda and self.quantizes:
            # Tensor cores truncate their sums, which shows where nothing is rounded after them.
            roundings += (2 * TOLERANCE[torch.float32] + self.fp8 * FP8_TENSOR_CORE_TOLERANCE) / TOLERANCE[
                dtype
            ]
        # The builders keep terms near 1, or else the largest element shows their size.
        terms = max(1.0, float(want.abs().max())) if can_cancel(want, self.roundings > 2) else 0.0
        assert_close(got.cpu(), want, roundings=roundings, dtype=dtype, terms=terms)

    def assert_near(self, got, want):
        assert got.shape == want.shape
        error, size = (got - want).norm(), want.norm()
        assert error <= self.noise * (size + 2 * can_cancel(want, rounded_terms=True)), (
            f"error {error:.3g}, size {size:.3g}"
        )
        assert not got[~want.flatten(1).any(1)].any(), "a token or an expert that has no work is not zero"

    def check(self, case, device):
        """Runs a case, compares it with the reference, and returns its arguments and results."""
        arguments = self.arguments(case)
        with noting(f"while running {self.name}, {case}"):
            got = self.run(place(arguments, device, case.layouts))
        self.compare(case, got, self.expected(case, arguments))
        return arguments, got

    def check_corrupt(self, case, device, *, refused):
        """Bad values on the device are refused, or else give the result of the values that they amount to."""
        arguments = self.arguments(case)
        bad, clamped = self.corrupt(arguments)
        corrupted = place(arguments | bad, device, case.layouts)
        if not refused:
            return self.compare(case, self.run(corrupted), self.expected(case, arguments | clamped))
        with contextlib.suppress(ValueError):
            self.run(corrupted)
            raise AssertionError(f"{self.name} took bad values in {' and '.join(bad)}")
        self.expected(case, arguments | clamped)  # So that a machine without a GPU runs this too.
        return None


def can_cancel(result, rounded_terms):
    """A few sums can all come out near zero. If their terms were rounded, so can a short line of them."""
    return result.numel() > 0 and (
        int(result.count_nonzero()) < 100 or (rounded_terms and min(result.shape[-2:]) < 16)
    )


@contextlib.contextmanager
def noting(note):
    try:
        yield
    except Exception as error:
        error.add_note(note)
        raise


@contextlib.contextmanager
def limited(*, sms=None, threads=None):
    turnout.set_sm_limit(sms)
    turnout.set_num_threads(threads)
    try:
        yield
    finally:
        turnout.set_sm_limit(None)
        turnout.set_num_threads(None)


def tensors_of(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, torch.Tensor)}


def laid_out(tensor, layout, device):
    """The same values on `device`, as a view among NaN or huge integers. "padded" keeps rows aligned."""
    if layout == "transposed" and tensor.dim() > 1:
        return tensor.mT.contiguous().to(device).mT
    if layout in ("packed", "transposed") or tensor.dim() == 0:
        return tensor.to(device, copy=True)
    if tensor.dim() > 1 and tensor.stride(-2) == 1 != tensor.stride(-1):
        return laid_out(tensor.mT, layout, device).mT
    margin, step = {"padded": (8, 1), "shifted": (1, 1), "stepped": (0, 2)}[layout]
    *leading, length = tensor.shape
    rubbish = torch.nan if tensor.is_floating_point() else 2**30
    whole = tensor.new_full((*leading, step * length + 2 * margin), rubbish)
    own = (..., slice(margin, margin + step * length, step))
    whole[own] = tensor
    return whole.to(device)[own]


def place(arguments, device, layouts=("packed",)):
    tensors = zip(tensors_of(arguments).items(), itertools.cycle(layouts))
    return arguments | {name: laid_out(tensor, layout, device) for (name, tensor), layout in tensors}


def assert_same_bits(got, want):
    for name, result in got.items():
        assert_equal(result, want[name], name)
