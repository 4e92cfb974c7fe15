"""A layer's peak memory, by XLA's assignment of buffers, and the results of the calls that keep it low."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import turnout.jax as tj
from tests.jax_ import reference
from tests.jax_.checks import assert_matches, integers, normal
from turnout.jax._primitive import Call

# T, d, n, E and k, and the MiB beyond its inputs at which PyTorch's step peaks on a GPU.
LAYERS = {
    "fine-7b": ((24576, 1536, 256, 128, 8), 1010.4),
    "qwen3-30b": ((16384, 2048, 768, 128, 8), 1924.7),
    "olmoe": ((16384, 2048, 1024, 64, 8), 2117.6),
    "gpt-oss-20b": ((16384, 2880, 2880, 32, 4), 2762.8),
    "deepseek-shard": ((8192, 7168, 2048, 32, 8), 3872.8),
    "mixtral": ((8192, 4096, 14336, 8, 2), 3776.2),
}


def result_and_gradients(ids, grad_out, arrays):
    out, pull_back = jax.vjp(lambda x, *rest: tj.experts(x, ids, *rest), *arrays)
    return out, pull_back(grad_out)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_peaks_no_higher_than_in_pytorch(device, monkeypatch, name):
    query = Call.workspace_bytes
    monkeypatch.setattr(Call, "workspace_bytes", lambda call, operands, gpu: query(call, operands, True))
    (tokens, d, n, experts, k), most = LAYERS[name]
    shapes = (tokens, d), (experts, d, 2 * n), (experts, n, d)
    x, w_up, w_down = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    ids, weights = (jax.ShapeDtypeStruct((tokens, k), dtype) for dtype in (jnp.int32, jnp.float32))
    lowered = jax.jit(result_and_gradients).lower(ids, x, (x, weights, w_up, w_down))
    memory = lowered.compile().memory_analysis()
    assert (memory.temp_size_in_bytes + memory.output_size_in_bytes) / 2**20 <= most


def narrow_layer():
    arrays = normal(96, 520), normal(96, 2), normal(2, 520, 16, std=0.05), normal(2, 8, 520, std=0.3)
    return integers(-1, 2, 96, 2), arrays


def test_narrow_experts_take_their_columns_in_parts(device):
    ids, arrays = narrow_layer()
    text = jax.jit(result_and_gradients).lower(ids, arrays[0], arrays).as_text()
    assert text.count('row_scratch"') == 2
    assert "tensor<192x512xf32>" in text
    assert_matches(
        lambda x, *rest: tj.experts(x, ids, *rest),
        lambda x, *rest: reference.experts(x, ids, *rest),
        *arrays,
        roundings=4,
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_second_backward_pass_finds_the_preactivations_intact(device, compiled):
    ids, arrays = narrow_layer()

    def twice(first, second):
        pull_back = jax.vjp(lambda x, *rest: tj.experts(x, ids, *rest), *arrays)[1]
        return pull_back(first), pull_back(second)

    jax.tree.map(
        np.testing.assert_array_equal, *(jax.jit(twice) if compiled else twice)(arrays[0], arrays[0])
    )
