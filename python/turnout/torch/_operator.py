"""One definition for the three ways in which PyTorch reaches a C call: directly, under autograd and traced.

A registered operator costs about 25 µs a call, so plain eager calls go around the dispatcher.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from turnout import _C

P = ParamSpec("P")
R = TypeVar("R")


class Library(Protocol):
    """The C API: `library.grouped_gemm(x=..., out=...)` fills that operation's struct and calls it."""

    def __getattr__(self, name: str) -> Callable[..., None]: ...


class _NoLibrary:
    """Stands in for the C API while a tracer only wants the outputs' shapes."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda **fields: None


_LIBRARY = cast(Library, _C)
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
# Asking whether one of these is a tensor goes through its metaclass, which is several times slower.
_PLAIN_VALUES = frozenset((type(None), bool, int, float, str))
_dispatch_modes = torch._C._len_torch_dispatch_stack
_in_functorch = torch._C._are_functorch_transforms_active
_in_jit_trace = torch._C._is_tracing
_poisons_new_tensors = torch._C._get_deterministic_algorithms
_inductor_runtime: Any = torch._C._dynamo.guards

# An uninitialized tensor from its shape, strides and type.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


def _is_traced() -> bool:
    """Whether something records or transforms operators, and would not see a direct call."""
    return bool(torch.compiler.is_compiling() or _dispatch_modes() or _in_functorch() or _in_jit_trace())


def with_its_type(error: RuntimeError) -> RuntimeError:
    """The workspace is allocated through DLPack, which keeps an error's text but not its type."""
    is_oom = type(error) is RuntimeError and "CUDA out of memory" in str(error)
    return torch.OutOfMemoryError(str(error)) if is_oom else error


class Operator(Generic[P, R]):
    """`torch.ops.turnout.<name>`, from a function that allocates outputs and hands them to the library.

    The function takes the library first and has annotations that `torch.library` understands. Call the
    operator with all the other arguments, by position.
    """

    def __init__(self, body: Callable[Concatenate[Library, P], R], mutates: tuple[str, ...] = ()) -> None:
        def real(*args: Any) -> R:
            return self._run(args)

        signature = inspect.signature(body)
        parameters = list(signature.parameters.values())[1:]
        real.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        self._body: Callable[..., R] = body
        self._mutated = [i for i, parameter in enumerate(parameters) if parameter.name in mutates]
        self._name = body.__name__.lstrip("_")
        self._definition = torch.library.custom_op(f"turnout::{self._name}", real, mutates_args=mutates)
        self._definition.register_fake(self._shapes_only)
        self.op: Callable[..., R] = getattr(torch.ops.turnout, self._name).default
        # Without a formula, the registered operator raises if a gradient is ever asked of it.
        self._with_autograd: Callable[..., R] = self.op

    def register_autograd(self, setup_context: Callable[..., None], backward: Callable[..., Any]) -> None:
        """Give the operator a gradient: `setup_context(ctx, inputs, output)` and `backward(ctx, *grads)`."""

        def forward(ctx: Any, *args: Any) -> R:
            output = self._run(args)
            setup_context(ctx, args, output)
            return output

        self._definition.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self._with_autograd = function.apply

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if forward_ad._current_level >= 0:
            self._refuse_tangents(args)
        if _is_traced():
            return self.op(*args)
        needs_grad = False
        for arg in args:
            if type(arg) not in _PLAIN_VALUES and isinstance(arg, Tensor):
                if type(arg) not in _PLAIN_TENSORS or arg.is_meta:
                    return self.op(*args)
                if arg.is_neg():  # As in `z.conj().imag`. DLPack has no field for the sign.
                    return self.op(*(a.resolve_neg() if isinstance(a, Tensor) else a for a in args))
                needs_grad = needs_grad or arg.requires_grad
        if needs_grad and torch.is_grad_enabled():
            return self._with_autograd(*args)
        for index in self._mutated:
            if isinstance(written := args[index], Tensor):
                torch.autograd.graph.increment_version(written)
        return self._run(args)

    def _run(self, args: Sequence[object]) -> R:
        try:
            return self._body(_LIBRARY, *args)
        except RuntimeError as error:
            raise with_its_type(error) from None

    def _shapes_only(self, *args: object) -> R:
        """One meta tensor is enough to get here, and outputs on a real device would stay uninitialized."""
        devices = {leaf.device.type for leaf in tree_leaves(args) if isinstance(leaf, Tensor)}
        if "meta" in devices and len(devices) > 1:
            raise ValueError(
                f"{self._name}: the tensors must be on one device, got {' and '.join(sorted(devices))}"
            )
        return self._body(_NoLibrary(), *args)

    def _refuse_tangents(self, args: tuple[object, ...]) -> None:
        """PyTorch drops a tangent that an operator has no rule for, and then reads it as zero."""
        if any(isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None for arg in args):
            raise NotImplementedError(f"{self._name}: there is no forward-mode derivative, got a tangent")


def direct_library(*tensors: Tensor | None) -> Library | None:
    """The library, if an operator with these tensors would call it directly and record no gradient.

    It lets a function whose eager latency matters skip the operator's look at every argument.
    """
    if _is_traced() or forward_ad._current_level >= 0:
        return None
    for tensor in tensors:
        if tensor is not None and (
            type(tensor) not in _PLAIN_TENSORS
            or tensor.is_meta
            or tensor.is_neg()
            or (tensor.requires_grad and torch.is_grad_enabled())
        ):
            return None
    return _LIBRARY


def allocator(like: Tensor) -> Allocator:
    """Allocates on the device of `like`, whether that is a plain tensor or a traced one."""
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def direct_allocator(like: Tensor) -> Allocator:
    """For calls of `direct_library`: what compiled code allocates with, which goes around the dispatcher."""
    allocate: Allocator
    if _poisons_new_tensors():
        allocate = allocator(like)
    elif like.is_cuda and like.get_device() == torch._C._cuda_getDevice():
        allocate = _inductor_runtime._empty_strided_cuda
    else:
        allocate = _inductor_runtime._empty_strided_cpu if like.is_cpu else allocator(like)
    return allocate


def split_scalar(value: int | Tensor) -> tuple[int, Tensor | None]:
    """An int or a device scalar as the C API's pair of fields, which it adds."""
    return (0, value) if type(value) is not int and isinstance(value, Tensor) else (value, None)
