"""Lets Megatron-Core run on the CPU. Import it before Megatron.

The stand-ins are the current device, streams and events, pinned memory and copies to the host, the names of
GPU tensor types, and the GPU's random generator, for which the CPU's serves. Process groups are gloo's, with
NCCL's all-gather and reduce-scatter of unequal parts added. PyTorch's Adam serves for the fused one. All else
is Megatron's own code.
"""

import contextlib
import datetime
import functools

import torch
import torch.distributed as dist


class _Stream:
    """Or an event. On the CPU all work is in order already."""

    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        return lambda *args, **kwargs: self


def _on_cpu(factory):
    @functools.wraps(factory)
    def make(*args, **kwargs):
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def _all_gather(parts, own, group=None):
    parts[dist.get_rank(group)].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def _reduce_scatter(own, parts, group=None):
    whole = torch.cat(parts)
    dist.all_reduce(whole, group=group)
    own.copy_(whole.split([len(part) for part in parts])[dist.get_rank(group)])


def _type(self, *args, original=torch.Tensor.type):
    """Megatron's optimizers know a parameter's type by its name on the GPU."""
    return original(self, *args) if args else original(self).replace("torch.", "torch.cuda.")


def _new_group(ranks=None, *args, made={}, original=dist.new_group, **kwargs):  # noqa: B006
    """One for each set of ranks. Megatron makes dozens for a layout, and each has its own threads."""
    key = tuple(ranks or range(dist.get_world_size()))
    if key not in made:
        made[key] = original(list(key), datetime.timedelta(seconds=120))
    return made[key]


dist.new_group = _new_group
dist.all_gather, dist.reduce_scatter, torch.Tensor.type = _all_gather, _reduce_scatter, _type
torch.cuda.current_device = lambda: "cpu"
torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = _Stream
torch.cuda.stream = lambda stream: contextlib.nullcontext()
torch.cuda.synchronize = lambda *args: None
torch.cuda.is_current_stream_capturing = lambda: False
torch.cuda.manual_seed = torch.default_generator.manual_seed
torch.cuda.get_rng_state = lambda *args: torch.get_rng_state()
torch.cuda.FloatTensor = torch.FloatTensor
torch.Tensor.cuda = lambda self, *args, **kwargs: self
for name in ("empty", "zeros", "ones", "tensor", "full", "arange"):
    setattr(torch, name, _on_cpu(getattr(torch, name)))

# Megatron-Core 0.16 names this on import and then uses torch.compile. Recent releases of PyTorch lack it.
if not hasattr(torch.jit, "script"):
    torch.jit.script = None

from megatron.core.optimizer import DistributedOptimizer  # noqa: E402
from megatron.core.tensor_parallel import random  # noqa: E402
from megatron.core.transformer.moe import token_dispatcher  # noqa: E402

random._get_cuda_rng_state = lambda *args, **kwargs: torch.get_rng_state()
random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)
token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, record_stream=False: (
    tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
)


def _load_moments(
    self, parameter, tensors, original=DistributedOptimizer._set_main_param_and_optimizer_states
):
    """The fused Adam has one count of steps. PyTorch's needs one for each parameter, and advances each."""
    for moments in self.optimizer.state.values():
        moments["step"] = moments["step"].clone()
    original(self, parameter, {"step": moments["step"]} | tensors)


DistributedOptimizer._set_main_param_and_optimizer_states = _load_moments
