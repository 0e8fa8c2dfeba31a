"""Runs ranks/ under pytest-mpi."""

import re

import pytest
from launching import PYTHON, is_mpich, succeed


@pytest.mark.parametrize(
    ("ranks", "nodes", "placement"),
    [
        *((ranks, 1, "together") for ranks in range(1, 6)),
        (2, 2, "in turn"),
        (3, 2, "in turn"),
        (4, 2, "in blocks"),
        (5, 2, "in turn"),
    ],
)
def test_ranks(ranks, nodes, placement, request, tmp_path):
    if nodes > 1 and not is_mpich():
        pytest.skip("only MPICH can report several nodes on one machine")
    output = succeed(
        [PYTHON, "-m", "pytest", "--with-mpi", "-q", "-p", "no:cacheprovider", "tests/ranks"],
        ranks=ranks,
        seconds=1200,
        EXPECTED_NODES=nodes,
        MPIR_CVAR_NUM_CLIQUES=nodes,
        MPIR_CVAR_CLIQUES_BY_BLOCK=int(placement == "in blocks"),
        PYTEST_DEBUG_TEMPROOT=tmp_path,
    )
    summaries = re.findall(r"\d+ passed(?:, \d+ skipped)?", output)
    assert len(summaries) == ranks, output
    request.node.user_properties.append(("inside", summaries[0]))
