"""The order and the arguments of launches that go through graphs, on a runtime that only lists them."""

import itertools
import re
from pathlib import Path
from types import SimpleNamespace

import pytest

from distfft.gpu import kernels
from distfft.gpu.device import Device, noted
from distfft.gpu.graphs import CALLS_BEFORE_GRAPH, KEPT_GRAPHS, Starter

OFTEN = 3 * CALLS_BEFORE_GRAPH


class Listing:
    def __init__(self):
        self.work, self.issued = [], 0

    def launcher(self, kernel, *grid):
        return lambda argument: self.issue((kernel, argument))

    def new_graph(self, launches):
        nodes = [(grid.kernel, argument) for grid, argument in launches]

        def update(node, argument):
            nodes[node] = nodes[node][0], argument

        def launch():
            self.issue(*nodes)
            return True

        return SimpleNamespace(launch=launch, try_launching=launch, update=update, destroy=nodes.clear)

    def issue(self, *work):
        self.work += work
        self.issued += 1

    def __getattr__(self, name):
        return lambda *arguments, **options: None


@pytest.fixture
def device():
    return Device(Listing(), 0)


def launchers(device, names):
    return [device.launcher(SimpleNamespace(handle=name), 1, 1) for name in names]


def work_of(device, starter, arguments):
    device.runtime.work, device.runtime.issued = [], 0
    starter.start(arguments)
    return device.runtime.work


@pytest.mark.parametrize("distinct", [1, 3, KEPT_GRAPHS + 5, 1000])
def test_each_call_gets_its_own_arguments_and_in_the_end_is_one_graph_on_each_side_of_a_library(device, distinct):
    first, second, third = launchers(device, "abc")
    runners = [first, lambda _: second(0), lambda given: noted(device.runtime.issue, ("library", given)), third]
    starter = Starter(device, runners)
    for given in itertools.islice(itertools.cycle(range(distinct)), 1000):
        assert work_of(device, starter, given) == [("a", given), ("b", 0), ("library", given), ("c", given)]
    assert device.runtime.issued == 3


def test_a_runner_with_a_state_of_its_own_is_never_skipped(device):
    (launch,), counter = launchers(device, "a"), itertools.count()
    starter = Starter(device, [lambda _: launch(next(counter))])
    assert [work_of(device, starter, 0) for _ in range(OFTEN)] == [[("a", count)] for count in range(OFTEN)]


def test_other_uses_of_the_device_keep_their_place(device):
    def copy(given):
        with device as runtime:
            runtime.issue("copy")

    first, second = launchers(device, "ab")
    starter = Starter(device, [first, copy, second])
    for _ in range(OFTEN):
        assert work_of(device, starter, 1) == [("a", 1), "copy", ("b", 1)]


def test_every_kernel_waits_for_the_one_before():
    """A graph launches each kernel early, so one that did not wait would read what is still being written."""
    sources = [header.read_text() for header in Path(kernels.__file__).parent.glob("*.hpp")]
    beginnings = [line for source in sources for line in re.findall(r"__global__.*\n\s*(.*)", source)]
    assert set(beginnings) == {"follow_earlier_kernel();"}
