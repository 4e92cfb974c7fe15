"""PEFT by itself would skip packed experts, or take their codes for weights."""

import contextlib
import importlib


def prepare() -> None:
    """For when experts are packed, so that no adapter silently trains or loads less than was asked."""
    with contextlib.suppress(ImportError):
        importlib.import_module("turnout.peft")
