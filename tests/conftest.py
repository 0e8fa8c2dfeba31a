"""serial/ needs no MPI; jobs/ starts MPI jobs; ranks/ runs inside those, under pytest-mpi."""

import os

import pytest

# A random test's seeds from these on are slow. On ranks a seed compiles kernels, and in jobs/ it starts a job.
QUICK_SEEDS = {"serial": 60, "ranks": 4, "jobs": 3}
# The engines other than the default are quick only in these first seeds of the random tests.
QUICK_SEEDS_OF_LIBRARIES = 2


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
    if "seed" in parameters:
        item.extra_keyword_matches.add("seeded")  # for -k
    if parameters.get("engine") in ("mkl", "scipy"):
        item.extra_keyword_matches.add("other_engine")
        is_slow = parameters.get("seed", QUICK_SEEDS_OF_LIBRARIES) >= QUICK_SEEDS_OF_LIBRARIES
    else:
        is_slow = parameters.get("seed", 0) >= QUICK_SEEDS.get(item.path.parent.name, 1)
    if is_slow:
        item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def _one_compile_cache(tmp_path_factory):
    """Every job of this run inherits it."""
    os.environ.setdefault("DISTFFT_CACHE_DIR", str(tmp_path_factory.mktemp("compiled")))


def pytest_terminal_summary(terminalreporter):
    for report in terminalreporter.stats.get("passed", []):
        for _, summary in report.user_properties:
            terminalreporter.write_line(f"{report.nodeid.rpartition('::')[2]}: inside the job, {summary}")
