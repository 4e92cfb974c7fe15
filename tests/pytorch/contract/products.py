"""The table's entries for the matrix products and the expert MLP."""

from dataclasses import replace

import torch

from tests.pytorch import experts_reference
from tests.pytorch.contract.problem import Operation
from tests.pytorch.contract.values import (
    coarse,
    corrupt_sizes,
    expert_ids,
    group_sizes,
    hide,
    routing_weights,
    scalar,
    weight,
)
from tests.pytorch.experts_reference import ACTIVATIONS, GATED
from turnout.torch import experts, grouped_gemm, grouped_mm, sorted_experts

TOO_MANY_GROUPS = ({"experts": 8193, "width": 8, "inner": 8}, "8192.* got 8193")


def groups_among_others(case):
    """With outsiders, there is a group on each side of the local ones, and there are spare rows."""
    others = int(case.outsiders)
    sizes = group_sizes(case, case.experts + 2 * others, case.tokens - case.tokens // 8 * others)
    rows = torch.arange(case.tokens)
    return sizes, (rows >= sizes[:others].sum()) & (rows < sizes[: others + case.experts].sum())


def build_grouped(case):
    sizes, local = groups_among_others(case)
    return {
        "x": hide(coarse(case, case.tokens, case.width), local),
        "w": weight(case, case.experts, case.width, case.inner),
        "group_sizes": sizes,
        "group_offset": scalar(case, "group_offset", int(case.outsiders)),
        **({"bias": coarse(case, case.experts, case.inner)} if case.pick("bias", [True, False]) else {}),
        "out_dtype": case.pick("out_dtype", [None, None, torch.float32]),
        "grad_out": hide(coarse(case, case.tokens, case.inner), local),
    }


def grouped_reference(case, x, w, group_sizes, group_offset=0, bias=None, out_dtype=None):
    begins = [0, *group_sizes.cumsum(0).tolist()][group_offset:]
    out = x.new_zeros(len(x), w.shape[2])
    for group in range(len(w)):
        rows = slice(begins[group], begins[group + 1])
        out[rows] = x[rows] @ w[group] + (0 if bias is None else bias[group])
    return out


def corrupt_grouped(arguments):
    bad, clamped = corrupt_sizes(arguments["group_sizes"], len(arguments["x"]))
    finite = {name: arguments[name].nan_to_num(0) for name in ("x", "grad_out")}
    return finite | {"group_sizes": bad}, {"group_sizes": clamped}


def build_grouped_mm(case):
    ends = group_sizes(case, case.experts, case.tokens - case.tokens // 8 * case.outsiders).cumsum(0)
    local = torch.arange(case.tokens) < ends[-1]
    return {
        "mat_a": hide(coarse(case, case.tokens, case.width), local),
        "mat_b": weight(case, case.experts, case.width, case.inner),
        "offs": ends.to(case.index_dtype),
        "grad_out": hide(coarse(case, case.tokens, case.inner), local),
    }


def grouped_mm_reference(case, mat_a, mat_b, offs):
    return grouped_reference(case, mat_a, mat_b, offs.diff(prepend=offs.new_zeros(1)))


def corrupt_ends(arguments):
    bad, clamped = arguments["offs"].clone(), arguments["offs"].clone()
    bad[-1], clamped[-1] = torch.iinfo(bad.dtype).max, len(arguments["mat_a"])
    finite = {name: arguments[name].nan_to_num(0) for name in ("mat_a", "grad_out")}
    return finite | {"offs": bad}, {"offs": clamped}


def build_experts(case):
    activation = case.pick("activation", ACTIVATIONS)
    gates = case.pick("gates", ["first", "interleaved", "pair"]) if activation in GATED else None
    count, d, n = case.experts, case.width, case.inner
    up = 2 * n if gates else n
    offset = (2 + case.seed % 3) * case.outsiders
    ids, kept = expert_ids(case, offset)
    arguments = {
        "x": hide(coarse(case, case.tokens, d), kept.any(1)),
        "w_up": weight(case, count, d, n if gates == "pair" else up),
        "w_down": weight(case, count, n, d),
        **({"w_gate": weight(case, count, d, n)} if gates == "pair" else {}),
        "ids": ids,
        "weights": hide(routing_weights(case, *ids.shape), kept),
        "expert_offset": scalar(case, "expert_offset", offset),
        "activation": activation,
        "interleaved": gates == "interleaved",
        "weight_inputs": case.pick("weight_inputs", [False, False, True]),
        "grad_out": hide(coarse(case, case.tokens, d, fan_in=d), kept.any(1)),
    }
    if case.pick("bias", [True, False]):
        arguments |= {"b_up": coarse(case, count, up), "b_down": coarse(case, count, d)}
    return arguments


def call_experts(w_up, w_gate=None, **arguments):
    return experts(w_up=w_up if w_gate is None else (w_gate, w_up), **arguments)


def experts_loop(case, w_up, w_gate=None, **arguments):
    w_up = w_up if w_gate is None else (w_gate, w_up)
    return experts_reference.reference(w_up=w_up, stored_as=case.dtype, **arguments)


def build_adapted_experts(case):
    """An adapter leaves the pre-activations inexact, so the activation is one with no kink."""
    activation = case.pick("smooth_activation", ["swiglu", "geglu_tanh", "gelu", "silu"])
    arguments = build_experts(replace(case, options={"activation": activation} | case.options))
    dtype = case.pick("adapter_dtype", [torch.float32, case.dtype])
    most, up = case.pick("rank", [16, 3, 24, 40]), case.inner * (2 if arguments["activation"] in GATED else 1)
    for half, fan_in, rank, fan_out in (
        ("up", case.width, most, up),
        ("down", case.inner, most - 1, case.width),
    ):
        arguments[f"lora_{half}_a"] = weight(case, case.experts, fan_in, rank).to(dtype)
        arguments[f"lora_{half}_b"] = weight(case, case.experts, rank, fan_out).to(dtype)
    return arguments


def call_adapted_experts(lora_up_a, lora_up_b, lora_down_a, lora_down_b, **arguments):
    return call_experts(
        lora_up=(lora_up_a, lora_up_b, 0.5), lora_down=(lora_down_a, lora_down_b, 0.25), **arguments
    )


def adapted_experts_loop(
    case, w_up, w_down, lora_up_a, lora_up_b, lora_down_a, lora_down_b, w_gate=None, **arguments
):
    w_up = w_up if w_gate is None else torch.cat([w_gate, w_up], dim=2)
    merged = {"w_up": w_up + 0.5 * lora_up_a @ lora_up_b, "w_down": w_down + 0.25 * lora_down_a @ lora_down_b}
    return experts_loop(case, **merged, **arguments)


def build_mapped_experts(case):
    """The local experts are every other one of a larger layer, from the last to the first."""
    arguments = build_experts(case)
    local = arguments["ids"] - int(arguments.pop("expert_offset"))
    kept = (local >= 0) & (local < case.experts)
    total = 2 * case.experts + 1
    expert_map = torch.full((total,), -1, dtype=torch.int32)
    expert_map[1::2] = torch.arange(case.experts).flip(0)
    limits = torch.iinfo(local.dtype)
    outsiders = torch.tensor([0, -1, total, 2, limits.max, limits.min], dtype=local.dtype)
    outsiders = outsiders[torch.randint(len(outsiders), local.shape)]
    ids = torch.where(kept, total - 2 - 2 * local, outsiders)
    return arguments | {"ids": ids, "expert_map": expert_map, "total_experts": total}


def mapped_experts_loop(case, ids, expert_map, total_experts, **arguments):
    known = (ids >= 0) & (ids < total_experts)
    return experts_loop(case, ids=torch.where(known, expert_map[ids * known], -1), **arguments)


def build_sorted_experts(case):
    arguments = build_experts(replace(case, outsiders=False, k=1))
    sizes, local = groups_among_others(case)
    x, weights, _ = (arguments.pop(name) for name in ("x", "weights", "ids"))
    arguments["expert_offset"] = scalar(case, "expert_offset", int(case.outsiders))
    arguments |= {"group_sizes": sizes, "grad_out": hide(arguments["grad_out"], local)}
    if case.pick("row_weights", [True, False]):
        arguments["row_weights"] = hide(weights[:, 0].clone(), local)
    return {"rows": hide(x, local)} | arguments


def call_sorted_experts(w_up, w_gate=None, **arguments):
    return sorted_experts(w_up=w_up if w_gate is None else (w_gate, w_up), **arguments)


def sorted_experts_loop(case, rows, group_sizes, row_weights=None, **arguments):
    ids = torch.searchsorted(group_sizes.cumsum(0), torch.arange(len(rows)), right=True)
    weights = rows.new_ones(len(rows)) if row_weights is None else row_weights
    return experts_loop(case, x=rows, ids=ids[:, None], weights=weights[:, None], **arguments)


def corrupt_sorted_experts(arguments):
    bad, clamped = corrupt_sizes(arguments["group_sizes"], len(arguments["rows"]))
    finite = {
        name: arguments[name].nan_to_num(0) for name in arguments.keys() & {"rows", "row_weights", "grad_out"}
    }
    return finite | {"group_sizes": bad}, {"group_sizes": clamped}


OPERATIONS = [
    Operation(
        "grouped_gemm",
        build_grouped,
        grouped_gemm,
        grouped_reference,
        is_product=True,
        corrupt=corrupt_grouped,
        past_limit=TOO_MANY_GROUPS,
    ),
    Operation(
        "grouped_mm",
        build_grouped_mm,
        grouped_mm,
        grouped_mm_reference,
        is_product=True,
        is_adapter=True,
        corrupt=corrupt_ends,
    ),
    Operation(
        "experts",
        build_experts,
        call_experts,
        experts_loop,
        roundings=4,  # A gradient is rounded as G, as dH, as a row of dX and as their sum.
        is_product=True,
        has_ids=True,
        past_limit=TOO_MANY_GROUPS,
    ),
    Operation(
        "experts-lora",
        build_adapted_experts,
        call_adapted_experts,
        adapted_experts_loop,
        noise=0.02,  # A line of an adapter's gradient can be a multiple of one dot product, which may cancel.
        is_product=True,
        has_ids=True,
    ),
    Operation(
        "experts-mapped",
        build_mapped_experts,
        call_experts,
        mapped_experts_loop,
        roundings=4,
        is_product=True,
        has_ids=True,
    ),
    Operation(
        "sorted_experts",
        build_sorted_experts,
        call_sorted_experts,
        sorted_experts_loop,
        roundings=4,
        is_product=True,
        corrupt=corrupt_sorted_experts,
        past_limit=TOO_MANY_GROUPS,
    ),
]
