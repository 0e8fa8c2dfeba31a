"""Runs ranks/ under pytest-mpi."""

import pytest
from launching import is_mpich, run_ranks

# Seeds depend on the number of ranks, so fewer on each still add up.
FEWER = "--seeds", 20, "-k", "not thousand"


def on_nodes(nodes, placement="in turn"):
    """The environment in which one machine passes for that many nodes."""
    if nodes > 1 and not is_mpich():
        pytest.skip("only MPICH can report several nodes on one machine")
    by_block = int(placement == "in blocks")
    return {"MPIR_CVAR_NUM_CLIQUES": nodes, "MPIR_CVAR_CLIQUES_BY_BLOCK": by_block, "EXPECTED_NODES": nodes}


def test_quick_tests_on_three_ranks(request, tmp_path):
    """Two ranks share memory and the third sends messages, so one job takes both paths."""
    run_ranks(request, tmp_path, 3, "tests/ranks", marks="not slow", **on_nodes(2 if is_mpich() else 1))


def test_the_default_engine_on_one_rank(request, tmp_path):
    files = [f"tests/ranks/test_{name}.py" for name in ("properties", "interface", "errors")]
    run_ranks(request, tmp_path, 1, *files, "-k", "not mkl and not scipy", marks="not slow")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "nodes", "placement"),
    [
        (1, 1, "together"),
        (2, 1, "together"),
        (3, 2, "in turn"),
        (4, 1, "together"),
        (4, 2, "in blocks"),
        (5, 2, "in turn"),
    ],
)
def test_ranks(ranks, nodes, placement, request, tmp_path):
    marks = "slow" if ranks == 3 else "slow or not slow"
    run_ranks(request, tmp_path, ranks, "tests/ranks", *FEWER * (ranks != 2), marks=marks, **on_nodes(nodes, placement))
