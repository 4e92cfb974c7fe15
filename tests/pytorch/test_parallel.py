import math
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

from tests.pytorch.checks import assert_close
from tests.pytorch.quantized_reference import quantize_weight
from tests.pytorch.ranks import Ranks
from turnout.torch import MoE, expert_parallel, experts

MODES = ["ring", "all_to_all"]
HIDDEN, WIDTH, LOCAL_EXPERTS, TOP_K = 32, 24, 2, 2
PER_TOKEN = ("x", "weights")


@pytest.fixture(
    scope="module",
    params=[(2, "cpu"), (4, "cpu"), pytest.param((2, "cuda"), marks=pytest.mark.gpu)],
    ids=lambda param: f"{param[0]}-{param[1]}",
)
def ranks(request, tmp_path_factory):
    if request.param[1] == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    group = Ranks(*request.param, tmp_path_factory.mktemp("ranks"))
    yield group
    group.close()


def kept_slots(ids, ranks, mode, factor):
    """The documented rule, slot by slot: which slots fit, and how many each rank drops."""
    kept, dropped = torch.ones(ids.numel(), dtype=torch.bool), [0] * ranks
    if factor is None:
        return kept.view(ids.shape), dropped
    own_slots = ids.numel() // ranks
    capacity = math.ceil(factor * own_slots)
    room = {}
    for expert, slot in sorted((expert, slot) for slot, expert in enumerate(ids.flatten().tolist())):
        sender, receiver = slot // own_slots, expert // LOCAL_EXPERTS
        if not 0 <= receiver < ranks:
            continue
        buffer = receiver if mode == "ring" else (sender, receiver)
        room[buffer] = room.get(buffer, capacity if mode == "ring" else math.ceil(capacity / ranks)) - 1
        if room[buffer] < 0:
            kept[slot] = False
            dropped[receiver if mode == "ring" else sender] += 1
    return kept.view(ids.shape), dropped


def whole_layer(device, tokens, num_experts, dtype):
    """The same on every rank."""
    torch.manual_seed(0)
    tensors = {
        "x": torch.randn(tokens, HIDDEN),
        "weights": torch.rand(tokens, TOP_K) + 0.5,
        "w_up": torch.randn(num_experts, HIDDEN, 2 * WIDTH) / HIDDEN**0.5,
        "w_down": torch.randn(num_experts, WIDTH, HIDDEN) / WIDTH**0.5,
        "b_up": torch.randn(num_experts, 2 * WIDTH),
        "b_down": torch.randn(num_experts, HIDDEN),
    }
    return {name: tensor.to(device, dtype).requires_grad_() for name, tensor in tensors.items()}


def compare_with_one_device(
    device, mode, factor=None, *, tokens=None, id_range=None, dtype=torch.float32, wrap=None, **options
):
    """Checks this rank's output and gradients against the whole layer's, and returns `dropped`."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    tokens = [9] * ranks if tokens is None else tokens
    whole = whole_layer(device, sum(tokens), ranks * LOCAL_EXPERTS, dtype)
    ids = torch.randint(*id_range or (-1, ranks * LOCAL_EXPERTS + 1), (sum(tokens), TOP_K)).to(device)
    grad = torch.randn(sum(tokens), HIDDEN).to(device, dtype)
    kept, want_dropped = kept_slots(ids, ranks, mode, factor)
    want = experts(ids=ids.where(kept.to(device), -1), **whole, **options)
    want.backward(grad)

    own_tokens = slice(sum(tokens[:rank]), sum(tokens[: rank + 1]))
    own_experts = slice(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)
    parts = {name: own_tokens if name in PER_TOKEN else own_experts for name in whole}
    local = {name: whole[name][part].detach().requires_grad_() for name, part in parts.items()}
    y, dropped = (wrap(expert_parallel) if wrap else expert_parallel)(
        ids=ids[own_tokens], **local, group=dist.group.WORLD, mode=mode, capacity_factor=factor, **options
    )
    y.backward(grad[own_tokens])

    assert (dropped.dtype, dropped.shape, dropped.device) == (torch.int32, (), y.device)
    assert dropped == want_dropped[rank]
    assert y.dtype == dtype
    # The ranks' partial results are rounded before they are added up.
    assert_close(y, want[own_tokens].double(), roundings=3)
    for name, part in parts.items():
        assert_close(local[name].grad, whole[name].grad[part].double(), roundings=3)
    return int(dropped)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("factor", [None, 1.9, 100.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_equals_the_whole_layer(ranks, mode, factor, dtype):
    assert not any(ranks.run(compare_with_one_device, mode, factor, tokens=[64] * ranks.size, dtype=dtype))


def compare_quantized_weights(device, mode):
    """Through frozen NVFP4 experts, this rank's output and input gradient are the whole layer's."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    whole = whole_layer(device, 9 * ranks, ranks * LOCAL_EXPERTS, torch.bfloat16)
    x, weights = whole["x"], whole["weights"]
    ids = torch.randint(ranks * LOCAL_EXPERTS, weights.shape).to(device)
    own, local = slice(9 * rank, 9 * rank + 9), slice(rank * LOCAL_EXPERTS, (rank + 1) * LOCAL_EXPERTS)

    def packed(part):
        return [quantize_weight(whole[name][part], format="nvfp4") for name in ("w_up", "w_down")]

    want = experts(x, ids, weights, *packed(slice(None)))
    got, _ = expert_parallel(
        x[own], ids[own], weights[own], *packed(local), group=dist.group.WORLD, mode=mode
    )
    assert_close(got, want[own].double(), roundings=3)
    got_grad, want_grad = (torch.autograd.grad(y.sum(), x)[0][own] for y in (got, want))
    assert_close(got_grad, want_grad.double(), roundings=3)


@pytest.mark.parametrize("mode", MODES)
def test_quantized_weights_and_recipes(ranks, mode):
    ranks.run(compare_quantized_weights, mode)
    for recipe in ("mxfp8", "fp8"):
        ranks.run(compare_with_one_device, mode, dtype=torch.bfloat16, recipe=recipe)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("factor", [0.01, 0.45])
def test_overflow_follows_the_rule_and_is_counted(ranks, mode, factor):
    assert any(ranks.run(compare_with_one_device, mode, factor))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("factor", [None, 1.0])
@pytest.mark.parametrize("id_range", [(0, 2), (-1, 0)], ids=["only-rank-0", "no-rank"])
def test_idle_ranks_join_every_exchange(ranks, mode, factor, id_range):
    ranks.run(compare_with_one_device, mode, factor, tokens=[8] * ranks.size, id_range=id_range)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("factor", [None, 1.0])
def test_no_tokens_at_all(ranks, mode, factor):
    ranks.run(compare_with_one_device, mode, factor, tokens=[0] * ranks.size)


def test_all_to_all_takes_any_token_counts(ranks):
    ranks.run(compare_with_one_device, "all_to_all", tokens=[0, 13, 1, 6][: ranks.size])


@pytest.mark.parametrize("mode", MODES)
def test_options_reach_the_experts(ranks, mode):
    ranks.run(compare_with_one_device, mode, 0.8, activation="geglu", interleaved=True, weight_inputs=True)


def expected_share(device, mode, factor):
    with mock.patch("turnout.torch.parallel.experts", wraps=experts) as spy:
        compare_with_one_device(device, mode, factor)
    return spy.call_args.kwargs["total_experts"]


def test_the_experts_learn_what_share_of_their_slots_is_local(ranks):
    assert ranks.run(expected_share, "ring", None)[0] == ranks.size * LOCAL_EXPERTS
    assert ranks.run(expected_share, "ring", 1.5)[0] is None
    assert ranks.run(expected_share, "all_to_all", None)[0] is None


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@pytest.mark.parametrize("mode", MODES)
def test_compiles_into_one_graph(ranks, mode):
    if ranks.size > 2:
        pytest.skip("more ranks trace the same graph")
    ranks.run(compare_with_one_device, mode, 0.6, wrap=compiled)


def batch_under_autocast(device, mode):
    layer = whole_layer(device, 6, LOCAL_EXPERTS, torch.float32)
    layer |= {name: layer[name].unflatten(0, (2, 3)) for name in PER_TOKEN}
    ids = torch.zeros(2, 3, TOP_K, dtype=torch.int32, device=device)
    with torch.autocast(device, torch.bfloat16):
        y, _ = expert_parallel(ids=ids, **layer, group=dist.group.WORLD, mode=mode)
        want = experts(ids=ids, **layer)
    assert y.dtype == torch.bfloat16
    assert_close(y, want.double(), roundings=3)


@pytest.mark.parametrize("mode", MODES)
def test_autocast_and_batch_axes(ranks, mode):
    ranks.run(batch_under_autocast, mode)


def checked_call_with_unequal_tokens(device):
    with mock.patch("turnout.torch.parallel._CHECKS_VALUES", True):
        compare_with_one_device(device, "ring", tokens=list(range(1, dist.get_world_size() + 1)))


def test_check_mode_refuses_unequal_token_counts(ranks):
    with pytest.raises(ValueError, match=r"every rank must have the same T, got \[1, 2"):
        ranks.run(checked_call_with_unequal_tokens)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"mode": "tree"}, ValueError, "mode must be 'ring' or 'all_to_all', got 'tree'"),
        ({"capacity_factor": 0}, ValueError, "capacity_factor must be positive and finite, got 0"),
        ({"capacity_factor": math.nan}, ValueError, "capacity_factor must be positive and finite, got nan"),
        ({"group": None}, ValueError, "needs a process group"),
        ({"expert_offset": 2}, ValueError, "expert_offset must be left out"),
        ({"expert_map": torch.arange(2)}, ValueError, "expert_map must be left out"),
        ({"out": torch.zeros(3, HIDDEN)}, ValueError, "out must be left out"),
        ({"ids": torch.zeros(3, TOP_K)}, TypeError, "ids must be int32 or int64"),
        ({"weights": torch.ones(3, 1)}, ValueError, r"got \[3, 32\], \[3, 2\] and \[3, 1\]"),
    ],
)
def test_bad_arguments_are_refused_before_any_exchange(change, error, message):
    arguments = whole_layer("cpu", 3, 2, torch.float32) | {
        "ids": torch.zeros(3, TOP_K).int(),
        "group": object(),
    }
    with pytest.raises(error, match=message):
        expert_parallel(**arguments | change)


def small_layer(device, **options):
    torch.manual_seed(0)
    balancing = {"score": "sigmoid", "selection_bias": True, "balance_coeff": 0.5, "z_coeff": 0.1}
    return MoE(HIDDEN, WIDTH, 8, TOP_K, expert_bias=True, shared_size=8, device=device, **balancing | options)


def compare_modules(device, mode, per_sequence):
    rank, ranks = dist.get_rank(), dist.get_world_size()
    layer = small_layer(device, group=dist.group.WORLD, mode=mode, per_sequence=per_sequence)
    whole = small_layer(device, per_sequence=per_sequence)
    whole.selection_bias.normal_(std=0.1)
    layer.load_state_dict(whole.state_dict())
    x = torch.randn(ranks, 1, 16, HIDDEN, device=device)
    mask = torch.stack([torch.arange(16, device=device).roll(shift) < 13 for shift in range(ranks)])[:, None]
    want = whole(x.flatten(0, 1), mask=mask.flatten(0, 1), full_output=True)
    got = layer(x[rank], mask=mask[rank], full_output=True)
    (want.output.square().sum() + want.loss).backward()
    (got.output.square().sum() + got.loss / ranks).backward()

    loss = got.loss.detach() / ranks
    dist.all_reduce(loss)
    grads = {name: parameter.grad for name, parameter in layer.named_parameters()}
    wanted = {name: parameter.grad for name, parameter in whole.named_parameters()}
    for name in grads:
        if name.startswith(("up_", "down_")):
            wanted[name] = wanted[name].chunk(ranks)[rank]
        else:
            dist.all_reduce(grads[name])
    for module in (layer, whole):
        module.update_bias(0.25)

    assert got.dropped == want.dropped == 0
    assert torch.equal(layer.selection_bias, whole.selection_bias)
    assert_close(got.output[0], want.output[rank].double(), roundings=3)
    assert_close(loss, want.loss.double(), roundings=3)
    for name, grad in grads.items():
        assert_close(grad, wanted[name].double(), roundings=3)


def save_and_load(device, folder):
    torch.manual_seed(0)
    saved, through_checkpoint, through_file = (small_layer(device, group=dist.group.WORLD) for _ in range(3))
    dcp.save(saved.state_dict(), checkpoint_id=folder)
    state = through_checkpoint.state_dict()
    dcp.load(state, checkpoint_id=folder)
    through_checkpoint.load_state_dict(state)
    torch.save(saved.state_dict(), file := folder / f"{dist.get_rank()}.pt")
    through_file.load_state_dict(torch.load(file))
    for loaded in (through_checkpoint, through_file):
        assert all(map(torch.equal, loaded.parameters(), saved.parameters()))


def test_every_ranks_experts_survive_a_checkpoint(ranks, tmp_path):
    ranks.run(save_and_load, tmp_path)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("per_sequence", [False, True])
def test_module_equals_the_whole_module(ranks, mode, per_sequence):
    ranks.run(compare_modules, mode, per_sequence)


def first_weights_and_dropped(device):
    layer = small_layer(device, group=dist.group.WORLD, capacity_factor=0.5)
    ids = torch.zeros(4, TOP_K, dtype=torch.int32, device=device)
    dropped = layer(torch.ones(4, HIDDEN, device=device), ids=ids, full_output=True).dropped
    return [
        tensor.flatten()[0].item()
        for tensor in (layer.router_weight, layer.shared_up_weight, layer.up_weight, dropped)
    ]


def test_one_seed_gives_one_router_and_different_experts(ranks):
    routers, shared, routed, dropped = zip(*ranks.run(first_weights_and_dropped), strict=True)
    assert (len(set(routers)), len(set(shared)), len(set(routed))) == (1, 1, ranks.size)
    assert dropped == (8 * ranks.size - 4, *[0] * (ranks.size - 1))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "ring"}, "mode needs a process group"),
        ({"capacity_factor": 2.0}, "capacity_factor needs a process group"),
        ({"mode": "tree"}, "mode must be 'ring' or 'all_to_all'"),
        ({"group": mock.Mock(size=lambda: 3)}, "3 ranks must divide num_experts, got 8"),
    ],
)
def test_module_refuses_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        small_layer("cpu", **options)


def test_example_trains_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "expert_parallel.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    printed = subprocess.check_output(
        [
            *torchrun,
            "--nproc-per-node=2",
            example,
            "--mode=all_to_all",
            "--capacity-factor=1.5",
            "--steps=60",
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        text=True,
        timeout=300,
    )
    errors = [float(error) for error in re.findall(r"error (\S+),", printed)]
    assert errors[-1] < 0.6 * errors[0]
