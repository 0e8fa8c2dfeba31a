"""Signals at random moments of a call: the result is right or the exception arrives, and no job hangs."""

import numpy as np
import pytest
from launching import PYTHON, run, slow, succeed

CALLS = """
import os, signal, sys, time
import numpy as np, distfft

class Alarm(Exception):
    pass

def ring(number, frame):
    raise Alarm

rank, rng = distfft.world().rank, np.random.default_rng(int(sys.argv[1]))
whole = rng.random((24, 20, 18)) + 0j
fft = distfft.plan(whole.shape, complex)
x, spectrum = whole[fft.space.slices], np.fft.fftn(whole)[fft.spectrum.slices]
double = lambda value, at, data: 2 * value
twice = 2 * x
calls = [
    (lambda: fft.forward(x), spectrum),
    (lambda: fft.inverse(spectrum, load=double), twice),
    (lambda: fft.filter(x, double), twice),
    (lambda: fft.space.scatter(whole), x),
]

def verify(got, expected):
    if not np.abs(got - expected).max() < 1e-9:
        print("WRONG RESULT", flush=True)
        os._exit(9)

def call_each():
    for call, expected in calls:
        verify(call(), expected)

call_each()
"""


@pytest.mark.parametrize("engine", ["auto", slow("scipy")])
def test_on_one_rank_the_exception_arrives_and_the_plan_goes_on(engine):
    program = """
signal.signal(signal.SIGALRM, ring)
inside = 0
for _ in range(400):
    call, expected = calls[rng.integers(len(calls))]
    delay, got = 10 ** rng.uniform(-5.5, -2.5), None
    try:
        signal.setitimer(signal.ITIMER_REAL, delay)
        got = call()
        time.sleep(5)
        sys.exit("the exception was lost")
    except Alarm:
        inside += got is None
    verify(call() if got is None else got, expected)
assert inside
"""
    succeed([PYTHON, "-c", CALLS + program, 0], DISTFFT_ENGINE=engine)


@pytest.mark.parametrize("seed", range(18))
def test_on_several_ranks_the_job_ends(seed):
    handler, cause = [
        ("ring", "Alarm"),
        ("signal.default_int_handler", "KeyboardInterrupt"),
        ("lambda *_: sys.exit()", "rank {}"),
    ][seed % 3]
    rng = np.random.default_rng(seed)
    ranks = int(rng.integers(2, 4))
    victim, planning = rng.integers(ranks), rng.random() < 0.3
    program = f"""
if rank == {victim}:
    signal.signal(signal.SIGALRM, {handler})
    signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.001, 0.1))
while True:
    call_each()
    if {planning}:
        distfft.plan((8, 6), float).close()
"""
    environment = {"DISTFFT_SHM_DIR": "/nowhere"} if rng.random() < 0.4 else {}
    status, output = run([PYTHON, "-c", CALLS + program, seed], ranks=ranks, seconds=120, **environment)
    assert (status != 0, cause.format(victim) in output, "WRONG" in output) == (True, True, False), output


def test_a_handler_that_returns_changes_nothing():
    program = """
rung = []
signal.signal(signal.SIGALRM, lambda *_: rung.append(1))
signal.setitimer(signal.ITIMER_REAL, 0.001, 0.0007)
for _ in range(50):
    call_each()
signal.setitimer(signal.ITIMER_REAL, 0)
assert rung
"""
    succeed([PYTHON, "-c", CALLS + program, 0], ranks=2)


@pytest.mark.parametrize(
    ("waiting", "environment"),
    [
        ("fft.forward(x)", {}),
        slow("fft.forward(x)", {"DISTFFT_SHM_DIR": "/nowhere"}),
        slow("distfft.plan((4, 4), float, comm=other)", {}),
        slow("pass", {}),
    ],
    ids=["forward", "without shared memory", "a first plan", "its exit"],
)
def test_a_handler_exits_while_its_rank_waits(waiting, environment):
    program = f"""
other = distfft.world().Dup()
if rank == 0:
    time.sleep(1000)
signal.signal(signal.SIGALRM, lambda *_: sys.exit(1))
signal.setitimer(signal.ITIMER_REAL, 1)
{waiting}
"""
    status, output = run([PYTHON, "-c", CALLS + program, 0], ranks=2, seconds=120, **environment)
    assert (status != 0, "rank 1 failed during" in output, "SystemExit" in output) == (True, True, True), output
