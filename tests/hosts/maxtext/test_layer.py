"""The real `RoutedMoE` on four devices, against stock's `ragged_dot` path on one."""

import functools
import pkgutil
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tokamax
from flax import nnx
from maxtext.configs import pyconfig
from maxtext.layers import moe
from maxtext.layers.initializers import nd_dense_init
from maxtext.utils import maxtext_utils

import turnout.maxtext
from tests.hosts.maxtext.models import MODELS, arguments
from turnout.maxtext import _framework_product, _private, _settings

RING = {"use_ring_of_experts": True}
PARALLELISM = {
    "fsdp": {"ici_fsdp_parallelism": 4},
    "tensor": {"ici_tensor_parallelism": 2},
    "ring": {"ici_expert_parallelism": 4, **RING},
    "all-to-all": {"ici_expert_parallelism": 2},
    "ring and tensor": {"ici_expert_parallelism": 2, "ici_tensor_parallelism": 2, **RING},
}
X = np.random.default_rng(0).standard_normal((4, 8, 16), np.float32)


def new_layer(config, mesh):
    return moe.RoutedMoE(
        config=config,
        num_experts=config.num_experts,
        num_experts_per_tok=config.num_experts_per_tok,
        mesh=mesh,
        kernel_init=nd_dense_init(1.0, "fan_in", "truncated_normal"),
        kernel_axes=("embed", None),
        intermediate_dim=config.moe_mlp_dim,
        rngs=nnx.Rngs(0),
    )


def run(model, settings, *, one_device=False, x=X, policy=None, **keywords):
    """The layer's three results with its gradients, and the program that gave them."""
    config = pyconfig.initialize(["", *arguments(model, **settings)])
    devices = maxtext_utils.create_device_mesh(config)
    devices = devices.flat[:1].reshape([1] * devices.ndim) if one_device else devices
    kind = (
        jax.sharding.AxisType.Explicit
        if settings.get("shard_mode") == "explicit"
        else jax.sharding.AxisType.Auto
    )
    mesh = jax.sharding.Mesh(devices, config.mesh_axes, axis_types=(kind,) * devices.ndim)
    with jax.set_mesh(mesh), nn.logical_axis_rules(config.logical_axis_rules):
        graph, streams, shapes = nnx.split(nnx.eval_shape(lambda: new_layer(config, mesh)), nnx.RngState, ...)
        random = np.random.default_rng(1)  # Biases start at zero, which would hide them.
        state = jax.tree.map(
            lambda a: jax.device_put(
                0.3 * random.standard_normal(a.shape, np.float32), jax.NamedSharding(mesh, a.sharding.spec)
            ),
            shapes,
        )

        def layer(state, x):
            return nnx.merge(graph, state, streams)(x, **keywords)

        def loss(state, x):
            results = (jax.checkpoint(layer, policy=policy) if policy else layer)(state, x)
            return jnp.sin(results[0]).sum() + results[1], results

        streams = jax.tree.map(lambda a: jax.random.key(0) if a.dtype != np.uint32 else np.uint32(0), streams)
        lowered = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(state, x)
        (grads, grad_x), results = lowered.compile()(state, x)
    return jax.device_get((results, nnx.to_pure_dict(grads), grad_x)), lowered.as_text()


@functools.cache
def stock(model):
    return run(model, {}, one_device=True)[0]


def assert_same(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max(), err_msg=str(path))


def on_turnout(model, settings, **keywords):
    turnout.maxtext.enable()
    results, text = run(model, settings, **keywords)
    assert 'operation = "experts"' in text
    assert "ragged_dot" not in text
    return results, text


@pytest.mark.parametrize("parallelism", PARALLELISM)
@pytest.mark.parametrize("model", MODELS)
def test_results_and_gradients_are_stocks(model, parallelism):
    want = stock(model)
    got, text = on_turnout(model, PARALLELISM[parallelism])
    assert_same(got, want)
    assert ("stablehlo.all_to_all" in text) == (parallelism == "all-to-all")
    assert ("stablehlo.reduce_scatter" in text) == ("ring" in parallelism or "tensor" in parallelism)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("deepseek-v3", {"shard_mode": "explicit", "ici_expert_parallelism": 2}),
        ("deepseek-v3", {"ici_context_parallelism": 2, "ici_expert_parallelism": 2}),
        ("gpt-oss", {"check_vma": True, "ici_expert_parallelism": 2}),
    ],
    ids=["explicit axes", "context", "check_vma"],
)
def test_other_meshes(model, settings):
    want = stock(model)
    assert_same(on_turnout(model, settings)[0], want)


MASK = np.arange(8) < np.array([[8], [3], [0], [5]])


@pytest.mark.parametrize(
    ("model", "settings", "keywords"),
    [
        ("gpt-oss", {}, {"x": X[:1]}),
        (
            "deepseek-v3",
            {"moe_use_megatron_seq_aux_loss": True, "gradient_accumulation_steps": 2},
            {"token_mask": MASK},
        ),
        ("qwen3", {"prefuse_moe_weights": True, "moe_unsliced_prefused_wi": True}, {}),
        ("mixtral", {"decoder_block": "gemma4", "mlp_activations": ["gelu", "linear"]}, {}),
        ("mixtral", {}, {"forced_routed_experts": np.arange(64).reshape(4, 8, 2) % 9 - 1}),
    ],
    ids=["one sequence", "padding and counts", "fused weights", "gemma 4", "forced routing"],
)
def test_other_ways_to_call_it(model, settings, keywords):
    want, _ = run(model, settings, one_device=True, **keywords)
    assert_same(on_turnout(model, settings | {"ici_expert_parallelism": 2}, **keywords)[0], want)


@pytest.mark.parametrize(("model", "parallelism"), [("gpt-oss", "ring and tensor"), ("llama4", "fsdp")])
def test_on_tokamaxs_product_they_are_stocks_too(model, parallelism, monkeypatch):
    def as_its_gpu_kernel(rows, w, sizes, **options):
        out = tokamax.ragged_dot(rows, w, sizes, **options | {"implementation": "xla"})
        return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), out, jnp.nan)

    want = stock(model)
    monkeypatch.setattr(_private, "ragged_dot", as_its_gpu_kernel)
    monkeypatch.setattr(_framework_product, "prefers_framework", lambda *_: True)
    turnout.maxtext.enable()
    got, text = run(model, PARALLELISM[parallelism])
    assert 'operation = "experts"' not in text
    assert_same(got, want)


@pytest.mark.parametrize(
    ("change", "preferred"),
    [
        ({}, True),
        ({"lacks_cublaslt": False}, False),
        ({"capability": "11.0", "slots": 512}, False),  # JAX remembers the trace of the same shapes.
        ({"dtype": jnp.float32}, False),
        ({"slots": 255}, False),
        ({"width": 264}, False),
    ],
    ids=str,
)
def test_tokamax_gets_large_batches_where_it_has_a_kernel(change, preferred, monkeypatch):
    """Its kernel for the B200 is traced, and no more."""
    case = {"lacks_cublaslt": True, "capability": "10.0", "dtype": jnp.bfloat16, "slots": 256, "width": 256}
    case |= change
    card = SimpleNamespace(platform="gpu", device_kind="NVIDIA", compute_capability=case["capability"])
    card.core_count = 148
    monkeypatch.setattr("jax.extend.backend.get_default_device", lambda: card)
    monkeypatch.setattr(_framework_product, "lacks_cublaslt", lambda: case["lacks_cublaslt"])
    w = jnp.zeros((2, case["width"], 256), case["dtype"])
    assert _framework_product.prefers_framework(w[0], case["slots"], 2, w) == preferred


def test_a_pipeline_gets_the_counts_that_its_trainer_adds_up():
    settings = {
        "ici_pipeline_parallelism": 2,
        "base_num_decoder_layers": 3,
        "first_num_dense_layers": 1,
        "pipeline_parallel_layers": 2,
    }
    (*_, want), *_ = run("deepseek-v3", settings | {"sparse_matmul": False}, one_device=True)[0]
    (*_, got), *_ = on_turnout("deepseek-v3", settings)[0]
    assert got.sum() == 4 * 8 * 2
    np.testing.assert_array_equal(got, want)


def test_a_bounded_ring_drops_the_slots_that_stock_drops():
    """Only the result is compared, since stock's ragged sort gives the router no gradient."""
    settings = PARALLELISM["ring"] | {"use_ragged_sort": True, "ragged_buffer_factor": 0.8}
    (want, *_), *_ = run("mixtral", settings)[0]
    assert np.abs(want - stock("mixtral")[0][0]).max() > 0.01
    assert_same(on_turnout("mixtral", settings)[0][0][0], want)


@pytest.mark.parametrize(("name", "passes"), [("moe_mlpwi_0", 1), ("mlpwi_0", 1), ("mlpwo", 2)])
def test_remat_policies_find_the_preactivations(name, passes):
    _, text = on_turnout("mixtral", {}, policy=jax.checkpoint_policies.save_only_these_names(name))
    assert text.count('operation = "experts"') == passes


@pytest.mark.parametrize(
    "settings",
    [
        {"sparse_matmul": False},
        {"quantization": "int8"},
        {"num_moe_token_chunks": 2, **PARALLELISM["ring"]},
        {"ragged_buffer_factor": 1.5, "ici_expert_parallelism": 2},
        {"mlp_activations": ["relu", "linear"]},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_a_setting_is_refused_by_name(settings):
    turnout.maxtext.enable()
    with pytest.raises(NotImplementedError, match=f"cannot honour {next(iter(settings))}="):
        run("mixtral", settings)


def test_disable_undoes_enable():
    before = dict(vars(moe.RoutedMoE))
    turnout.maxtext.enable()
    turnout.maxtext.enable()
    turnout.maxtext.disable()
    assert dict(vars(moe.RoutedMoE)) == before


@pytest.mark.parametrize("name", [*_private.NAMES.values(), _private.TRAINER])
def test_maxtext_still_has(name):
    assert pkgutil.resolve_name(name) is not None


def test_maxtext_still_has_the_refused_settings():
    config = pyconfig.initialize(["", *arguments("mixtral")])
    assert [
        name for name in (*_settings._REFUSED, *_settings._BUFFER_FACTORS) if not hasattr(config, name)
    ] == []
