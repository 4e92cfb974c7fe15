"""Quantization to MXFP8, MXFP4, NVFP4 and FP8, with TransformerEngine's bytes, and to INT4."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turnout._quant.layout import (
    Hadamard,
    Layout,
    check_copies,
    check_format,
    check_rank,
    choose_block,
    choose_hadamard,
)
from turnout._rules.options import signed_seed
from turnout.torch._arguments import as_integer, check_tensor
from turnout.torch._quant_ops import carve, quantize_op
from turnout.torch._record_operator import Options, Tensors, given
from turnout.torch.quantized import GroupedQuantized, Quantized


def _check_input(operation: str, x: Tensor, rowwise: bool, columnwise: bool) -> None:
    check_tensor(operation, "x", x)
    check_copies(operation, rowwise, columnwise)


def _record(
    operation: str, x: Tensor, layout: Layout, seed: int | Tensor | None, scale_rule: str, pow2: bool
) -> tuple[Tensors, Options]:
    tensors = {"x": x.detach()}
    options = layout.options("out") | {
        "scale_rule": scale_rule,
        "pow2": bool(pow2),
        "stochastic": seed is not None,
    }
    if isinstance(seed, Tensor):
        tensors["seed_tensor"] = seed
    elif seed is not None:
        options["seed"] = signed_seed(as_integer(operation, "seed", seed))
    return tensors, options


def quantize(
    x: Tensor,
    format: str,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    swizzle: bool = False,
    block: Sequence[int | None] | None = None,
    rht: Hadamard = False,
    seed: int | Tensor | None = None,
    scale_rule: str = "up",
    pow2: bool = False,
    batch_dim: int | None = None,
    zero_point: bool = False,
) -> Quantized:
    """Quantize `x`, of any width. Both copies come from one read of it. No gradient flows back.

    Args:
        x: [..., K], bfloat16, float16 or float32. Its leading axes count as the rows of one matrix.
        format: "mxfp8", "mxfp8_e5m2", "mxfp4", "nvfp4", "fp8", "fp8_e5m2" or "int4".
        rowwise: make the copy whose blocks run along the last axis.
        columnwise: make the copy whose blocks run down the rows.
        swizzle: lay 8-bit scales out in the tiles that Blackwell's GEMMs read.
        block: (1, 16), the default, or (16, 16) for NVFP4; (1, 32), the default, (1, 64) or (1, 128) for
            INT4; (1, 128), (128, 128) or (1, None), a whole row, for FP8, which otherwise has one scale per
            matrix. INT4 and FP8 in rows are for weights, and have no column-wise copy.
        rht: apply the random Hadamard transform to NVFP4's column-wise copy of a bfloat16 `x`. "unsigned"
            leaves out its random signs.
        seed: round FP4 elements stochastically. An int, or an integer tensor of one element on `x`'s
            device, which a replayed CUDA graph reads afresh.
        scale_rule: "up" is TransformerEngine's rule, "floor" the OCP's for MX formats, and "deepgemm" that of
            DeepGEMM and DeepSeek's checkpoints for "fp8" in blocks.
        pow2: make FP8's scales powers of two.
        batch_dim: 0 for [G, ..., K] or -2 for [..., G, K]. Each of the G batches is quantized as if alone.
        zero_point: give each INT4 block a zero point, so that its codes span just its own values.
    """
    _check_input("quantize", x, rowwise, columnwise)
    check_rank("quantize", "x", tuple(x.shape), batch_dim)
    block = choose_block("quantize", format, block)
    layout = Layout(format, block, bool(swizzle), choose_hadamard(rht), batch_dim, tuple(x.shape))
    copies = (bool(rowwise), bool(columnwise))
    check_format("quantize", layout, columnwise, zero_point)
    tensors, options = _record("quantize", x, layout, seed, scale_rule, pow2)
    results = quantize_op(tensors, (options | {"zero_point": True}) if zero_point else options, *copies, None)
    buffers = {name: results[name] for name in layout.output_buffers(*copies, zero_point)}
    return Quantized(layout, x.dtype, buffers)


def split_quantize(
    x: Tensor,
    sizes: Sequence[int] | Tensor,
    format: str,
    *,
    rowwise: bool = True,
    columnwise: bool = False,
    swizzle: bool = False,
    block: Sequence[int] | None = None,
    rht: Hadamard = False,
    seed: int | Tensor | None = None,
    scale_rule: str = "up",
    pow2: bool = False,
) -> GroupedQuantized:
    """Quantize consecutive runs of rows, each as `quantize` would alone, into one allocation.

    The call never waits for the device, and launches as many kernels for one split as for a thousand.

    Args:
        x: [rows, K]. Rows after the last split are not read, and decode to zero.
        sizes: the rows of each split, 0 included. A list of at most 4096, or an int32 or int64 tensor of
            at most 8192 on `x`'s device, which a replayed CUDA graph reads afresh.
        format: as for `quantize`, like all the options. INT4 and FP8 in rows have no splits.
    """
    _check_input("split_quantize", x, rowwise, columnwise)
    if x.ndim != 2:
        raise ValueError(f"split_quantize: x must have shape [rows, width], got {list(x.shape)}")
    if isinstance(sizes, Tensor):
        if sizes.ndim != 1:
            raise ValueError(f"split_quantize: sizes must have one axis, got shape {list(sizes.shape)}")
        on_device, on_host, splits = sizes, None, sizes.shape[0]
    elif hasattr(sizes, "__iter__"):
        on_host = tuple([as_integer("split_quantize", "each of sizes", size) for size in sizes])
        on_device, splits = None, len(on_host)
    else:
        raise TypeError(f"split_quantize: sizes must be a list or a tensor, got {sizes!r}")
    chosen = choose_block("split_quantize", format, block)
    layout = Layout(format, chosen, bool(swizzle), choose_hadamard(rht), None, tuple(x.shape), splits)
    copies = (bool(rowwise), bool(columnwise))
    check_format("split_quantize", layout, columnwise)
    tensors, options = _record("split_quantize", x, layout, seed, scale_rule, pow2)
    bulk = quantize_op(tensors | given(sizes=on_device), options, *copies, on_host)["bulk"]
    return GroupedQuantized(layout, x.dtype, carve(bulk, layout, layout.output_buffers(*copies)), on_host)


def dequantize(
    quantized: Quantized | GroupedQuantized,
    dtype: torch.dtype | None = None,
    *,
    columnwise: bool | None = None,
) -> Tensor:
    """The values that `quantized` stands for, of its `shape`: `quantized.dequantize(dtype)`."""
    if not isinstance(quantized, (Quantized, GroupedQuantized)):
        raise TypeError(f"dequantize: quantized must be a quantized tensor, got {type(quantized).__name__}")
    return quantized.dequantize(dtype, columnwise=columnwise)
