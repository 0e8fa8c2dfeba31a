import signal

import numpy as np
import pytest

import distfft


@pytest.fixture
def alarm():
    """Calling it has a signal handler raise `TimeoutError`."""

    def expire(number, frame):
        raise TimeoutError

    earlier = signal.signal(signal.SIGUSR1, expire)
    yield lambda: signal.raise_signal(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, earlier)


def test_a_handlers_exception_is_not_taken_for_a_failed_trial(alarm):
    def callback(value, at, data):
        if isinstance(value, np.generic):  # the trial on plain numbers
            alarm()
        return value * np.sum(np.array(at.k))

    with distfft.plan((4, 6), complex, comm=distfft.NO_MPI) as fft, pytest.raises(TimeoutError):
        fft.forward(np.ones((4, 6)), store=callback)


def test_an_interrupted_trace_leaves_numpy_and_the_plan_as_they_were(alarm):
    array, x = np.array, np.ones((4, 6))
    with distfft.plan((4, 6), float, comm=distfft.NO_MPI) as fft:
        with pytest.raises(TimeoutError):
            fft.fuse(lambda x: alarm())(x)
        assert np.array is array
        assert fft.forward(x)[0, 0] == 24
