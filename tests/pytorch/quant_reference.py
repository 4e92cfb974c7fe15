"""The quantized formats in plain PyTorch, by table look-up, and comparisons of quantized tensors."""

import dataclasses

import torch
import torch.nn.functional as F

from turnout.torch import QuantizedCopy

COPY_FIELDS = dataclasses.fields(QuantizedCopy)
FLOAT32_MAX = torch.finfo(torch.float32).max
# The magnitude of each code.
GRIDS = {
    "e4m3": torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float(),
    "e5m2": torch.arange(124, dtype=torch.uint8).view(torch.float8_e5m2).float(),
    "e2m1": torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
}
SIGNS = torch.tensor([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
HADAMARD = (
    torch.tensor([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) * SIGNS[:, None] / 4
)

RECIPES = {
    "mxfp8": ("mxfp8", {}),
    "mxfp8-swizzled": ("mxfp8", {"swizzle": True}),
    "mxfp8_e5m2-floor": ("mxfp8_e5m2", {"scale_rule": "floor"}),
    "mxfp4": ("mxfp4", {"swizzle": True}),
    "mxfp4-floor": ("mxfp4", {"scale_rule": "floor"}),
    "nvfp4": ("nvfp4", {}),
    "nvfp4-rht": ("nvfp4", {"rht": True, "swizzle": True}),
    "nvfp4-16x16": ("nvfp4", {"block": (16, 16)}),
    "fp8": ("fp8", {}),
    "fp8-1x128": ("fp8", {"block": (1, 128), "pow2": True}),
    "fp8_e5m2-128x128": ("fp8_e5m2", {"block": (128, 128)}),
}


def element_type(format):
    return "e2m1" if format.endswith("fp4") else "e5m2" if format.endswith("e5m2") else "e4m3"


def encode(values, element):
    """The nearest code, ties to the even one, and its value."""
    grid = GRIDS[element]
    middles = (grid[1:] + grid[:-1]) / 2
    magnitudes = values.abs().contiguous()
    below, above = torch.bucketize(magnitudes, middles), torch.bucketize(magnitudes, middles, right=True)
    codes = torch.where(below % 2 == 0, below, above)
    signed = codes + values.signbit() * (8 if element == "e2m1" else 128)
    return torch.where(values.isnan(), 7 if element == "e2m1" else 127, signed).byte(), grid[codes].copysign(
        values
    )


def pad(matrix, rows, cols):
    return F.pad(matrix, (0, -matrix.shape[1] % cols, 0, -matrix.shape[0] % rows))


def pack_nibbles(codes):
    codes = pad(codes, 1, 2)
    return codes[:, ::2] | codes[:, 1::2] << 4


def swizzle_scales(scales):
    padded = pad(scales, 128, 4)
    tiles = padded.view(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape)


def _divide(number, tensor):
    return torch.full_like(tensor, number) / tensor  # `number / tensor` multiplies by a reciprocal.


def _block_scales(amax, format, largest, scale_rule, pow2):
    """What is stored, what multiplies a value and what multiplies a code."""
    if format.startswith("mx"):
        if scale_rule == "up":
            exponent = (amax * _divide(1, largest)).double().log2().ceil()
        else:
            exponent = amax.double().log2().floor() - largest.log2().floor()
        exponent = exponent.clamp(-127, 127)
        return (exponent + 127).byte(), (2**-exponent).float(), (2**exponent).float()
    if format == "nvfp4":
        encoding = torch.where(amax.max() == 0, 1, _divide(2688, amax.max()).clamp(max=FLOAT32_MAX))
        stored, scale = encode(amax * (encoding * _divide(1, largest)), "e4m3")
        multiplier = _divide(1, scale * _divide(1, encoding)).clamp(max=FLOAT32_MAX)
        return stored, multiplier, scale * amax.max() * torch.tensor(1 / 2688)
    multiplier = torch.where(amax == 0, 1, largest / amax)
    if pow2:
        multiplier = (2 ** multiplier.double().log2().floor()).float()
    return _divide(1, multiplier), multiplier, _divide(1, multiplier)


def reference(x, format, columnwise, *, block=None, swizzle=False, rht=False, scale_rule="up", pow2=False):
    """One copy of the matrix `x`: its buffers by name, and the float32 values that it decodes to."""
    lines = (x.T if columnwise else x).cpu().float()
    length = lines.shape[1]
    if rht and columnwise:
        runs = pad(lines, 1, 16).unflatten(1, (-1, 16))
        lines = (runs.double() @ HADAMARD.double() + 0.0).flatten(1).bfloat16().float()
    height, width = block or {"mx": (1, 32), "nv": (1, 16), "fp": lines.shape}[format[:2]]
    blocks = pad(lines, height, width).unflatten(1, (-1, width)).unflatten(0, (-1, height))
    amax = blocks.abs().amax((1, 3), keepdim=True)
    element = element_type(format)
    stored, multiplier, factor = _block_scales(amax, format, GRIDS[element][-1], scale_rule, pow2)
    codes, values = encode(blocks * multiplier, element)
    codes, values = (
        t.flatten(2).flatten(0, 1)[: len(lines), : lines.shape[1]] for t in (codes, values * factor)
    )
    if rht and columnwise:
        values = (values.unflatten(1, (-1, 16)).double() @ HADAMARD.double().T).flatten(1)[:, :length].float()

    scale = stored[:, 0, :, 0]
    if format.startswith("fp8"):
        scale = scale[0] if block is None else pad(scale.T if height == 1 else scale, 1, 4)
    else:
        scale = scale.repeat_interleave(height, 0)[: len(lines)]
        scale = swizzle_scales(scale) if swizzle else pad(scale, 128, 4)
    if columnwise and format.startswith("mxfp8"):
        codes, scale = codes.T, scale.reshape(scale.shape[::-1]) if swizzle else scale.T
    buffers = {"data": pack_nibbles(codes) if element == "e2m1" else codes, "scale": scale}
    if format == "nvfp4":
        buffers["amax"] = amax.max().view(1)
    return buffers, values.T if columnwise else values


def uneven(*shape, device="cpu", dtype=torch.bfloat16):
    """Values whose size varies from row to row and column to column, so that a misplaced scale shows.

    They are small multiples of a power of two, so a Hadamard sum is exact in any order.
    """
    sizes = 2.0 ** torch.randint(-2, 3, (*shape[:-1], 1)) * 2.0 ** torch.randint(-2, 3, shape[-1:])
    return ((torch.randn(shape) * 64).round() / 64 * sizes).to(device, dtype)


def assert_equal(got, want, what=""):
    """Bit for bit, except that any NaN matches any other."""
    got, want = got.cpu(), want.cpu()
    assert (got.shape, got.dtype) == (want.shape, want.dtype), what
    wrong = got != want
    if got.is_floating_point():
        wrong = (wrong | (got.signbit() != want.signbit())) & ~(got.isnan() & want.isnan())
    assert not wrong.any(), f"{what}: {wrong.sum()} differ, first at {wrong.nonzero()[0].tolist()}"


def buffers_of(quantized):
    copies = {"row": quantized.row, "col": quantized.col}
    return {
        f"{side}_{field.name}": getattr(copy, field.name)
        for side, copy in copies.items()
        if copy is not None
        for field in COPY_FIELDS
        if getattr(copy, field.name) is not None
    }


def assert_same(got, want):
    for name in ("shape", "format", "block", "swizzled", "rht", "dtype"):
        assert getattr(got, name) == getattr(want, name), name
    assert buffers_of(got).keys() == buffers_of(want).keys()
    for name, buffer in buffers_of(want).items():
        assert_equal(buffers_of(got)[name], buffer, name)
