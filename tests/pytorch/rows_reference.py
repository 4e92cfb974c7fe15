"""The plan, and the gathers and sums of rows, in plain PyTorch."""


def reference_plan(ids, experts, offset=0):
    local = ids.cpu().long().flatten() - offset
    kept = (local >= 0) & (local < experts)
    order = local.where(kept, experts).argsort(stable=True)
    position = order.argsort().where(kept, -1).view(ids.shape)
    return order.int(), position.int(), local[kept].bincount(minlength=experts).int()


def reference_combine(rows, position, weights):
    kept = position >= 0
    terms = rows.double()[position.clamp(min=0)].where(kept[..., None], 0)
    return (terms * weights.double().where(kept, 0)[..., None]).sum(-2)


def reference_gather_reduce(x, indices, weights, valid, group_size):
    terms = x[indices.where(valid, 0)].where(valid[:, None], 0) * weights.where(valid, 0)[:, None]
    return terms.unflatten(0, (len(indices) // group_size, group_size)).sum(1)
