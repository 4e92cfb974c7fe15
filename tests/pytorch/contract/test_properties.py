"""Drawn shapes, strides, alignments, types, options and group sizes, against the float64 references.

Every run draws the same cases. TURNOUT_EXAMPLES asks for more of them.
"""

import os

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.pytorch.checks import FLOAT_TYPES
from tests.pytorch.contract.problem import LAYOUTS, Case
from tests.pytorch.contract.table import each_operation

pytestmark = [pytest.mark.filterwarnings("ignore:turnout quantizes"), pytest.mark.usefixtures("fixed_seed")]


def near_multiples(step, most):
    return st.builds(lambda count, off: count * step + off, st.integers(1, most // step), st.integers(-1, 1))


def cases(widths, layouts):
    return st.builds(
        Case,
        tokens=st.integers(0, 300) | near_multiples(64, 300),
        width=widths,
        inner=widths,
        experts=st.integers(1, 9) | st.sampled_from([16, 33]),
        k=st.integers(1, 4) | st.integers(0, 9),
        dtype=st.sampled_from(FLOAT_TYPES),
        index_dtype=st.sampled_from([torch.int32, torch.int64]),
        outsiders=st.booleans(),
        layouts=st.lists(st.sampled_from(layouts), min_size=1, max_size=7).map(tuple),
        variant=st.integers(0, 9999),
        seed=st.integers(0, 9999),
    )


# One misaligned operand sends a call to the general kernels, so the fast ones need cases of their own.
ALIGNED = cases(st.integers(1, 34).map(lambda count: 8 * count), ["packed", "padded"])
ANY = cases(st.integers(0, 140) | near_multiples(32, 140), LAYOUTS)


@each_operation()
@settings(
    max_examples=int(os.environ.get("TURNOUT_EXAMPLES", "20")),
    derandomize=True,
    database=None,
    deadline=None,
    phases=[Phase.generate],  # A failure names its case, and shrinking it could take minutes.
    suppress_health_check=list(HealthCheck),
)
@given(case=ALIGNED | ANY)
def test_any_case_matches_the_reference(device, operation, case):
    operation.check(case, device)
