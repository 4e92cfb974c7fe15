"""What hosts need of the expert MLP: sorted rows, shards and a place for the result.

The table in contract/ holds `sorted_experts` and `expert_map` to the rules that every operation keeps.
"""

import pytest
import torch

from turnout import _C
from turnout.torch import _experts_ops, dispatch, experts, plan, sorted_experts

from .checks import opcheck_calls
from .experts_reference import differentiate, random_layer
from .quantized_reference import quantize_weight, relative_error

pytestmark = [pytest.mark.filterwarnings("ignore:turnout quantizes"), pytest.mark.usefixtures("fixed_seed")]


def layer_of(device, **sizes):
    return random_layer(device, **{"tokens": 40, "d": 64, "n": 32, "experts": 4, "bias": True} | sizes)


def as_sorted(x, ids, weights, w_up, w_down, **options):
    """`experts` for k = 1."""
    sorting = plan(ids, w_down.shape[0])
    row_weights = weights.flatten()[sorting.order]
    rows = sorted_experts(
        dispatch(x, sorting), sorting.group_sizes, w_up, w_down, row_weights=row_weights, **options
    )
    return rows[sorting.position.flatten()]


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "swiglu_oai", "interleaved": True, "alpha": 1.3, "limit": 0.5},
        {"activation": "geglu_tanh", "batch_invariant": True},
        {"total_experts": 32},
        {"recipe": "mxfp8"},
        {"recipe": "fp8_block", "weight_inputs": True},
        {"recipe": "fp8_block"},
        {"format": "nvfp4"},
    ],
    ids=str,
)
def test_sorted_rows_take_the_options_of_experts(device, options):
    layer, options = layer_of(device, k=1), dict(options)
    layer["ids"].clamp_(min=0)
    if format := options.pop("format", None):
        options |= {name: quantize_weight(layer.pop(name), format=format) for name in ("w_up", "w_down")}
    got, want = (differentiate(function, layer, layer["x"], **options) for function in (as_sorted, experts))
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


@pytest.mark.parametrize("tokens", [3, 700])
@pytest.mark.parametrize("first", [0, 4])
def test_a_shard_keeps_every_slot_however_few_it_expects(device, tokens, first):
    layer = layer_of(device, tokens=tokens)
    layer["ids"] += first
    options = {"expert_offset": first}
    got, want = (
        differentiate(experts, layer, layer["x"], **options, **hint) for hint in ({"total_experts": 256}, {})
    )
    got["inference"], want["inference"] = (
        experts(**layer, **options, total_experts=256),
        experts(**layer, **options),
    )
    for name in want:
        assert relative_error(got[name], want[name].double()) < 2**-7, name


def test_a_shard_takes_a_large_batch_in_parts_with_the_same_bits(device):
    """The scratch for all of these slots would be 550 MiB."""
    layer = layer_of(device, tokens=4401, d=2048, n=8, experts=2, k=1)
    layer |= {"ids": torch.randint(128, (4401, 32)).to(device), "weights": torch.rand(4401, 32).to(device)}
    layer["ids"][-3:] = 1
    out = torch.empty_like(layer["x"])
    fields = layer | {"out": out, "batch_invariant": True}
    whole, in_parts = (_C.experts.workspace_bytes(**fields, total_experts=total) for total in (0, 128))
    assert in_parts < 0.51 * whole
    experts(**fields, total_experts=128)
    assert torch.equal(out, experts(**layer, batch_invariant=True))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"total_experts": 0}, ValueError, "total_experts must be positive"),
        ({"total_experts": 3}, ValueError, "total_experts must .* got 3"),
        ({"expert_map": [0, 1]}, TypeError, "expert_map must be a tensor"),
        ({"expert_map": torch.arange(4).int(), "expert_offset": 1}, ValueError, "expert_map"),
        ({"out": 1.5}, TypeError, "out must be a tensor"),
        ({"out": torch.ones(40, 63)}, ValueError, r"out must have shape \[40, 64\]"),
        ({"out": torch.ones(40, 64)}, TypeError, "out must .*bfloat16"),
        ({"out": torch.ones(40, 64, requires_grad=True)}, ValueError, "out must not require a gradient"),
    ],
)
def test_bad_arguments_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        experts(**layer_of("cpu"), **options)


@pytest.mark.parametrize("place", ["apart", "padded", "x", "overlapping"])
@pytest.mark.parametrize("function", ["experts", "sorted_experts"])
def test_the_result_goes_to_out(device, function, place):
    layer = layer_of(device)
    x, sizes = layer.pop("x"), torch.tensor([10, 0, 20, 7], device=device)
    room = torch.cat([x, x[:1]])

    def call(x, **more):
        if function == "experts":
            return experts(x, **layer, **more)
        return sorted_experts(x, sizes, layer["w_up"], layer["w_down"], **more)

    want = call(x)
    out = {
        "apart": x.clone(),
        "padded": x.new_empty(40, 72)[:, :64],
        "x": room[:-1],
        "overlapping": room[1:],
    }[place]
    version = out._version
    assert call(room[:-1], out=out) is out
    assert torch.equal(out, want)
    assert out._version > version


def test_out_with_leading_axes_compiled_and_in_training(device):
    layer = layer_of(device)
    layer |= {name: layer[name].unflatten(0, (4, 10)) for name in ("x", "ids", "weights")}
    want = experts(**layer)
    for function in (experts, torch.compile(experts, fullgraph=True, backend="aot_eager")):
        out = torch.empty_like(want)
        function(**layer, out=out)
        assert torch.equal(out, want)
    assert opcheck_calls(lambda: experts(**layer, out=out)) == {"experts_into"}
    with pytest.raises(ValueError, match="must be contiguous"):
        experts(**layer, out=want.new_empty(10, 4, 64).transpose(0, 1))
    layer["w_down"].requires_grad_()
    with pytest.raises(ValueError, match="with out, w_down must not require a gradient"):
        experts(**layer, out=out)
    with torch.no_grad():
        assert torch.equal(experts(**layer, out=out.zero_()), want)


def test_the_inputs_scratch_is_gone_before_the_largest_gradient_exists(device, monkeypatch):
    """In one call the two would be alive at once, and a step of any size would peak higher."""
    up_half, calls = _experts_ops._up_backward, []

    def recorded(*arguments):
        results = up_half(*arguments)
        calls.append(set(results))
        return results

    monkeypatch.setattr(_experts_ops, "_up_backward", recorded)
    layer = layer_of(device)
    differentiate(experts, layer, layer["x"])
    assert calls == [{"x"}, {"w_up", "b_up"}]
