"""What other ranks change about an `MoE` layer. With no group and no mesh the layer is its own only shard."""

import copy
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from turnout._rules.options import Mode, check_parallel_options
from turnout.torch._collectives import with_mean_gradient
from turnout.torch._wrappers import PER_EXPERT, check_apart
from turnout.torch.experts import experts
from turnout.torch.losses import balance_loss
from turnout.torch.parallel import expert_parallel
from turnout.torch.router import route

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def is_dtensor(value: object) -> bool:
    return hasattr(value, "device_mesh")


def _dtensors() -> Any:
    from turnout.torch import _dtensors

    return _dtensors


class Sharding:
    # These defaults also serve a layer that was pickled without them.
    mesh: "DeviceMesh | None" = None
    router_groups: tuple["dist.ProcessGroup", ...] = ()
    """Together they span the ranks that hold the router, if it is a DTensor."""
    _checked_mesh: "DeviceMesh | None" = None

    def __init__(
        self,
        num_experts: int,
        group: "dist.ProcessGroup | None",
        mesh: "DeviceMesh | None",
        mode: Mode | None,
        capacity_factor: float | None,
    ) -> None:
        if mesh is not None:
            if group is not None:
                raise ValueError("MoE: at most one of group and mesh may be given, got both")
            if not hasattr(mesh, "get_group"):
                raise TypeError(f"MoE: mesh must be a DeviceMesh, got {type(mesh).__name__}")
            if mesh.ndim != 1:
                raise ValueError(f'MoE: mesh must have one dimension, as mesh["ep"] has, got {mesh.ndim}')
            group = mesh.get_group()
        self.group, self.mesh, self.capacity_factor = group, mesh, capacity_factor
        self.mode: Mode = "ring" if mode is None else mode
        check_parallel_options("MoE", self.mode, capacity_factor)
        for name, value in (("mode", mode), ("capacity_factor", capacity_factor)):
            if value is not None and group is None:
                raise ValueError(f"MoE: {name} needs a process group or a mesh, got {value!r} without one")
        self.rank, self.ranks = (0, 1) if group is None else (group.rank(), group.size())
        if num_experts % self.ranks != 0:
            raise ValueError(
                f"MoE: the group's {self.ranks} ranks must divide num_experts, got {num_experts}"
            )
        self.local_experts = num_experts // self.ranks

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of a layer talks to the same ranks."""
        return copy.copy(self)

    def parameter(self, name: str, own: Tensor) -> nn.Parameter:
        """From this rank's experts, or from its copy of anything else."""
        if self.mesh is not None:
            own = _dtensors().on_mesh(own, self.mesh, sharded=name in PER_EXPERT)
        return nn.Parameter(own)

    def notice(self, name: str, mesh: "DeviceMesh") -> None:
        """A parameter has become a DTensor on `mesh`: the layer's own, or one that FSDP2 has made."""
        if name == "router_weight" and mesh.ndim > len(self.router_groups):
            self.router_groups = tuple(mesh.get_all_groups())
        if name in PER_EXPERT and self.group is not None and mesh is not self._checked_mesh:
            replicas = mesh.get_all_groups()
            check_apart("fully_shard", self.group, replicas if self.mesh is None else replicas[:-1])
            self._checked_mesh = mesh

    def local(self, name: str, parameter: Any) -> Any:
        """What this rank computes with."""
        if self.mesh is None or self.group is None or parameter is None:
            return parameter
        if parameter.device_mesh.ndim > 1:
            raise RuntimeError(f"MoE: FSDP2 has not gathered {name}. Call the layer itself, not its forward")
        own = parameter.to_local()
        return own if self.ranks == 1 else with_mean_gradient(own, self.group, summed=name in PER_EXPERT)

    @torch.no_grad()
    def draw(self, name: str, parameter: Tensor) -> None:
        """Every rank draws all experts and keeps its own, so ranks with one seed differ in their experts."""
        bound = parameter.shape[-1] ** -0.5
        rank, ranks = (self.rank, self.ranks) if name in PER_EXPERT else (0, 1)
        own = parameter
        if self.mesh is not None:
            shape = (parameter.shape[0] // ranks, *parameter.shape[1:])
            own = torch.empty(shape, dtype=parameter.dtype, device=parameter.device)
        others = torch.empty_like(own) if ranks > 1 else own
        for turn in range(ranks):
            nn.init.uniform_(own if turn == rank else others, -bound, bound)
        if self.mesh is not None and not own.is_meta:
            _dtensors().fill(parameter, own)

    @property
    def has_plain_shards(self) -> bool:
        """Whether the ranks' parameters differ, with nothing in their type to say so."""
        return self.ranks > 1 and self.mesh is None

    def as_shard(self, own: Tensor) -> Any:
        """This rank's plain experts for a state. Distributed checkpoints take plain tensors for copies."""
        if is_dtensor(own):
            raise ValueError(
                "MoE: under fully_shard the state of a layer with group= cannot say which experts it holds. "
                "Give the layer mesh= instead"
            )
        return _dtensors().on_group(own, self.group)

    def own_part(self, name: str, parameter: Tensor, saved: Any) -> Any:
        """What `parameter` can be set from, given a shard, this rank's plain tensor or the whole layer's."""
        if not isinstance(saved, Tensor):
            return saved
        if is_dtensor(parameter):
            if name in PER_EXPERT and not is_dtensor(saved):
                if self.mesh is None:
                    saved = self._own_experts(saved)
                elif saved.shape[:1] == (self.local_experts,) and self.ranks > 1:
                    saved = _dtensors().on_mesh(saved, self.mesh, sharded=True)
            return _dtensors().laid_out_like(parameter, saved)
        if hasattr(saved, "to_local"):
            return saved.to_local()
        return self._own_experts(saved) if name in PER_EXPERT else saved

    def _own_experts(self, saved: Tensor) -> Tensor:
        if self.ranks == 1 or saved.shape[:1] != (self.ranks * self.local_experts,):
            return saved
        return saved.chunk(self.ranks)[self.rank].clone()  # A view would keep the other ranks' experts alive.

    def sum_over_routers(self, tensor: Tensor) -> None:
        """In place, over all ranks that are known to hold this router."""
        own = [self.group] if self.group is not None and self.mesh is None else []
        for group in (*own, *self.router_groups):
            dist.all_reduce(tensor, group=group)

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
        ranks = 1
        for group in (self.group,) if self.mesh is None else self.router_groups:
            dist.all_reduce(counts, group=group)
            ranks *= dist.get_world_size(group)
        tokens = counts.sum() // k
        return balance_loss(
            logits, k, coeff=coeff * ranks, counts=counts, total_tokens=tokens, mask=mask, **options
        )
