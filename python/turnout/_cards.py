"""The library's verdict on the paths that have never run on the cards that they are for."""

from typing import NamedTuple

from turnout import _C

GROUPED, GROUPED_MXFP8, BATCHED_MXFP8 = 1, 2, 4  # turnout_path
# From this mean on, a host's own product is worth taking where cuBLASLt is lacking. With fewer rows for each
# expert, the time goes into reading the weights. This was estimated, not measured.
LEAST_MEAN_ROWS = 128


class Verdict(NamedTuple):
    """As `turnout_verdict`."""

    offered: int = 0
    passed: int = 0
    warning: str = ""

    @property
    def lacks_grouped(self) -> bool:
        return self.offered & ~self.passed & GROUPED != 0


def verify(device: int, stream: int = 0) -> Verdict:
    """Holds the GPU's trial unless that has been done or the stream is being captured, and warns once."""
    return Verdict(*_C.verify_gpu(device, stream))
