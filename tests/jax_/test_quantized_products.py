"""Quantized operands and recipes in `grouped_gemm`, `experts` and `expert_parallel`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import turnout.jax as tj
import turnout.te.jax as te
from tests.jax_.checks import assert_close, integers, normal, with_gradients
from turnout.te.common.recipe import NVFP4BlockScaling

SIZES, RECIPES = np.array([19, 0, 30, 8], np.int32), ["mxfp8", "nvfp4", "fp8", "fp8_block"]
X, W, BIAS = normal(60, 64), normal(4, 96, 64, std=0.2), normal(4, 96)  # W is [G, out, in].
IDS, WEIGHTS, W_DOWN = integers(-1, 4, 60, 2), normal(60, 2), normal(4, 64, 48, std=0.2)
IN_BFLOAT16 = functools.partial(jax.tree.map, lambda array: jnp.asarray(array, jnp.bfloat16))


def frozen(w, format="nvfp4"):
    return tj.quantize(w, format, batch_dim=0).mT


def key_for(recipe, seed=0):
    return jax.random.key(seed) if recipe == "nvfp4" else None


def gaps(got, want):
    pairs = zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True)
    pairs = [[np.asarray(array, np.float32) for array in pair] for pair in pairs]
    return [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in pairs]


def run(function, *arguments):
    return jax.jit(with_gradients(function))(*arguments)


@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "fp8"])
def test_a_quantized_weight_is_its_values_in_both_passes(device, format):
    w = frozen(W, format)

    def product(w, **options):
        return run(lambda x, bias: tj.grouped_gemm(x, w, SIZES, bias=bias, **options), X, BIAS)

    want = product(w.dequantize())
    assert_close(product(w), want, roundings=2)
    assert_close(product(w.mT, transpose_w=True), want, roundings=2)


def test_quantized_rows(device):
    x, w = tj.split_quantize(X, SIZES, "nvfp4"), frozen(W)
    assert_close(
        tj.grouped_gemm(x, w, SIZES), tj.grouped_gemm(x.dequantize(), w.dequantize(), SIZES), roundings=2
    )

    grad = normal(60, 96)

    def results(x):
        def product(w, bias):
            return tj.grouped_gemm(x, w, SIZES, bias=bias, transpose_w=True)

        y, change = jax.jvp(product, (W, BIAS), (W, -BIAS))
        return run(product, W, BIAS), y, change, jax.linear_transpose(product, W, BIAS)(grad)

    assert_close(results(x), results(x.dequantize()), roundings=2)


def test_the_mxfp8_recipe_multiplies_the_copies_that_it_should(device):
    def rounded(rows, columnwise):
        return tj.split_quantize(rows, SIZES, "mxfp8", columnwise=True).dequantize(columnwise=columnwise)

    grad, w = normal(60, 96), tj.quantize(W, "mxfp8", batch_dim=0, columnwise=True)
    y, pull_back = jax.vjp(lambda *a: tj.grouped_gemm(*a, SIZES, transpose_w=True, recipe="mxfp8"), X, W)
    want_y = tj.grouped_gemm(rounded(X, False), w.dequantize(), SIZES, transpose_w=True)
    grad_x = tj.grouped_gemm(rounded(grad, False), w.dequantize(columnwise=True), SIZES)
    grad_w = te.grouped_gemm(rounded(grad, True), rounded(X, True), SIZES, ((0,), (0,)))
    assert_close((y, pull_back(grad)), (want_y, (grad_x, grad_w)), roundings=2)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_gives_pytorchs_results(device, recipe):
    torch, tt = pytest.importorskip("torch"), pytest.importorskip("turnout.torch")
    arrays = IN_BFLOAT16((X, W.mT, W_DOWN.mT))
    options = {"recipe": recipe, "key": key_for(recipe)}
    got = run(lambda x, up, down: tj.experts(x, IDS, WEIGHTS, up, down, **options), *arrays)
    leaves = [
        torch.tensor(np.asarray(array, np.float32)).to(device, torch.bfloat16).requires_grad_()
        for array in arrays
    ]
    ids, weights, grad = (torch.tensor(a, device=device) for a in (IDS, WEIGHTS, integers(-8, 9, 60, 64) / 8))
    y = tt.experts(leaves[0], ids, weights, *leaves[1:], recipe=recipe)
    grads = torch.autograd.grad(y, leaves, grad.bfloat16())
    forward, *backward = gaps(got, [t.detach().float().cpu().numpy() for t in (y, *grads)])
    assert forward == 0
    assert max(backward) <= (0.5 if recipe == "nvfp4" else 0)  # The frameworks draw different random bits.


def test_nvfp4_rounds_gradients_by_the_key(device):
    @jax.jit
    def gradients(key):
        product = functools.partial(tj.grouped_gemm, group_sizes=SIZES, recipe="nvfp4", key=key)
        return with_gradients(product)(*IN_BFLOAT16((X, W.mT)))

    first, other = gradients(jax.random.key(1)), gradients(jax.random.key(2))
    assert gaps(gradients(jax.random.PRNGKey(1)), first) == [0, 0, 0]
    assert [gap > 0.01 for gap in gaps(other, first)] == [False, True, True]
    with pytest.raises(ValueError, match="recipe='nvfp4' needs a key"):
        gradients(None)


@pytest.mark.parametrize("pair", [False, True])
def test_experts_with_frozen_weights(device, pair):
    w_up = (frozen(W[:, :48]), frozen(W[:, 48:])) if pair else frozen(W)

    def layer(w_up, w_down):
        return run(lambda x, s, b_up: tj.experts(x, IDS, s, w_up, w_down, b_up=b_up), X, WEIGHTS, BIAS)

    decoded = jax.tree.map(
        tj.dequantize, (w_up, frozen(W_DOWN)), is_leaf=lambda w: isinstance(w, tj.Quantized)
    )
    assert_close(layer(w_up, frozen(W_DOWN)), layer(*decoded), roundings=4)


@pytest.mark.parametrize("recipe", [None, "nvfp4", "fp8_block"])
def test_scan_remat_and_vmap_over_stacked_layers(cpu, recipe):
    x, *stacks = IN_BFLOAT16((X, np.stack([W, -W / 2]), np.stack([W_DOWN, W_DOWN[::-1]])))
    stacks = [w.mT if recipe else jax.vmap(frozen)(w) for w in stacks]
    layers = [jax.tree.map(lambda leaf, i=i: leaf[i], stacks) for i in range(2)]

    def layer(x, weights):
        return tj.experts(x, IDS, WEIGHTS, *weights, recipe=recipe, key=key_for(recipe))

    scanned = run(lambda x: jax.lax.scan(lambda x, w: (jax.checkpoint(layer)(x, w), None), x, stacks)[0], x)
    assert gaps(scanned, run(lambda x: layer(layer(x, layers[0]), layers[1]), x)) == [0, 0]
    mapped = run(lambda x: jax.vmap(layer)(x, stacks), jnp.stack([x, -x]))
    each = run(lambda x: jnp.stack([layer(x[i], layers[i]) for i in range(2)]), jnp.stack([x, -x]))
    assert gaps(mapped, each) == [0, 0]


def test_the_fused_fp8_layer_keeps_bytes(cpu):
    arrays = IN_BFLOAT16((X, W.mT, W_DOWN.mT))
    _, pull_back = jax.vjp(lambda x, *w: tj.experts(x, IDS, WEIGHTS, *w, recipe="fp8_block"), *arrays)
    kept = [leaf.size for leaf in jax.tree.leaves(pull_back) if leaf.dtype == jnp.uint8]
    assert kept == [IDS.size * (96 + 96 // 32 + 8)]


def test_the_fused_fp8_layer_gives_the_bias_its_gradient(device):
    x, bias, *weights = IN_BFLOAT16((X, BIAS, W.mT, W_DOWN.mT))

    def layer(b_up, x=x, recipe="fp8_block"):
        return tj.experts(x, IDS, WEIGHTS, *weights, b_up=b_up, recipe=recipe)

    got = run(layer, bias, x)
    assert max(gaps(got, run(functools.partial(layer, recipe=None), bias, x))) < 0.1
    assert gaps(run(layer, bias), jax.tree.leaves(got)[:2]) == [0, 0]


@pytest.mark.parametrize("mode", ["ring", "all_to_all"])
@pytest.mark.parametrize("recipe", [None, "mxfp8", "nvfp4", "fp8_block"])
def test_expert_parallel_shards_the_experts(cpu, mode, recipe):
    x, *weights = IN_BFLOAT16((X, W, W_DOWN))
    weights = [w.mT if recipe else frozen(w) for w in weights]
    options = {"recipe": recipe, "key": key_for(recipe)}

    @functools.partial(
        jax.shard_map, mesh=Mesh(jax.devices("cpu")[:4], "e"), in_specs=P("e"), out_specs=P("e")
    )
    def sharded(*arguments):
        return tj.expert_parallel(*arguments, group="e", mode=mode, **options)[0]

    got = run(lambda x: sharded(x, IDS, WEIGHTS, *weights), x)
    forward, backward = gaps(got, run(lambda x: tj.experts(x, IDS, WEIGHTS, *weights, **options), x))
    assert forward < 2**-7
    assert backward < (0.5 if recipe == "nvfp4" else 0.1 if recipe else 2**-7)


def test_a_quantizer_set_selects_the_recipe(device):
    arrays, create = IN_BFLOAT16((X, W.mT, BIAS)), te.QuantizerFactory.create_set
    for recipe, quantizers in [
        (None, te.noop_quantizer_set),
        (
            "mxfp8",
            create(scaling_mode=te.ScalingMode.MXFP8_1D_SCALING, fwd_dtype=jnp.float8_e4m3fn, n_groups=4),
        ),
        ("nvfp4", create(fp8_recipe=NVFP4BlockScaling(), key=key_for("nvfp4"))),
    ]:

        @jax.jit
        def dense(quantizers):
            layer = with_gradients(
                lambda x, w, b: te.grouped_dense(x, w, SIZES, bias=b, quantizer_set=quantizers)
            )
            grad = IN_BFLOAT16(integers(-8, 9, 60, 96) / 8)
            return layer(*arrays), te.grouped_gemm(
                arrays[0], grad, SIZES, ((0,), (0,)), quantizer_set=quantizers
            )

        options = {"recipe": recipe, "key": key_for(recipe)}
        want = run(lambda x, w, b, options=options: tj.grouped_gemm(x, w, SIZES, bias=b, **options), *arrays)
        assert gaps(dense(quantizers), (want, want[1][1])) == [0] * 5


def product(w=W.mT, **options):
    return tj.grouped_gemm(X, w, SIZES, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: product(recipe="int4"), ValueError, "recipe must be None or one of"),
        (lambda: product(recipe="mxfp8", key=jax.random.key(0)), ValueError, "key applies to recipe='nvfp4'"),
        (lambda: product(recipe="nvfp4", key=np.ones(())), TypeError, "key must be one PRNG key"),
        (lambda: product(tj.quantize(W.mT, "mxfp8", batch_dim=0)), ValueError, "blocks"),
        (lambda: product(tj.quantize(W.mT, "mxfp8")), ValueError, "batch_dim=0"),
        (lambda: product(jax.vmap(frozen)(W[None])), ValueError, r"got a stack of \[1\]"),
        (
            lambda: jax.grad(lambda w: jax.grad(lambda w: (product(w, recipe="fp8") ** 2).sum())(w).sum())(
                W.mT
            ),
            NotImplementedError,
            "a first derivative in reverse mode",
        ),
        (lambda: te.QuantizerFactory.create_set(bwd_dtype=jnp.float8_e5m2), NotImplementedError, "bwd_dtype"),
        (
            lambda: te.QuantizerFactory.create_set(fp8_recipe=NVFP4BlockScaling(True)),
            NotImplementedError,
            "default options",
        ),
        (
            lambda: te.QuantizerFactory.create_set(1, te.ScalingMode.DELAYED_TENSOR_SCALING),
            NotImplementedError,
            "scaling_mode",
        ),
        (
            lambda: te.grouped_dense(X, W.mT, SIZES, quantizer_set=te.QuantizerSet("fp8", 3)),
            ValueError,
            "for 4 groups",
        ),
    ],
)
def test_bad_arguments(cpu, call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_quantizer_set_need_not_be_2x2x():
    options = {"scaling_mode": te.ScalingMode.CURRENT_TENSOR_SCALING, "n_groups": 4}
    quantizers = te.QuantizerFactory.create_set(is_2x2x=False, **options)
    assert quantizers == te.QuantizerFactory.create_set(is_2x2x=True, **options)
    assert quantizers.recipe == "fp8"
