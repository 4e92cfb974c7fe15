"""What the plain forms share."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

Fields = Mapping[str, Any]
Results = dict[str, Array]


def scalar(fields: Fields, name: str) -> Array:
    return jnp.reshape(fields.get(f"{name}_tensor", 0), ()) + fields.get(name, 0)  # type: ignore[no-any-return]


def only(rows: Array, keep: Array) -> Array:
    """By selection, since a NaN times zero is still a NaN."""
    return jnp.where(keep[:, None], rows, jnp.zeros((), rows.dtype))
