"""Train a model with data and expert parallelism, save checkpoints, and resume from the last on any layout.

torchrun --standalone --nproc-per-node 4 examples/sharded_training.py runs/a --expert-parallel 2 --steps 20
torchrun --standalone --nproc-per-node 4 examples/sharded_training.py runs/a --expert-parallel 4 --steps 40
"""

import argparse
import os
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard

from turnout.torch import MoE

HIDDEN, TOKENS = 32, 256


class Model(nn.Module):
    def __init__(self, mesh: DeviceMesh | None = None) -> None:
        super().__init__()
        self.embed = nn.Linear(HIDDEN, HIDDEN)
        balancing: dict[str, Any] = {"score": "sigmoid", "selection_bias": True, "balance_coeff": 0.01}
        self.moe = MoE(HIDDEN, 16, num_experts=8, k=2, shared_size=16, mesh=mesh, **balancing)

    def forward(self, x: Tensor) -> Tensor:
        result = self.moe(self.embed(x), full_output=True)
        return nn.functional.mse_loss(result.output, x.roll(1, dims=1).relu()) + result.loss


def sharded_model(device_type: str, expert_parallel: int) -> Model:
    shape = (dist.get_world_size() // expert_parallel, expert_parallel)
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=("dp", "ep"))
    torch.manual_seed(0)  # FSDP2 expects the ranks to start from the same weights.
    model = Model(mesh["ep"])
    fully_shard(model.moe, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh)
    return model


def train_step(model: Model, optimizer: torch.optim.Optimizer, x: Tensor) -> Tensor:
    optimizer.zero_grad()
    loss: Tensor = model(x)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    optimizer.step()
    model.moe.update_bias(1e-2)
    return loss.detach()


def batch(step: int) -> Tensor:
    """The tokens of all ranks."""
    return torch.randn(TOKENS, HIDDEN, generator=torch.Generator().manual_seed(step))


def save(folder: Path, step: int, model: Model, optimizer: torch.optim.Optimizer) -> None:
    """Each step has a folder of its own, so a save that is cut short spoils no earlier one."""
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(step))


def resume(folder: Path, model: Model, optimizer: torch.optim.Optimizer) -> int:
    """Loads the last whole checkpoint and returns its step. `.metadata` is written after all else."""
    step = max((int(file.parent.name) for file in folder.glob("*/.metadata")), default=0)
    if step:
        weights, moments = get_state_dict(model, optimizer)
        dcp.load({"model": weights, "optimizer": moments}, checkpoint_id=folder / str(step))
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    return step


def train(
    device_type: str, folder: Path, expert_parallel: int, steps: int, save_every: int
) -> dict[int, float]:
    """Returns the loss of each step that it has run."""
    model = sharded_model(device_type, expert_parallel)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = {}
    for step in range(resume(folder, model, optimizer) + 1, steps + 1):
        own_tokens = batch(step).chunk(dist.get_world_size())[dist.get_rank()]
        loss = train_step(model, optimizer, own_tokens.to(device_type))
        dist.all_reduce(loss)
        losses[step] = loss.item() / dist.get_world_size()
        if step % save_every == 0:
            save(folder, step, model, optimizer)
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the checkpoints go")
    parser.add_argument("--expert-parallel", type=int, default=2, help="the ranks that share out the experts")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--save-every", type=int, default=10)
    options = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this script with torchrun")

    has_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if has_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if has_gpus else "gloo")
    losses = train("cuda" if has_gpus else "cpu", **vars(options))
    if dist.get_rank() == 0:
        for step, loss in losses.items():
            print(f"step {step}: loss {loss:.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
