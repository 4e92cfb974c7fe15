"""Stand-ins for parts of `transformer_engine.common`."""

from turnout.te.common import recipe

__all__ = ["recipe"]
