"""Operators that take a call as one record: the C API's fields by name, as tensors and options.

A plain eager call hands the record to the library as it is. A registered operator takes only lists, so a
traced call packs the record into the four arguments of `_unpack`, and unpacks it on the other side.
"""

import ast
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from turnout.torch import _private
from turnout.torch._operator import Library, Operator, choose_route, run

Tensors = dict[str, Tensor]
Options = dict[str, Any]

_parse = functools.lru_cache(maxsize=1024)(ast.literal_eval)


def given(**tensors: Tensor | None) -> Tensors:
    """A record holds no None in a tensor's place."""
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}


def _pack(tensors: Tensors, options: Options) -> tuple[list[Tensor], list[int], list[float], str]:
    """Numbers may be a tracer's symbols. `names` is a Python literal of the rest."""
    integers, numbers, constants = {}, {}, []
    for name, value in options.items():
        if value is None or isinstance(value, (bool, str)):
            constants.append((name, value))
        elif isinstance(value, (int, torch.SymInt, Integral)):
            integers[name] = value
        else:
            numbers[name] = value
    names = repr((tuple(tensors), (*integers, *numbers), tuple(constants)))
    return list(tensors.values()), list(integers.values()), list(numbers.values()), names  # type: ignore[arg-type]


def _unpack(
    tensors: Sequence[Tensor], integers: Sequence[int], numbers: Sequence[float], names: str
) -> tuple[Tensors, Options]:
    of_tensors, of_numbers, constants = _parse(names)
    options = dict([*zip(of_numbers, (*integers, *numbers), strict=True), *constants])
    return dict(zip(of_tensors, tensors, strict=True)), options


def _is_asked_for(name: str, node: Any) -> bool:
    """Whether the running backward pass needs the gradient that goes to this one of `ctx.next_functions`.

    `ctx.needs_input_grad` does not know what `autograd.grad` or `backward(inputs=...)` leaves out. PyTorch
    answers with an error, which takes 15 µs, for a leaf that `autograd.grad` asks for. So activations that
    are leaves, as they hardly are in a model, count as asked for.
    """
    if name in ("x", "weights") and hasattr(node, "variable"):
        return True
    try:
        return bool(_private.will_execute(node))
    except RuntimeError:
        return True


class RecordOperator:
    """`torch.ops.turnout.<name>`, from `body(library, tensors, options, *rest)`, which returns a dictionary.

    `rest` is what is no field or is written to, with annotations as for `Operator`. If its last is named
    `training`, the caller leaves that out, and it says whether a backward pass may follow. The body returns
    some of `results`. A traced call returns them all, and those that the body left out are empty.
    """

    def __init__(
        self, body: Callable[..., Tensors], results: tuple[str, ...] = ("out",), mutates: tuple[str, ...] = ()
    ) -> None:
        def packed(library: Library, *args: Any) -> Any:
            made = body(library, *_unpack(*args[:4]), *args[4:])
            found = [made[name] if name in made else args[0][0].new_empty(0) for name in results]
            return tuple(found) if len(found) > 1 else found[0] if found else None

        library, _, _, *rest = inspect.signature(body).parameters.values()
        returned: Any = tuple.__class_getitem__((Tensor,) * len(results)) if len(results) > 1 else Tensor
        packed.__name__ = body.__name__
        packed.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [library, *inspect.signature(_unpack).parameters.values(), *rest],
            return_annotation=returned if results else None,
        )
        self._body, self._results, self._name = body, results, body.__name__.lstrip("_")
        self._mutated = [i for i, parameter in enumerate(rest) if parameter.name in mutates]
        self._asks_training = any(parameter.name == "training" for parameter in rest[-1:])
        self._packed: Operator[..., Any] = Operator(packed, mutates)
        self._with_autograd: Callable[..., Tensor] | None = None

    def register_autograd(self, keep: Callable[..., Tensors], backward: Callable[..., Tensors]) -> None:
        """Gives the result "out" a gradient.

        `keep(ctx, tensors, results, *rest)` returns the tensors to save. `backward(ctx, saved, wanted,
        grad_out)` returns the gradients of the `wanted` ones by name. Both may read `ctx.options`.
        """

        def setup(ctx: Any, tensors: Tensors, options: Options, rest: Any, results: Tensors) -> None:
            ctx.options, ctx.inputs = options, tuple(tensors)
            ctx.needed = {name for name, tensor in tensors.items() if tensor.requires_grad}
            kept = keep(ctx, tensors, results, *rest)
            ctx.kept = tuple(kept)
            ctx.save_for_backward(*kept.values())
            ctx.set_materialize_grads(False)

        def gradients(ctx: Any, grad_out: Tensor | None) -> list[Tensor | None]:
            if grad_out is None:
                return [None] * len(ctx.inputs)
            saved = dict(zip(ctx.kept, ctx.saved_tensors, strict=True))
            ctx.maybe_clear_saved_tensors()  # Unless the graph is retained, `backward` can now free them.
            wanted = ctx.needed
            if not (torch.compiler.is_compiling() or _private.is_whole_backward()):
                edges = zip(ctx.inputs, ctx.next_functions, strict=False)
                wanted = {name for name, (node, _) in edges if name in wanted and _is_asked_for(name, node)}
            return list(map(backward(ctx, saved, wanted, grad_out).get, ctx.inputs))

        def forward(ctx: Any, call: tuple[Any, ...], *_: Tensor) -> Tensor:
            results = run(self._body, call)
            setup(ctx, call[0], call[1], call[2:], results)
            return results["out"]

        def setup_packed(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            results = self._named(output)
            ctx.mark_non_differentiable(*itertools.islice(results.values(), 1, None))
            # PyTorch takes an empty list for one of tensors, and wants its gradients.
            ctx.no_gradients = [[] if isinstance(arg, list) and not arg else None for arg in inputs[1:]]
            setup(ctx, *_unpack(*inputs[:4]), inputs[4:], results)

        self._packed.register_autograd(
            setup_packed, lambda ctx, g, *_: (gradients(ctx, g), *ctx.no_gradients)
        )
        methods = {"forward": forward, "backward": lambda ctx, grad: (None, *gradients(ctx, grad))}
        function: Any = type(self._name.title().replace("_", ""), (torch.autograd.Function,), methods)
        self._with_autograd = function.apply

    def __call__(
        self, tensors: Tensors, options: Options, *rest: Any, plain: Tensors | None = None
    ) -> Tensors:
        """`plain` is more tensors, which are known to have no say in the route."""
        route = choose_route(self._name, (*tensors.values(), *rest) if rest else tensors.values())
        if plain:
            tensors |= plain
        if self._asks_training:
            if route == "direct" and not rest:
                return run(self._body, (tensors, options, False))
            trains = route != "direct" and torch.is_grad_enabled()
            rest = (*rest, trains and any(tensor.requires_grad for tensor in tensors.values()))
        if route == "direct":
            for index in self._mutated:
                if rest[index] is not None:
                    torch.autograd.graph.increment_version(rest[index])
            return run(self._body, (tensors, options, *rest))
        if route == "autograd" and self._with_autograd is not None:
            return {"out": self._with_autograd((tensors, options, *rest), *tensors.values())}
        return self._named(self._packed.dispatch(*_pack(tensors, options), *rest))

    def _named(self, output: Any) -> Tensors:
        return dict(zip(self._results, output if isinstance(output, tuple) else (output,), strict=False))
