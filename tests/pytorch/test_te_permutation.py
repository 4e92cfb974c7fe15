import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import turnout.te.pytorch as te
from tests.pytorch.checks import assert_close

WIDTH = 24


def routed(tokens, experts, device, share=0.3):
    """Tokens go to any number of experts, none included."""
    x, probs = torch.randn(tokens, WIDTH, device=device), torch.rand(tokens, experts, device=device)
    return x.requires_grad_(), probs.requires_grad_(), torch.rand(tokens, experts, device=device) < share


def assert_same_with_gradients(got, want, inputs):
    assert_close(got, want.double(), roundings=2, terms=1.0)
    grad = torch.randn_like(got)
    for ours, theirs in zip(
        *(torch.autograd.grad(y, inputs, grad, retain_graph=True) for y in (got, want)), strict=True
    ):
        assert_close(ours, theirs.double(), roundings=2, terms=1.0)


@pytest.mark.parametrize("spare", [None, 0, 5, -3])
@pytest.mark.parametrize(("tokens", "experts"), [(37, 6), (9, 300), (0, 4)])
def test_a_mask_there_and_back(device, tokens, experts, spare):
    x, probs, mask = routed(tokens, experts, device)
    expert, token = mask.T.nonzero().T
    count = -1 if spare is None else max(len(token) + spare, 0)
    if count >= 0:
        expert, token = expert[:count], token[:count]
    zeros = max(spare or 0, 0)
    rows, by_row, row_id_map = te.moe_permute_with_probs(x, probs, mask.int(), count)
    assert torch.equal(te.moe_permute(x, mask, count)[0], rows)
    assert_same_with_gradients(rows, torch.cat([x[token], x.new_zeros(zeros, WIDTH)]), [x])
    assert_same_with_gradients(by_row, torch.cat([probs[token, expert], x.new_zeros(zeros)]), [probs])
    want = torch.zeros_like(x).index_add(0, token, x[token] * probs[token, expert, None])
    assert_same_with_gradients(te.moe_unpermute(rows, row_id_map, probs, x.shape), want, [x, probs])
    assert_same_with_gradients(te.moe_unpermute(rows * by_row[:, None], row_id_map), want, [x, probs])


@pytest.mark.parametrize("count", [0, 50])
def test_an_index_there_and_back(device, count):
    x, probs, _ = routed(21, 3, device)
    ids = torch.randint(-1, 5, (21, 3), device=device, dtype=torch.int32) * 3000
    slots = [slot for _, slot in sorted((i, slot) for slot, i in enumerate(ids.flatten().tolist()) if i >= 0)]
    slots = torch.tensor(slots[: count or None], device=device)
    rows, row_id_map = te.moe_permute(x, ids, count, map_type="index")
    assert len(rows) == (count or 63)
    assert torch.equal(rows[: len(slots)], x[slots // 3])
    assert not rows[len(slots) :].any()
    want = torch.zeros_like(x).index_add(0, slots // 3, x[slots // 3] * probs.flatten()[slots, None])
    assert_same_with_gradients(te.moe_unpermute(rows, row_id_map, probs, map_type="index"), want, [x, probs])


def test_padding_aligns_each_experts_rows(device):
    x, probs, mask = routed(37, 6, device)
    rows, by_row, row_id_map, offsets, sizes = te.moe_permute_and_pad_with_probs(
        x, probs, mask, mask.sum(0), 8
    )
    assert torch.equal(sizes, (mask.sum(0) + 7) // 8 * 8)
    for group, chosen in zip(rows.split(sizes.tolist()), mask.T, strict=True):
        assert torch.equal(group[: chosen.sum()], x[chosen])
        assert not group[chosen.sum() :].any()
    got = te.moe_unpermute(rows * by_row[:, None], row_id_map, restore_shape=x.shape, pad_offsets=offsets)
    assert_same_with_gradients(got, x * (probs * mask).sum(1, keepdim=True), [x, probs])


@pytest.mark.parametrize("sizes", [[4, 0, 7, 1], [4, 0, 5, 1], [0, 0, 0, 0]])
def test_chunks_are_sorted(device, sizes):
    x, probs, _ = routed(12, 1, device)
    index, probs = [2, 1, 3, 0], probs[:, 0]
    arguments = torch.tensor(sizes, device=device), torch.tensor(index, device=device)
    results = te.moe_sort_chunks_by_index_with_probs(x, probs, *arguments)
    assert torch.equal(te.moe_sort_chunks_by_index(x, *arguments), results[0])
    for got, given in zip(results, (x, probs), strict=True):
        *chunks, rest = given.split([*sizes, 12 - sum(sizes)])
        assert_same_with_gradients(got, torch.cat([*(chunks[i] for i in index), 0 * rest]), [given])


def test_a_mask_costs_rows_only_where_it_is_set():
    x, probs, mask = routed(64, 128, "cpu", share=0.02)
    count, sizes = int(mask.sum()), []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            sizes.extend(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
            return result

    with Recorder():
        rows, _, row_id_map = te.moe_permute_with_probs(x, probs, mask, count)
        te.moe_unpermute(rows, row_id_map, probs).sum().backward()
    assert max(sizes) <= mask.numel() + count


def test_it_compiles_whole():
    x, probs, mask = routed(10, 4, "cpu")

    def there_and_back(x, probs):
        rows, by_row, row_id_map = te.moe_permute_with_probs(x, probs, mask, 40)
        return te.moe_unpermute(rows * by_row[:, None], row_id_map)

    compiled = torch.compile(there_and_back, backend="aot_eager", fullgraph=True)
    assert_same_with_gradients(compiled(x, probs), there_and_back(x, probs), [x, probs])


X, MASK, CHUNKS = torch.ones(4, 8), torch.ones(4, 2, dtype=torch.bool), torch.tensor([1, 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: te.moe_permute(X, MASK, 8, map_type="dense"), ValueError, "map_type must be"),
        (lambda: te.moe_permute(X, MASK[:3], 6), ValueError, "a row for each token"),
        (lambda: te.moe_permute(X, MASK, 8, map_type="index"), TypeError, "must hold integers"),
        (lambda: te.moe_permute_with_probs(X, X, MASK, 8), ValueError, r"probs must have shape \[4, 2\]"),
        (lambda: te.moe_unpermute(X, MASK), ValueError, "come from turnout's moe_permute"),
        (
            lambda: te.moe_unpermute(*te.moe_permute(X, MASK), restore_shape=(5, 8)),
            ValueError,
            "restore_shape",
        ),
        (lambda: te.moe_sort_chunks_by_index(X, torch.tensor([3, 2]), CHUNKS), ValueError, "must count rows"),
        (lambda: te.moe_sort_chunks_by_index(X, CHUNKS, torch.tensor([1, 1])), ValueError, "each chunk once"),
    ],
)
def test_what_is_wrong_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
