"""Times what a program pays once, in new processes with an empty compile cache and then a full one.

    python benchmarks/startup.py

It times the README's command, and the first call of shapes that the process has not seen.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CASE = Path(__file__).parents[1] / "yaml_cases" / "uneven_bricks.yaml"
FIRST_CALLS = """
import time, numpy as np, distfft
for shape, dtype in ((96, 100, 104), "c16"), ((120, 56, 81), "f4"), ((127, 131, 137), "c16"), ((2**22,), "f8"):
    x, began = np.ones(shape, dtype), time.perf_counter()
    fft = distfft.plan(shape, dtype)
    planned = time.perf_counter()
    fft.forward(x)
    print(f"  {shape} {x.dtype}: planning {planned - began:.3f} s, first call {time.perf_counter() - planned:.3f} s")
"""


def python(cache: str, *arguments: str) -> tuple[float, str]:
    """Returns the seconds that a process takes, and its output."""
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, *arguments], env=os.environ | {"DISTFFT_CACHE_DIR": cache})
    return time.perf_counter() - began, output.decode()


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        first, *later = (python(cache, "-m", "distfft", "run", "-n", "4", str(CASE))[0] for _ in range(6))
    print(f"the README's command: {first:.2f} s at first, {statistics.median(later):.2f} s later")
    with tempfile.TemporaryDirectory() as cache:
        for state in "empty", "full":
            print(f"first calls, with the cache {state}:\n{python(cache, '-c', FIRST_CALLS)[1]}", end="")


if __name__ == "__main__":
    main()
