"""The histogram of quantile balancing, from which a caller derives the next selection bias."""

import torch
from torch import Tensor

from turnout.torch._arguments import check_tensor

_MODES = ("two_kernel", "fused_atomic")


def check_quantile_balancing(
    operation: str, logits: Tensor, histogram: Tensor | None, bounds: Tensor | None, mode: str | None
) -> None:
    if histogram is None or bounds is None or mode not in _MODES:
        raise ValueError(
            f"{operation}: quantile balancing needs qb_histogram, qb_bin_bounds and a qb_histogram_mode of "
            f"{_MODES}, got {type(histogram).__name__}, {type(bounds).__name__} and {mode!r}"
        )
    check_tensor(operation, "qb_histogram", histogram)
    check_tensor(operation, "qb_bin_bounds", bounds)
    has_bins = histogram.ndim == 2 and len(histogram) == logits.shape[1] and histogram.numel() > 0
    for name, tensor, dtype, shape, fits in (
        ("qb_histogram", histogram, torch.int32, f"[{logits.shape[1]}, bins]", has_bins),
        ("qb_bin_bounds", bounds, torch.float32, "[2]", bounds.shape == (2,)),
    ):
        if not fits or (tensor.dtype, tensor.device) != (dtype, logits.device):
            raise ValueError(
                f"{operation}: {name} must be {dtype} {shape} on {logits.device}, "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )
    can_read = bounds.is_cpu and not torch.compiler.is_compiling()
    if can_read and not (bounds.isfinite().all() and bounds[0] < bounds[1]):
        raise ValueError(f"{operation}: qb_bin_bounds must be finite and rising, got {bounds.tolist()}")


@torch.no_grad()
def add_to_histogram(histogram: Tensor, bounds: Tensor, logits: Tensor, bias: Tensor, ids: Tensor) -> None:
    """`ids` [T, k] are the experts that were chosen from `logits` [T, E]. NaN counts in the first bin."""
    scores, count = logits.float().sigmoid(), histogram.shape[1]
    keys = (scores + bias.float()).nan_to_num(-torch.inf)
    cutoff = keys.scatter(1, ids.long(), -torch.inf).amax(1, keepdim=True)
    low, high = bounds.unbind()
    bins = ((cutoff - scores - low) * (count / (high - low))).nan_to_num(0.0).clamp(0, count - 1).long().T
    histogram.scatter_add_(1, bins, histogram.new_ones(()).expand(bins.shape))
