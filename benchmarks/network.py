"""Times distfft between hosts, beside a bare all-to-all, its own prediction and the peers. Checks every result.

    tests/cluster/two_hosts 1gbit 1 mpirun python benchmarks/network.py [256x256x256:complex128 ...]

The spectrum's layout is free for all contestants. Times and ratios are taken as in compare.py.
"""

import argparse
import math
import re
import statistics
from dataclasses import replace
from functools import partial

import numpy as np
from clock import COMM, say, seconds
from compare import parse, race
from contestants import ENTRANTS, distfft_plain
from mpi4py import MPI

import distfft

CONTESTANTS = {
    **{name: ENTRANTS[name] for name in ("fftw-transposed", "mpi4py-fft", "any", "tuned")},
    "single": lambda *work: replace(distfft_plain(*work, spectrum="any", wire="single"), precision=np.dtype("F")),
}


def all_to_all(size: int) -> partial:
    """Of an array of that many bytes, but only the pieces that leave their host."""
    hosts, piece = COMM.allgather(MPI.Get_processor_name()), size // COMM.size**2
    counts = [piece * (host != hosts[COMM.rank]) for host in hosts]
    return partial(COMM.Alltoallv, *([np.ones(sum(counts), np.uint8), counts] for _ in range(2)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", nargs="*", default=["256x256x256:complex128"], help="SHAPE:DTYPE")
    parser.add_argument("--only", default=",".join(CONTESTANTS), help="contestants (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    hosts = len(set(COMM.allgather(MPI.Get_processor_name())))
    latency = statistics.median(seconds(all_to_all(COMM.size**2)) for _ in range(100))
    for work in options.work:
        shape, dtype = parse(work)
        size = math.prod(shape) * dtype.itemsize
        entrants = {name: CONTESTANTS[name] for name in options.only.split(",")}
        times = race(work, entrants, options.rounds, {"all-to-all": all_to_all(size)})
        for name in times:
            ratios = (np.median(np.divide(times[name], times[other])) for other in ("all-to-all", "any"))
            say("  {:16} {:5.2f} of the all-to-all, {:5.2f} of any".format(name, *ratios))
        bandwidth = size * (hosts - 1) / hosts**2 / statistics.median(times["all-to-all"])
        job = {"ranks": COMM.size, "ranks_per_node": COMM.size // hosts, "bandwidth": bandwidth, "latency": latency}
        say("  " + re.findall("predicted.*", distfft.explain(shape, dtype, spectrum="any", **job))[0])


if __name__ == "__main__":
    main()
