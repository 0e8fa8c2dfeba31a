import gc
import os
from functools import cache, partial

import pytest
from stand_in import live_allocations

import distfft


def pytest_generate_tests(metafunc):
    if "engine" in metafunc.fixturenames:
        on_cpu = metafunc.config.getoption("--backend") == "cpu"
        engines = ["auto", "mkl", "scipy"] if on_cpu else [os.environ.get("DISTFFT_ENGINE", "auto")]
        metafunc.parametrize("engine", engines, indirect=True)


def pytest_collection_modifyitems(config, items):
    backend, seeds = config.getoption("--backend"), config.getoption("--seeds")
    names = {backend} if backend == "cpu" else {backend, "gpu"}

    def wanted(item):
        seed = getattr(item, "callspec", None) and item.callspec.params.get("seed")
        return all(names & set(mark.args) for mark in item.iter_markers("backends")) and not (
            seed and seeds and seed >= seeds
        )

    items[:] = filter(wanted, items)


@pytest.fixture
def comm():
    return distfft.world()


@pytest.fixture(autouse=True)
def backend(request, monkeypatch):
    """Makes it the default. On the stand-in, a test must also give back all device memory."""
    name = request.config.getoption("--backend")
    monkeypatch.setattr(distfft, "plan", partial(distfft.plan, backend=name))
    before = live_allocations()
    yield name
    if live_allocations() > before:
        request.node.funcargs.clear()
        gc.collect()
    assert live_allocations() <= before


@pytest.fixture
def devices(backend):
    """How many device numbers a test may use."""
    with distfft.plan((1,), complex) as fft:
        return min(fft.gpu_count or 4, 4)


@cache
def has_mkl():
    try:
        distfft.plan((2,), complex, engine="mkl").close()
    except distfft.DistFFTError as error:
        if "MKL" not in str(error):
            raise
        return False
    return True


@pytest.fixture
def engine(request, monkeypatch):
    if request.param == "mkl" and not has_mkl():
        pytest.skip("MKL is not installed")
    monkeypatch.setenv("DISTFFT_ENGINE", request.param)
    return request.param
