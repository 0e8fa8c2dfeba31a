"""Tells of a rank's exit through MPI's name service, for ranks with which it has no private communicator yet.

A message on the caller's communicator could be taken for one of the caller's.
"""

import os
from functools import cache

from distfft.transport.mpi import mpi

# How long a rank waits for others before it turns to the name service.
LOOKUP_SECONDS = 0.5


@cache
def announce_exit() -> bool:
    """Publishes this rank's exit, once. False if there is no name service."""
    try:
        mpi().Publish_name(_exit_name(mpi().COMM_WORLD.rank), "exited")
    except (mpi().Exception, NotImplementedError):
        return False
    return True


def has_exited(world_rank: int) -> bool:
    """Whether that rank has announced its exit."""
    try:
        return mpi().Lookup_name(_exit_name(world_rank)) == "exited"
    except (mpi().Exception, NotImplementedError):
        return False


def _exit_name(world_rank: int) -> str:
    """A name service may serve several jobs."""
    names = "PMIX_NAMESPACE", "SLURM_JOB_ID", "SLURM_STEP_ID", "PALS_APID", "FLUX_JOB_ID", "PBS_JOBID"
    return "-".join(["distfft-exit", *filter(None, map(os.environ.get, names)), str(world_rank)])
