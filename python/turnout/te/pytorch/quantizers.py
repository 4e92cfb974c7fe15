"""TransformerEngine's quantizers and `split_quantize`. They give `turnout.torch.Quantized` tensors."""

import copy
import enum
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from turnout.te._unsupported import require
from turnout.torch import Quantized, quant
from turnout.torch._arguments import as_integer, check_tensor
from turnout.torch._recipes import draw_seed

__all__ = ["DType", "MXFP8Quantizer", "NVFP4Quantizer", "Quantizer", "split_quantize"]


class DType(enum.Enum):
    """The types of quantized elements."""

    kFloat8E4M3 = enum.auto()
    kFloat8E5M2 = enum.auto()
    kFloat4E2M1 = enum.auto()


def _element_type(operation: str, name: str, dtype: object, *supported: DType) -> DType:
    """By name, so that the members of TransformerEngine's own enumerations do too."""
    given = getattr(dtype, "name", dtype)
    require(operation, name, given, *(known.name for known in supported))
    return DType[str(given)]


class Quantizer:
    """Call it with a tensor [..., K]. Setting `optimize_for_gemm` swizzles the scales."""

    def __init__(self, dtype: DType, rowwise: bool, columnwise: bool) -> None:
        self.dtype, self.rowwise_usage, self.columnwise_usage = dtype, rowwise, columnwise
        self.optimize_for_gemm = False

    def set_usage(self, *, rowwise: bool | None = None, columnwise: bool | None = None) -> None:
        """Choose which copies are made. None leaves a choice as it is."""
        self.rowwise_usage = self.rowwise_usage if rowwise is None else rowwise
        self.columnwise_usage = self.columnwise_usage if columnwise is None else columnwise

    def copy(self) -> Self:
        """A quantizer with the same settings, which can then change apart."""
        return copy.copy(self)

    def quantize(self, tensor: Tensor, *, out: None = None, dtype: None = None) -> Quantized:
        """`tensor` [..., K] in this quantizer's format. No gradient flows back."""
        operation = f"{type(self).__name__}.quantize"
        require(operation, "out", out, None)
        require(operation, "dtype", dtype, None)
        check_tensor(operation, "tensor", tensor)
        return quant.quantize(tensor, **self._options(tensor.device))

    def __call__(self, tensor: Tensor) -> Quantized:
        return self.quantize(tensor)

    def _options(self, device: torch.device) -> dict[str, Any]:
        """The keywords of turnout's `quantize`."""
        copies = {"rowwise": self.rowwise_usage, "columnwise": self.columnwise_usage}
        return copies | {"swizzle": self.optimize_for_gemm}


class MXFP8Quantizer(Quantizer):
    """E4M3 or E5M2 elements, with a power of two for each 32."""

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_2d_quantization: bool = False,
    ) -> None:
        require("MXFP8Quantizer", "with_2d_quantization", with_2d_quantization, False)
        dtype = _element_type("MXFP8Quantizer", "fp8_dtype", fp8_dtype, DType.kFloat8E4M3, DType.kFloat8E5M2)
        super().__init__(dtype, rowwise, columnwise)

    def _options(self, device: torch.device) -> dict[str, Any]:
        format = "mxfp8" if self.dtype is DType.kFloat8E4M3 else "mxfp8_e5m2"
        return super()._options(device) | {"format": format}


class NVFP4Quantizer(Quantizer):
    """E2M1 elements, with an E4M3 scale for each 16 or 16x16 and one amax.

    `with_rht` needs `with_post_rht_amax`. `stochastic_rounding` draws on PyTorch's generator.
    """

    def __init__(
        self,
        fp4_dtype: DType = DType.kFloat4E2M1,
        rowwise: bool = True,
        columnwise: bool = True,
        with_amax_reduction: bool = False,
        amax_reduction_group: object = None,
        with_rht: bool = False,
        with_post_rht_amax: bool = False,
        with_2d_quantization: bool = False,
        stochastic_rounding: bool = False,
        row_scaled_nvfp4: bool = False,
        nvfp4_use_4over6: bool = False,
        nvfp4_e4m3_max: int = 448,
        nvfp4_4over6_err_mode: str = "MAE",
        with_random_sign_mask: bool = True,
    ) -> None:
        operation = "NVFP4Quantizer"
        require(operation, "with_amax_reduction", with_amax_reduction, False)
        require(operation, "amax_reduction_group", amax_reduction_group, None)
        require(operation, "row_scaled_nvfp4", row_scaled_nvfp4, False)
        require(operation, "nvfp4_use_4over6", nvfp4_use_4over6, False)
        require(operation, "nvfp4_e4m3_max", nvfp4_e4m3_max, 448)
        require(operation, "nvfp4_4over6_err_mode", nvfp4_4over6_err_mode, "MAE")
        if with_rht:
            require(f"{operation} with_rht", "with_post_rht_amax", with_post_rht_amax, True)
            require(f"{operation} with_rht", "with_random_sign_mask", with_random_sign_mask, True)
        super().__init__(
            _element_type(operation, "fp4_dtype", fp4_dtype, DType.kFloat4E2M1), rowwise, columnwise
        )
        self.with_rht, self.with_2d_quantization = with_rht, with_2d_quantization
        self.stochastic_rounding = stochastic_rounding

    def _options(self, device: torch.device) -> dict[str, Any]:
        return super()._options(device) | {
            "format": "nvfp4",
            "block": (16, 16) if self.with_2d_quantization else (1, 16),
            "rht": self.with_rht and self.columnwise_usage,
            "seed": draw_seed("nvfp4", device) if self.stochastic_rounding else None,
        }


def _are_alike(first: Quantizer, other: Quantizer | None) -> bool:
    return type(first) is type(other) and vars(first) == vars(other)


def split_quantize(
    tensor: Tensor,
    split_sections: Sequence[int],
    quantizer_list: Sequence[Quantizer | None],
    disable_bulk_allocation: bool = False,
) -> list[Quantized | Tensor]:
    """Quantize consecutive runs of the rows of `tensor` [rows, ..., K], each by its own quantizer.

    A matrix whose quantizers are all alike takes one call and one allocation, unless that is disabled. A
    split whose quantizer is None stays as it is, and rows after the last split are left out.
    """
    operation = "split_quantize"
    check_tensor(operation, "tensor", tensor)
    sizes = [as_integer(operation, "each of split_sections", size) for size in split_sections]
    if len(sizes) != len(quantizer_list):
        raise ValueError(
            f"{operation}: quantizer_list must have one entry for each of the {len(sizes)} splits, "
            f"got {len(quantizer_list)}"
        )
    if tensor.ndim < 2 or min(sizes, default=0) < 0 or sum(sizes) > len(tensor):
        raise ValueError(
            f"{operation}: split_sections must count rows of tensor {list(tensor.shape)}, got {sizes}"
        )
    for quantizer in quantizer_list:
        if not isinstance(quantizer, Quantizer | None):
            raise TypeError(
                f"{operation}: quantizer_list must hold turnout.te's quantizers, got {quantizer!r}"
            )
    first = quantizer_list[0] if sizes and tensor.ndim == 2 and not disable_bulk_allocation else None
    if first is not None and all(_are_alike(first, other) for other in quantizer_list):
        return list(quant.split_quantize(tensor, sizes, **first._options(tensor.device)))
    splits = tensor[: sum(sizes)].split(sizes)
    return [rows if q is None else q(rows) for q, rows in zip(quantizer_list, splits, strict=True)]
