"""One definition for the three ways in which PyTorch reaches a C call: directly, under autograd and traced.

A registered operator costs about 25 µs a call, so plain eager calls go around the dispatcher.
"""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, Concatenate, Generic, Literal, ParamSpec, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from turnout import _C
from turnout.torch import _private

P = ParamSpec("P")
R = TypeVar("R")


class Library(Protocol):
    """The C API: `library.grouped_gemm(x=..., out=...)` fills that operation's struct and calls it."""

    def __getattr__(self, name: str) -> Callable[..., None]: ...


class _NoLibrary:
    """Stands in for the C API while a tracer only wants the outputs' shapes."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *more, **fields: None


_LIBRARY, _NO_LIBRARY = cast(Library, _C), _NoLibrary()
_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
# Asking whether one of these is a tensor goes through its metaclass, which is several times slower.
_PLAIN_VALUES = frozenset((type(None), bool, int, float, str, list, tuple, torch.dtype))

Route = Literal["direct", "autograd", "dispatcher"]


def choose_route(name: str, args: Collection[Any]) -> Route:
    """Whatever records or transforms operators would not see a call that goes around the dispatcher."""
    # PyTorch drops a tangent that an operator has no rule for, and then reads it as zero.
    if _private.in_forward_mode():
        for arg in args:
            if isinstance(arg, Tensor) and forward_ad.unpack_dual(arg).tangent is not None:
                raise NotImplementedError(f"{name}: there is no forward-mode derivative, got a tangent")
    if (
        torch.compiler.is_compiling()
        or _private.dispatch_modes()
        or _private.in_functorch()
        or _private.in_jit_trace()
    ):
        return "dispatcher"
    route: Route = "direct"
    for arg in args:
        if arg is None:
            continue
        if type(arg) in _PLAIN_TENSORS:
            if arg.is_meta or arg.is_neg():
                return "dispatcher"
            if arg.requires_grad and torch.is_grad_enabled():
                route = "autograd"
        elif type(arg) not in _PLAIN_VALUES and isinstance(arg, Tensor):
            return "dispatcher"
    return route


def _resolved(args: Sequence[Any]) -> Any:
    """A view such as `z.conj().imag` is negated lazily, and DLPack has no field for the sign."""
    return _private.pytree.tree_map_only(Tensor, Tensor.resolve_neg, args)


def run(body: Callable[..., R], args: Sequence[object]) -> R:
    try:
        return body(_LIBRARY, *args)
    except RuntimeError as error:
        # The workspace is allocated through DLPack, which keeps an error's text but not its type.
        if type(error) is RuntimeError and "CUDA out of memory" in str(error):
            raise torch.OutOfMemoryError(str(error)) from None
        raise


class Operator(Generic[P, R]):
    """`torch.ops.turnout.<name>`, from a function that allocates outputs and hands them to the library.

    The function takes the library first and has annotations that `torch.library` understands. Call the
    operator with all the other arguments, by position.
    """

    def __init__(self, body: Callable[Concatenate[Library, P], R], mutates: tuple[str, ...] = ()) -> None:
        def real(*args: Any) -> R:
            return run(body, args)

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
            output = run(self._body, args)
            setup_context(ctx, args, output)
            return output

        self._definition.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(self._name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self._with_autograd = function.apply

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        route = choose_route(self._name, args)
        if route != "direct":
            return self._with_autograd(*args) if route == "autograd" else self.dispatch(*args)
        for index in self._mutated:
            if isinstance(written := args[index], Tensor):
                torch.autograd.graph.increment_version(written)
        return run(self._body, args)

    def dispatch(self, *args: Any) -> R:
        return self.op(*(args if torch.compiler.is_compiling() else _resolved(args)))

    def _shapes_only(self, *args: object) -> R:
        """One meta tensor is enough to get here, and outputs on a real device would stay uninitialized."""
        devices = {leaf.device.type for leaf in _private.pytree.tree_leaves(args) if isinstance(leaf, Tensor)}
        if "meta" in devices and len(devices) > 1:
            raise ValueError(
                f"{self._name}: the tensors must be on one device, got {' and '.join(sorted(devices))}"
            )
        return self._body(_NO_LIBRARY, *args)


def is_real(library: Library) -> bool:
    """Whether the tensors have data."""
    return library is not _NO_LIBRARY


def allocator(library: Library, like: Tensor) -> Callable[..., Tensor]:
    """Makes uninitialized tensors on the device of `like` from their shape, strides and type.

    For a real call it is what compiled code allocates with, which goes around the dispatcher.
    """
    if library is not _NO_LIBRARY and not _private.is_deterministic():  # That mode poisons new tensors.
        if like.is_cuda and like.get_device() == _private.current_cuda_device():
            return _private.empty_strided_cuda  # type: ignore[no-any-return]
        if like.is_cpu:
            return _private.empty_strided_cpu  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)


def split_scalar(value: int | Tensor) -> tuple[int, Tensor | None]:
    """An int or a device scalar as the C API's pair of fields, which it adds."""
    return (0, value) if type(value) is not int and isinstance(value, Tensor) else (value, None)


def with_shape(result: Tensor, shape: Sequence[int]) -> Tensor:
    """A new result in another shape that is no view to autograd. A write to a view loses FSDP's hooks."""
    return _private.unsafe_view(result, shape)  # type: ignore[no-any-return]
