"""serial/ needs no MPI; jobs/ starts MPI jobs; ranks/ runs inside those, under pytest-mpi."""

import os

import pytest

# A random test's seeds from these on are slow. Tests on ranks compile kernels, so fewer of theirs are quick.
QUICK_SEEDS, QUICK_SEEDS_ON_RANKS, QUICK_SEEDS_OF_LIBRARIES = 60, 8, 2


def pytest_addoption(parser):
    parser.addoption("--backend", default="cpu", help="the back end that ranks/ tests")
    parser.addoption("--seeds", type=int, help="run only this many seeds of each random test")


def pytest_ignore_collect(collection_path, config):
    # A process that has started MPI must not launch a job, so the two kinds never share one.
    if collection_path.name == ("jobs" if config.getoption("--with-mpi") else "ranks"):
        return True
    return None


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if parameters.get("engine") in ("mkl", "scipy"):
        quick = QUICK_SEEDS_OF_LIBRARIES
    else:
        quick = QUICK_SEEDS_ON_RANKS if item.path.parent.name == "ranks" else QUICK_SEEDS
    if parameters.get("seed", 0) >= quick:
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _one_compile_cache(tmp_path_factory):
    """Every job of this run inherits it."""
    os.environ.setdefault("DISTFFT_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        for _, summary in report.user_properties:
            terminalreporter.write_line(f"{report.nodeid.rpartition('::')[2]}: on each rank, {summary}")
