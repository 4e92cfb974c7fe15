"""MaxText's own grouped product, on a Blackwell card whose cuBLASLt turnout cannot use.

That is Tokamax's, since XLA multiplies every row of a `jax.lax.ragged_dot` by every group's weight on a GPU.
It has no kernel for the weights' gradient on that card, so that product stays turnout's.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name as named

from turnout._cards import LEAST_MEAN_ROWS
from turnout.jax import combine, dispatch, experts, plan
from turnout.jax._cards import lacks_cublaslt
from turnout.jax._plain.experts import activate
from turnout.jax._products import Groups
from turnout.maxtext import _private

_TILE = 256  # Of Tokamax's kernel, along both widths.


def _multiply(rows: Array, w: Array, sizes: Array) -> Array:
    """Tokamax leaves the rows after the last group unwritten."""
    out = _private.ragged_dot(rows, w, sizes, precision=jax.lax.Precision.DEFAULT, implementation="mosaic")
    return jnp.where(jnp.arange(len(rows))[:, None] < sizes.sum(), out, 0)


def _groups(sizes: Array) -> Groups:
    return Groups({"group_sizes": sizes}, {}, transpose_w=False)


def _backward(saved: tuple[Array, Array, Array], grad: Array) -> tuple[Array, Array, None]:
    rows, w, sizes = saved
    return _multiply(grad, w.mT, sizes), _groups(sizes).wgrad(rows, grad, w), None


_product = jax.custom_vjp(_multiply)
_product.defvjp(lambda *operands: (_multiply(*operands), operands), _backward)


def prefers_framework(x: Array, slots: int, total_experts: int, w_down: Array) -> bool:
    fits = x.dtype == jnp.bfloat16 and w_down.shape[1] % _TILE == w_down.shape[2] % _TILE == 0
    if not (fits and slots >= LEAST_MEAN_ROWS * total_experts and lacks_cublaslt()):
        return False
    rows, sizes = (slots, w_down.shape[1]), (len(w_down),)
    try:
        jax.eval_shape(
            _multiply, jax.ShapeDtypeStruct(rows, x.dtype), w_down, jax.ShapeDtypeStruct(sizes, jnp.int32)
        )
    except (NotImplementedError, ValueError):  # It has no kernel for this card.
        return False
    return True


def fastest_experts(x: Array, ids: Array, weights: Array, w_up: Any, w_down: Array, **options: Any) -> Array:
    """As `experts`, with the options that MaxText's settings give."""
    if not prefers_framework(x, ids.size, options.get("total_experts") or len(w_down), w_down):
        return experts(x, ids, weights, w_up, w_down, **options)
    routes = plan(ids, len(w_down), expert_offset=options.get("expert_offset", 0))
    sizes, rows = routes.group_sizes, dispatch(x, routes)

    def biased(values: Array, name: str) -> Array:
        if name not in options:
            return values
        return (values + _groups(sizes).spread(options[name], len(values), jnp.float32)).astype(x.dtype)

    if options["weight_inputs"]:
        by_slot = routes._replace(position=routes.position.reshape(-1, 1))
        rows = (rows * dispatch(weights.reshape(-1, 1), by_slot)).astype(x.dtype)
    halves = w_up if isinstance(w_up, tuple) else (w_up,)
    preactivation = biased(jnp.concatenate([_product(rows, w, sizes) for w in halves], axis=1), "b_up")
    for name in options["checkpoint_name"]:
        preactivation = named(preactivation, name)
    activations = activate(options, preactivation.astype(jnp.float32)).astype(x.dtype)
    results = biased(_product(activations, w_down, sizes), "b_down")
    return combine(results, routes, None if options["weight_inputs"] else weights)
