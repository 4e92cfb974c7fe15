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

__all__ = [
    "DType",
    "Float8BlockQuantizer",
    "Float8CurrentScalingQuantizer",
    "Float8Quantizer",
    "MXFP8Quantizer",
    "NVFP4Quantizer",
    "Quantizer",
    "split_quantize",
]


class DType(enum.Enum):
    """The types of quantized elements."""

    kFloat8E4M3 = enum.auto()
    kFloat8E5M2 = enum.auto()
    kFloat4E2M1 = enum.auto()
    kFloat8UE5M3 = enum.auto()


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
        return self._quantize(tensor)

    def _quantize(self, tensor: Tensor) -> Quantized:
        return quant.quantize(tensor, **self._options(tensor.device))

    def __call__(self, tensor: Tensor) -> Quantized:
        return self.quantize(tensor)

    def _options(self, device: torch.device) -> dict[str, Any]:
        """The keywords of turnout's `quantize`."""
        copies = {"rowwise": self.rowwise_usage, "columnwise": self.columnwise_usage}
        return copies | {"swizzle": self.optimize_for_gemm}


class _Float8Elements(Quantizer):
    """E4M3 or E5M2."""

    _family = "fp8"

    def __init__(self, fp8_dtype: DType, rowwise: bool, columnwise: bool) -> None:
        known = DType.kFloat8E4M3, DType.kFloat8E5M2
        super().__init__(
            _element_type(type(self).__name__, "fp8_dtype", fp8_dtype, *known), rowwise, columnwise
        )

    def _options(self, device: torch.device) -> dict[str, Any]:
        options = super()._options(device)
        if self._family == "fp8":  # Only 8-bit scales have tiles.
            options["swizzle"] = False
        return options | {"format": self._family + ("" if self.dtype is DType.kFloat8E4M3 else "_e5m2")}


class Float8CurrentScalingQuantizer(_Float8Elements):
    """E4M3 or E5M2 elements, with one float32 scale from the tensor's own amax.

    As in TransformerEngine, `device`, `use_existing_amax`, `scale` and `amax` have no effect.
    """

    def __init__(
        self,
        fp8_dtype: DType,
        device: torch.device | str | None = None,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        use_existing_amax: bool = False,
        with_amax_reduction: bool = False,
        amax_reduction_group: object = None,
        force_pow_2_scales: bool = False,
        amax_epsilon: float = 0.0,
        scale: Tensor | None = None,
        amax: Tensor | None = None,
    ) -> None:
        require("Float8CurrentScalingQuantizer", "with_amax_reduction", with_amax_reduction, False)
        require("Float8CurrentScalingQuantizer", "amax_epsilon", amax_epsilon, 0.0)
        super().__init__(fp8_dtype, rowwise, columnwise)
        self.force_pow_2_scales = force_pow_2_scales

    def _options(self, device: torch.device) -> dict[str, Any]:
        return super()._options(device) | {"pow2": self.force_pow_2_scales}


class Float8BlockQuantizer(_Float8Elements):
    """E4M3 or E5M2 elements, with a float32 scale for each 128x128, or 1x128 if `block_scaling_dim` is 1."""

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool,
        columnwise: bool,
        amax_epsilon: float = 0.0,
        force_pow_2_scales: bool = True,
        block_scaling_dim: int = 2,
    ) -> None:
        require("Float8BlockQuantizer", "amax_epsilon", amax_epsilon, 0.0)
        require("Float8BlockQuantizer", "block_scaling_dim", block_scaling_dim, 1, 2)
        super().__init__(fp8_dtype, rowwise, columnwise)
        self.force_pow_2_scales, self.block_scaling_dim = force_pow_2_scales, block_scaling_dim

    def _options(self, device: torch.device) -> dict[str, Any]:
        block = (1 if self.block_scaling_dim == 1 else 128, 128)
        return super()._options(device) | {"block": block, "pow2": self.force_pow_2_scales}


class Float8Quantizer(_Float8Elements):
    """E4M3 or E5M2 elements under the caller's `scale`, which multiplies values before they are rounded.

    Each call raises `amax` to the tensor's largest magnitude. Both are float32 tensors of one element.
    """

    def __init__(
        self, scale: Tensor, amax: Tensor, fp8_dtype: DType, *, rowwise: bool = True, columnwise: bool = True
    ) -> None:
        for name, number in (("scale", scale), ("amax", amax)):
            check_tensor("Float8Quantizer", name, number)
            if number.dtype != torch.float32 or number.numel() != 1:
                raise ValueError(
                    f"Float8Quantizer: {name} must be one float32, got {number.dtype} {list(number.shape)}"
                )
        super().__init__(fp8_dtype, rowwise, columnwise)
        self.scale, self.amax = scale, amax

    @torch.no_grad()
    def _quantize(self, tensor: Tensor) -> Quantized:
        quantized = super()._quantize(tensor)  # Checks the tensor, and has the buffers.
        element = torch.float8_e4m3fn if self.dtype is DType.kFloat8E4M3 else torch.float8_e5m2
        largest, scale = torch.finfo(element).max, self.scale.view(())
        codes = (tensor.float() * scale).clamp(-largest, largest).to(element).view(torch.uint8)
        for copied, transposed in ((quantized.row, False), (quantized.col, True)):
            if copied is not None:
                copied.data.copy_(codes.reshape(copied.data.shape[::-1]).T if transposed else codes)
                copied.scale.copy_(scale.reciprocal())
        if tensor.numel():
            self.amax.copy_(torch.maximum(self.amax, tensor.abs().max()))
        return quantized


class MXFP8Quantizer(_Float8Elements):
    """E4M3 or E5M2 elements, with a power of two for each 32."""

    _family = "mxfp8"

    def __init__(
        self,
        fp8_dtype: DType,
        *,
        rowwise: bool = True,
        columnwise: bool = True,
        with_2d_quantization: bool = False,
    ) -> None:
        require("MXFP8Quantizer", "with_2d_quantization", with_2d_quantization, False)
        super().__init__(fp8_dtype, rowwise, columnwise)


class NVFP4Quantizer(Quantizer):
    """E2M1 elements, with an E4M3 scale for each 16 or 16x16 and one amax.

    `with_rht` needs `with_post_rht_amax`. `stochastic_rounding` draws on PyTorch's generator.
    `scale_dtype`, which TransformerEngine 2.21 has second, is a keyword here.
    """

    with_random_sign_mask = True  # Also for a quantizer that was pickled without it.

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
        *,
        scale_dtype: DType = DType.kFloat8E4M3,
        disable_second_level_scale: bool = False,
    ) -> None:
        operation = "NVFP4Quantizer"
        if str(getattr(rowwise, "name", "")).startswith("kFloat"):
            raise TypeError(
                f"{operation}: rowwise must be a bool, got {rowwise}; pass scale_dtype by keyword"
            )
        _element_type(operation, "scale_dtype", scale_dtype, DType.kFloat8E4M3)
        require(operation, "disable_second_level_scale", disable_second_level_scale, False)
        require(operation, "with_amax_reduction", with_amax_reduction, False)
        require(operation, "amax_reduction_group", amax_reduction_group, None)
        require(operation, "row_scaled_nvfp4", row_scaled_nvfp4, False)
        require(operation, "nvfp4_use_4over6", nvfp4_use_4over6, False)
        require(operation, "nvfp4_e4m3_max", nvfp4_e4m3_max, 448, 0)
        require(operation, "nvfp4_4over6_err_mode", nvfp4_4over6_err_mode, "MAE")
        if with_rht:
            require(f"{operation} with_rht", "with_post_rht_amax", with_post_rht_amax, True)
        super().__init__(
            _element_type(operation, "fp4_dtype", fp4_dtype, DType.kFloat4E2M1), rowwise, columnwise
        )
        self.with_rht, self.with_2d_quantization = with_rht, with_2d_quantization
        self.stochastic_rounding, self.with_random_sign_mask = stochastic_rounding, with_random_sign_mask

    def _options(self, device: torch.device) -> dict[str, Any]:
        return super()._options(device) | {
            "format": "nvfp4",
            "block": (16, 16) if self.with_2d_quantization else (1, 16),
            "rht": self.with_rht and self.columnwise_usage and (self.with_random_sign_mask or "unsigned"),
            "seed": draw_seed("nvfp4", device) if self.stochastic_rounding else None,
        }


def _are_alike(first: Quantizer, other: Quantizer | None) -> bool:
    """Whether one call of turnout's `split_quantize` stands for both."""
    return (
        type(first) is type(other) and not isinstance(first, Float8Quantizer) and vars(first) == vars(other)
    )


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
