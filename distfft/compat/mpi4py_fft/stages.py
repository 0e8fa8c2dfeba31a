"""The stages of a `PFFT`. Usually it has one, a single plan; the program's own functions and padding can add more."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import distfft
from distfft.compat.mpi4py_fft.groups import Group, call_function
from distfft.compat.mpi4py_fft.pencil import Pencil, Shape

Index = tuple[slice, ...]


class Stage(Protocol):
    """A step of the forward transform and its reverse. Neither is normalised, and both write all of `out`."""

    def forward(self, x: Any, out: Any, *, scale: float) -> Any: ...

    def inverse(self, x: Any, out: Any, *, scale: float) -> Any: ...


class Chain:
    """The stages for groups of axes, in the order of the forward transform, and the arrays between them."""

    def __init__(self, space: Pencil, groups: Sequence[Group], arrays: Any, options: dict[str, Any]) -> None:
        self._arrays, self._options, self._comm = arrays, options, space.comm
        self._stages: list[Stage] = []
        self._between: list[Any] = []
        self._plans: list[distfft.Plan] = []
        self._end: tuple[Shape, Any] = space.subshape, groups[0].dtypes[0]
        for run in _runs(groups):
            if run[0].functions:
                self._add_functions(space, run[0])
            else:
                self._add_plan(space, run)
            space = run[-1].after

    def run(self, x: Any, out: Any, scale: float, *, inverse: bool) -> None:
        order = -1 if inverse else 1
        ends = itertools.pairwise([x, *self._between[::order], out])
        for stage, (source, target) in zip(self._stages[::order], ends, strict=True):
            (stage.inverse if inverse else stage.forward)(source, target, scale=scale)
            scale = 1.0

    @property
    def is_one_plan(self) -> bool:
        return self._stages == self._plans and len(self._plans) == 1

    def close(self) -> None:
        for plan in self._plans:
            plan.close()

    def _add(self, stage: Stage, shape: Shape, dtype: Any) -> None:
        """Adds a stage whose forward result has that shape and type."""
        if self._stages:
            self._between.append(self._arrays.empty(*self._end))
        if isinstance(stage, distfft.Plan):
            self._plans.append(stage)
        self._stages.append(stage)
        self._end = shape, dtype

    def _add_functions(self, space: Pencil, group: Group) -> None:
        """Adds the program's own transforms, after any move to their pencil and before any truncation."""
        before, dtype = group.before, group.dtypes[0]
        if [line.size for line in space.subcomm] != [line.size for line in before.subcomm]:
            move = distfft.redistribution(
                space.shape, dtype, space.slices, before.slices, comm=self._comm, **self._options
            )
            self._add(move, before.subshape, dtype)
        functions = _Functions(group, self._comm)
        shape = list(before.subshape)
        if group.is_real and group.dtypes[1].kind == "c":
            shape[group.axes[-1]] = shape[group.axes[-1]] // 2 + 1
        self._add(functions, tuple(shape), group.dtypes[1])
        if group.padded:
            self._add(_Truncation([group], shape), group.after.subshape, group.dtypes[1])

    def _add_plan(self, space: Pencil, run: Sequence[Group]) -> None:
        """Adds one plan for some groups. It keeps both halves of a Nyquist mode, which `modes` would zero."""
        after, dtype = run[-1].after, run[-1].dtypes[1]
        modes, slices, folded = dict(enumerate(space.shape)), list(after.slices), []
        for group in (group for group in run if group.padded):
            axis, kept = group.axes[-1], group.kept
            if group.is_real:
                modes[axis] = min(2 * kept - 1, modes[axis]) if group.kind == "fft" else kept
            elif kept % 2:
                modes[axis] = kept
            else:
                modes[axis] = kept + 1  # so the wave numbers after the Nyquist mode lie one place later
                slices[axis] = slice(*(end + (end > kept // 2) for end in (slices[axis].start, slices[axis].stop)))
            if kept % 2 == 0:
                folded.append(group)
        kinds = {axis: group.kind for group in reversed(run) for axis in group.axes}
        plan = distfft.plan(
            space.shape,
            run[0].dtypes[0],
            comm=self._comm,
            axes=list(kinds),
            norm="none",
            kinds=list(kinds.values()),
            modes=[modes[axis] for axis in kinds],
            space=space.slices,
            spectrum=tuple(slices),
            **self._options,
        )
        shape = tuple(part.stop - part.start for part in slices)
        self._add(plan, shape, dtype)
        if folded:
            self._add(_Truncation(folded, shape, after), after.subshape, dtype)


def _runs(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """Joins the groups that one plan can do. Taking a real part does not commute with later transforms."""
    run: list[Group] = []
    for group in groups:
        repeats = any(set(group.axes) & set(earlier.axes) for earlier in run)
        if run and (repeats or group.functions or run[-1].functions or run[-1].doubles_last_mode):
            yield run
            run = []
        run.append(group)
    yield run


class _Functions:
    """The program's own transforms. They scale as NumPy's do, and may overwrite their input."""

    def __init__(self, group: Group, comm: Any) -> None:
        self._group, self._comm = group, comm

    def forward(self, x: Any, out: Any, *, scale: float) -> None:
        self._call(self._group.functions[0], x, out, scale)

    def inverse(self, x: Any, out: Any, *, scale: float) -> None:
        self._call(self._group.functions[1], x, out, scale * self._group.points)

    def _call(self, function: Callable[..., Any], x: Any, out: Any, scale: float) -> None:
        group = self._group
        lengths = tuple(group.before.shape[axis] for axis in group.axes)
        with distfft.together(self._comm):
            result = call_function(group.backend, function, x.copy(), lengths, group.axes)
            out[...] = result.real if out.dtype.kind == "f" else result
            if scale != 1:
                out *= scale


class _Truncation:
    """mpi4py-fft's rule for padded axes, from a wider spectrum to the one that the program sees.

    A complex axis's Nyquist mode is the sum of the wave numbers -n/2 and n/2, and each gets half of it back.
    """

    def __init__(self, groups: Sequence[Group], wide: Sequence[int], narrow: Pencil | None = None) -> None:
        narrow = narrow or groups[-1].after
        spans = [[(slice(0, length), slice(0, length))] for length in narrow.subshape]
        self._nyquist: list[tuple[Index, Index]] = []  # the planes of n/2 and -n/2 in the wide array
        self._last: Index | None = None
        self._has_gaps = False
        for group in groups:
            axis, before = group.axes[-1], (slice(None),) * group.axes[-1]
            length, middle = narrow.subshape[axis], group.kept // 2 - narrow.substart[axis]
            dropped, is_folded = wide[axis] - length, not group.is_real and group.kept % 2 == 0
            self._has_gaps |= dropped > is_folded
            if group.doubles_last_mode:
                self._last = (*before, slice(length - 1, length))
            elif dropped and not group.is_real:
                head, tail = slice(0, middle + 1), slice(middle + 1, length)
                spans[axis] = [(head, head), (slice(tail.start + dropped, None), tail)]
                if is_folded:
                    plus, minus = ((*before, slice(index, index + 1)) for index in (middle, middle + dropped))
                    self._nyquist.append((plus, minus))
        self._blocks = [tuple(zip(*block, strict=True)) for block in itertools.product(*spans)]

    def forward(self, x: Any, out: Any, *, scale: float) -> None:
        """Truncates `x`, and changes it. This is never the first stage, so `x` is ours and `scale` is 1."""
        for plus, minus in self._nyquist:
            x[plus] += x[minus]
        if self._last:
            x[self._last] = 2 * x[self._last].real
        for wide, narrow in self._blocks:
            out[narrow] = x[wide]

    def inverse(self, x: Any, out: Any, *, scale: float) -> None:
        if self._has_gaps:
            out[...] = 0
        for wide, narrow in self._blocks:
            out[wide] = x[narrow] if scale == 1 else scale * x[narrow]
        for plus, minus in self._nyquist:
            out[minus] = out[plus] = out[plus] / 2
        if self._last:
            out[self._last] = out[self._last].real / 2
