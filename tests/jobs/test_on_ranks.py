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


# Another library only takes the place of a pass's transform, and these files do the same on any number of ranks.
ON_FEW_RANKS = "other_engine or test_foreign or test_validation"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ranks", "nodes", "placement", "seeds", "chosen"),
    [
        pytest.param(1, 1, "together", 12, "", id="alone"),
        pytest.param(2, 1, "together", None, "", id="pair"),
        pytest.param(3, 2, "in turn", 20, "slow and not other_engine", id="mixed"),  # the quick run has the rest
        pytest.param(4, 1, "together", 8, f"not ({ON_FEW_RANKS})", id="one_node"),
        pytest.param(4, 2, "in blocks", 8, f"not ({ON_FEW_RANKS})", id="even_nodes"),
        pytest.param(5, 2, "in turn", 8, f"seeded and not ({ON_FEW_RANKS})", id="uneven_nodes"),
    ],
)
def test_ranks(ranks, nodes, placement, seeds, chosen, request, tmp_path):
    """Two ranks run everything. Seeds depend on the number of ranks, so fewer on the others still add up."""
    fewer = ["--seeds", seeds] * bool(seeds)
    run_ranks(request, tmp_path, ranks, "tests/ranks", *fewer, "-k", chosen, **on_nodes(nodes, placement))
