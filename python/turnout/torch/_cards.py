"""The library's verdict on PyTorch's GPUs."""

import functools

import torch

from turnout._cards import Verdict, verify


def _verify(index: int) -> Verdict:
    return verify(index, torch.cuda.current_stream(index).cuda_stream)


@functools.cache
def _has_trial(index: int) -> bool:
    """A tracer's tensors may be on a GPU that this machine lacks."""
    return index < torch.cuda.device_count() and _verify(index).offered != 0


def verdict_on(device: torch.device) -> Verdict:
    return _verify(device.index) if device.type == "cuda" and _has_trial(device.index) else Verdict()
