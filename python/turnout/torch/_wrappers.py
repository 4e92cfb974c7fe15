"""Notices when DDP or FSDP1 wraps a layer, which neither announces.

They take the parameters of all ranks for copies, and would overwrite or average different experts. So they
are refused among the ranks that a layer's experts are spread over.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PER_EXPERT = ("up_weight", "down_weight", "up_bias", "down_bias")

_spread_layers: "weakref.WeakKeyDictionary[nn.Module, dist.ProcessGroup]" = weakref.WeakKeyDictionary()
_after_fsdp1: "weakref.WeakKeyDictionary[nn.Module, Callable[[Any], None]]" = weakref.WeakKeyDictionary()


def check_apart(wrapper: str, group: "dist.ProcessGroup", replicas: Iterable["dist.ProcessGroup"]) -> None:
    """`group` spreads the experts, and `wrapper` takes them for copies within each of `replicas`."""
    for copies in replicas:
        common = sorted(set(dist.get_process_group_ranks(group)) & set(dist.get_process_group_ranks(copies)))
        if len(common) > 1:
            raise ValueError(
                f"MoE: ranks {common} hold different experts, which {wrapper} would take for copies. Give "
                "the layer mesh=, which averages its gradients itself, and wrap it only over other ranks"
            )


def watch(layer: nn.Module, group: "dist.ProcessGroup") -> None:
    """Check the layer whenever DDP or FSDP1 wraps a model that holds it. FSDP2 announces itself."""
    _install_hook()
    _spread_layers[layer] = group


def after_fsdp1_wraps(layer: nn.Module, call: Callable[[Any], None]) -> None:
    """Have `call(layer)` run once FSDP1 has moved and synchronized the buffers, and before it casts them."""
    _install_hook()
    _after_fsdp1[layer] = call


@functools.cache
def _install_hook() -> None:
    nn.modules.module.register_module_module_registration_hook(_check_parent)


def _check_parent(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "module" and child is not None and isinstance(parent, DistributedDataParallel):
        _check_ddp(parent, child)
    elif name == "_fsdp_wrapped_module":
        _check_fsdp1(vars(parent))
        for layer, call in _after_fsdp1.items():
            call(layer)


def _check_ddp(ddp: DistributedDataParallel, model: nn.Module) -> None:
    """This runs before DDP's first broadcast."""
    synced = {id(value) for name, value in model.named_parameters() if name not in ddp.parameters_to_ignore}
    for layer, group in _spread_layers.items():
        if any(id(getattr(layer, name)) in synced for name in PER_EXPERT):
            check_apart("DistributedDataParallel", group, [ddp.process_group])


def _check_fsdp1(wrapper: dict[str, Any]) -> None:
    """From the attributes of a wrapper that has just flattened its parameters."""
    replicas = [wrapper["process_group"], wrapper.get("_inter_node_pg")]
    for flat in wrapper["params"]:
        for name, layer, _ in flat._param_infos:
            if name in PER_EXPERT and layer in _spread_layers:
                check_apart("FullyShardedDataParallel", _spread_layers[layer], filter(None, replicas))
