"""Runs ranks/ under pytest-mpi."""

import pytest
from launching import is_mpich, run_ranks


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
    if nodes > 1 and not is_mpich():
        pytest.skip("only MPICH can report several nodes on one machine")
    cliques = {"MPIR_CVAR_NUM_CLIQUES": nodes, "MPIR_CVAR_CLIQUES_BY_BLOCK": int(placement == "in blocks")}
    # Seeds depend on the number of ranks, so fewer on each still add up.
    fewer = ["--seeds", 20, "-k", "not thousand"] * (ranks != 2)
    run_ranks(request, tmp_path, ranks, "tests/ranks", *fewer, EXPECTED_NODES=nodes, **cliques)
