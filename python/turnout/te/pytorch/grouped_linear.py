"""`transformer_engine.pytorch.GroupedLinear`."""

import contextlib
import functools
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from turnout.te._unsupported import require
from turnout.te.common.recipe import Recipe
from turnout.te.pytorch._grouped_linear_ops import Call, GroupedLinearFunction
from turnout.te.pytorch._parameters import (
    check_conversion,
    decode_saved,
    leave_lent_memory,
    new_weights,
    share_allocations,
)
from turnout.te.pytorch._quantized_weight import QuantizedWeight, weight_format
from turnout.te.pytorch._stacking import in_own_storage, lendable, stacked
from turnout.te.pytorch.quantization import recipe_for
from turnout.torch import Quantized, _private
from turnout.torch._arguments import as_integer, check_tensor
from turnout.torch._operator import with_shape
from turnout.torch._recipes import draw_seed, quantize_weight
from turnout.torch._training import autocast, is_autocasting
from turnout.torch._weight_cache import WeightCache, open_cache

__all__ = ["GroupedLinear"]

_NAME = "GroupedLinear"


def _local_features(name: str, features: int, ranks: int) -> int:
    if features < 0 or ranks < 1 or features % ranks:
        raise ValueError(f"{_NAME}: {name} must be a count that {ranks} ranks divide, got {features}")
    return features // ranks


def _check_buffer(name: str, buffer: Tensor | None, x: Tensor, width: int) -> None:
    if buffer is None:
        return
    check_tensor(_NAME, name, buffer)
    if (buffer.shape, buffer.dtype, buffer.device) != ((len(x), width), x.dtype, x.device):
        raise ValueError(
            f"{_NAME}: {name} must be {x.dtype} {[len(x), width]} on {x.device}, "
            f"got {buffer.dtype} {list(buffer.shape)} on {buffer.device}"
        )
    if buffer.requires_grad or not buffer.is_contiguous():
        raise ValueError(f"{_NAME}: {name} must be contiguous and require no gradient; pass {name}.detach()")


class GroupedLinear(nn.Module):
    """`num_gemms` linear layers, each for its own run of rows, with TransformerEngine's arguments and keys.

    The parameters are `weight0`, ... [out_features, in_features] and `bias0`, ... [out_features]; or with the
    `single_grouped_` options `weight` [num_gemms, out_features, in_features] and `bias`. A checkpoint in
    either form loads. docs/transformer-engine.md goes through the arguments.
    """

    # Megatron asks these and `fp8_meta` whether `_extra_state` holds the state of a recipe.
    fp8 = fp8_calibration = False

    def __init__(
        self,
        num_gemms: int,
        in_features: int,
        out_features: int,
        sequence_parallel: bool = False,
        fuse_wgrad_accumulation: bool = False,
        tp_group: Any = None,
        tp_size: int = 1,
        get_rng_state_tracker: Callable[[], Any] | None = None,
        rng_tracker_name: str | None = None,
        init_method: Callable[[Tensor], Any] | None = None,
        bias: bool = True,
        return_bias: bool = False,
        params_dtype: torch.dtype | None = None,
        parallel_mode: str | None = None,
        device: torch.device | str = "cuda",
        ub_overlap_rs: bool = False,
        ub_overlap_ag: bool = False,
        ub_name: str | None = None,
        delay_wgrad_compute: bool = False,
        save_original_input: bool = False,
        single_grouped_weight: bool = False,
        single_grouped_bias: bool = False,
        name: str | None = None,
        use_grouped_tensor: bool | None = None,
    ) -> None:
        super().__init__()
        require(_NAME, "ub_overlap_rs", ub_overlap_rs, False)
        require(_NAME, "ub_overlap_ag", ub_overlap_ag, False)
        require(_NAME, "parallel_mode", parallel_mode, None, "column", "row")
        self.tp_group, self.parallel_mode = tp_group, parallel_mode
        self.tp_size = tp_size if tp_group is None else torch.distributed.get_world_size(tp_group)
        if self.tp_size > 1:
            require(f"{_NAME} with tp_size > 1", "bias", bias, False)
        if num_gemms < 1:
            raise ValueError(f"{_NAME}: num_gemms must be positive, got {num_gemms}")
        self.num_gemms, self.sequence_parallel = num_gemms, sequence_parallel and self.tp_size > 1
        self.in_features = _local_features(
            "in_features", in_features, self.tp_size if parallel_mode == "row" else 1
        )
        self.out_features = _local_features(
            "out_features", out_features, self.tp_size if parallel_mode == "column" else 1
        )
        self.use_bias, self.return_bias = bias, return_bias
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.single_grouped_weight, self.single_grouped_bias = single_grouped_weight, single_grouped_bias
        self.get_rng_state_tracker, self.rng_tracker_name = get_rng_state_tracker, rng_tracker_name
        self.init_method = init_method or functools.partial(nn.init.normal_, std=0.023)
        self.name, self.ub_name = name, ub_name
        # What these two ask for always holds: the input is kept as it is, and sizes stay on the device.
        self.save_original_input, self.use_grouped_tensor = save_original_input, use_grouped_tensor
        self._deferred: deque[Callable[[], None]] | None = deque() if delay_wgrad_compute else None
        self._after_backward_dw: list[Callable[[], Any]] = []
        self._cached: WeightCache | None = None
        self._make_parameters(torch.device(device), params_dtype)

    def _names(self, kind: str) -> list[str]:
        is_single = self.single_grouped_weight if kind == "weight" else self.single_grouped_bias
        return [kind] if is_single else [f"{kind}{index}" for index in range(self.num_gemms)]

    def _tensors(self, kind: str) -> list[Any]:
        return [getattr(self, name) for name in self._names(kind)]

    def _draw(self, weights: Tensor) -> Tensor:
        for weight in weights:
            names = [] if self.rng_tracker_name is None else [self.rng_tracker_name]
            tracker = self.get_rng_state_tracker
            with contextlib.nullcontext() if tracker is None else tracker().fork(*names):
                self.init_method(weight)
        return weights

    def _make_parameters(self, device: torch.device, dtype: torch.dtype | None) -> None:
        """Each kind is one allocation, which the kernels read in place."""
        shape = (self.num_gemms, self.out_features, self.in_features)
        values = torch.empty(shape, device=device, dtype=dtype)
        values = self._draw(values if self.single_grouped_weight else lendable(values))
        weights = new_weights(_NAME, values, per_group=not self.single_grouped_weight)
        axis = int(self.parallel_mode == "row")
        for name, weight in zip(self._names("weight"), weights, strict=True):
            vars(weight).update(tensor_model_parallel=True, partition_dim=axis, partition_stride=1)
            self.register_parameter(name, weight)
        biases = values.new_zeros(shape[:2] if self.use_bias else (self.num_gemms, 0))
        for name, bias in zip(
            self._names("bias"), [biases] if self.single_grouped_bias else lendable(biases), strict=True
        ):
            setattr(self, name, nn.Parameter(bias) if self.use_bias else bias)
        if self._deferred is not None:
            for parameter in self.parameters():
                vars(parameter)["skip_backward_post_hook"] = True

    @torch.no_grad()
    def reset_parameters(self, defer_init: bool = False) -> None:
        """Draw the weights anew and zero the biases, in place, or with `defer_init` do nothing.

        On the meta device, call `to_empty` first.
        """
        if defer_init:
            return
        self._cached = None
        for weight in self._tensors("weight"):
            values = torch.empty_like(weight)
            self._draw(values if weight.ndim == 3 else values[None])
            weight.copy_(values)
        for bias in self._tensors("bias"):
            bias.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`.to()` and its kin convert each parameter by itself, so this joins them again."""
        first = self._tensors("weight")[0]
        before = first.dtype, first.device
        check_conversion(_NAME, first, fn)
        attributes = [dict(vars(weight)) for weight in self._tensors("weight")]
        for kind in ("weight", "bias"):
            leave_lent_memory(self._tensors(kind), fn)
        super()._apply(fn, recurse)
        self._cached, weights = None, self._tensors("weight")
        for weight, kept in zip(weights, attributes, strict=True):
            vars(weight).update(kept | vars(weight))
        if (weights[0].dtype, weights[0].device) != before:
            for kind in ("weight", "bias"):
                share_allocations(self._tensors(kind))
        return self

    def _group_sizes(self, m_splits: Sequence[int] | Tensor, x: Tensor) -> Tensor:
        if isinstance(m_splits, Tensor) and m_splits.device == x.device:
            sizes = m_splits
        else:
            given = m_splits.tolist() if isinstance(m_splits, Tensor) else m_splits
            counts = [as_integer(_NAME, "each of m_splits", count) for count in given]
            if min(counts, default=0) < 0 or sum(counts) > len(x):
                raise ValueError(f"{_NAME}: m_splits must count rows of the input's {len(x)}, got {counts}")
            sizes = torch.tensor(counts, device="cpu").to(x.device, non_blocking=True)
        if sizes.shape != (self.num_gemms,):
            raise ValueError(
                f"{_NAME}: m_splits must have {self.num_gemms} counts, got shape {list(sizes.shape)}"
            )
        return sizes

    def _operand(
        self, weights: list[Any], chosen: Recipe | None, is_first: bool | None
    ) -> Tensor | Quantized:
        """All groups' weights, [G, out, in]."""
        recipe = None if chosen is None else weight_format(chosen)
        if isinstance(weights[0], QuantizedWeight):
            if recipe not in (None, weights[0].recipe):
                raise ValueError(
                    f"{_NAME}: the recipe must be that of the weights, {weights[0].recipe}, got {recipe}"
                )
            return QuantizedWeight.join(weights)
        if recipe is None or is_first is None:
            self._cached = None
        elif is_first or not isinstance(self._cached, WeightCache):  # An older pickle has a tuple here.
            self._cached = WeightCache()
        cache = self._cached or open_cache()
        if recipe is None or cache is None:
            return autocast(stacked(weights, 3))
        dtype = is_autocasting(weights[0]) and torch.get_autocast_dtype(weights[0].device.type)
        return cache.get(
            weights, (recipe, dtype), lambda: quantize_weight(autocast(stacked(weights, 3)), recipe)
        )

    @_private.disable_dynamo
    def forward(
        self,
        inp: Tensor,
        m_splits: Sequence[int] | Tensor,
        is_first_microbatch: bool | None = None,
        out: Tensor | None = None,
        dgrad_out: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor | list[Tensor]]:
        """[..., in_features] to [..., out_features]; with `return_bias`, that and the biases that it lacks.

        Args:
            m_splits: each group's rows, 0 included. A tensor on the input's device is never read by the host.
                Rows after the last group are zero, in `out` and `dgrad_out` too.
            is_first_microbatch: True quantizes the weights under a recipe and keeps them, and overwrites
                `main_grad`. False reuses them unless they have changed. None quantizes on every call, outside
                `turnout.torch.cached_weights()`.
            out: a buffer [rows, out_features] for the result.
            dgrad_out: a buffer [rows, in_features] for the input's gradient.
        """
        check_tensor(_NAME, "inp", inp)
        if inp.shape[-1:] != (self.in_features,):
            raise ValueError(f"{_NAME}: inp must have shape [..., {self.in_features}], got {list(inp.shape)}")
        x = autocast(inp).reshape(inp.shape[:-1].numel(), self.in_features)
        _check_buffer("out", out, x, self.out_features)
        _check_buffer("dgrad_out", dgrad_out, x, self.in_features)
        weights, biases, recipe = self._tensors("weight"), self._tensors("bias"), recipe_for(self)
        sizes = self._group_sizes(m_splits, x)
        call = Call(
            sizes,
            recipe,
            None if recipe is None else draw_seed(recipe.name, x.device),
            weights,
            self.fuse_wgrad_accumulation,
            is_first_microbatch,
            self._deferred,
            dgrad_out,
        )
        w = self._operand(weights, recipe, is_first_microbatch)
        added = biases if self.use_bias and not self.return_bias else []
        y: Tensor = GroupedLinearFunction.apply(x.contiguous(), w, out, call, *weights, *added)
        y = y if inp.ndim == 2 else with_shape(y, (*inp.shape[:-1], self.out_features))
        if not self.return_bias:
            return y
        return y, biases[0].to(y.dtype) if self.single_grouped_bias else [bias.to(y.dtype) for bias in biases]

    def need_backward_dw(self) -> bool:
        """Whether weight gradients wait for `backward_dw`."""
        return self._deferred is not None

    def register_wgrad_accumulation_and_reduce_hooks(self, hook: Callable[[], Any]) -> None:
        """Have `backward_dw` call `hook()` after each weight gradient."""
        self._after_backward_dw.append(hook)

    @torch.no_grad()
    def backward_dw(self) -> None:
        """Compute the oldest weight gradient that `delay_wgrad_compute` has put off, if there is one."""
        if self._deferred:
            self._deferred.popleft()()
            for hook in self._after_backward_dw:
                hook()

    def set_tensor_parallel_group(self, tp_group: Any) -> None:
        """The module only holds its part of the weights, and never communicates."""
        self.tp_group = tp_group

    @functools.cached_property
    def fp8_meta(self) -> dict[str, Any]:
        """What Megatron reads of TransformerEngine's record. turnout's recipes have no state to save."""
        return {"fp8_checkpoint": False, "fp8_group": None, "num_gemms": self.num_gemms, "recipe": None}

    def init_fp8_metadata(self, num_gemms: int = 1) -> None:
        """Megatron calls it before it loads a checkpoint."""
        self.fp8_meta["num_gemms"] = num_gemms

    def get_extra_state(self) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        if state is not None and not (isinstance(state, Tensor) and state.numel() == 0):
            warnings.warn(
                f"{_NAME}: _extra_state is dropped, since turnout's recipes keep none", stacklevel=2
            )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:
            decode_saved(destination, prefix, self)
            for name in self._parameters:
                if prefix + name in destination:
                    destination[prefix + name] = in_own_storage(destination[prefix + name])

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        """Converts the other form of keys. `state_dict` is PyTorch's copy of the caller's."""
        for kind in ("weight", "bias") if self.use_bias else ("weight",):
            whole, parts = prefix + kind, [f"{prefix}{kind}{index}" for index in range(self.num_gemms)]
            if self._names(kind) == [kind]:
                if whole not in state_dict and all(part in state_dict for part in parts):
                    state_dict[whole] = torch.stack([state_dict.pop(part) for part in parts])
            elif parts[0] not in state_dict and getattr(state_dict.get(whole), "shape", ())[:1] == (
                len(parts),
            ):
                state_dict.update(zip(parts, state_dict.pop(whole), strict=True))
        self._cached = None
        state_dict.setdefault(f"{prefix}_extra_state", None)  # accelerate drops all but one empty tensor.
        super()._load_from_state_dict(state_dict, prefix, metadata, *rest)
        if metadata.get("assign_to_params_buffers"):
            for alike in (self._tensors("weight"), self._tensors("bias")):
                if len({(type(part), part.dtype, part.device) for part in alike}) == 1:
                    share_allocations(alike)

    def extra_repr(self) -> str:
        return (
            f"num_gemms={self.num_gemms}, in_features={self.in_features}, "
            f"out_features={self.out_features}, bias={self.use_bias}"
        )
