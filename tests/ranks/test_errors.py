"""Whatever one rank gets wrong is raised on all, and leaves the plan and the data as they were."""

import mmap
from contextlib import contextmanager

import numpy as np
import pytest
from holding import check_both_ways

import distfft
from distfft import CallbackError, DistFFTError, LayoutError

pytestmark = pytest.mark.mpi


@contextmanager
def everywhere(comm, kind, match):
    with pytest.raises(kind, match=match) as caught:
        yield
    assert len(set(comm.allgather((caught.type.__name__, str(caught.value))))) == 1


@pytest.fixture
def culprit(comm):
    return comm.rank == comm.size - 1


@pytest.mark.parametrize(
    ("mistake", "kind", "cause"),
    [
        ({"shape": (8, 0)}, DistFFTError, "at least 1"),
        ({"shape": ()}, DistFFTError, "1 to 64 axes"),
        ({"shape": (8.0, 6)}, DistFFTError, "integers"),
        ({"shape": (2**40, 2**40)}, DistFFTError, "elements"),
        ({"dtype": int}, DistFFTError, "dtype must be"),
        ({"dtype": "nonsense"}, DistFFTError, "dtype must be"),
        ({"axes": (2,)}, DistFFTError, "out of range"),
        ({"axes": (1, -1)}, DistFFTError, "twice"),
        ({"norm": "unitary"}, DistFFTError, "norm must be"),
        ({"backend": "tpu"}, DistFFTError, "backend must be"),
        ({"engine": "fftw"}, DistFFTError, "engine must be"),
        ({"transport": "pigeon"}, DistFFTError, "transport must be"),
        ({"space": "slabs"}, LayoutError, "any"),
        ({"space": 3}, LayoutError, "ranges"),
        ({"space": distfft.Grid(7, 1)}, LayoutError, "needs 7 ranks"),
        ({"spectrum": [distfft.Brick(np.s_[:], device=-1)]}, LayoutError, "device"),
    ],
    ids=str,
)
def test_a_bad_argument_to_plan(comm, culprit, mistake, kind, cause):
    with everywhere(comm, kind, f"rank {comm.size - 1}: .*{cause}"):
        distfft.plan(**{"shape": (8, 6), "dtype": complex} | (mistake if culprit else {}))


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize(
    "other",
    [{"shape": (8, 7)}, {"dtype": np.complex64}, {"axes": (0,)}, {"norm": "ortho"}, {"spectrum": "any"}],
    ids=str,
)
def test_ranks_that_plan_differently(comm, culprit, other):
    with everywhere(
        comm, DistFFTError, f"disagree on {next(iter(other))}: rank 0 has .*, but rank {comm.size - 1} has"
    ):
        distfft.plan(**{"shape": (8, 6), "dtype": complex} | (other if culprit else {}))


def test_spectrum_bricks_with_half_the_planes(comm):
    with everywhere(comm, LayoutError, r"n/2 \+ 1 = 5"):
        distfft.plan((6, 8), float, spectrum=[] if comm.rank else np.s_[:, :4])


def test_a_gap_and_an_overlap_of_equal_volume(comm, culprit):
    mine = [np.s_[0:5]] * (comm.rank == 0) + [np.s_[4:7]] * culprit
    with everywhere(comm, LayoutError, rf"\[0:5, 0:6\] of rank 0 and .* \[4:7, 0:6\] of rank {comm.size - 1} overlap"):
        distfft.plan((8, 6), complex, space=mine)


def read_only(array):
    view = array.view()
    view.flags.writeable = False
    return view


CALL_MISTAKES = {
    "one plane": (lambda x, y: {"x": x[0]}, DistFFTError, r"x has shape \(6,\)"),
    "complex data": (lambda x, y: {"x": x + 0j}, DistFFTError, "complex128, which does not convert"),
    "no data": (lambda x, y: {"x": None}, DistFFTError, "x is None"),
    "ragged": (lambda x, y: {"x": [[1], [1, 2]]}, DistFFTError, "ValueError"),
    "out shape": (lambda x, y: {"out": y[:, 1:]}, DistFFTError, "out has shape"),
    "out dtype": (lambda x, y: {"out": y.astype(np.complex64)}, DistFFTError, "out has dtype"),
    "out list": (lambda x, y: {"out": [y]}, DistFFTError, "NumPy array"),
    "read-only": (lambda x, y: {"out": read_only(y)}, DistFFTError, "read-only"),
    "aliased": (lambda x, y: {"out": np.ndarray(y.shape, y.dtype, y, 0, (16, 16))}, DistFFTError, "same place"),
    "scale": (lambda x, y: {"scale": np.nan}, DistFFTError, "scale must be"),
    "not a function": (lambda x, y: {"load": 3}, CallbackError, "a callback is a function"),
    "list length": (lambda x, y: {"store": [None, None]}, CallbackError, "2 store callbacks were given for 1"),
    "raises": (lambda x, y: {"store": lambda value, at, data: 1 / 0}, CallbackError, "ZeroDivisionError"),
    "out of range": (
        lambda x, y: {"store": distfft.Callback(lambda value, at, data: data["w"][at.index[1]], {"w": np.ones(3)})},
        CallbackError,
        "index 3 is out of range",
    ),
}


@pytest.mark.parametrize("name", CALL_MISTAKES)
def test_a_bad_argument_to_a_transform(comm, culprit, name):
    mistake, kind, cause = CALL_MISTAKES[name]
    with distfft.plan((10, 6), float) as fft:
        x, y = (np.asarray(side.empty()) for side in (fft.space, fft.spectrum))
        for _ in range(3):  # before the plan has memory, after, and when the call is a repeat
            x[...], y[...] = 1, 2
            with everywhere(comm, kind, f"rank {comm.size - 1}: .*{cause}"):
                fft.forward(**{"x": x, "out": y} | (mistake(x, y) if culprit else {}))
            assert (x == 1).all()
            assert (y == 2).all()
            fft.forward(x, y)
        check_both_ways(fft)


class Closed:
    """Like a dataset of a file that has been closed."""

    def fail(self, *arguments, **options):
        raise RuntimeError("it is closed")

    shape, ndim, __array__, __bool__ = property(fail), property(fail), fail, fail


@pytest.mark.parametrize(
    ("call", "usual"),
    [
        (lambda fft, x, given: fft.forward(x if given is None else given), None),
        (lambda fft, x, given: fft.spectrum.shell_sum(x, given), [0, 1]),
        (lambda fft, x, given: fft.execute({0: x, 1: fft.spectrum.empty()}, inverse=given), False),
        (lambda fft, x, given: fft.callback_map(inverse=given), False),
    ],
)
def test_an_argument_that_raises_when_it_is_looked_at(comm, culprit, call, usual):
    with distfft.plan((10, 6), complex) as fft:
        with everywhere(comm, DistFFTError, f"rank {comm.size - 1}: "):
            call(fft, fft.space.zeros(), Closed() if culprit else usual)
        check_both_ways(fft)


def test_a_halos_sum_may_overflow_on_one_rank(culprit):
    with distfft.plan((12, 6), float) as fft, distfft.Halo(fft.space) as halo, np.errstate(over="raise"):
        (padded := halo.empty())[...] = 1e308 * culprit
        halo.sum(padded)
        assert not culprit or np.isinf(np.asarray(padded)).any()


def test_output_bricks_that_share_memory(comm):
    with distfft.plan((4, 4), complex, space=[] if comm.rank else [np.s_[:2], np.s_[2:]]) as fft:
        x = [np.ones((2, 4), complex)] * len(fft.space.bricks)
        with everywhere(comm, DistFFTError, r"out\[0\] and out\[1\] overlap"):
            fft.forward(x, x)
        with everywhere(comm, DistFFTError, "must be a list of 2 arrays"):
            fft.forward(x[:1])


@pytest.mark.mpi(min_size=2)
def test_ranks_in_different_calls(comm, culprit):
    with distfft.plan((10, 6), complex) as fft, distfft.plan((10, 6), complex) as other:
        x = np.ones_like(fft.space.empty())
        for wrong in (
            fft.inverse,
            other.forward,
            fft.space.gather,
            lambda x: fft.forward(x, scale=2),
            lambda x: distfft.plan((4,), float),
        ):
            with everywhere(comm, DistFFTError, f"disagree: rank 0 called forward.*, but rank {comm.size - 1} called"):
                (wrong if culprit else fft.forward)(x)
        check_both_ways(fft)


def test_closing_is_local(comm, culprit):
    fft = distfft.plan((10, 6), complex)
    check_both_ways(fft)
    if culprit:
        fft.close()
        fft.close()
    with everywhere(comm, DistFFTError, f"rank {comm.size - 1}: the plan is closed"):
        fft.forward(fft.space.empty())


def test_scatter_and_gather_check_their_arrays(comm, culprit):
    with distfft.plan((10, 6), float) as fft:
        with everywhere(comm, DistFFTError, r"rank 0: the whole array has shape \(6, 10\)"):
            fft.space.scatter(np.ones((6, 10)))
        with everywhere(comm, DistFFTError, f"rank {comm.size - 1}: the local array has shape"):
            fft.space.gather(np.ones(3) if culprit else fft.space.empty())


@pytest.mark.backends("cpu")
def test_running_out_of_memory(comm, culprit, monkeypatch):
    with distfft.plan((400, 600), complex, transport="mpi") as fft:  # large enough for a mapping of its own
        x = np.ones_like(fft.space.empty())
        out = np.empty_like(x)
        with monkeypatch.context() as patch:
            if culprit:
                patch.setattr(mmap, "mmap", lambda *arguments: np.empty(2**60, np.uint8))
            with everywhere(comm, DistFFTError, f"rank {comm.size - 1}: .*MemoryError"):
                fft.forward(x, out)
        check_both_ways(fft)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda fft: fft.space.view(fft.buffer(4000), (20.5, 1)), "strides must be a sequence of integers"),
        (lambda fft: fft.space.view(fft.buffer(4000), 3), "needs 2 strides"),
        (lambda fft: fft.space.view(fft.buffer(4000), (-20, 1)), "none of them negative"),
        (lambda fft: fft.buffer(2**70), "size must be"),
        (lambda fft: fft.execute({}, overrides={0: 3}), "overrides are a list"),
        (lambda fft: distfft.Halo(fft.space).interior(fft.space.empty()), "must have shape"),
        (lambda fft: distfft.Halo(fft.space).interior(None), "must have shape"),
        (lambda fft: distfft.CallbackModule("", None), "dtype must be"),
        (lambda fft: distfft.CallbackModule("", "complex32", []), "backend must be"),
        (lambda fft: distfft.explain((8, 8), float, ranks=np.int64(2), space={"a": []}), "must be ranks"),
        (lambda fft: distfft.explain((8, 8), float, ranks=2, space={-1: []}), "must be ranks"),
        (lambda fft: distfft.explain((8, 8), float, ranks=2, space=distfft.Fields(None)), "one field"),
    ],
)
def test_bad_arguments_of_the_smaller_calls(mistake, cause):
    with distfft.plan((12, 10), float) as fft, pytest.raises(DistFFTError, match=cause):
        mistake(fft)


def test_together(comm, culprit):
    with everywhere(comm, DistFFTError, f"rank {comm.size - 1}: KeyError"), distfft.together():
        {False: 0}[culprit]


def test_a_communicator_that_is_unusable(comm):
    own = comm.Dup()
    fft = distfft.plan((10, 6), complex, comm=own)
    own.Free()
    with pytest.raises(DistFFTError, match="freed"):
        fft.forward(fft.space.empty())
    for unusable in own, "world":
        with pytest.raises(DistFFTError, match="intracommunicator"):
            distfft.plan((10, 6), complex, comm=unusable)
