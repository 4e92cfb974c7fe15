"""Stands in for the parts of torchtitan that need CUDA: its device, its attention kernel and NCCL's exchange.

Import it before anything else of torchtitan, whose modules copy the device when they are imported.
"""

from unittest import mock

import spmd_types as spmd
import torch
from torchtitan.tools import utils

utils.device_type = "cpu"
utils.device_module = mock.MagicMock()
utils.device_module.current_device.return_value = 0
utils.device_module.get_device_name.return_value = "CPU"
utils.device_module.get_device_properties.return_value.total_memory = 2**30
utils.device_module.memory_stats.return_value = {}
utils.get_local_device = lambda: torch.device("cpu")


def causal_attention(self, q_THK, k_THK, v_THV, *, attention_metadata, scale=None, out_transform=None, **_):
    """Of one document, which is shorter than any sliding window."""
    with spmd.no_typecheck():
        q, k, v = (each.float().transpose(0, 1) for each in (q_THK, k_THK, v_THV))
        k, v = (each.repeat_interleave(len(q) // len(each), 0) for each in (k, v))
        scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
        scores = scores + torch.full(scores.shape[1:], -torch.inf).triu(1)
        out, log_sums = (scores.softmax(-1) @ v).transpose(0, 1).to(q_THK.dtype), scores.logsumexp(-1).T
    if spmd.is_type_checking():
        spmd.assert_type_like(out, q_THK)
    return out if out_transform is None else out_transform(out, log_sums)


def uneven_all_to_all(outputs, inputs, group):
    """gloo exchanges lists only of equal tensors."""
    received, sent = ([part.numel() for part in parts] for parts in (outputs, inputs))
    arrived = inputs[0].new_empty(sum(received))
    torch.distributed.all_to_all_single(
        arrived, torch.cat([part.flatten() for part in inputs]), received, sent, group
    )
    for output, part in zip(outputs, arrived.split(received), strict=True):
        output.copy_(part.view_as(output))


torch.distributed.all_to_all = uneven_all_to_all
mock.patch("torchtitan.models.common.attention.VarlenInnerAttention.forward", causal_attention).start()
