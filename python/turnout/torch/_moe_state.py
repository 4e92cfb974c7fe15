"""What becomes of an `MoE` layer's tensors when it is cast, moved, copied, wrapped, saved and loaded."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from turnout.torch._load import Load
from turnout.torch._sharding import Sharding, is_dtensor
from turnout.torch._wrappers import PER_EXPERT, after_fsdp1_wraps, watch

ROUTER = ("router_weight", "router_bias")


class MoEState(nn.Module):
    # Of the state. A key never changes its meaning: a new layout gets a new key, and the old one still loads.
    _version = 1

    router_weight: nn.Parameter
    selection_bias: Tensor | None
    _load: Load
    _sharding: Sharding
    # These defaults also serve a module that was pickled without them.
    router_dtype: torch.dtype | None = None
    track_load = False
    _exact_bias: Tensor | None = None

    def _counts_load(self) -> bool:
        return self.track_load or self.selection_bias is not None

    def _float32_bias(self) -> Tensor | None:
        """The selection bias as it was before FSDP1 or DDP, which cast a buffer's data unannounced."""
        bias, exact = self.selection_bias, self._exact_bias
        if bias is None or bias.dtype == torch.float32:
            return bias
        with torch.inference_mode(False):
            if exact is None or exact.is_meta:
                return bias.float()
            exact = exact.to(bias.device)
            return exact.where(exact.to(bias.dtype) == bias, bias.float())  # Keeps what was written since.

    def _note_bias(self) -> None:
        self.selection_bias = self.selection_bias  # Sets `_exact_bias`.

    def _watch_wrappers(self) -> None:
        if self.selection_bias is not None:
            after_fsdp1_wraps(self, MoEState._note_bias)
        if self._sharding.group is not None and self._sharding.ranks > 1:
            watch(self, self._sharding.group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._note_bias()
        self._watch_wrappers()

    def __setattr__(self, name: str, value: Any) -> None:
        """FSDP2 sets its parameters through this, which is how the layer learns of the ranks around it."""
        if isinstance(value, nn.Parameter) and is_dtensor(value):
            self._sharding.notice(name, value.device_mesh)  # type: ignore[attr-defined]
        elif name == "selection_bias" and isinstance(value, Tensor) and value.dtype == torch.float32:
            self._exact_bias = value.detach()  # The same memory, which a cast of the buffer leaves alone.
        super().__setattr__(name, value)

    def _float32_names(self) -> tuple[str, ...]:
        """What stays float32, since its steps would vanish in 16 bits."""
        return ("selection_bias", *(() if self.router_dtype is None else ROUTER))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.selection_bias = self._float32_bias()
        kept = [tensor for name in self._float32_names() if (tensor := getattr(self, name)) is not None]
        kept += [tensor.grad for tensor in kept if tensor.is_leaf]

        def convert(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if result.dtype != torch.float32 and any(tensor is other for other in kept):
                return tensor.to(result.device, torch.float32)
            return result

        super()._apply(convert, recurse)
        self.selection_bias = self._float32_bias()
        if self._counts_load():
            self._load.on(self.router_weight.device)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self.selection_bias = self._float32_bias()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._sharding.has_plain_shards and not keep_vars:
            warnings.warn(
                "MoE: with group=, an optimizer's state does not say that each rank has other experts, so a "
                "distributed checkpoint of it keeps one rank's alone. Give the layer mesh= instead",
                stacklevel=2,
            )
            for key in destination.keys() & {prefix + name for name in PER_EXPERT}:
                destination[key] = self._sharding.as_shard(destination[key])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: Mapping[str, Any],
        *rest: Any,
        **named: Any,
    ) -> None:
        if (version := local_metadata.get("version") or 1) > self._version:
            raise ValueError(
                f"MoE: this release reads states up to version {self._version}, got version {version}"
            )
        # As the last hook, since FSDP2's own may yet swap the parameters for their shards.
        with self.register_load_state_dict_pre_hook(MoEState._fit_state):  # type: ignore[no-untyped-call]
            super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest, **named)
        self.selection_bias = self._float32_bias()

    def _fit_state(self, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        self.selection_bias = self._float32_bias()
        for name, parameter in self.named_parameters(recurse=False):
            if (key := prefix + name) in state_dict:
                state_dict[key] = self._sharding.own_part(name, parameter, state_dict[key])
        for key in state_dict.keys() & {prefix + name for name in self._float32_names()}:
            if isinstance(state_dict[key], Tensor):
                state_dict[key] = state_dict[key].float()
