"""Quantized tensors of every format and arrangement, and a description that is the same in each framework."""

import hashlib

import numpy as np

FORMATS = {
    "mxfp8": {"format": "mxfp8"},
    "mxfp8_e5m2": {"format": "mxfp8_e5m2"},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4 16x16": {"format": "nvfp4", "block": (16, 16)},
    "fp8": {"format": "fp8"},
    "fp8 1x128": {"format": "fp8", "block": (1, 128)},
    "fp8 128x128": {"format": "fp8", "block": (128, 128)},
    "fp8_e5m2": {"format": "fp8_e5m2"},
    "fp8_e5m2 1x128": {"format": "fp8_e5m2", "block": (1, 128)},
    "fp8_e5m2 128x128": {"format": "fp8_e5m2", "block": (128, 128)},
}


def waves(*shape):
    """Multiples of 1/64 in [-1, 1], which every float type holds exactly."""
    index = np.arange(np.prod(shape))
    return ((index * (index + 37) % 127 - 63) / 64).astype(np.float32).reshape(shape)


def samples(library, array):
    """`library` is turnout.torch or turnout.jax, and `array(values, type's name)` makes one of its arrays."""
    quantize, split_quantize = library.quantize, library.split_quantize
    sizes = array(np.array([2, 0, 3]), "int32")
    made = {}
    for name, options in FORMATS.items():
        width = 130 if "128" in name else 34
        matrix, batches = array(waves(3, width), "float32"), array(waves(2, 2, width), "float16")
        rows = array(waves(6, 18), "bfloat16")
        made[f"{name}, whole"] = quantize(matrix, columnwise=True, **options)
        made[f"{name}, weight"] = quantize(batches, batch_dim=0, **options).mT
        made[f"{name}, interleaved"] = quantize(batches, batch_dim=-2, **options)
        made[f"{name}, splits"] = split_quantize(rows, sizes, **options)
        if not name.startswith("fp8"):
            made[f"{name}, swizzled"] = quantize(matrix, columnwise=True, swizzle=True, **options)
    made["columns alone"] = quantize(rows, "mxfp8", rowwise=False, columnwise=True)
    made["rht"] = quantize(rows, "nvfp4", columnwise=True, rht=True, seed=1)
    made["splits from a list"] = split_quantize(
        rows, [1, 4], "nvfp4", columnwise=True, rht=True, swizzle=True
    )
    parts = quantize(array(waves(2, 4, 32), "bfloat16"), "nvfp4", batch_dim=0).row
    for kind in ("amax", "multiplier", "divisor"):
        number = {kind: array(waves(2, 2) + 2, "float32")}
        unpadded = parts.scale[:, :4, :2]
        made[kind] = library.Quantized.from_parts("nvfp4", parts.data, unpadded, batch_dim=0, **number).mT
    return made


def _digest(array):
    if hasattr(array, "detach"):
        array = array.float() if array.is_floating_point() else array
    elif array.dtype.itemsize == 2:
        array = array.astype(np.float32)
    array = np.ascontiguousarray(array)
    return f"{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()[:8]}"


def describe(q):
    """Its attributes, and hashes of its buffers and of the values that they stand for."""
    found = {
        "class": type(q).__name__,
        "dtype": str(q.dtype).removeprefix("torch."),
        "shape": str(tuple(q.shape)),
        **{name: str(getattr(q, name)) for name in ("format", "block", "swizzled", "rht")},
    }
    for side, copy in (("row", q.row), ("col", q.col)):
        if copy is not None:
            found[f"{side} values"] = _digest(q.dequantize(columnwise=side == "col"))
            buffers = {
                name: getattr(copy, name) for name in ("data", "scale", "amax", "multiplier", "divisor")
            }
            found |= {f"{side}.{name}": _digest(b) for name, b in buffers.items() if b is not None}
    if found["class"] == "Quantized":
        return found | {"batch_dim": q.batch_dim, "transposed": q.transposed}
    return found | {"group_sizes": q.group_sizes.tolist(), "last split": _digest(q[-1].dequantize())}
