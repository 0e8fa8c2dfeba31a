"""Rank 0's verdict on a gathered result."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.cases.case import Case
from distfft.cases.reference import Reference
from distfft.testing import mismatch, norm_ratio

Array = NDArray[Any]
Bricks = Sequence[Sequence[tuple[slice, ...]]]  # by rank


@dataclass(frozen=True)
class Verdict:
    status: str
    message: str = ""
    l2_error: float | None = None
    linf_error: float | None = None


def judge(case: Case, reference: Reference, output: Array, returned: Array | None, bricks: Sequence[Bricks]) -> Verdict:
    """`returned` is the input as a round trip gave it back. `bricks` are the input's and the output's."""
    expected = reference.output()
    if not np.isfinite(expected).all():
        return Verdict("failed", "the reference has NaN or infinite values; check the callbacks and the scale")
    verdict = compare(case, output, expected, bricks[1])
    if verdict.status != "passed":
        return verdict
    if returned is not None:
        # What the store callback added is subtracted again, and takes digits of the rest with it.
        slack = 2 * max(1, norm_ratio(expected, reference.before_store))
        back = compare(case, returned, reference.round_trip(), bricks[0], slack)
        if back.status != "passed":
            return Verdict("failed", f"after the round trip, {back.message}", back.l2_error, back.linf_error)
    zeros = reference.output_of_zeros()
    if compare(case, zeros, expected, []).status == "passed":
        reason = "a transform that returned zeros would pass too: the scale or a callback hides the result"
        return Verdict("unchecked", reason, verdict.l2_error, verdict.linf_error)
    return verdict


def compare(case: Case, got: Array, expected: Array, bricks: Bricks, slack: float = 1) -> Verdict:
    message, l2, linf = mismatch(got, expected, bricks, case.points, slack, case.weakest_type)
    return Verdict("failed" if message else "passed", message or "", l2, linf)
