"""Quantization to MXFP8, MXFP4, NVFP4, FP8 and INT4. The bytes are those of `turnout.torch`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from turnout._quant.layout import (
    Hadamard,
    Layout,
    check_copies,
    check_format,
    check_rank,
    choose_block,
    choose_hadamard,
)
from turnout._rules.options import blame_split_quantize, signed_seed
from turnout.jax._library import Arrays, Scalar, as_array, known, run, spec, split_scalar
from turnout.jax.quantized import GroupedQuantized, Quantized


def _quantize(
    operands: Arrays,
    layout: Layout,
    rowwise: bool,
    columnwise: bool,
    seed: Scalar | None,
    zero_point: bool = False,
    **options: Any,
) -> Arrays:
    """The buffers of both copies, by name."""
    operation = "quantize" if layout.splits is None else "split_quantize"
    check_format(operation, layout, columnwise, zero_point)
    buffers = layout.output_buffers(rowwise, columnwise, zero_point)
    wanted = {
        name: spec(b.shape, jnp.dtype(b.dtype(operands["x"].dtype.name))) for name, b in buffers.items()
    }
    if layout.splits is not None:
        wanted["offsets"] = spec((2, layout.splits + 1), jnp.int32)
    results = {
        f"out_{name}": spec(layout.folded_shape(s.shape[-1]), s.dtype)
        if name in layout.codes_like_values()
        else s
        for name, s in wanted.items()
    }
    seed = known(operation, "seed", seed) if isinstance(seed, np.generic) else seed
    if isinstance(seed, bool):
        raise TypeError(f"{operation}: seed must be an integer, got {seed}")
    host_seed, device_seed = split_scalar("seed", signed_seed(seed) if isinstance(seed, int) else seed)
    options |= host_seed | {"stochastic": seed is not None} | layout.descriptor("out", {})
    made = run("quantize", operands | device_seed, results, options)
    return {name: made[f"out_{name}"].reshape(s.shape) for name, s in wanted.items()}


def quantize(
    x: Array,
    format: str,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    swizzle: bool = False,
    block: Sequence[int | None] | None = None,
    rht: Hadamard = False,
    seed: Scalar | None = None,
    scale_rule: str = "up",
    pow2: bool = False,
    batch_dim: int | None = None,
    zero_point: bool = False,
) -> Quantized:
    """Quantize `x` [..., K], of any width. No gradient flows back. docs/formats.md describes the options.

    `seed` is an int or a traced integer scalar, such as `jax.random.bits(key)`. The others are static.
    """
    x = as_array("quantize", "x", x)
    check_copies("quantize", rowwise, columnwise)
    check_rank("quantize", "x", x.shape, batch_dim)
    layout = Layout(
        format,
        choose_block("quantize", format, block),
        bool(swizzle),
        choose_hadamard(rht),
        batch_dim,
        x.shape,
    )
    buffers = _quantize(
        {"x": layout.fold(x)}, layout, rowwise, columnwise, seed, zero_point, scale_rule=scale_rule, pow2=pow2
    )
    return Quantized(layout, x.dtype, buffers)


def split_quantize(
    x: Array,
    sizes: Sequence[int] | Array,
    format: str,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    swizzle: bool = False,
    block: Sequence[int] | None = None,
    rht: Hadamard = False,
    seed: Scalar | None = None,
    scale_rule: str = "up",
    pow2: bool = False,
) -> GroupedQuantized:
    """Quantize consecutive runs of the rows of `x` [rows, K], each as `quantize` would alone.

    `sizes` is a list, or an integer array [splits] that may be traced: the buffers fit any sizes. Rows after
    the last split are not read, and decode to zero.
    """
    operation = "split_quantize"
    x = as_array(operation, "x", x)
    check_copies(operation, rowwise, columnwise)
    if x.ndim != 2:
        raise ValueError(f"{operation}: x must have shape [rows, width], got {list(x.shape)}")
    operands, on_host = {"x": x}, None
    if isinstance(sizes, Sequence):
        on_host = tuple(known(operation, "each of sizes", size) for size in sizes)
    else:
        operands["sizes"] = as_array(operation, "sizes", sizes)
    splits = operands["sizes"].size if on_host is None else len(on_host)
    layout = Layout(
        format,
        choose_block(operation, format, block),
        bool(swizzle),
        choose_hadamard(rht),
        None,
        x.shape,
        splits,
    )
    options = {"host_sizes": on_host, "scale_rule": scale_rule, "pow2": pow2}
    try:
        buffers = _quantize(operands, layout, rowwise, columnwise, seed, False, **options)
    except (TypeError, ValueError) as error:
        blame_split_quantize(error)
        raise
    return GroupedQuantized(layout, x.dtype, buffers, on_host)


def dequantize(
    quantized: Quantized | GroupedQuantized, dtype: DTypeLike | None = None, *, columnwise: bool | None = None
) -> Array:
    """The values that `quantized` stands for, of its `shape`."""
    if not isinstance(quantized, Quantized | GroupedQuantized):
        raise TypeError(f"dequantize: quantized must be a quantized array, got {type(quantized).__name__}")
    return quantized.dequantize(dtype, columnwise=columnwise)
