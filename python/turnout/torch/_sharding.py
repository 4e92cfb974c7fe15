"""What a process group changes about an `MoE` layer. With no group the layer is its own only shard."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from turnout._rules.options import Mode, check_parallel_options
from turnout.torch.experts import experts
from turnout.torch.losses import balance_loss
from turnout.torch.parallel import expert_parallel
from turnout.torch.router import route


class Sharding:
    def __init__(
        self,
        num_experts: int,
        group: "dist.ProcessGroup | None",
        mode: Mode | None,
        capacity_factor: float | None,
    ) -> None:
        self.group, self.capacity_factor = group, capacity_factor
        self.mode: Mode = "ring" if mode is None else mode
        check_parallel_options("MoE", self.mode, capacity_factor)
        for name, value in (("mode", mode), ("capacity_factor", capacity_factor)):
            if value is not None and group is None:
                raise ValueError(f"MoE: {name} needs a process group as group, got {value!r} without one")
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        if num_experts % self.ranks != 0:
            raise ValueError(
                f"MoE: the group's {self.ranks} ranks must divide num_experts, got {num_experts}"
            )
        self.local_experts = num_experts // self.ranks

    def draws(self, own: Tensor) -> list[Tensor]:
        """A tensor to initialize for each rank, so that ranks with one seed differ in their experts alone."""
        others = torch.empty_like(own) if self.ranks > 1 else own
        return [own if rank == self.rank else others for rank in range(self.ranks)]

    def as_shard(self, own: Tensor) -> Tensor:
        """This rank's experts for a state. Distributed checkpoints take plain tensors for copies."""
        if self.group is None or self.ranks == 1:
            return own
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.tensor import DTensor, Shard  # Slow to import.

        kind = "cpu" if own.is_meta else own.device.type
        return DTensor.from_local(own, DeviceMesh.from_group(self.group, kind), [Shard(0)])

    def own_part(self, saved: Any) -> Any:
        """This rank's experts, from a shard or from those of the whole layer."""
        if hasattr(saved, "to_local"):
            return saved.to_local()
        is_whole = isinstance(saved, Tensor) and saved.shape[:1] == (self.ranks * self.local_experts,)
        if self.ranks == 1 or not is_whole:
            return saved
        return saved.chunk(self.ranks)[self.rank].clone()  # A view would keep the other ranks' experts alive.

    def experts(self, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
        """The result and, with a group, `dropped`."""
        if self.group is None:
            return experts(*args, **options), None
        return expert_parallel(
            *args, group=self.group, mode=self.mode, capacity_factor=self.capacity_factor, **options
        )

    def balance_loss(
        self, logits: Tensor, k: int, coeff: float, mask: Tensor | None, **options: Any
    ) -> Tensor:
        """Its mean over the ranks is the loss of all their tokens together."""
        if self.group is None or options["per_sequence"]:
            return balance_loss(logits, k, coeff=coeff, mask=mask, **options)
        counts = route(logits.detach(), k, mask=mask).counts.long()
        dist.all_reduce(counts, group=self.group)
        tokens = counts.sum() // k
        return balance_loss(
            logits, k, coeff=coeff * self.ranks, counts=counts, total_tokens=tokens, mask=mask, **options
        )
