"""Arrays that are sharded by token outside `shard_map`, `vmap` as one call, and what remat policies see."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import turnout.jax as tj
import turnout.te.jax as te
from tests.jax_.checks import assert_close, integers, normal

pytestmark = pytest.mark.usefixtures("cpu")

# x, logits and mask; then w_up, w_down and b_down.
TOKENS = normal(4, 6, 8), normal(4, 6, 4), integers(0, 4, 4, 6) > 0
WEIGHTS = normal(4, 8, 16, std=0.3), normal(4, 8, 8, std=0.3), normal(4, 8)


def new_mesh(*kinds):
    return jax.make_mesh((2, 2), ("a", "b"), (*kinds, *kinds)[:2], devices=jax.devices("cpu")[:4])


def layer(x, logits, mask, w_up, w_down, b_down):
    ids, weights, counts = tj.route(logits, 2, mask=mask)
    return tj.experts(x, ids, weights, w_up, w_down, b_down=b_down), counts


def step(function, *arrays):
    """The results of a `layer`, and the gradients of all its floats."""

    def loss(*arrays):
        y, others = function(*arrays)
        return jnp.sin(y).sum(), (y, others)

    return jax.grad(loss, (0, 1, 3, 4, 5), has_aux=True)(*arrays)


@functools.cache
def expected(function=layer):
    return jax.device_get(jax.jit(functools.partial(step, function))(*TOKENS, *WEIGHTS))


def placed(mesh, tokens, weights=None):
    return *jax.device_put(TOKENS, NamedSharding(mesh, tokens)), *jax.device_put(
        WEIGHTS, NamedSharding(mesh, weights or P())
    )


def assert_splits(function, mesh, tokens):
    arrays = placed(mesh, tokens)
    compiled = jax.jit(functools.partial(step, function)).lower(*arrays).compile()
    assert not re.search(r"all-gather|all-to-all|conditional\(", compiled.as_text())
    assert_close(compiled(*arrays), expected(function), roundings=4)
    return compiled.as_text()


each_kind = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)


@each_kind
@pytest.mark.parametrize(
    ("tokens", "own"), [(P(), 24), (P("a"), 12), (P(("b", "a")), 6), (P("a", "b"), 6)], ids=str
)
def test_each_device_computes_its_tokens(kind, tokens, own):
    text = assert_splits(layer, new_mesh(kind), tokens)
    assert f"f32[{own * 2},16]" in text  # The pre-activations.


@each_kind
def test_weights_may_be_sharded_too(kind):
    with jax.set_mesh(mesh := new_mesh(kind)):
        got = jax.jit(functools.partial(step, layer))(*placed(mesh, P("a"), P("b", "a")))
    assert_close(got, expected(), roundings=4)


@each_kind
def test_without_jit(kind):
    with jax.set_mesh(mesh := new_mesh(kind)):
        got = step(layer, *placed(mesh, P("a")))
    assert_close(got, expected(), roundings=4)
    assert got[1][0].sharding.is_equivalent_to(NamedSharding(mesh, P("a")), 3)


def test_a_mesh_with_both_kinds_of_axis():
    mesh = new_mesh(AxisType.Explicit, AxisType.Auto)
    with jax.set_mesh(mesh):
        assert_close(
            jax.jit(functools.partial(step, layer))(*placed(mesh, P("a", "b"))), expected(), roundings=4
        )


@each_kind
def test_inside_a_shard_map_of_other_axes(kind):
    @jax.shard_map(in_specs=(P("a"),) * 3 + (P(),) * 3, out_specs=(P("a"), P()), axis_names={"a"})
    def on_a(*arrays):
        y, counts = layer(*arrays)
        return y, jax.lax.psum(counts, "a")

    with jax.set_mesh(mesh := new_mesh(kind)):
        assert_close(
            jax.jit(functools.partial(step, on_a))(*placed(mesh, P("a", "b"))), expected(), roundings=4
        )


def losses(x, logits, mask, *weights):
    scores, chosen = te.fused_topk_with_score_function(logits[:, 0], 2, compute_aux_scores=True)
    return tj.z_loss(logits, mask=mask, coeff=0.1) + tj.balance_loss(logits, 2, mask=mask), (
        tj.balance_loss(logits, 2, counts=np.int32([3, 9, 1, 5]), total_tokens=9),
        te.fused_moe_aux_loss(scores, chosen.sum(0), 2, 1.0),
    )


def loss_of_sequences(x, logits, mask, *weights):
    return tj.balance_loss(logits, 2, mask=mask, per_sequence=True), ()


@each_kind
@pytest.mark.parametrize("function", [losses, loss_of_sequences])
def test_losses_are_those_of_the_whole_batch(kind, function):
    with jax.set_mesh(mesh := new_mesh(kind)):
        assert_splits(function, mesh, P(("a", "b")))


@each_kind
@pytest.mark.parametrize("saved", ["moe_preactivation", "nothing"])
def test_scanned_layers_with_remat(kind, saved):
    def scanned(x, *rest):
        policy = jax.checkpoint_policies.save_only_these_names(saved)
        return jax.lax.scan(jax.checkpoint(lambda x, _: layer(x, *rest), policy=policy), x, length=2)

    with jax.set_mesh(mesh := new_mesh(kind)):
        compiled = (
            jax.jit(functools.partial(step, scanned)).lower(*(arrays := placed(mesh, P("a")))).compile()
        )
    assert "all-gather" not in compiled.as_text()
    assert_close(compiled(*arrays), expected(scanned), roundings=16)


def test_no_tokens():
    mesh = new_mesh(AxisType.Auto)
    arrays = (*jax.device_put([array[:, :0] for array in TOKENS], NamedSharding(mesh, P("a"))), *WEIGHTS)
    grads, (y, counts) = jax.jit(functools.partial(step, layer))(*arrays)
    assert y.shape == (4, 0, 8)
    assert not any(array.any() for array in (counts, *grads))


def test_uneven_blocks():
    mesh = new_mesh(AxisType.Auto)

    def uneven(x, *rest):
        return layer(jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(None, ("a", "b")))), *rest)

    assert_close(jax.jit(functools.partial(step, uneven))(*placed(mesh, P())), expected(), roundings=4)


def test_a_backward_pass_that_is_split_otherwise_than_the_forward_pass():
    """The pre-activations are sorted within each block, so other blocks cannot read them."""
    mesh = new_mesh(AxisType.Auto)

    def forward(x, logits, mask, w_up, *rest):
        return jax.vjp(lambda w: layer(x, logits, mask, w, *rest)[0], w_up)

    y, pull_back = jax.jit(forward)(*placed(mesh, P(("a", "b"))))
    moved = jax.device_put((pull_back, jnp.cos(y)), NamedSharding(mesh, P()))
    assert_close(jax.jit(lambda pull_back, grad: pull_back(grad))(*moved)[0], expected()[0][2], roundings=4)


@pytest.mark.parametrize("mode", ["ring", "all_to_all"])
def test_pipeline_stages_over_expert_parallelism(mode):
    mesh = new_mesh(AxisType.Auto)
    ids = integers(0, 4, 12, 2)

    @jax.shard_map(mesh=mesh, in_specs=P("b"), out_specs=P("b"))
    def stage(ids, x, weights, w_up, w_down):
        return tj.expert_parallel(x, ids, weights, w_up, w_down, group="b", mode=mode)[0]

    def gradients(stages):
        return jax.jit(jax.grad(lambda *arrays: jnp.sin(stages(*arrays)).sum(), range(4)))

    arrays = normal(2, 12, 8), normal(2, 12, 2), normal(2, 4, 8, 16, std=0.3), normal(2, 4, 8, 8, std=0.3)
    loop = gradients(lambda *arrays: jnp.stack([stage(ids, *(a[i] for a in arrays)) for i in range(2)]))
    want = loop(*arrays)
    assert_close(gradients(jax.vmap(functools.partial(stage, ids), spmd_axis_name="a"))(*arrays), want, 4)
    with_ids = functools.partial(jax.vmap(stage, spmd_axis_name="a"), np.stack([ids, ids]))
    assert_close(gradients(with_ids)(*arrays), want, 4)


def calls(function, *arrays):
    text = jax.jit(function).lower(*arrays).as_text()
    return re.findall(r'operation = "(\w+)"', text) + re.findall("stablehlo.while", text)


def test_vmap_is_one_call_in_both_passes():
    def mapped(*arrays):
        y, counts = jax.vmap(jax.jit(layer), (1, 1, 1, None, None, None), (1, 0))(*arrays)
        return y, counts.sum(0)

    function = functools.partial(step, mapped)
    assert_close(jax.jit(function)(*TOKENS, *WEIGHTS), expected(), roundings=4)
    halves = ["experts_down_backward", "experts_up_backward", "experts_up_backward"]
    assert sorted(calls(function, *TOKENS, *WEIGHTS)) == ["experts", *halves, "route", "route_backward"]


def each_alone(function, *arrays):
    results = [jax.jit(function)(*element) for element in zip(*arrays, strict=True)]
    return jax.tree.map(lambda *leaves: np.stack(leaves), *results)


def test_vmap_of_a_gradient_keeps_the_elements_apart():
    def one(*tokens):
        return step(layer, *tokens, *WEIGHTS)

    assert_close(jax.jit(jax.vmap(one))(*TOKENS), each_alone(one, *TOKENS))


def test_vmap_of_the_rows_is_one_call_each():
    def one(x, ids, weights, offset):
        routes = tj.plan(ids, 3, expert_offset=offset)
        y, pull_back = jax.vjp(
            lambda x, w: tj.combine(jnp.sin(tj.dispatch(x, routes)), routes, w), x, weights
        )
        return routes, y, pull_back(y)

    arrays = TOKENS[0], integers(-1, 6, 4, 6, 2), normal(4, 6, 2), np.int32([0, 1, 2, 9])
    assert_close(jax.jit(jax.vmap(one))(*arrays), each_alone(one, *arrays))
    assert sorted(calls(jax.vmap(one), *arrays)) == [
        "combine",
        "combine",
        "combine_backward",
        "dispatch",
        "plan",
    ]


POLICIES = jax.checkpoint_policies
OFFLOAD = POLICIES.save_and_offload_only_these_names(
    names_which_can_be_saved=[],
    names_which_can_be_offloaded=["moe_preactivation"],
    offload_src="device",
    offload_dst="pinned_host",
)


@pytest.mark.parametrize(
    ("policy", "passes"),
    [
        (POLICIES.save_only_these_names("other"), 2),
        (POLICIES.save_only_these_names("moe_preactivation"), 1),
        (OFFLOAD, 1),
    ],
    ids=["recomputed", "saved", "offloaded"],
)
def test_remat_policies_see_the_preactivations(policy, passes):
    function = functools.partial(step, jax.checkpoint(layer, policy=policy))
    jaxpr = str(jax.make_jaxpr(function)(*TOKENS, *WEIGHTS))
    assert jaxpr.count("turnout_experts_by_token") == passes
    assert ("f32<host>[4,6,32]" in jaxpr) == (policy is OFFLOAD)
    assert_close(jax.jit(function)(*TOKENS, *WEIGHTS), expected())


def batched(x, logits, mask, w_up, w_down, b_down):
    return tj.batched_gemm(x.reshape(*x.shape[:-1], 4, 2), w_down[:, :2], bias=b_down), ()


@each_kind
def test_batched_gemm_is_split_too(kind):
    with jax.set_mesh(mesh := new_mesh(kind)):
        assert_splits(batched, mesh, P("a", "b"))


def test_vmap_of_batched_gemm_is_one_call_in_each_pass():
    function = functools.partial(step, jax.vmap(batched, (0, 0, 0, None, None, None)))
    assert_close(jax.jit(function)(*TOKENS, *WEIGHTS), expected(batched))
    assert calls(function, *TOKENS, *WEIGHTS) == ["strided_batched_gemm"] * 3


def test_sharded_tokens_with_quantized_weights_and_a_recipe():
    x, w = normal(64, 32, dtype=jnp.bfloat16), normal(4, 32, 32, dtype=jnp.bfloat16, std=0.2)
    ids, weights, packed = integers(0, 4, 64, 2), normal(64, 2), tj.quantize(w, "mxfp4", batch_dim=0).mT

    @jax.jit
    def gradient(x):
        options = {"activation": "relu", "recipe": "mxfp8"}
        return jax.grad(
            lambda x: tj.experts(x, ids, weights, packed_on_host, w, **options).astype("float32").sum()
        )(x)

    packed_on_host = jax.device_get(packed)
    assert_close(gradient(jax.device_put(x, NamedSharding(new_mesh(AxisType.Auto), P("a")))), gradient(x))
