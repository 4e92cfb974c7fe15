"""The one operation of `transformer_engine.pytorch.ops` that turnout has. There is no operation fuser."""

from turnout.te.pytorch.batched import BatchedLinear

__all__ = ["BatchedLinear"]
