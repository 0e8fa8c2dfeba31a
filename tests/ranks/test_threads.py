"""Threads, signals in local work, and errors that all ranks raise alike."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import distfft
from distfft import DistFFTError
from distfft.transport.communicator import Communicator

pytestmark = [pytest.mark.mpi, pytest.mark.backends("cpu")]
SHAPE = (12, 10)


@pytest.fixture(params=["shared memory", "messages"])
def own(comm, request, monkeypatch):
    if request.param == "messages":
        monkeypatch.setenv("DISTFFT_SHM_DIR", "/nowhere")
    yield (duplicate := comm.Dup())
    duplicate.Free()


def outcome(fft, number):
    """Transforms an array that differs with the number, so that ranks which pair different calls go wrong."""
    whole = np.random.default_rng(number).random(SHAPE) + 0j
    try:
        result = fft.forward(whole[fft.space.slices])
    except DistFFTError as error:
        return "refused" if "overlap" in str(error) else str(error)
    return "right" if np.allclose(result, np.fft.fftn(whole)[fft.spectrum.slices]) else "wrong"


def wait_for(condition):
    while not condition():
        time.sleep(0.001)


@pytest.mark.parametrize("plans", [1, 2])
def test_racing_threads_get_no_wrong_result(own, plans):
    ffts = [distfft.plan(SHAPE, complex, comm=own) for _ in range(plans)]
    communicator = Communicator.of(own)

    def work(thread):
        if thread == own.rank % 2 and own.size > 1:
            # Ranks begin with different threads, and overlap at least once.
            with pytest.raises(DistFFTError, match="overlap"), distfft.together(own):
                wait_for(lambda: communicator._queued)
        elif own.size > 1:
            wait_for(lambda: communicator._owner)
        return [outcome(ffts[thread % plans], 100 * thread + number) for number in range(30)]

    with ThreadPoolExecutor(2) as pool:
        outcomes = {each for of_thread in pool.map(work, range(2)) for each in of_thread}
    assert outcomes == {"right" if own.size == 1 else "refused"}
    assert outcome(ffts[0], 0) == "right"


@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("late", [False, True], ids=["before the check", "after the check"])
def test_calls_that_overlap_on_one_rank_are_refused_on_all(own, late):
    fft, communicator = distfft.plan(SHAPE, complex, comm=own), Communicator.of(own)
    second = []
    intruder = threading.Thread(target=lambda: second.append(outcome(fft, 2)))

    def intrude(now):
        if now and own.rank == 0:
            intruder.start()
            wait_for(lambda: communicator._queued)

    def first():
        with communicator.call("first"):
            with communicator.check_collectively("first"):
                intrude(not late)
            intrude(late)

    with ThreadPoolExecutor(1) as pool:
        with pytest.raises(DistFFTError, match="overlap"):
            pool.submit(first).result()
        if own.rank == 0:
            intruder.join()
        else:
            second.append(outcome(fft, 2))
        assert second == ["refused"]
        assert outcome(fft, 3) == "right"
        assert pool.submit(outcome, fft, 4).result() == "right"


def test_threads_may_take_turns(own):
    fft = distfft.plan(SHAPE, complex, comm=own)
    with ThreadPoolExecutor(3) as pool:
        for number in range(6):
            in_main = (number + own.rank) % 3 == 0
            assert (outcome(fft, number) if in_main else pool.submit(outcome, fft, number).result()) == "right"


def test_four_threads_plan_at_once_on_their_own_communicators(comm):
    def work(thread):
        start.wait()
        with distfft.plan(SHAPE, complex, comm=comms[thread]) as fft:
            return [outcome(fft, 10 * thread + number) for number in range(3)]

    for _ in range(3):
        comms, start = [comm.Dup() for _ in range(4)], threading.Barrier(4)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(4))) == [["right"] * 3] * 4
        for each in comms:
            each.Free()


def test_threads_plan_scatter_and_gather_at_once_on_one_rank():
    from mpi4py import MPI

    def work(thread):
        whole = np.full(SHAPE, float(thread))
        with distfft.plan(SHAPE, float, comm=MPI.COMM_SELF) as fft:
            return all((fft.space.gather(fft.space.scatter(whole)) == whole).all() for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, range(4)))


def test_a_signal_handlers_exception_stays_itself_on_its_rank(own):
    def ring(number, frame):
        raise TimeoutError("rung")

    earlier, last = signal.signal(signal.SIGUSR2, ring), own.rank == own.size - 1
    try:
        with pytest.raises(TimeoutError if last else DistFFTError, match="rung"), distfft.together(own):
            if last:
                signal.raise_signal(signal.SIGUSR2)
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert outcome(distfft.plan(SHAPE, complex, comm=own), 0) == "right"


def test_an_error_that_all_ranks_raise_after_a_check_does_not_end_the_job(own):
    communicator = Communicator.of(own)
    with (
        pytest.raises(distfft.LayoutError, match=r"^known to all$"),
        communicator.call("outer"),
        communicator.call("inner"),
    ):
        with communicator.check_collectively("inner"):
            pass
        raise distfft.LayoutError("known to all")
    assert outcome(distfft.plan(SHAPE, complex, comm=own), 0) == "right"


@pytest.mark.mpi(min_size=2)
def test_an_error_before_a_calls_first_check_is_raised_on_all(own):
    communicator = Communicator.of(own)
    with pytest.raises(DistFFTError, match="rank 1: KeyError"), communicator.call("call"):
        {False: 0}[own.rank == 1]
        with communicator.check_collectively("call"):
            pass


@pytest.mark.mpi(min_size=2)
def test_the_callers_messages_move_while_a_rank_waits(own):
    fft, data = distfft.plan(SHAPE, complex, comm=own), np.full(2**21, own.rank)
    if own.rank == 0:
        request = own.Isend(data, 1)
    elif own.rank == 1:
        own.Recv(data, 0)
    assert outcome(fft, 0) == "right"
    if own.rank == 0:
        request.Wait()
    assert (data == (0 if own.rank < 2 else own.rank)).all()
