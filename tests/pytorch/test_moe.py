import copy
import math

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from tests.pytorch import router_reference as reference
from tests.pytorch.checks import assert_close
from turnout.torch import MoE, balance_loss, update_bias, z_loss
from turnout.torch._presets import PRESETS

EVERYTHING = {
    "router_bias": True,
    "selection_bias": True,
    "expert_bias": True,
    "shared_size": 24,
    "shared_gate": True,
}


def small(device="cpu", **options):
    return MoE(32, 16, 8, 2, device=device, **options)


def randomize(layer):
    for tensor in layer.state_dict().values():
        tensor.normal_(std=0.2 if tensor.dim() > 1 else 0.02)
    return layer


def gated(h, options):
    gate, up = (h[..., ::2], h[..., 1::2]) if options.get("interleaved") else h.chunk(2, -1)
    if options.get("activation") == "swiglu_oai":
        gate = gate.clamp(max=7)
        return (up.clamp(-7, 7) + 1) * gate * (1.702 * gate).sigmoid()
    limit = options.get("limit", math.inf)
    return functional.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)


def layer_reference(x, state, options):
    """Of tokens [T, d], with every slot's weights gathered."""
    logits = functional.linear(x, state["router_weight"], state.get("router_bias"))
    choosing = {
        name: options[name]
        for name in ["score", "num_groups", "group_topk", "group_score_top"]
        if name in options
    }
    ids = reference.choose(logits, options["k"], bias=state.get("selection_bias"), **choosing)
    weighing = {name: options[name] for name in ["score", "normalize", "scale"] if name in options}
    weights = reference.weigh(logits, ids, **weighing)[..., None]
    before, after = (weights, 1) if options.get("weight_inputs") else (torch.ones_like(weights), weights)

    def product(name, rows):
        result = torch.einsum("tki,tkoi->tko", rows, state[f"{name}_weight"][ids])
        return result + state[f"{name}_bias"][ids] if f"{name}_bias" in state else result

    y = (after * product("down", gated(product("up", before * x[:, None]), options))).sum(1)
    if "shared_up_weight" not in state:
        return y
    shared = gated(x @ state["shared_up_weight"].T, options) @ state["shared_down_weight"].T
    return y + shared * (
        (x @ state["shared_gate_weight"].T).sigmoid() if "shared_gate_weight" in state else 1
    )


@pytest.mark.parametrize("name", PRESETS)
def test_presets_match_the_reference(device, name):
    sizes = {"hidden_size": 32, "expert_size": 16, "shared_size": 24 * ("shared_size" in PRESETS[name])}
    layer = randomize(MoE.from_preset(name, device=device, **sizes))
    x = torch.randn(2, 9, 32, device=device, requires_grad=True)
    state = {key: value.cpu().double().requires_grad_() for key, value in layer.state_dict().items()}
    exact = x.detach().cpu().double().requires_grad_()
    want = layer_reference(exact.flatten(0, 1), state, PRESETS[name]).view(x.shape)
    y = layer(x)
    assert_close(y, want)
    upstream = torch.randn_like(y)
    y.backward(upstream)
    want.backward(upstream.to(want))
    assert_close(x.grad, exact.grad, roundings=2)
    for key, parameter in layer.named_parameters():
        torch.testing.assert_close(
            parameter.grad.to(want), state[key].grad, rtol=1e-5, atol=1e-5 * state[key].grad.abs().max()
        )


def test_full_size_preset_on_the_meta_device():
    with torch.device("meta"):
        layer = MoE.from_preset("deepseek-v3", dtype=torch.bfloat16)
        assert layer(torch.empty(3, 7168, dtype=torch.bfloat16)).shape == (3, 7168)
    assert sum(parameter.numel() for parameter in layer.parameters()) == 257 * 3 * 7168 * 2048 + 256 * 7168


def test_losses_are_returned_and_cannot_be_forgotten(device):
    layer = small(device, score="sigmoid", balance_coeff=0.01, per_sequence=True, z_coeff=0.001)
    x = torch.randn(2, 9, 32, device=device)
    result = layer(x, full_output=True)
    logits = x @ layer.router_weight.T
    want = (
        balance_loss(logits, 2, score="sigmoid", coeff=0.01, per_sequence=True),
        z_loss(logits, coeff=0.001),
    )
    torch.testing.assert_close((result.balance_loss, result.z_loss, result.loss), (*want, sum(want)))
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, layer.router_weight) for loss in (result.loss, sum(want)))
    )
    with pytest.raises(ValueError, match="needs full_output=True"):
        layer(x)
    assert torch.equal(layer.eval()(x), result.output)


def test_absent_losses_can_be_added_to_separately():
    result = small()(torch.randn(3, 32), full_output=True)
    result.balance_loss.add_(1)
    assert (result.z_loss, result.loss) == (0, 0)


def test_padding_counts_towards_nothing(device):
    layer = randomize(small(device, balance_coeff=0.1, z_coeff=0.1, **EVERYTHING))
    mask = (torch.arange(20) % 3 > 0).to(device)
    x = torch.randn(20, 32, device=device).where(mask[:, None], math.nan)
    padded, packed = layer(x, mask=mask, full_output=True), layer(x[mask], full_output=True)
    assert not padded.output[~mask].any()
    assert torch.equal(padded.counts, packed.counts)
    gradients = [
        torch.autograd.grad(r.output.sum() + r.loss, list(layer.parameters())) for r in (padded, packed)
    ]
    torch.testing.assert_close(*gradients)


def test_routing_from_the_caller(device):
    layer = small(device)
    x = torch.randn(2, 9, 32, device=device)
    first = layer(x, full_output=True)
    assert torch.equal(layer(x, ids=first.ids.long()), first.output)
    weights = first.weights.detach().requires_grad_()
    replayed = layer(x, ids=first.ids, weights=weights, full_output=True)
    assert torch.equal(replayed.output, first.output)
    assert torch.equal(replayed.counts, first.counts)
    replayed.output.sum().backward()
    assert weights.grad.all()
    assert layer.router_weight.grad is None

    hashed = torch.stack([torch.arange(18) % 3, torch.full((18,), -1)], -1).view(2, 9, 2).to(device)
    assert layer(x, ids=hashed, full_output=True).counts.tolist() == [6, 6, 6, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("reentrant", [False, True])
def test_bias_update_counts_each_microbatch_once(device, reentrant):
    layer = small(device, score="sigmoid", selection_bias=True)
    batches = [torch.randn(tokens, 32, device=device, requires_grad=True) for tokens in (40, 50)]
    layer.eval()
    counts = sum(layer(x, full_output=True).counts for x in batches)
    layer.train()
    checkpoint(layer, batches[0], use_reentrant=reentrant).sum().backward()
    layer(batches[1]).sum().backward()
    assert layer.expert_load().tolist() == counts.tolist()
    assert not layer.selection_bias.any()
    for _ in range(2):  # The second has no load to go by.
        layer.update_bias(0.5)
        assert torch.equal(layer.selection_bias, update_bias(torch.zeros(8, device=device), counts, 0.5))


def test_bias_updates_even_out_the_load():
    layer = small(score="sigmoid", selection_bias=True)
    x = torch.randn(256, 32) + 1
    loads = []
    for _ in range(60):
        loads.append(layer(x, full_output=True).counts.max())
        layer.update_bias(0.01)
    assert loads[0] > 2 * 64
    assert loads[-1] < 1.3 * 64


def test_selection_bias_stays_float32(device):
    layer = small(selection_bias=True)
    layer.selection_bias.fill_(1.001)
    layer.to(device, torch.bfloat16)
    assert layer.up_weight.dtype == torch.bfloat16
    assert torch.equal(layer.selection_bias, torch.full((8,), 1.001, device=device))

    empty = small("meta", selection_bias=True)
    empty.load_state_dict({key: value.bfloat16() for key, value in layer.state_dict().items()}, assign=True)
    assert empty.selection_bias.dtype == torch.float32
    empty(torch.randn(5, 32).to(device, torch.bfloat16))
    empty.update_bias()
    assert (empty.selection_bias != 1).any()


def test_selection_bias_outlives_a_cast_of_its_data():
    layer = small(selection_bias=True)
    layer.selection_bias.fill_(1.001)
    layer = copy.deepcopy(layer)
    layer.selection_bias.data = layer.selection_bias.bfloat16()  # As FSDP1 and DDP do.
    layer.selection_bias[0] = 2
    assert torch.equal(layer.state_dict()["selection_bias"], torch.tensor([2] + [1.001] * 7))


def test_router_stays_float32(device):
    whole = randomize(small(device, router_bias=True))
    layer = small(router_bias=True, router_dtype=torch.float32)
    layer.load_state_dict(whole.state_dict())
    layer(torch.randn(3, 32)).sum().backward()
    layer.to(device, torch.bfloat16)
    assert torch.equal(layer.router_weight, whole.router_weight)
    x = torch.randn(50, 32).to(device, torch.bfloat16)
    result = layer(x, full_output=True)
    result.output.sum().backward()
    assert torch.equal(result.weights, whole(x.float(), full_output=True).weights)

    born = small("meta", router_bias=True, router_dtype=torch.float32, dtype=torch.bfloat16)
    assigned = copy.deepcopy(born)
    assigned.load_state_dict(whole.bfloat16().state_dict(), assign=True)
    for each in (layer, born, assigned):
        assert [parameter.dtype for parameter in each.parameters()] == [torch.float32] * 2 + [
            torch.bfloat16
        ] * 2
    assert layer.router_weight.grad.dtype == torch.float32


def test_load_can_be_read(device):
    layer = small(track_load=True).to(device)
    counts = sum(layer(x, full_output=True).counts for x in torch.randn(2, 30, 32, device=device)).long()
    layer.eval()(torch.randn(30, 32, device=device))
    layer.expert_load().zero_()
    assert torch.equal(layer.expert_load(reset=True), counts)
    assert not layer.expert_load().any()


def test_main_grad_accumulates(device):
    plain = small(device, shared_size=24)
    fused = small(device, shared_size=24, use_main_grad=True)
    fused.load_state_dict(plain.state_dict())
    names = ["up_weight", "down_weight", "shared_up_weight", "shared_down_weight"]
    with pytest.raises(ValueError, match=r"up_weight\.main_grad"):
        fused(torch.randn(3, 32, device=device))
    for name in names:
        getattr(fused, name).main_grad = torch.zeros_like(getattr(fused, name))
    for x in torch.randn(2, 30, 32, device=device):
        for layer in (plain, fused):
            layer(x).square().sum().backward()
    for name in names:
        assert getattr(fused, name).grad is None
        torch.testing.assert_close(getattr(fused, name).main_grad, getattr(plain, name).grad)
    torch.testing.assert_close(fused.router_weight.grad, plain.router_weight.grad)


def test_main_grad_counts_a_split_backward_pass_once(device):
    """Zero-bubble pipelines ask for the input's gradient first, and for those of the weights later."""
    plain = small(device, shared_size=24)
    fused = small(device, shared_size=24, use_main_grad=True)
    fused.load_state_dict(plain.state_dict())
    names = ["up_weight", "down_weight", "shared_up_weight", "shared_down_weight"]
    weights = [getattr(fused, name) for name in names]
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    x = torch.randn(30, 32, device=device, requires_grad=True)
    plain(x).square().sum().backward()
    loss = fused(x).square().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, x, retain_graph=True)[0], x.grad)
    assert not any(weight.main_grad.any() for weight in weights)
    loss.backward(inputs=list(fused.parameters()))
    for name, weight in zip(names, weights, strict=True):
        torch.testing.assert_close(weight.main_grad, getattr(plain, name).grad)


def test_autocast_keeps_a_float32_router(device):
    layer = small(device, float32_router=True, shared_size=16)
    x = torch.randn(50, 32, device=device)
    with torch.autocast(device.type, torch.bfloat16):
        mixed = layer(x, full_output=True)
    assert mixed.output.dtype == torch.bfloat16
    assert torch.equal(mixed.weights, layer(x, full_output=True).weights)


def test_state_of_version_1_keeps_its_keys_and_meaning():
    shapes = {
        "router_weight": (8, 32),
        "router_bias": (8,),
        "selection_bias": (8,),
        "up_weight": (8, 32, 32),
        "down_weight": (8, 32, 16),
        "up_bias": (8, 32),
        "down_bias": (8, 32),
        "shared_up_weight": (48, 32),
        "shared_down_weight": (32, 24),
        "shared_gate_weight": (1, 32),
    }
    state = {key: 0.2 * torch.randn(shape) for key, shape in shapes.items()}
    layer, x = small(**EVERYTHING), torch.randn(7, 32)
    layer.load_state_dict(state)
    assert_close(
        layer(x), layer_reference(x.double(), {key: value.double() for key, value in state.items()}, {"k": 2})
    )

    saved = layer.state_dict()
    assert saved._metadata[""]["version"] == 1
    saved._metadata[""]["version"] = 2
    with pytest.raises(ValueError, match="up to version 1, got version 2"):
        layer.load_state_dict(saved)


@pytest.mark.parametrize("checkpointed", [False, True])
def test_compiles_whole(checkpointed):
    layer = small(score="sigmoid", balance_coeff=0.1, z_coeff=0.1, **EVERYTHING)
    twin = copy.deepcopy(layer)

    def step(layer, x):
        if checkpointed:
            result = checkpoint(layer, x, full_output=True, use_reentrant=False)
        else:
            result = layer(x, full_output=True)
        return result.output.square().sum() + result.loss

    x = torch.randn(2, 9, 32)
    step(layer, x).backward()
    torch.compile(step, fullgraph=True, backend="aot_eager")(twin, x).backward()
    torch.testing.assert_close(
        *([parameter.grad for parameter in each.parameters()] for each in (layer, twin))
    )
    layer.update_bias()
    twin.update_bias()
    assert layer.selection_bias.any()
    assert torch.equal(layer.selection_bias, twin.selection_bias)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_compiled_layer_counts_the_load_once(reentrant):
    layer, x = small(track_load=True), torch.randn(9, 32, requires_grad=True)
    layer(x)
    want = layer.expert_load(reset=True)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    checkpoint(compiled, x, use_reentrant=reentrant).sum().backward()
    assert want.sum() == 9 * layer.k
    assert torch.equal(layer.expert_load(), want)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MoE(32, 16, 8, 9), "k must be between 1 and"),
        (lambda: MoE(32, 0, 8, 2), "expert_size must be positive, got 0"),
        (lambda: small(num_groups=3, group_topk=1), "num_groups must divide"),
        (lambda: small(activation="tanh"), "activation must be one of"),
        (lambda: small(shared_gate=True), "shared_size must be positive"),
        (lambda: MoE.from_preset("gpt-2"), "preset must be one of .* got 'gpt-2'"),
        (lambda: small()(torch.zeros(4, 16)), r"x must have shape \[..., 32\], got \[4, 16\]"),
        (lambda: small()(torch.zeros(4, 32), weights=torch.zeros(4, 2)), "weights needs ids"),
        (lambda: small()(torch.zeros(4, 32), mask=torch.ones(1).bool()), r"mask must have shape \[4\]"),
        (lambda: small().expert_load(), "needs track_load=True or selection_bias=True"),
        (lambda: small(router_dtype=torch.float16), "router_dtype must be torch.float32 or None"),
        (lambda: small().update_bias(), "needs selection_bias=True"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
