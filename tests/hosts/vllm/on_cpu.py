"""Importing this makes PyPI's vLLM, which is built for GPUs, run on the CPU.

It selects vLLM's own CPU platform, and stands in with PyTorch for that platform's compiled operations.
"""

import functools
import sys
from pathlib import Path
from unittest import mock

import torch

from . import runner_ops


def platform():
    """The entry point in on_cpu.dist-info."""
    return "vllm.platforms.cpu.CpuPlatform"


sys.path.append(str(Path(__file__).parent))
# The engine names their types, and calls them only for structured output.
sys.modules |= {name: mock.MagicMock() for name in ("llguidance", "xgrammar")}

from vllm import _custom_ops as ops  # noqa: E402
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator  # noqa: E402
from vllm.platforms.cpu import CpuArchEnum, CpuPlatform  # noqa: E402
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend  # noqa: E402
from vllm.v1.attention.backends.cpu_attn import ops as attention  # noqa: E402


def _map_slots(starts, positions, table, slots, block):
    request = torch.repeat_interleave(starts.diff().long())
    at = positions[: len(request)]
    slots[: len(request)] = table[request, at // block] * block + at % block


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    block = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block, :, slots % block] = new[: len(slots)]


def _attend(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **options):
    for request, length in enumerate(seq_lens.tolist()):
        rows = slice(*query_start_loc[request : request + 2].tolist())
        keys, values = (
            cache[block_table[request]].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        queries = query[rows].transpose(0, 1).float()
        scores = queries @ keys.mT * options["scale"]
        age = torch.arange(length - queries.shape[1], length)[:, None] - torch.arange(length)
        window = options["sliding_window"] if options["sliding_window"] > 0 else length
        scores = scores.masked_fill((age < 0) | (age >= window), -torch.inf)
        if (sinks := options["s_aux"]) is not None:
            scores = torch.cat([scores, sinks.float()[:, None, None].expand(-1, queries.shape[1], 1)], -1)
        output[rows] = (scores.softmax(-1)[..., :length] @ values).transpose(0, 1)


def _top_k(weights, ids, _, logits, renormalize=False, *__, **___):
    best, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(best / best.sum(-1, keepdim=True) if renormalize else best)
    ids.copy_(chosen)


def _gather_rows(self, tensors, dim, sizes):
    everyones = [None] * self.world_size
    torch.distributed.all_gather_object(everyones, tensors, self.device_group)
    return [torch.cat(parts, dim) for parts in zip(*everyones, strict=True)]


def _sum_own_rows(self, rows, dim, sizes):
    return self.all_reduce(rows.clone()).split(sizes, dim)[self.rank_in_group]


# On x86, later releases would ask for Triton.
CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
CPUAttentionBackend.supports_batch_invariance = classmethod(lambda cls: True)
CpuCommunicator.all_gatherv, CpuCommunicator.reduce_scatterv = _gather_rows, _sum_own_rows
attention.cpu_attn_get_scheduler_metadata = lambda **_: None
attention.cpu_attn_reshape_and_cache, attention.cpu_attention_with_kv_cache = _store, _attend
ops.topk_softmax = functools.wraps(ops.topk_softmax)(_top_k)
torch.ops._C.compute_slot_mapping_kernel_impl = _map_slots
torch.ops._C.init_cpu_memory_env = torch.ops._C.silu_and_mul = lambda *_: None  # Neither is needed.
for name, function in vars(runner_ops).items():
    if name.endswith("_cpu"):
        setattr(torch.ops._C, name, function)
