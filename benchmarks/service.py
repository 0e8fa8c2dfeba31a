"""Times a warm 64^3 case through the service, from the Python call to its validated result, and the idle ranks' load.

python benchmarks/service.py [RANKS]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from distfft import service

ROUNDS, IDLE_SECONDS = 30, 5


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


with tempfile.TemporaryDirectory() as scratch:
    folder, case, ranks = Path(scratch, "service"), Path(scratch, "cube.yaml"), [*sys.argv[1:], "2"][0]
    case.write_text("shape: [64, 64, 64]")
    with subprocess.Popen([sys.executable, "-m", "distfft", "serve", "-n", ranks, folder], stdout=subprocess.DEVNULL):
        try:
            times = []
            for _ in range(1 + ROUNDS):
                began = time.perf_counter()
                (result,) = service.submit(folder, case, wait=True, timeout=120).results
                times.append(time.perf_counter() - began)
                if result.status != "passed":
                    raise SystemExit(result.message)
            before = cpu_seconds(pid := service.services(folder)[0]["pid"])
            time.sleep(IDLE_SECONDS)
            load = (cpu_seconds(pid) - before) / IDLE_SECONDS
        finally:
            service.stop(folder)
print(f"first {times[0]:.2f} s, then median {statistics.median(times[1:]):.3f} s and longest {max(times[1:]):.3f} s")
print(f"idle, rank 0 takes {load:.1%} of a core")
