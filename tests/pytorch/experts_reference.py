"""The expert MLP as a plain float64 loop, and random layers to compare on."""

import torch
import torch.nn.functional as F


def gelu_tanh(v):
    return F.gelu(v, approximate="tanh")


GATED = {"swiglu": F.silu, "swiglu_oai": None, "geglu": F.gelu, "geglu_tanh": gelu_tanh}
UNGATED = {
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh,
    "silu": F.silu,
    "relu": F.relu,
    "relu2": lambda v: F.relu(v) ** 2,
}
ACTIVATIONS = [*GATED, *UNGATED]


def activate(h, activation, alpha, limit, interleaved):
    if activation not in GATED:
        return UNGATED[activation](h)
    gate, up = (h[:, 0::2], h[:, 1::2]) if interleaved else h.chunk(2, dim=1)
    if limit or activation == "swiglu_oai":
        limit = limit or 7.0
        # A value at the limit keeps its gradient. PyTorch's releases differ on that in `clamp`.
        gate, up = gate.masked_fill(gate > limit, limit), torch.where(up.abs() > limit, limit * up.sign(), up)
    if activation == "swiglu_oai":
        return gate * torch.sigmoid((alpha or 1.702) * gate) * (up + 1)
    return GATED[activation](gate) * up


def reference(
    x,
    ids,
    weights,
    w_up,
    w_down,
    *,
    b_up=None,
    b_down=None,
    activation="swiglu",
    alpha=None,
    limit=None,
    interleaved=False,
    weight_inputs=False,
    expert_offset=0,
    stored_as=torch.float64,
):
    """Pre-activations are rounded to `stored_as`, which decides the side of a kink that each falls on."""

    def rounded(value):
        return value + (value.to(stored_as).double() - value).detach()

    w_up = torch.cat(w_up, dim=2) if isinstance(w_up, tuple) else w_up
    out = x * 0
    for expert in range(w_down.shape[0]):
        token, choice = torch.where(ids == expert + expert_offset)
        weight = weights[token, choice, None]
        h = (rounded(x[token] * weight) if weight_inputs else x[token]) @ w_up[expert]
        h = rounded(h if b_up is None else h + b_up[expert])
        y = activate(h, activation, alpha, limit, interleaved) @ w_down[expert]
        y = y if b_down is None else y + b_down[expert]
        out = out.index_add(0, token, y if weight_inputs else y * weight)
    return out


def random_ids(tokens, experts, k, device):
    return (torch.randn(tokens, experts) + 0.5 * torch.randn(experts)).topk(k).indices.to(device)


def random_layer(
    device,
    dtype=torch.bfloat16,
    *,
    tokens=256,
    d=256,
    n=128,
    experts=8,
    k=2,
    gated=True,
    bias=False,
    pair=False,
    out_in=True,
    coarse=False,
):
    """Arguments of `experts`, with activations near 1. `out_in` stores weights as nn.Linear does.

    `coarse` values make the first product exact in float32, whatever the order of its sum.
    """

    def draw(*shape, fan_in=1):
        values = torch.randn(shape, device=device) / max(fan_in, 1) ** 0.5
        grid = 16 if fan_in == 1 else 256
        return ((values * grid).round() / grid if coarse else values).to(dtype)

    def weight(fan_in, fan_out):
        if out_in:
            return draw(experts, fan_out, fan_in, fan_in=fan_in).mT
        return draw(experts, fan_in, fan_out, fan_in=fan_in)

    width = 2 * n if gated else n
    return {
        "x": draw(tokens, d),
        "ids": random_ids(tokens, experts, k, device),
        "weights": torch.randint(1, 16, (tokens, k), device=device) / 16,
        "w_up": (weight(d, n), weight(d, n)) if pair else weight(d, width),
        "w_down": weight(n, d),
        **({"b_up": draw(experts, width), "b_down": draw(experts, d)} if bias else {}),
    }


def differentiate(function, layer, grad_out, *, dtype=None, frozen=(), **options):
    """The result of `function`, and the gradient of every float argument that is not frozen, by name."""
    leaves = {}

    def leaf(name, value):
        if isinstance(value, tuple):
            return leaf("w_gate", value[0]), leaf(name, value[1])
        if not value.is_floating_point():
            return value
        value = value.detach().to(dtype or value.dtype)
        return value if name in frozen else leaves.setdefault(name, value.requires_grad_())

    out = function(**{name: leaf(name, value) for name, value in layer.items()}, **options)
    grads = torch.autograd.grad(out, list(leaves.values()), grad_out.to(out.dtype))
    return {"out": out, **dict(zip(leaves, grads, strict=True))}
