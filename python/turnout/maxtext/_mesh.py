"""Which axes of MaxText's mesh split a layer's tokens, experts and widths."""

import math
from collections.abc import Callable, Collection
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from turnout.maxtext import _private

Axes = tuple[str, ...]


class Layout:
    """Read from MaxText's logical axis rules. An axis that no rule uses here, such as FSDP's for a weight, is
    gathered before the layer."""

    def __init__(self, layer: Any, shape: tuple[int, ...], width: int) -> None:
        self.mesh, self._check_vma = layer.mesh, layer.config.check_vma
        rules = {rule[0] for rule in layer.config.logical_axis_rules}

        def axes(name: str, size: int, taken: Collection[str] = ()) -> Axes:
            """Those of the rule's axes that are free and divide `size`."""
            (entry,) = _private.logical_to_mesh_axes(
                layer, (f"{name}_routed" if f"{name}_routed" in rules else name,)
            ) or (None,)
            found: Axes = ()
            for axis in (entry,) if isinstance(entry, str) else entry or ():
                if axis not in taken and self.mesh.shape[axis] > 1 and size % self.size((*found, axis)) == 0:
                    found += (axis,)
            return found

        def token_axes(taken: Axes) -> tuple[Axes, Axes]:
            batch = axes("activation_batch", shape[0], taken)
            return batch, axes("activation_norm_length", shape[1], taken + batch)

        self.experts = axes("exp", layer.num_experts)
        batch, length = token_axes(())
        self.exchanges = bool(self.experts) and set(self.experts) <= {*batch, *length}
        """Whether the expert shards have different tokens. In decoding they may all have the same."""
        if not self.exchanges:
            batch, length = token_axes(self.experts)
        self.tokens = batch + length
        self.width = axes("mlp_no_fsdp", width, self.tokens + self.experts)
        self.scatters = bool(self.width) and axes("activation_embed", shape[2], self.tokens) == self.width
        """Whether the result's hidden axis is split like the experts' width."""
        self.by_token = PartitionSpec(batch, length)
        self.result = PartitionSpec(batch, length, self.width if self.scatters else None)

    def size(self, axes: Axes) -> int:
        return math.prod(self.mesh.shape[axis] for axis in axes)

    def run(self, function: Callable[..., Any], out_specs: Any, *arguments: tuple[Any, PartitionSpec]) -> Any:
        """`function` on each shard of the arguments, which come with their shardings."""
        values, specs = zip(*arguments, strict=True)
        if self.mesh.explicit_axes:
            values = tuple(
                jax.sharding.reshard(value, NamedSharding(self.mesh, spec)) for value, spec in arguments
            )
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=specs, out_specs=out_specs, check_vma=self._check_vma
        )(*values)
