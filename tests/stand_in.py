"""Whether this process runs on the HIP stand-in, and what the stand-in can tell."""

import ctypes
import os

import pytest

ACTIVE = "HIP_ON_CPU" in os.environ
only_on_the_stand_in = pytest.mark.skipif(not ACTIVE, reason="needs tests/hip_on_cpu/run")


def live_allocations():
    if not ACTIVE:
        return 0
    from distfft.gpu.releases import finish_releases

    finish_releases()
    return ctypes.CDLL("libamdhip64.so").hip_on_cpu_live_allocations()
