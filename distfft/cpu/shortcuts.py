"""A small transform as a single native call, which also does the checks that would take Python longer than the passes.

The generated function compares two NumPy arrays with those of earlier calls, by reading their objects. If they are
alike and do not overlap, it runs the jobs that were built for those.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from time import CLOCK_MONOTONIC
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distfft.array_libraries import BYTES_OFFSET, host_address
from distfft.cpu import driver, jit
from distfft.cpu.ir import BOOL, DOUBLE, I32, I64, POINTER, VOID, Function, Value, Variable
from distfft.cpu.records import FIRST_OPERAND
from distfft.runtime.memory import Distances

MOST_CASES = 8
_PYTHON_FUNCTIONS = "PyEval_SaveThread", "PyEval_RestoreThread", "PyBool_FromLong"
# The fields of NumPy's array object, which its binary interface fixes.
_TYPE, _DATA, _NDIM, _SHAPE, _STRIDES, _BASE, _DTYPE, _FLAGS = range(
    object.__basicsize__ - 8, object.__basicsize__ + 56, 8
)
_WRITEABLE, _WARNS_ON_WRITE = 0x400, -(2**31)
# The words of a case. The arrays may not lie a distance apart that is between `LOW` and `HIGH`, unless it is in place,
# when they must coincide. `X` and `OUT` point to a type, a dtype, a number of axes, and each axis's extent and stride.
_NEXT, _X, _OUT, _LOW, _HIGH, _IN_PLACE, _ARGUMENTS, _JOBS, _RUN, _POOL, _STAMPS, _PARAMETERS = range(0, 96, 8)


class Shortcut:
    """Implements `runtime.backend.Shortcut`."""

    __slots__ = ("_address", "_kept", "cases", "run", "stamps")

    def __init__(
        self,
        jobs: Sequence[int],
        threads: int,
        arguments: tuple[bytes, Any],
        x: Any,
        out: Any,
        meeting: Distances,
        earlier: Any,
    ) -> None:
        """`arguments` are those of a call from `x` to `out`, with what they and the jobs need kept alive."""
        earlier = earlier if earlier and earlier.cases < MOST_CASES and len(earlier.stamps) == len(jobs) + 1 else None
        self.cases: int = earlier.cases + 1 if earlier else 1
        self.stamps: Any = earlier.stamps if earlier else np.zeros(len(jobs) + 1)
        parts = [_described(x), _described(out), np.frombuffer(arguments[0], np.int64).copy(), np.array([*jobs, 0])]
        x_at, out_at, arguments_at, jobs_at = map(host_address, parts)
        distances = *meeting, host_address(x) == host_address(out)
        words = [earlier._address if earlier else 0, x_at, out_at, *distances, arguments_at, jobs_at]
        parameters_at = arguments_at + 8 * (FIRST_OPERAND + len(parts[2])) // 2  # which follow as many arrays
        case = np.array([*words, *driver.entry(threads), host_address(self.stamps), parameters_at], np.int64)
        self._address = host_address(case)
        python = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value for name in _PYTHON_FUNCTIONS]
        self.run: Callable[..., bool] = _functions()(np.array([self._address, id(None), *python], np.int64).tobytes())
        self._kept = case, parts, x.dtype, out.dtype, arguments[1], earlier


def _described(array: NDArray[Any]) -> NDArray[np.int64]:
    axes = np.transpose([array.shape, array.strides]).ravel()
    return np.array([id(np.ndarray), id(array.dtype), array.ndim, *axes], np.int64)


@cache
def _functions() -> Callable[[bytes], Any]:
    """Returns what makes a `run`, given the addresses of the first case, of None and of `_PYTHON_FUNCTIONS`."""
    function = Function([POINTER, POINTER, I64])
    bound, arguments, count = function.parameters
    first, none, release, acquire, as_bool = ((bound + (BYTES_OFFSET + at)).load(POINTER) for at in range(0, 40, 8))
    x, out = arguments.load(POINTER), (arguments + 8).load(POINTER)
    cases, done = Variable(first), Variable(function.constant(I64, 0))
    with function.repeat() as search:
        case = cases.get()
        search.leave_if(_is_null(case) | done.get().equals(1))
        cases.set((case + _NEXT).load(POINTER))
        with function.when(_is_like(x, (case + _X).load(POINTER)) & _is_like(out, (case + _OUT).load(POINTER))):
            source, target = (x + _DATA).load(I64), (out + _DATA).load(I64)
            meet = (target - source > (case + _LOW).load(I64)) & (target - source < (case + _HIGH).load(I64))
            fit = (case + _IN_PLACE).load(I64).equals(1).select(source.equals(target), ~meet)
            with function.when(fit & ((out + _FLAGS).load(I32) & (_WRITEABLE | _WARNS_ON_WRITE)).equals(_WRITEABLE)):
                with function.count(0, (count - 2) * 8, 8) as place:
                    given = (arguments + 16 + place).load(POINTER)
                    with function.when(~given.equals(none)):
                        ((case + _PARAMETERS).load(POINTER) + place).store(given + BYTES_OFFSET)
                thread = function.call(release, POINTER)
                _run(case, source, target)
                function.call(acquire, VOID, thread)
                done.set(function.constant(I64, 1))
    function.result = function.call(as_bool, POINTER, done.get())
    return jit.load(function).builtins()


def _is_like(array: Value, described: Value) -> Value:
    """Only once the type is known may the other fields be read."""
    function = array.function
    alike = Variable(function.constant(BOOL, 0))
    with function.when((array + _TYPE).load(I64).equals(described.load(I64))):
        axes = (array + _NDIM).load(I32).convert("sext", I64)
        same_dtype = (array + _DTYPE).load(I64).equals((described + 8).load(I64))
        with function.when(same_dtype & axes.equals((described + 16).load(I64))):
            alike.set(function.constant(BOOL, 1))
            with function.count(0, axes) as axis:
                for place, field in enumerate((_SHAPE, _STRIDES)):
                    given = ((array + field).load(POINTER) + axis * 8).load(I64)
                    alike.set(alike.get() & given.equals((described + (axis * 16 + (24 + 8 * place))).load(I64)))
    return alike.get()


def _run(case: Value, source: Value, target: Value) -> None:
    function, arguments = case.function, (case + _ARGUMENTS).load(POINTER)
    (arguments + 8 * FIRST_OPERAND).store(source)
    (arguments + 8 * (FIRST_OPERAND + 1)).store(target)
    jobs, stamps, time = (case + _JOBS).load(POINTER), (case + _STAMPS).load(POINTER), function.allocate(I64.times(2))
    place = Variable(function.constant(I64, 0))
    with function.repeat() as passes:
        function.call("clock_gettime", I32, function.constant(I32, CLOCK_MONOTONIC), time)
        seconds, nanoseconds = ((time + part).load(I64).convert("sitofp", DOUBLE) for part in (0, 8))
        (stamps + place.get()).store(seconds + nanoseconds * 1e-9)
        passes.leave_if(_is_null(job := (jobs + place.get()).load(POINTER)))
        function.call((case + _RUN).load(POINTER), VOID, job, arguments, (case + _POOL).load(POINTER))
        place.set(place.get() + 8)


def _is_null(pointer: Value) -> Value:
    return pointer.convert("ptrtoint", I64).equals(0)
