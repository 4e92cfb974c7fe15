"""Between DTensors and this rank's plain tensors. Only sharded layers import it, since DTensor is slow to."""

from typing import cast

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor


def on_mesh(own: Tensor, mesh: DeviceMesh, *, sharded: bool) -> Tensor:
    """From this rank's run of the first axis, or from its copy."""
    return DTensor.from_local(own, mesh, [Shard(0) if sharded else Replicate()])


def on_group(own: Tensor, group: "dist.ProcessGroup") -> Tensor:
    """From this rank's run of the first axis."""
    return on_mesh(own, DeviceMesh.from_group(group, "cpu" if own.is_meta else own.device.type), sharded=True)


def fill(parameter: Tensor, own: Tensor) -> None:
    """Set a parameter from this rank's tensor on the last axis of its mesh. FSDP2 adds the axes before that.

    Copies all take the first rank's values.
    """
    target = cast(DTensor, parameter)
    mesh, local = target.device_mesh, target.to_local()
    for axis, placement in enumerate(target.placements):
        if placement.is_replicate():
            dist.broadcast(own := own.contiguous(), group=mesh.get_group(axis), group_src=0)
        elif axis < mesh.ndim - 1:
            dim = cast(Shard, placement).dim
            start = mesh.get_local_rank(axis) * -(-own.shape[dim] // mesh.size(axis))
            own = own.narrow(dim, min(start, own.shape[dim]), local.shape[dim])
    local.copy_(own)


def laid_out_like(parameter: Tensor, saved: Tensor) -> Tensor:
    """A saved tensor on the parameter's mesh. What does not fit is left for PyTorch to report."""
    target = cast(DTensor, parameter)
    mesh, placements = target.device_mesh, target.placements
    if not isinstance(saved, DTensor):
        fits = saved.shape == target.shape
        return distribute_tensor(saved.detach(), mesh, placements, src_data_rank=None) if fits else saved
    is_same_layout = saved.placements == placements and saved.device_mesh.mesh.tolist() == mesh.mesh.tolist()
    if saved.device_mesh == mesh or not is_same_layout:
        return saved
    return DTensor.from_local(saved.to_local(), mesh, placements, shape=saved.shape, stride=saved.stride())
