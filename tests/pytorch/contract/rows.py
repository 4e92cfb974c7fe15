"""The table's entries for the plan and for the gathers and sums of rows."""

import torch

from tests.pytorch.contract.problem import Operation
from tests.pytorch.contract.values import (
    coarse,
    expert_ids,
    extremes,
    hide,
    routing_weights,
    scalar,
    some,
    with_extremes,
)
from tests.pytorch.rows_reference import reference_combine, reference_gather_reduce, reference_plan
from turnout.torch import Plan, combine, dispatch, plan, ragged_gather, ragged_gather_reduce

OFFSET = 2


def build_plan(case):
    offset = OFFSET + case.seed % 3
    ids = expert_ids(case, offset)[0]
    return {"ids": ids, "num_experts": case.experts, "expert_offset": scalar(case, "expert_offset", offset)}


def plan_reference(case, ids, num_experts, expert_offset):
    return Plan(*reference_plan(ids, num_experts, expert_offset))._asdict()


def planned(case):
    """A plan's tensors, the slots that it keeps, and the rows of those."""
    ids, kept = expert_ids(case, OFFSET)
    order, position, _ = reference_plan(ids, case.experts, OFFSET)
    return {"order": order, "position": position}, kept, torch.arange(len(order)) < kept.sum()


def build_dispatch(case):
    routes, kept, used = planned(case)
    x, grad_out = coarse(case, case.tokens, case.width), coarse(case, len(used), case.width)
    return {"x": hide(x, kept.any(1)), **routes, "grad_out": hide(grad_out, used)}


def dispatch_reference(case, x, order, position):
    token, choice = torch.where(position >= 0)
    return x.new_zeros(len(order), x.shape[1]).index_copy(0, position[token, choice].long(), x[token])


def build_combine(case):
    routes, kept, used = planned(case)
    return {
        "rows": hide(coarse(case, len(used), case.width), used),
        **routes,
        "weights": hide(routing_weights(case, *kept.shape), kept),
        "grad_out": hide(coarse(case, case.tokens, case.width), kept.any(1)),
    }


def corrupt_plan(arguments):
    """The first rows and their slots point outside each other."""
    order, position = arguments["order"].clone(), arguments["position"].clone()
    bad = torch.tensor([len(order), 2**31 - 1, -(2**31)], dtype=torch.int32)
    lost = (position >= 0) & (position < len(bad))
    order[: len(bad)] = position[lost] = bad
    return {"order": order, "position": position}, {"position": position.where(~lost, -1)}


def entries(case, kept):
    rows = case.tokens + 1
    indices = torch.randint(rows, kept.shape, dtype=case.index_dtype)
    arguments = {
        "x": hide(coarse(case, rows, case.width), torch.isin(torch.arange(rows), indices[kept])),
        "indices": with_extremes(indices, kept),
    }
    if case.pick("weighted", [True, False]):
        arguments["weights"] = hide(routing_weights(case, len(kept)), kept)
    return arguments


def build_gather(case):
    count = case.tokens * case.k
    margins = torch.randint(count // 4 + 1, (2,)) * case.outsiders
    start, end = int(margins[0]), count - int(margins[1])
    kept = (torch.arange(count) >= start) & (torch.arange(count) < end)
    return entries(case, kept) | {
        "start": scalar(case, "start", start),
        "end": scalar(case, "end", end),
        "grad_out": hide(coarse(case, count, case.width), kept),
    }


def gather_reference(case, x, indices, start, end, weights=None):
    places = torch.arange(len(indices))
    return gather_reduce_reference(case, x, indices, (places >= start) & (places < end), 1, weights)


def build_gather_reduce(case):
    group_size = max(case.k, 1)
    valid = some(case, case.tokens, group_size)
    return {"weights": None, **entries(case, valid.flatten())} | {
        "valid": valid.flatten(),
        "group_size": group_size,
        "grad_out": hide(coarse(case, case.tokens, case.width), valid.any(1)),
    }


def gather_reduce_reference(case, x, indices, valid, group_size, weights=None):
    weights = x.new_ones(len(indices)) if weights is None else weights
    return reference_gather_reduce(x, indices, weights, valid & (indices >= 0), group_size)


def corrupt_indices(arguments):
    indices = arguments["indices"].clone()
    rows = len(arguments["x"])
    indices[::4], indices[1::8] = rows, -1
    return {"indices": indices}, {"indices": indices.where((indices >= 0) & (indices < rows), -1)}


def corrupt_range(arguments):
    bad, clamped = corrupt_indices(arguments)
    start, end = extremes(bad["indices"].dtype)[:2]
    finite = {name: arguments[name].nan_to_num(1) for name in ("weights", "grad_out")}
    return bad | finite | {"start": start, "end": end}, clamped | finite | {
        "start": 0,
        "end": len(bad["indices"]),
    }


OPERATIONS = [
    Operation(
        "plan",
        build_plan,
        lambda **arguments: plan(**arguments)._asdict(),
        plan_reference,
        has_ids=True,
        past_limit=({"experts": 8193}, "at most 8192, got 8193"),
    ),
    Operation(
        "dispatch",
        build_dispatch,
        lambda x, order, position: dispatch(x, Plan(order, position, None)),
        dispatch_reference,
        has_ids=True,
        corrupt=corrupt_plan,
    ),
    Operation(
        "combine",
        build_combine,
        lambda rows, order, position, weights: combine(rows, Plan(order, position, None), weights),
        lambda case, rows, order, position, weights: reference_combine(rows, position, weights),
        has_ids=True,
        corrupt=corrupt_plan,
    ),
    Operation("ragged_gather", build_gather, ragged_gather, gather_reference, corrupt=corrupt_range),
    Operation(
        "ragged_gather_reduce",
        build_gather_reduce,
        ragged_gather_reduce,
        gather_reduce_reference,
        corrupt=corrupt_indices,
    ),
]
