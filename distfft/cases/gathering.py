"""Validation by gathering: rank 0 compares the output with one serial transform in double."""

from collections.abc import Sequence
from itertools import chain

import numpy as np

import distfft
from distfft.cases.callbacks import Array, CaseCallbacks, PlacedBrick
from distfft.cases.case import Case
from distfft.cases.prepared import PreparedCase, input_values
from distfft.cases.reference import HIDDEN_RESULT, Verdict, serial_transform, truncation_slack
from distfft.testing import in_double, l2_norm, mismatch, norm_ratio

Bricks = Sequence[Sequence[PlacedBrick]]  # by rank


class GatheredCheck:
    """Validates a transform on rank 0. Make it before the transform, and call `verdict` after. Collective."""

    def __init__(self, prepared: PreparedCase) -> None:
        self._prepared, output = prepared, prepared.output
        self._earlier = output.side.gather(output.argument) if prepared.store_reads_output else None

    def verdict(self) -> Verdict:
        prepared, case, comm, verdict = self._prepared, self._prepared.case, self._prepared.comm, None
        output, returned = prepared.output.side.gather(prepared.output.argument), None
        if case.round_trip:
            prepared.undo()
            returned = prepared.input.side.gather(prepared.input.argument)
        inputs, outputs = (comm.gather(side.bricks) for side in (prepared.input, prepared.output))
        with distfft.together(comm), np.errstate(all="ignore"):
            if output is not None:
                verdict = _Reference(case, inputs, outputs, prepared.callbacks, self._earlier).judge(output, returned)
        return comm.bcast(verdict)


class _Reference:
    """The case worked out on rank 0. `earlier` is what the output held before, if a store callback can read that."""

    def __init__(
        self, case: Case, inputs: Bricks, outputs: Bricks, callbacks: CaseCallbacks, earlier: Array | None
    ) -> None:
        self._case, self._inputs, self._outputs, self._callbacks = case, inputs, outputs, callbacks
        self._earlier = earlier
        loaded = self._loaded(self._input())
        self._before_store = serial_transform(case, loaded)
        self._slack = truncation_slack(case, l2_norm(loaded), l2_norm(self._before_store)) if case.drops else 1

    def judge(self, output: Array, returned: Array | None) -> Verdict:
        """Compares the output with the reference, and the result of a round trip, `returned`, with the input."""
        expected = self._stored(self._before_store.copy())
        if not np.isfinite(expected).all():
            return Verdict("failed", "the reference has NaN or infinite values; check the callbacks and the scale")
        verdict = self._compare(output, expected, self._outputs)
        if verdict.status != "passed":
            return verdict
        if returned is not None:
            # What a callback added is subtracted again, and takes digits of the rest with it.
            wanted, growth = self._round_trip()
            back = self._compare(
                returned, wanted, self._inputs, 2 * growth * max(1, norm_ratio(expected, self._before_store))
            )
            if back.status != "passed":
                return back._replace(message=f"after the round trip, {back.message}")
        if self._compare(self._stored(np.zeros_like(self._before_store)), expected, []).status == "passed":
            cause = "the scale, the tolerance or a callback hides the result"
            return verdict._replace(status="unchecked", message=f"{HIDDEN_RESULT}: {cause}")
        return verdict

    def _compare(self, got: Array, expected: Array, bricks: Bricks, slack: float = 1) -> Verdict:
        slices = [[brick.slices for brick in own] for own in bricks]
        message, l2, linf = mismatch(got, expected, slices, self._case.limits.times(slack * self._slack))
        return Verdict("failed" if message else "passed", message or "", l2, linf)

    def _round_trip(self) -> tuple[Array, float]:
        """Returns what a round trip should give back, and the factor by which its errors may grow."""
        case = self._case
        if not (case.truncates or case.drops or (case.real and case.inverse)):
            return self._input(), 1
        loaded = serial_transform(case.opposite(), self._before_store)
        unloaded = self._loaded(loaded.copy(), undo=True)
        # Little may be left of the input, beside a constant that the load added.
        if case.truncates or case.drops:
            return unloaded, max(1, norm_ratio(self._loaded(np.zeros_like(loaded), undo=True), unloaded))
        return unloaded, 1

    def _input(self) -> Array:
        return in_double(input_values(self._case, tuple(slice(0, length) for length in self._case.input_shape)))

    def _loaded(self, whole: Array, *, undo: bool = False) -> Array:
        for brick in chain(*self._inputs):
            self._callbacks.apply(self._case, "load", brick, brick.slices, whole[brick.slices], undo=undo)
        return whole

    def _stored(self, whole: Array) -> Array:
        for brick in chain(*self._outputs):
            earlier = None if self._earlier is None else in_double(self._earlier[brick.slices])
            self._callbacks.apply(self._case, "store", brick, brick.slices, whole[brick.slices], earlier=earlier)
        return whole
