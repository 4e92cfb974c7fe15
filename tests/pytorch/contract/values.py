"""Random arguments, which the builders of all operations draw on."""

import torch


def coarse(case, *shape, fan_in=1):
    """Normal values on a grid, so that a sum of their products is exact in float32 in any order."""
    grid = 16 if fan_in == 1 else 256
    return ((torch.randn(shape) / max(fan_in, 1) ** 0.5 * grid).round() / grid + 0.0).to(case.dtype)


def weight(case, count, inputs, outputs):
    """[count, inputs, outputs], stored in either order."""
    values = coarse(case, count, inputs, outputs, fan_in=inputs)
    return values.mT.contiguous().mT if case.pick("out_in", [False, True]) else values


def hide(tensor, kept):
    """NaN wherever `kept`, which covers the leading axes, is false."""
    return tensor.where(kept.view(*kept.shape, *[1] * (tensor.dim() - kept.dim())), torch.nan)


def routing_weights(case, *shape):
    return (torch.randint(8, 24, shape) / 16).to(case.pick("weights_dtype", [torch.float32, case.dtype]))


def some(case, *shape):
    """False for the outsiders."""
    return torch.rand(shape) < (0.7 if case.outsiders else 2)


def scalar(case, name, value):
    """On the device, or an int."""
    return torch.tensor(value, dtype=case.index_dtype) if case.pick(name, [True, False]) else value


def extremes(dtype):
    """Values that are no row and no expert, unless something overflows or is cut to 32 bits."""
    limits = torch.iinfo(dtype)
    return torch.tensor(
        [limits.min, limits.max, *([2**32 + 3, 3 - 2**32] * (limits.bits == 64))], dtype=dtype
    )


def with_extremes(indices, kept):
    foreign = extremes(indices.dtype)
    return indices.where(kept, foreign[torch.randint(len(foreign), indices.shape)])


def expert_ids(case, offset):
    """Uneven [T, k] ids, and which are local. The others are -1, the neighbours' or far out of range."""
    shape = (case.tokens, case.k)
    local = (torch.rand(shape) ** 2 * case.experts).long() + offset
    near = torch.tensor([-1, offset - 1, offset + case.experts])[torch.randint(3, shape)]
    foreign = with_extremes(near.to(case.index_dtype), torch.rand(shape) < 0.7)
    kept = some(case, *shape) & some(case, case.tokens, 1)
    return local.to(case.index_dtype).where(kept, foreign), kept


def group_sizes(case, groups, rows):
    """Uneven sizes that add up to `rows`, about a quarter of them 0."""
    ends = torch.randint(rows + 1, (groups,)).where(torch.rand(groups) < 0.75, 0).sort().values
    ends[-1] = rows
    return ends.diff(prepend=ends.new_zeros(1))[torch.randperm(groups)].to(case.index_dtype)


def corrupt_sizes(sizes, rows):
    """A negative size and a huge one, and the sizes that they are clamped to."""
    bad = sizes.clone()
    bad[0], bad[-2:] = -7, torch.iinfo(sizes.dtype).max
    ends = bad.long().clamp(0, rows).cumsum(0).clamp(max=rows)
    return bad, ends.diff(prepend=ends.new_zeros(1))
