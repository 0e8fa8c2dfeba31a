import pytest

from distfft.transport import cores


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    """Eight cores in two NUMA domains. CPUs n and n + 8 are one core."""
    for cpu in range(16):
        folder = tmp_path / f"devices/system/cpu/cpu{cpu}"
        (folder / "topology").mkdir(parents=True)
        (folder / f"node{cpu % 8 // 4}").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(cores, "SYSTEM", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for function in "_core_of", "_domain_of":
        monkeypatch.setattr(cores, function, getattr(cores, function).__wrapped__)
    return tmp_path


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [
        ([range(16)], [8]),
        ([range(16)] * 2, [1, 1]),
        ([[0, 1, 2, 8, 9, 10], range(3, 8)], [3, 5]),
        ([range(8), range(8, 16)], [1, 1]),
        ([range(6), range(4, 8)], [4, 2]),
        ([[]], [1]),
    ],
)
def test_a_rank_takes_the_cores_that_are_its_alone(ranks, expected):
    node = list(map(frozenset, ranks))
    assert [cores.own_cores(mine, node) for mine in node] == expected


def test_quotas(machine, monkeypatch):
    everything = frozenset(range(16))
    (machine / "fs/cgroup").mkdir(parents=True)
    for quota, threads, expected in ("max", "", 8), ("300000", "", 3), ("300000", "2", 2):
        (machine / "fs/cgroup/cpu.max").write_text(f"{quota} 100000\n")
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        assert cores.own_cores(everything, [everything]) == expected


def test_numa_domains():
    assert [cores.numa_domain(frozenset(cpus)) for cpus in ([0, 9], [5], [3, 4], [])] == [0, 1, -1, -1]


def test_omp_num_threads_may_list_a_number_for_each_level(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3,2")
    assert cores.own_cores(frozenset(range(16)), [frozenset(range(16))]) == 3
