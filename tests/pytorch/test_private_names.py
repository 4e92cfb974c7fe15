"""PyTorch's private names, which any of its releases may take away."""

import torch

from turnout.torch import _private


def test_pytorch_has_every_private_name_that_turnout_uses():
    wanted = [name for name in _private.NAMES if "cuda" not in name or torch.backends.cuda.is_built()]
    gone = []
    for name in wanted:
        try:
            getattr(_private, name)
        except (AttributeError, ImportError):
            gone.append(_private.NAMES[name])
    assert gone == []
    assert not _private.in_forward_mode()
