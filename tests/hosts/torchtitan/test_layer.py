"""One layer of routed experts, in one process."""

from tests.hosts.torchtitan import on_cpu  # noqa: F401

# isort: split
import dataclasses

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torchtitan.models.common import activation
from torchtitan.models.common.linear import GroupedLinear
from torchtitan.models.common.moe import RoutedExperts
from torchtitan.models.common.moe.token_dispatcher import LocalTokenDispatcher
from torchtitan.models.common.nn_modules import RMSNorm
from torchtitan.models.gpt_oss.moe import GptOssGroupedLinear

from turnout.torchtitan import routed_experts

HIDDEN, WIDTH, EXPERTS, TOP_K = 64, 32, 4, 2


class PaddingDispatcher(LocalTokenDispatcher):
    """Hands over rows past the groups, as the dispatchers with buffers of a fixed size do."""

    @dataclasses.dataclass(kw_only=True, slots=True)
    class Config(LocalTokenDispatcher.Config):
        pass

    def dispatch(self, *args):
        rows, sizes, metadata = super().dispatch(*args)
        return torch.cat((rows, rows.new_ones(5, HIDDEN))), sizes, metadata

    def combine(self, rows, metadata, x):
        return super().combine(rows[:-5], metadata, x)


def stock_config(linear=GroupedLinear, dispatcher=LocalTokenDispatcher, **options):
    return RoutedExperts.Config(
        w13=linear.Config(group_size=EXPERTS, in_features=HIDDEN, out_features=WIDTH, num_linears=2),
        w2=linear.Config(group_size=EXPERTS, in_features=WIDTH, out_features=HIDDEN),
        token_dispatcher=dispatcher.Config(num_experts=EXPERTS, top_k=TOP_K),
        **options,
    )


def build(config):
    torch.manual_seed(0)
    layer = config.build()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return layer


def inputs(seed=1):
    """The last expert gets no token."""
    torch.manual_seed(seed)
    scores, ids = torch.rand(50, EXPERTS - 1).topk(TOP_K)
    return torch.randn(50, HIDDEN), scores, ids, ids.flatten().bincount(minlength=EXPERTS)


def both_passes(layer, x, scores, ids, counts):
    leaves = [x.detach().requires_grad_(), scores.detach().requires_grad_()]
    y = layer(*leaves, ids, counts)
    return y.detach(), *torch.autograd.grad((y * x).sum(), [*leaves, *layer.parameters()])


def assert_close(got, want, tolerance):
    for got_one, want_one in zip(got, want, strict=True):
        assert got_one.dtype == want_one.dtype
        assert (got_one - want_one).norm() < tolerance * want_one.norm()


CLAMPED = activation.ClampedSwiGLU.Config(swiglu_alpha=1.1, swiglu_limit=3.0)


@pytest.mark.parametrize("dispatcher", [LocalTokenDispatcher, PaddingDispatcher])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"linear": GptOssGroupedLinear, "activation_fn": CLAMPED},
        {"linear": GptOssGroupedLinear, "activation_fn": activation.SiTUGLU.Config(beta=4.0)},
        {"output_postprocess": RMSNorm.Config(normalized_shape=HIDDEN)},
    ],
    ids=["swiglu", "clamped", "unfused", "postprocess"],
)
def test_equals_the_stock_layer(dispatcher, options):
    # The stock product leaves rows past the groups unwritten, so the stock layer gets none.
    stock = build(stock_config(**options))
    ours = build(routed_experts(stock_config(dispatcher=dispatcher, **options)))
    assert ours.state_dict().keys() == stock.state_dict().keys()
    # Rounding moves a few values across the clamp, where the gradient jumps.
    tolerance = 2**-4 if options.get("activation_fn") is CLAMPED else 2**-6
    assert_close(both_passes(ours, *inputs()), both_passes(stock, *inputs()), tolerance)


@pytest.mark.parametrize("dispatcher", [LocalTokenDispatcher, PaddingDispatcher])
@pytest.mark.parametrize("recipe", [None, "mxfp8"])
def test_a_traced_step_follows_new_routing(dispatcher, recipe):
    layer = build(routed_experts(stock_config(dispatcher=dispatcher), recipe=recipe))
    graph = make_fx(lambda *args: both_passes(layer, *args))(*inputs(1))
    assert "turnout" in graph.code
    torch.testing.assert_close(graph(*inputs(2)), both_passes(layer, *inputs(2)))


@pytest.mark.parametrize("dispatcher", [LocalTokenDispatcher, PaddingDispatcher])
def test_batch_invariant_mode(dispatcher, monkeypatch):
    monkeypatch.setattr("turnout.torchtitan.is_in_batch_invariant_mode", lambda: True)
    config = stock_config(dispatcher=dispatcher)
    layer, (x, scores, ids, counts) = build(routed_experts(config)), inputs()
    alone = layer(x[:1], scores[:1], ids[:1], ids[0].bincount(minlength=EXPERTS))
    assert torch.equal(alone, layer(x, scores, ids, counts)[:1])
    with pytest.raises(ValueError, match="batch_invariant"):
        build(routed_experts(config, recipe="fp8"))(*inputs())
    with pytest.raises(ValueError, match="needs SwiGLU or ClampedSwiGLU, got SiTUGLU"):
        build(routed_experts(stock_config(activation_fn=activation.SiTUGLU.Config())))(*inputs())


def test_what_would_be_ignored_is_refused():
    class OtherLinear(GroupedLinear):
        @dataclasses.dataclass(kw_only=True, slots=True)
        class Config(GroupedLinear.Config):
            pass

    class OtherConfig(RoutedExperts.Config):
        pass

    plain = stock_config()
    with pytest.raises(
        TypeError, match=r"w13 must be torchtitan's plain or biased GroupedLinear.*OtherLinear"
    ):
        routed_experts(stock_config(OtherLinear))
    with pytest.raises(TypeError, match=r"must be plain RoutedExperts.*OtherConfig"):
        routed_experts(OtherConfig(w13=plain.w13, w2=plain.w2, token_dispatcher=plain.token_dispatcher))
    with pytest.raises(ValueError, match=r"recipe must be .* got 'fp7'"):
        routed_experts(plain, recipe="fp7")


def test_large_batches_stay_torchtitans_on_a_blackwell_without_cublaslt(monkeypatch):
    monkeypatch.setattr("turnout.torchtitan.lacks_cublaslt", lambda device: True)
    stock, ours = build(stock_config()), build(routed_experts(stock_config()))
    x, scores, ids, counts = inputs()
    assert not torch.equal(ours(x, scores, ids, counts), stock(x, scores, ids, counts))
    large = x.repeat(6, 1), scores.repeat(6, 1), ids.repeat(6, 1), 6 * counts
    assert all(map(torch.equal, both_passes(ours, *large), both_passes(stock, *large)))
