"""Help for multi-rank test suites: random layouts, a reference, an assertion for all ranks, and test callbacks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

import distfft
from distfft import Brick, Callback, CallbackModule, DistFFTError, PointerCallback, Position, Side, SourceCallback

OPS = {"multiply": "*", "add": "+", "subtract": "-", "divide": "/"}
FORMS = ("python", "source", "pointer")
# By the size of a real part. With L = max(1, log2 of the points), the limits are this times sqrt(L), and times L.
EPSILON = {8: 1e-15, 4: 5e-7, 2: 9.77e-4}
# A half is widened first, so that the scalar keeps its digits.
_SOURCE = """
typedef decltype(Treal() + 0.0f) Wide;
template <class R> __device__ Wide widened(R value) {{ return value; }}
template <class R> __device__ rocfft_complex<Wide> widened(rocfft_complex<R> value) {{ return value; }}
__device__ Tdata apply(Tdata value, void* data) {{
    return Tdata(widened(value) {operator} Wide(static_cast<callback_test_data*>(data)->scalar));
}}
__device__ Tdata load(Tdata* buffer, size_t at, void* data, void*) {{ return apply(buffer[at], data); }}
__device__ void store(Tdata* buffer, size_t at, Tdata value, void* data, void*) {{ buffer[at] = apply(value, data); }}
"""


def random_bricks(shape: Sequence[int], seed: int, comm: Any = None, *, devices: int = 1) -> list[Brick]:
    """Returns this rank's bricks of a random tiling. Some are empty, and a rank may get none.

    Args:
        shape: The global array's shape.
        seed: The same on all ranks.
        comm: The ranks that share the array; all by default.
        devices: Spreads the bricks over this many device numbers.
    """
    comm, rng = distfft.world() if comm is None else comm, np.random.default_rng(seed)
    boxes = [[(0, int(length)) for length in shape]]
    for _ in range(rng.integers(comm.size, 2 * comm.size + 2)):
        box, axis = boxes.pop(rng.integers(len(boxes))), int(rng.integers(len(shape)))
        low, high = box[axis]
        cut = int(rng.integers(low, high + 1))
        boxes += [[*box[:axis], span, *box[axis + 1 :]] for span in ((low, cut), (cut, high))]
    places = zip(boxes, rng.integers(comm.size, size=len(boxes)), rng.integers(devices, size=len(boxes)), strict=True)
    return [
        Brick(tuple(slice(*span) for span in box), int(device) if devices > 1 else None)
        for box, rank, device in places
        if rank == comm.rank
    ]


def reference(
    whole: ArrayLike,
    *,
    axes: Sequence[int] | None = None,
    norm: str = "backward",
    inverse: bool = False,
    real_shape: Sequence[int] | None = None,
) -> NDArray[Any]:
    """Returns the transform of a whole array by `numpy.fft`, in double.

    Args:
        whole: The global array. A real one gets a real transform.
        axes: As for `distfft.plan`.
        norm: As for `distfft.plan`.
        inverse: Transforms from the spectrum to space.
        real_shape: The space side's shape, which makes an inverse real.
    """
    values = in_double(whole)
    axes = range(values.ndim) if axes is None else axes
    transform: Any
    if inverse:
        transform = np.fft.ifftn if real_shape is None else np.fft.irfftn
    else:
        transform = np.fft.fftn if values.dtype.kind == "c" else np.fft.rfftn
    lengths = [(values.shape if real_shape is None else real_shape)[axis] for axis in axes]
    unscaled = "forward" if inverse else "backward"
    return transform(values, lengths, axes, unscaled if norm == "none" else norm)


def in_double(values: ArrayLike) -> NDArray[Any]:
    """The values on the host, in double. It may be the same array."""
    array = distfft.from_half(values)
    return array.astype(np.promote_types(array.dtype, np.float64), copy=False)


def assert_matches(side: Side, local: Any, expected: ArrayLike | None, comm: Any = None, *, slack: float = 1) -> None:
    """Raises AssertionError on all ranks, naming the worst element, unless the bricks make up `expected`. Collective.

    Args:
        side: `fft.space` or `fft.spectrum`.
        local: This rank's part.
        expected: The global array, which only rank 0 needs.
        comm: The side's communicator, which is the default.
        slack: Multiplies the limits, which grow with the precision's rounding error and the array's size.
    """
    comm = side.comm if comm is None else comm
    got, bricks, message = side.gather(local), comm.gather([brick.slices for brick in side.bricks]), None
    with distfft.together(comm, name="assert_matches"):
        if got is not None:
            if not np.can_cast(got.dtype, side.dtype):
                raise DistFFTError(f"the array holds {got.dtype}, but the side {side.dtype}")
            if (wanted := in_double(np.asarray(expected))).shape != got.shape:
                raise DistFFTError(f"the expected array has shape {wanted.shape}, but the side has {got.shape}")
            message = mismatch(got, wanted, bricks, limits_for(side.dtype, got.size).times(slack))[0]
    if message := comm.bcast(message):
        raise AssertionError(message)


class Limits(NamedTuple):
    """The limits on the L2 error over the expected norm, and on the largest error over the largest element."""

    l2: float
    largest: float

    def times(self, slack: float) -> "Limits":
        return Limits(slack * self.l2, slack * self.largest)


def limits_for(dtype: np.dtype[Any], points: int) -> Limits:
    """Returns the errors that rounding explains in a transform of that type and that many points."""
    epsilon, stages = EPSILON[dtype.itemsize // (1 if dtype.kind == "f" else 2)], max(1, math.log2(points))
    return Limits(epsilon * math.sqrt(stages), epsilon * stages)


def mismatch(
    got: NDArray[Any], expected: NDArray[Any], bricks_by_rank: Sequence[Sequence[tuple[slice, ...]]], limits: Limits
) -> tuple[str | None, float, float]:
    """Compares two arrays. Returns a message or None, the L2 error and the largest error."""
    got, (l2_limit, linf_limit) = distfft.from_half(got), limits
    difference = np.abs(got - expected)
    l2, linf = norm_ratio(difference, expected), _ratio(float(difference.max()), float(np.abs(expected).max()))
    if l2 <= l2_limit and linf <= linf_limit:  # false for NaN
        return None, l2, linf
    worst = tuple(map(int, np.unravel_index(difference.argmax(), difference.shape)))
    holders = (
        f", in brick {number} of rank {rank},"
        for rank, bricks in enumerate(bricks_by_rank)
        for number, slices in enumerate(bricks)
        if all(part.start <= index < part.stop for index, part in zip(worst, slices, strict=True))
    )
    message = (
        f"the L2 error is {l2:.1e} (limit {l2_limit:.1e}) and the largest {linf:.1e} (limit {linf_limit:.1e}); "
        f"at {worst}{next(holders, '')} the result is {got[worst]} and should be {expected[worst]}"
    )
    return message, l2, linf


def norm_ratio(one: NDArray[Any], other: NDArray[Any]) -> float:
    """One L2 norm over the other; 0 if both are 0."""
    return _ratio(l2_norm(one), l2_norm(other))


def l2_norm(array: NDArray[Any]) -> float:
    """Returns the L2 norm. It scales first, since squares overflow and underflow long before the values do."""
    sizes = np.abs(array)
    largest = float(sizes.max())
    if not 0 < largest < math.inf:
        return largest
    sizes /= largest
    return largest * math.sqrt(np.square(sizes, out=sizes).sum())


def _ratio(error: float, size: float) -> float:
    return error / size if size else (0.0 if error == 0 else math.inf)


def op_callback(
    op: str,
    scalar: float,
    form: str = "python",
    *,
    direction: str = "load",
    side: Side | None = None,
    backend: str = "cpu",
) -> Any:
    """Returns one of rocFFT's test callbacks, for a transform's `load` or `store`.

    Args:
        op: "multiply", "add", "subtract" or "divide".
        scalar: The real number that each element is combined with.
        form: "python", "source" for C++, or "pointer" for a compiled function's address.
        direction: "load" or "store".
        side: The side that it acts on, which a pointer needs.
        backend: The plan's back end, which a pointer needs too.
    """
    if op not in OPS or form not in FORMS or direction not in ("load", "store") or (form == "pointer" and side is None):
        raise DistFFTError(
            f"a test callback is one of {', '.join(OPS)}, as {' or '.join(FORMS)}; a pointer needs a side"
        )
    data, source = {"scalar": scalar}, _SOURCE.format(operator=OPS[op])
    if form == "python":
        return Callback(_FUNCTIONS[op], data)
    if form == "source" or side is None:
        return SourceCallback(source, direction, data, elementwise=True)
    module = CallbackModule(source, side.dtype, backend)
    devices = {brick.device or 0 for field in side.fields for brick in field.bricks}
    return PointerCallback({device: module.address(direction, device) for device in devices}, data, elementwise=True)


def multiply(value: Any, at: Position, data: Any) -> Any:
    return value * data["scalar"]


def divide(value: Any, at: Position, data: Any) -> Any:
    return value / data["scalar"]


def add(value: Any, at: Position, data: Any) -> Any:
    return value + data["scalar"]


def subtract(value: Any, at: Position, data: Any) -> Any:
    return value - data["scalar"]


_FUNCTIONS = {function.__name__: function for function in (multiply, divide, add, subtract)}
