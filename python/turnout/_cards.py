"""The library's verdict on the paths that have never run on the cards that they are for."""

from typing import NamedTuple

from turnout import _C

GROUPED, GROUPED_MXFP8, BATCHED_MXFP8 = 1, 2, 4  # turnout_path


class Verdict(NamedTuple):
    """As `turnout_verdict`."""

    offered: int = 0
    passed: int = 0
    warning: str = ""


def verify(device: int, stream: int = 0) -> Verdict:
    """Holds the GPU's trial unless that has been done or the stream is being captured, and warns once."""
    return Verdict(*_C.verify_gpu(device, stream))
