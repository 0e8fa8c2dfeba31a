"""Times what a program pays once, at 256^3. Run it twice: the first run may fill the compile cache.

mpiexec -n 2 python benchmarks/startup.py
"""

import numpy as np
from clock import say, seconds

import distfft


def report(which: str) -> None:
    plans: list[distfft.Plan] = []
    planning = seconds(lambda: plans.append(distfft.plan((256, 256, 256), np.complex128)))
    with plans[0] as fft:
        x, y = np.ones_like(fft.space.empty()), np.ones_like(fft.spectrum.empty())
        first, later = (seconds(lambda: fft.forward(x, y)) for _ in range(2))
    say(f"the process's {which} plan: planning {planning:.3f} s, first call {first:.3f} s, next call {later:.3f} s")


if __name__ == "__main__":
    report("first")
    report("second")
