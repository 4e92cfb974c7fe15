"""The expert MLP as its peers compute it, with the arguments of `turnout.torch.experts`."""

import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from turnout.bench.workloads import Layer, normal
from turnout.torch import _private


def swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=-1)
    return F.silu(gate) * up


def gpt_oss_gate(gate_up: Tensor) -> Tensor:
    gate, up = gate_up[:, ::2].clamp(max=7), gate_up[:, 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def torch_experts(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    w_up: Tensor,
    w_down: Tensor,
    b_up: Tensor | None = None,
    b_down: Tensor | None = None,
    *,
    gate: Callable[[Tensor], Tensor] = swiglu,
) -> Tensor:
    """Sort, index, `torch._grouped_mm` and a weighted sum. Nothing waits for the host."""
    tokens, top_k = ids.shape
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(len(w_up), device=x.device)
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    position = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))

    def project(rows: Tensor, w: Tensor, bias: Tensor | None) -> Tensor:
        product: Tensor = _private.grouped_mm(rows, w, ends)
        # As a product, so that the gradient of the bias is summed in float32.
        return product if bias is None else product + (sorted_ids[:, None] == experts).to(bias.dtype) @ bias

    rows = project(gate(project(x[order // top_k], w_up, b_up)), w_down, b_down)
    return (rows[position].view(tokens, top_k, -1) * weights.to(x.dtype)[..., None]).sum(1)


def torch_shard(x: Tensor, ids: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """The same for the first experts of a larger layer. The host waits to learn how many slots they have."""
    token, choice = torch.where(ids < len(w_up))
    local_ids, local_weights = ids[token, choice, None], weights[token, choice, None]
    return torch.zeros_like(x).index_add(
        0, token, torch_experts(x[token], local_ids, local_weights, w_up, w_down)
    )


def sonic_experts(x: Tensor, ids: Tensor, weights: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    """SonicMoE, which takes one list entry for each slot and weights as [out, in, experts]."""
    sonicmoe = importlib.import_module("sonicmoe")
    token_of_slot = torch.arange(ids.numel(), device=x.device, dtype=torch.int32) // ids.shape[1]
    y: Tensor = sonicmoe.moe_general_routing_inputs(
        *(x, weights.flatten(), token_of_slot, ids.flatten().int()),
        *(w_up.permute(2, 1, 0), None, w_down.permute(2, 1, 0), None),
        E=len(w_up),
        stream_id=torch.cuda.current_stream().cuda_stream,
        activation_type=sonicmoe.enums.ActivationType.SWIGLU,
        concat_layout=True,
    )[0]
    return y


def dense_bound(layer: Layer, w_up: Tensor, w_down: Tensor) -> Callable[[], None]:
    """The six products of a step in cuBLAS, on equal groups, with no gather, activation or combine."""
    x, gate_up, hidden, grad_y = (
        normal(layer.experts, layer.slots // layer.experts, columns, device=w_up.device)
        for columns in (layer.hidden, 2 * layer.width, layer.width, layer.hidden)
    )
    projections = [(x, w_up.detach(), gate_up), (hidden, w_down.detach(), grad_y)]

    def step() -> None:
        for rows, w, grad in projections:
            torch.bmm(rows, w)
            torch.bmm(grad, w.mT)
            torch.bmm(grad.mT, rows)

    return step
