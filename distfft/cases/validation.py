"""Rank 0's verdict on a gathered result."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.cases.case import Case
from distfft.cases.reference import Reference

Array = NDArray[Any]
EPSILON = {"double": 1e-15, "single": 5e-7}


@dataclass(frozen=True)
class Verdict:
    status: str
    message: str = ""
    l2_error: float | None = None
    linf_error: float | None = None


def judge(case: Case, reference: Reference, output: Array, returned: Array | None) -> Verdict:
    """`returned` is the input as a round trip gave it back."""
    expected = reference.output()
    if not np.isfinite(expected).all():
        return Verdict("failed", "the reference has NaN or infinite values; check the callbacks and the scale")
    verdict = compare(case, output, expected)
    if verdict.status != "passed":
        return verdict
    if returned is not None:
        # What the store callback added is subtracted again, and takes digits of the rest with it.
        slack = 2 * max(1, _ratio(_norm(expected), _norm(reference.before_store)))
        back = compare(case, returned, reference.round_trip(), slack)
        if back.status != "passed":
            return Verdict("failed", f"after the round trip, {back.message}", back.l2_error, back.linf_error)
    if compare(case, reference.output_of_zeros(), expected).status == "passed":
        reason = "a transform that returned zeros would pass too: the scale or a callback hides the result"
        return Verdict("unchecked", reason, verdict.l2_error, verdict.linf_error)
    return verdict


def compare(case: Case, got: Array, expected: Array, slack: float = 1) -> Verdict:
    """Both errors are relative: to the reference's norm, and to its largest element."""
    stages = max(1, math.log2(case.points))
    l2_limit, linf_limit = (slack * EPSILON[case.precision] * growth for growth in (math.sqrt(stages), stages))
    difference = np.abs(got - expected)
    l2 = _ratio(_norm(difference), _norm(expected))
    linf = _ratio(float(difference.max()), float(np.abs(expected).max()))
    if l2 <= l2_limit and linf <= linf_limit:  # false for NaN
        return Verdict("passed", "", l2, linf)
    worst = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
    message = (
        f"the L2 error is {l2:.1e} (limit {l2_limit:.1e}) and the largest {linf:.1e} (limit {linf_limit:.1e}); "
        f"at {worst} the result is {got[worst]} and should be {expected[worst]}"
    )
    return Verdict("failed", message, l2, linf)


def _norm(array: Array) -> float:
    """Scaled first, since squares overflow and underflow long before the values do."""
    sizes = np.abs(array)
    largest = float(sizes.max())
    if not 0 < largest < math.inf:
        return largest
    sizes /= largest
    return largest * math.sqrt(np.square(sizes, out=sizes).sum())


def _ratio(error: float, size: float) -> float:
    return error / size if size else (0.0 if error == 0 else math.inf)
