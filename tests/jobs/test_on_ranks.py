"""Runs ranks/ under pytest-mpi."""

import pytest
from launching import is_mpich, run_ranks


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
    ("ranks", "nodes", "placement", "without"),
    [
        (1, 1, "together", "thousand"),
        (2, 1, "together", None),
        (3, 2, "in turn", "thousand"),
        (4, 1, "together", "thousand or mkl"),
        (4, 2, "in blocks", "thousand or scipy"),
        (5, 2, "in turn", "thousand or mkl"),
    ],
)
def test_ranks(ranks, nodes, placement, without, request, tmp_path):
    """Two ranks run everything. Seeds depend on the number of ranks, so fewer on the others still add up."""
    fewer = ["--seeds", 20, "-k", f"not ({without})"] if without else []
    marks = "slow" if ranks == 3 else "slow or not slow"  # the quick run has the rest
    run_ranks(request, tmp_path, ranks, "tests/ranks", *fewer, marks=marks, **on_nodes(nodes, placement))
