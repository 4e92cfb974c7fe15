"""The installed package, beside JAX alone: a layer and its gradients against plain JAX."""

import jax
import jax.numpy as jnp
import numpy as np

from turnout.jax import experts, route


def ours(x, router, w_up, w_down):
    routing = route(x @ router, k=2)
    return experts(x, routing.ids, routing.weights, w_up, w_down)


def plain(x, router, w_up, w_down):
    logits, ids = jax.lax.top_k(x @ router, 2)
    gate, up = jnp.split(jnp.einsum("td,tkdh->tkh", x, w_up[ids]), 2, -1)
    return jnp.einsum("tk,tkn,tknd->td", jax.nn.softmax(logits), jax.nn.silu(gate) * up, w_down[ids])


def results(layer, inputs):
    out, backward = jax.vjp(layer, *inputs)
    return out, *backward(2 * out)


generator = np.random.default_rng(0)
shapes = [(100, 32), (32, 4), (4, 32, 48), (4, 24, 32)]
inputs = [generator.standard_normal(shape, np.float32) / 3 for shape in shapes]
compiled = jax.jit(results, static_argnums=0)
for got, want in zip(compiled(ours, inputs), compiled(plain, inputs), strict=True):
    np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)
