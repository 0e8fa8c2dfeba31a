"""Turns the `backend` and `engine` options into a back end."""

import os

from distfft.backends import Backend
from distfft.backends.cpu.backend import CpuBackend
from distfft.errors import DistFFTError

BACKENDS = ("cpu", "cuda", "rocm", "rocm-native", "auto")


def select_backend(name: object, engine: object) -> Backend:
    if name not in BACKENDS:
        raise DistFFTError(f"backend must be one of {', '.join(BACKENDS)}, not {name!r}")
    if name not in ("cpu", "auto"):
        raise DistFFTError(f"this version of distfft has no {name} back end; use backend 'cpu'")
    return CpuBackend(engine or os.environ.get("DISTFFT_ENGINE") or "auto")
