"""Many training steps on two streams: no result may drift by a bit, and memory may not grow."""

import contextlib
import gc
import random
import resource
from pathlib import Path

import torch

from tests.pytorch.experts_reference import random_layer
from turnout.torch import balance_loss, experts, route

EXPERTS, K = 16, 4
STEPS_IN_FLIGHT = 10


def step(x, logits, w_up, w_down):
    """The result and all gradients, as one row of integers."""
    leaves = [tensor.detach().requires_grad_() for tensor in (x, logits, w_up, w_down)]
    ids, weights, _ = route(leaves[1], K)
    out, loss = experts(leaves[0], ids, weights, *leaves[2:]), balance_loss(leaves[1], K)
    grads = torch.autograd.grad([out, loss], leaves, [x, torch.ones_like(loss)])
    return torch.cat([result.detach().flatten().view(torch.int16) for result in (out, loss, *grads)])


def batches(device, tokens):
    """Of each size, with routing from even to nearly all on a few experts."""
    layer = random_layer(device, tokens=max(tokens), d=256, n=128, experts=EXPERTS, out_in=False)
    for count in tokens:
        for skew in (0, 0.5, 2, 20):
            logits = torch.randn(count, EXPERTS) + skew * torch.randn(EXPERTS)
            yield layer["x"][:count], logits.to(device), layer["w_up"], layer["w_down"]


def memory_in_use(device):
    """The allocator's bytes on the device, and the bytes that the process has resident."""
    gc.collect()  # What earlier tests left would otherwise go at any time, and could hide a leak.
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
    if device.type == "cpu":
        return 0, resident
    torch.cuda.synchronize()
    return torch.cuda.memory_allocated(), resident


def test_steps_on_two_streams_neither_drift_nor_leak(device, request):
    on_gpu = device.type == "cuda"
    steps, tokens = (10_000, (3, 300, 4096)) if on_gpu else (20, (3, 40))
    if request.node.callspec.params["device"] == "portable" and torch.cuda.get_device_capability() == (9, 0):
        steps //= 10  # The card's own backend has had the long run.
    problems = [(batch, step(*batch)) for batch in batches(device, tokens)]
    streams = [torch.cuda.Stream() if on_gpu else None for _ in range(2)]
    drifted = torch.zeros(len(streams), dtype=torch.bool, device=device).unbind()
    choose = random.Random(0).choice

    def run(count):
        for index in range(count):
            lane = index % len(streams)
            with torch.cuda.stream(streams[lane]) if on_gpu else contextlib.nullcontext():
                if on_gpu and index % STEPS_IN_FLIGHT < len(streams):
                    # Work piles up behind this, or the host would be too slow for the streams to overlap.
                    torch.cuda._sleep(8_000_000)
                batch, want = choose(problems)
                drifted[lane].logical_or_((step(*batch) != want).any())

    memory_in_use(device)  # Also waits for the problems.
    run(steps // 10)
    allocated, resident = memory_in_use(device)
    run(steps - steps // 10)
    allocated_after, resident_after = memory_in_use(device)
    assert not any(drifted)
    assert allocated_after == allocated
    assert resident_after - resident < 64 * 2**20
