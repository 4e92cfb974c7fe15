"""Float64 products of operands that went through the public quantizers."""

import contextlib
import weakref
from unittest import mock

import torch
import torch.nn.functional as F

from turnout.torch import Quantized, _recipes, quantize

RECIPES = ["mxfp8", "nvfp4", "fp8", "fp8_block"]
# Every format and block, as the options of `quantize`.
FORMATS = {
    "mxfp8": {"format": "mxfp8"},
    "mxfp8_e5m2 swizzled": {"format": "mxfp8_e5m2", "swizzle": True},
    "mxfp4": {"format": "mxfp4"},
    "nvfp4": {"format": "nvfp4"},
    "nvfp4 16x16 swizzled": {"format": "nvfp4", "block": (16, 16), "swizzle": True},
    "fp8": {"format": "fp8"},
    "fp8_e5m2 1x128": {"format": "fp8_e5m2", "block": (1, 128)},
    "fp8 128x128": {"format": "fp8", "block": (128, 128)},
}
# Those that only weights can have.
WEIGHT_FORMATS = {
    "int4": {"format": "int4"},
    "int4 1x64 zero points": {"format": "int4", "block": (1, 64), "zero_point": True},
    "int4 1x128 zero points": {"format": "int4", "block": (1, 128), "zero_point": True},
    "int4 1x128": {"format": "int4", "block": (1, 128)},
    "fp8 rows": {"format": "fp8", "block": (1, None)},
}


def uneven(*shape, device, dtype=torch.bfloat16):
    """Each row, column and batch has a size of its own, so that a misplaced scale shows."""
    values = torch.randn(shape)
    for axis, length in enumerate(shape):
        values *= (2 ** torch.rand(length)).view(length, *[1] * (len(shape) - 1 - axis))
    return values.to(device, dtype)


def quantize_weight(w, **options):
    """[G, in, out] as a quantized weight."""
    return quantize(w.mT.contiguous(), batch_dim=0, **options).mT


def checkpoint_weight(w, kind, runs):
    """[G, in, out] as NVFP4 with unpadded scales, and a `kind` of global scale for each run of outputs."""
    groups, width, outputs = w.shape
    parts = quantize(w.mT.reshape(groups * runs, outputs // runs, width), "nvfp4", batch_dim=0).row
    scale = parts.scale[:, : outputs // runs, : -(-width // 16)].reshape(groups, outputs, -1)
    amax = parts.amax.view(groups, runs)
    number = {"amax": amax, "multiplier": amax / 2688, "divisor": 2688 / amax}[kind]
    data = parts.data.view(groups, outputs, -1)
    return Quantized.from_parts("nvfp4", data, scale, batch_dim=0, **{kind: number}).mT


def exact(quantized):
    return quantized.dequantize(torch.float32).double()


def multiplied(w, dtype, dgrad=False):
    """The values that a product with rows of `dtype` takes for a weight in one of `WEIGHT_FORMATS`."""
    is_exact = w.format != "int4" and dtype == torch.bfloat16 and not dgrad
    return exact(w) if is_exact else w.dequantize(dtype).double()


def grouped_product(x, w, sizes):
    """Rows past the last group are zero."""
    out = x.new_zeros(x.shape[0], w.shape[2])
    out[: sum(sizes)] = torch.cat(
        [rows @ matrix for rows, matrix in zip(x[: sum(sizes)].split(sizes), w, strict=True)]
    )
    return out


def relative_error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def next_seed(device):
    """What the next call with "nvfp4" will draw."""
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        return torch.randint(2**62, (1,), device=device)


class Recipe:
    """The three products of a recipe, each group quantized alone with the published options."""

    def __init__(self, name, seed=None):
        self.name, self.seed = name, seed
        self.fp8 = name.startswith("fp8")

    def _options(self, role):
        if self.name == "nvfp4":
            return {
                "format": "nvfp4",
                "block": (16, 16) if role == "weight" else None,
                "seed": self.seed if role == "gradient" else None,
            }
        if self.name == "fp8_block":
            return {"format": "fp8", "block": (128, 128) if role == "weight" else (1, 128), "pow2": True}
        return {"format": "fp8_e5m2" if (self.name, role) == ("fp8", "gradient") else self.name}

    def _along_rows(self, matrix, role):
        return exact(quantize(matrix.contiguous(), **self._options(role)))

    def _down_columns(self, matrix, role):
        rht = self.name == "nvfp4"
        padded = F.pad(matrix, (0, 0, 0, -len(matrix) % 16))
        padded = padded.bfloat16() if rht else padded
        return exact(quantize(padded, rowwise=False, columnwise=True, rht=rht, **self._options(role)))

    def forward(self, x, w, sizes, role="activation"):
        rows = torch.cat([self._along_rows(piece, role) for piece in x.split(sizes)])
        return grouped_product(rows, torch.stack([self._along_rows(m.T, "weight").T for m in w]), sizes)

    def input_gradient(self, grad, w, sizes):
        return self.forward(grad, w.mT, sizes, "gradient")

    def weight_gradient(self, x, grad, sizes):
        pairs = zip(x.split(sizes), grad.split(sizes), strict=True)
        return torch.stack(
            [self._down_columns(a, "activation").T @ self._down_columns(b, "gradient") for a, b in pairs]
        )


@contextlib.contextmanager
def recorded_weights():
    """A weak reference to the codes of each weight that Python has quantized."""
    codes, quantize = [], _recipes.quantize

    def recorded(*arguments, **options):
        quantized = quantize(*arguments, **options)
        codes.append(weakref.ref(quantized._buffers["row_data"]))
        return quantized

    with mock.patch.object(_recipes, "quantize", recorded):
        yield codes
