"""Experts and a router for Megatron-Core's `MoELayer`, which need no TransformerEngine."""

from turnout.megatron.experts import Experts
from turnout.megatron.router import Router
from turnout.megatron.spec import use_turnout

__all__ = ["Experts", "Router", "use_turnout"]
