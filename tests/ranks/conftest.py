import sys

import pytest

import distfft
from distfft.backends.cpu.mkl_engine import find_mkl


@pytest.fixture
def comm():
    return distfft.world()


@pytest.fixture(params=["mkl", "scipy"])
def engine(request, monkeypatch):
    if request.param == "mkl" and find_mkl() is None:
        pytest.skip("MKL is not installed")
    monkeypatch.setenv("DISTFFT_ENGINE", request.param)
    return request.param


def pytest_runtest_logreport(report):
    """The other ranks would wait for ever in the failed test's next collective call."""
    comm = distfft.world()
    if report.failed and comm.size > 1:
        print(f"\nrank {comm.rank} failed {report.nodeid}\n{report.longreprtext}", file=sys.__stderr__, flush=True)
        comm.Abort(1)
