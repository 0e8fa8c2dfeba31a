"""Each event that orders the passes and the messages is needed: without it, the stand-in for HIP shows a fault."""

import pytest
from launching import PYTHON, run, succeed
from stand_in import only_on_the_stand_in

pytestmark = only_on_the_stand_in
EVENTS = {"aware": ["ready"], "host": ["ready", "to host", "to device"], "nccl": ["hold", "NCCL"]}
SIGNS = "before its stream was waited for", "in assert_close"


@pytest.mark.parametrize("way", EVENTS)
def test_it_fails_without_any_one_event(way):
    program = [PYTHON, "tests/overlapping.py", way]
    succeed(program, ranks=2)
    for event in EVENTS[way]:
        status, output = run([*program, event], ranks=2, HIP_ON_CPU_LOG="")
        assert (status != 0, any(sign in output for sign in SIGNS)) == (True, True), f"{event}: {output}"
