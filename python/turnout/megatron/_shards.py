"""Tensors that hold all local experts, as the shards that Megatron's own experts save one by one."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor, ShardedTensorFactory
from torch import Tensor

Offsets = tuple[tuple[int, int, int], ...]


@dataclass(frozen=True)
class Shards:
    """Where this rank's experts lie in a checkpoint.

    A key is `<prefix>experts.<name>`, with an axis for the experts after those of `offsets`. With
    `singleton`, each expert has the key `<prefix>experts.<expert>.<name>`, to which its gates and its ups add
    "_w" and "_v".
    """

    prefix: str
    offsets: Offsets
    singleton: bool
    experts: range
    total_experts: int
    tp_rank: int
    tp_size: int
    dp_rank: int

    def _locate(self, key: str, name: str, expert: int) -> tuple[str, Offsets]:
        """Models and optimizers put their own prefixes before the keys that they are given."""
        if self.singleton:
            return f"{key.removesuffix(name)}{expert}.{name}", self.offsets
        return key, (*self.offsets, (len(self.offsets), expert, self.total_experts))

    def tensor(self, name: str, parameter: Tensor, tp_axis: int | None, halves: int) -> Any:
        """`tp_axis` is the axis of one expert that the ranks divide, in each of its `halves`.

        The factory holds the parameter itself, by which optimizers find the layout for their own state.
        """

        @torch.no_grad()
        def build(key: str, values: Tensor, replica_id: Any, flattened_range: slice | None) -> list[Any]:
            if flattened_range is not None:
                raise NotImplementedError(f"{key}: turnout's experts cannot be saved as flattened ranges")
            shards = []
            for expert, matrix in zip(self.experts, values, strict=True):
                own_key, offsets = self._locate(key, name, expert)
                for half, part in enumerate(matrix.chunk(halves)):
                    suffix, place, places = "", half * self.tp_size + self.tp_rank, halves * self.tp_size
                    if self.singleton and halves == 2:
                        suffix, place, places = ("_w", "_v")[half], self.tp_rank, self.tp_size
                    divided = () if tp_axis is None else ((len(offsets) + tp_axis, place, places),)
                    options = {"replica_id": replica_id, "prepend_axis_num": len(offsets)}
                    shards.append(
                        ShardedTensor.from_rank_offsets(own_key + suffix, part, *offsets, *divided, **options)
                    )
            return shards

        @torch.no_grad()
        def merge(parts: list[Tensor]) -> Tensor:
            return torch.cat(parts).view(parameter.shape)

        replica_id = (0, self.tp_rank if tp_axis is None else 0, self.dp_rank)
        return ShardedTensorFactory(f"{self.prefix}experts.{name}", parameter, build, merge, replica_id)

    def extra_states(self, linear: str) -> dict[str, Any]:
        """Empty, but Megatron's own experts ask a checkpoint for them."""
        name, states = f"{linear}._extra_state", {}
        for index, expert in enumerate(self.experts):
            key, offsets = self._locate(f"{self.prefix}experts.{name}", name, expert)
            _, place, shape = zip(*offsets or ((0, 0, 1),), strict=True)
            replica_id = (0, self.tp_rank, self.dp_rank)
            states[f"{self.prefix}{name}{index}"] = ShardedObject(key, None, shape, place, replica_id)
        return states
