"""The ragged gather on a TPU's SparseCore, as a Pallas kernel.

The range is widened to whole blocks, of one index for each vector lane, and the subcores take equal runs of
those blocks. A TPU stores narrow types with consecutive rows sharing each 32-bit word, so the kernel fetches
rows of words and shifts the wanted parts into place. The idea is that of MaxText's `ragged_gather`.
"""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from turnout.jax import _private

_TILE_COLUMNS = 128
_MOST_COLUMNS = 2048  # With 16 lanes, the staging buffer then takes half of the smallest subcore memory.


@dataclass(frozen=True)
class Gather:
    """The kernel for one width and type. Its references to x and out are to their 32-bit words."""

    cores: int
    subcores: int
    lanes: int
    rows_per_word: int
    width: int
    """A multiple of `_TILE_COLUMNS`."""

    @property
    def columns(self) -> int:
        """How many pass through the staging buffer at a time."""
        return max(n for n in range(_TILE_COLUMNS, _MOST_COLUMNS + 1, _TILE_COLUMNS) if self.width % n == 0)

    def launch(self, body: Any, out: Any, **options: Any) -> Any:
        tpu = _private.pallas_tpu
        mesh = _private.VectorSubcoreMesh(
            core_axis_name="core",
            subcore_axis_name="subcore",
            num_cores=self.cores,
            num_subcores=self.subcores,
        )
        scratch = [
            tpu.VMEM((self.lanes,), jnp.int32),
            tpu.VMEM((self.lanes, self.columns), jnp.uint32),
            tpu.SemaphoreType.DMA,
        ]
        parameters = tpu.CompilerParams(use_tc_tiling_on_sc=True, needs_layout_passes=False)
        return _private.pallas.kernel(
            body,
            out,
            mesh=mesh,
            scratch_types=scratch,
            compiler_params=parameters,
            name="turnout_ragged_gather",
            **options,
        )

    def bounds(self, start: Array, end: Array) -> Array:
        """The first block and the one after the last, as one vector."""
        first = start // self.lanes
        last = jnp.where(start < end, (end + self.lanes - 1) // self.lanes, first)
        return jnp.pad(jnp.stack([first, last]).astype(jnp.int32), (0, self.lanes - 2))

    def run_share(
        self, worker: Any, bounds: Any, indices: Any, x: Any, out: Any, vector: Any, *scratch: Any
    ) -> None:
        """What one subcore does."""
        pallas, tpu, workers = _private.pallas, _private.pallas_tpu, self.cores * self.subcores
        tpu.sync_copy(bounds, vector)
        loaded = vector[...]
        first, last = loaded[0], loaded[1]
        share = jax.lax.div(last - first + workers - 1, jnp.int32(workers))
        begin = first + worker * share

        @pallas.loop(begin, jnp.minimum(begin + share, last))
        def _(block: Any) -> None:
            tpu.sync_copy(
                indices.at[pallas.ds(pallas.multiple_of(block * self.lanes, self.lanes), self.lanes)], vector
            )
            rows = vector[...]

            @pallas.loop(0, self.width, step=self.columns)
            def _(column: Any) -> None:
                columns = pallas.ds(pallas.multiple_of(column, _TILE_COLUMNS), self.columns)
                self._copy_block([rows[lane] for lane in range(self.lanes)], block, columns, x, out, *scratch)

    def _copy_block(
        self, rows: list[Any], block: Any, columns: Any, x: Any, out: Any, staging: Any, done: Any
    ) -> None:
        def copy_all(pairs: list[tuple[Any, Any]]) -> None:
            for copy in [_private.pallas_tpu.async_copy(source, target, done) for source, target in pairs]:
                copy.wait()

        per_word = self.rows_per_word
        words = self.lanes // per_word
        copy_all(
            [
                (x.at[jax.lax.div(row, jnp.int32(per_word)), columns], staging.at[i])
                for i, row in enumerate(rows)
            ]
        )
        if per_word > 1:
            self._pack(rows, staging)
        copy_all([(staging.at[word], out.at[block * words + word, columns]) for word in range(words)])

    def _pack(self, rows: list[Any], staging: Any) -> None:
        """Moves the wanted part of each fetched row into the staging buffer's first rows."""
        pallas, per_word = _private.pallas, self.rows_per_word
        bits = 32 // per_word
        shifts = [((row & (per_word - 1)) * bits).astype(jnp.uint32) for row in rows]

        @pallas.loop(0, self.columns, step=self.lanes)
        def _(column: Any) -> None:
            lanes = pallas.ds(column, self.lanes)
            parts = [(staging[i, lanes] >> shift) & (2**bits - 1) for i, shift in enumerate(shifts)]
            for word in range(self.lanes // per_word):
                placed = [parts[word * per_word + place] << (place * bits) for place in range(per_word)]
                staging[word, lanes] = functools.reduce(jnp.bitwise_or, placed)


def _padded(array: Array, *multiples: int) -> Array:
    return jnp.pad(
        array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)]
    )


def gather(x: Array, indices: Array, start: Array, end: Array) -> Array:
    """`out[i] = x[indices[i]]` for `start <= i < end`, and anything elsewhere. Every index is in range."""
    if x.dtype.itemsize not in (2, 4):
        raise TypeError(f"ragged_gather: sparse_core needs x of a 16-bit or 32-bit type, got {x.dtype}")
    chip = _private.sparse_core_info()
    count, width, per_word = len(indices), x.shape[1], 4 // x.dtype.itemsize
    x, indices = _padded(x, per_word, _TILE_COLUMNS), _padded(indices.astype(jnp.int32), chip.num_lanes)
    kernel = Gather(chip.num_cores, chip.num_subcores, chip.num_lanes, per_word, x.shape[1])

    def body(bounds: Any, indices: Any, x: Any, out: Any, *scratch: Any) -> None:
        worker = jax.lax.axis_index("core") * kernel.subcores + jax.lax.axis_index("subcore")
        kernel.run_share(worker, bounds, indices, x.bitcast(jnp.uint32), out.bitcast(jnp.uint32), *scratch)

    out = jax.ShapeDtypeStruct(
        (len(indices), x.shape[1]), x.dtype, manual_axis_type=jax.typeof(x).manual_axis_type
    )
    rows: Array = kernel.launch(body, out)(
        kernel.bounds(jnp.clip(start, 0, count), jnp.clip(end, 0, count)), indices, x
    )
    return rows[:count, :width]
