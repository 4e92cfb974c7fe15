"""The installed package, beside PyTorch alone: a layer and its gradients against plain PyTorch."""

import torch

from turnout.torch import experts, route


def ours(x, router, w_up, w_down):
    routing = route(x @ router, k=2)
    return experts(x, routing.ids, routing.weights, w_up, w_down)


def plain(x, router, w_up, w_down):
    logits, ids = (x @ router).topk(2)
    gate, up = torch.einsum("td,tkdh->tkh", x, w_up[ids]).chunk(2, -1)
    return torch.einsum("tk,tkn,tknd->td", logits.softmax(-1), gate * gate.sigmoid() * up, w_down[ids])


def results(layer, inputs):
    out = layer(*inputs)
    return out, torch.autograd.grad(out.square().sum(), inputs)


torch.manual_seed(0)
shapes = [(100, 32), (32, 4), (4, 32, 48), (4, 24, 32)]
inputs = [(torch.randn(shape) / 3).requires_grad_() for shape in shapes]
torch.testing.assert_close(results(ours, inputs), results(plain, inputs), rtol=1e-4, atol=1e-4)
