"""The router's entries of the table."""

import torch

from tests.pytorch import router_reference as reference
from tests.pytorch.contract.problem import Operation
from tests.pytorch.contract.values import coarse, expert_ids, hide, some
from tests.pytorch.router_reference import SCORES
from turnout.te.pytorch import router as te
from turnout.torch import balance_loss, route, update_bias, z_loss

TOO_MANY_EXPERTS = ({"experts": 4097}, "4096 experts, got 4097")


def logits_and_mask(case):
    experts = max(case.experts, 2)
    logits = (torch.randn(case.tokens, experts) + torch.linspace(-1, 1, experts)[torch.randperm(experts)]).to(
        case.dtype
    )
    mask = some(case, case.tokens)
    return {"logits": hide(logits, mask), "mask": mask} if case.outsiders else {"logits": logits}


def choices(case):
    return min(max(case.k, 1), max(case.experts, 2))


def real_rows(logits, mask):
    return logits if mask is None else logits[mask]


def build_route(case):
    arguments = logits_and_mask(case)
    experts, k = arguments["logits"].shape[1], choices(case)
    if case.pick("bias", [True, False]):
        arguments["bias"] = torch.randn(experts) / 10
        if case.pick("groups", [True, False]) and experts % 4 == 0 and k <= experts // 2:
            arguments |= {"num_groups": 4, "group_topk": 2, "group_score_top": min(2, experts // 4)}
    return arguments | {
        "k": k,
        "score": case.pick("score", SCORES[::-1]),
        "normalize": case.pick("normalize", [True, False]) and k > 1,  # One normalized weight is a constant.
        "scale": 2.5,
        "grad_out": torch.randn(case.tokens, k),
    }


def build_given_route(case):
    arguments = logits_and_mask(case)
    k = choices(case)
    ids = expert_ids(case, 0)[0][:, :k] if case.k else torch.zeros(case.tokens, k, dtype=case.index_dtype)
    score = case.pick("score", SCORES[1:])
    return arguments | {"k": k, "ids": ids, "score": score, "grad_out": torch.randn(case.tokens, k)}


def call_route(**arguments):
    ids, weights, counts = route(**arguments)
    return {"out": weights, "ids": ids, "counts": counts}


def route_reference(case, logits, k, score, normalize=False, scale=1.0, mask=None, ids=None, **choosing):
    experts = logits.shape[1]
    ids = reference.choose(logits, k, score, **choosing) if ids is None else ids
    ids = ids.where((ids >= 0) & (ids < experts) & (True if mask is None else mask[:, None]), -1)
    weights = reference.weigh(logits, ids, score, normalize, scale)
    return {"out": weights, "ids": ids, "counts": reference.count(ids, experts)}


def build_balance(case):
    arguments = logits_and_mask(case)
    experts, k = arguments["logits"].shape[1], choices(case)
    real = len(real_rows(arguments["logits"], arguments.get("mask")))
    if case.pick("total", [True, False]):
        arguments["total_tokens"] = torch.tensor(real + 1 + case.seed % 5, dtype=case.index_dtype)
    # Even counts have no gradient, only rounding errors.
    if case.pick("counts", [False, True]) or 2 * k > experts or experts < 4:
        arguments["counts"] = (torch.randperm(experts) * (1 + case.tokens * k // experts**2)).to(
            case.index_dtype
        )
    score = case.pick("score", SCORES[1:])
    return arguments | {"k": k, "score": score, "grad_out": torch.tensor(case.tokens + 1.0)}


def balance_reference(case, logits, k, score, mask=None, counts=None, total_tokens=None):
    return reference.balance(real_rows(logits, mask), k, score, counts, total_tokens)


def build_z(case):
    return logits_and_mask(case) | {"coeff": 0.5, "grad_out": torch.tensor(case.tokens + 1.0)}


def z_reference(case, logits, coeff, mask=None):
    squares = real_rows(logits, mask).logsumexp(-1).square()
    return coeff * squares.sum() / max(len(squares), 1)


def build_bias_update(case):
    counts = torch.randint(9, (case.tokens, case.experts), dtype=case.index_dtype)
    return {"bias": coarse(case, *counts.shape), "counts": counts, "rate": 0.25}


def bias_reference(case, bias, counts, rate):
    return bias + rate * (counts.sum(-1, keepdim=True) - counts * counts.shape[-1]).sign()


def distinct(case, tokens, experts):
    """A row of equal values would give normalized scores no gradient, only rounding errors."""
    return (torch.rand(tokens, experts).argsort() * 4 / 2 ** experts.bit_length() - 1).to(case.dtype)


def build_dense(case):
    logits = torch.randn(case.tokens, max(case.experts, 2)).to(case.dtype)
    score = case.pick("score", ["softmax", "sigmoid"])
    return {
        "logits": logits,
        "topk": choices(case),
        "score": score,
        "grad_out": distinct(case, *logits.shape),
    }


def call_dense_route(logits, topk, score):
    weights, chosen = te.fused_topk_with_score_function(logits, topk, True, None, None, None, score, None)
    return {"out": weights, "map": chosen}


def as_map(logits, ids):
    return torch.zeros_like(logits, dtype=torch.bool).scatter(1, ids, True)


def dense_route_reference(case, logits, topk, score):
    ids = reference.choose(logits, topk, score)
    weights = reference.weigh(logits, ids, score, normalize=score == "sigmoid" and topk > 1)
    return {"out": torch.zeros_like(logits).scatter(1, ids, weights), "map": as_map(logits, ids)}


def call_probabilities(logits, topk, score):
    chosen, probabilities = te.fused_compute_score_for_moe_aux_loss(logits, topk, score)
    return {"out": probabilities, "map": chosen}


def probabilities_reference(case, logits, topk, score):
    chosen = as_map(logits, reference.choose(logits, topk))
    return {"out": reference.probabilities(logits, score), "map": chosen}


def build_dense_balance(case):
    return {
        "probs": torch.rand(case.tokens, case.experts).to(case.dtype),
        "tokens_per_expert": torch.randint(1, 9, (case.experts,), dtype=case.index_dtype),
        "total_num_tokens": torch.tensor(case.tokens + 1 + case.seed % 5, dtype=case.index_dtype),
        "num_experts": case.experts,
        "topk": 1,
        "coeff": (case.tokens + 1) / case.experts**2,
        "grad_out": torch.tensor(case.tokens + 1.0).to(case.dtype),
    }


def dense_balance_reference(case, probs, tokens_per_expert, total_num_tokens, num_experts, topk, coeff):
    return coeff * num_experts * (probs * tokens_per_expert).sum() / (topk * total_num_tokens.long() ** 2)


# A gradient of normalized scores is a difference, which counts as a second rounding.
OPERATIONS = [
    Operation("route", build_route, call_route, route_reference, 2, ("bias",), past_limit=TOO_MANY_EXPERTS),
    Operation("route-given", build_given_route, call_route, route_reference, 2, has_ids=True),
    Operation("balance_loss", build_balance, balance_loss, balance_reference, 2, past_limit=TOO_MANY_EXPERTS),
    Operation("z_loss", build_z, z_loss, z_reference, past_limit=TOO_MANY_EXPERTS),
    Operation("update_bias", build_bias_update, update_bias, bias_reference),
    # TransformerEngine's functions that have kernels of their own.
    Operation(
        "fused_topk_with_score_function",
        build_dense,
        call_dense_route,
        dense_route_reference,
        2,
        is_adapter=True,
    ),
    Operation(
        "fused_compute_score_for_moe_aux_loss",
        build_dense,
        call_probabilities,
        probabilities_reference,
        2,
        is_adapter=True,
    ),
    Operation(
        "fused_moe_aux_loss",
        build_dense_balance,
        te.fused_moe_aux_loss,
        dense_balance_reference,
        is_adapter=True,
    ),
]
