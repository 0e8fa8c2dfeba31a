"""What each host has of MPI, engines and devices, tried with a real transform, and how to mend what is lacking."""

import os
import shlex
import shutil
import socket
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import distfft
from distfft import DistFFTError
from distfft.cases.running import BAD_INPUT, FINE
from distfft.cli.launcher import launcher
from distfft.testing import assert_matches, reference
from distfft.transport import shared_memory

# Each with a plan's options, and how to get it if it is optional.
_CHECKS = {
    "generated": ({"engine": "generated"}, None),
    "SciPy": ({"engine": "scipy"}, None),
    "MKL": ({"engine": "mkl"}, 'only engine="mkl" needs it'),
    "cuda": ({"backend": "cuda"}, "for NVIDIA GPUs, install distfft's cuda extra"),
    "rocm": ({"backend": "rocm"}, "for AMD GPUs, load ROCm and install distfft's rocm extra"),
}


class Finding(NamedTuple):
    subject: str
    state: str  # "ok", "absent" for what is optional, or "fault"
    text: str


def doctor(options: Namespace) -> int:
    """Checks each host and the whole job, and prints the findings on rank 0. Collective."""
    comm = distfft.world()
    hosts = comm.allgather(host := socket.gethostname())
    findings = list(_of_host()) if hosts.index(host) == comm.rank else []
    across = _tried("all ranks", comm, {}, None)
    sections = {
        f"{name}, ranks: {hosts.count(name)}": found
        for name, found in zip(hosts, comm.allgather(findings), strict=True)
        if found
    } | {f"the job, ranks: {comm.size}": [across]}
    if comm.rank == 0:
        for title, found in sections.items():
            print(title, *(f"  {state:8}{subject:11}{text}" for subject, state, text in found), sep="\n")
    return BAD_INPUT if any(finding.state == "fault" for found in sections.values() for finding in found) else FINE


def _of_host() -> Iterator[Finding]:
    from mpi4py import MPI

    vendor, version = MPI.get_vendor()
    yield Finding("MPI", "ok", f"{vendor} {'.'.join(map(str, version))}")
    yield _launcher()
    for subject, (options, advice) in _CHECKS.items():
        yield _tried(subject, MPI.COMM_SELF, options, advice)
    yield _compiler()
    yield _shared_memory()


def _compiler() -> Finding:
    if found := shutil.which(shlex.split(os.environ.get("CXX", "").strip() or "c++")[0]):
        return Finding("C++", "ok", found)
    return Finding("C++", "absent", "for C++ callbacks on the CPU, install one or set CXX")


def _shared_memory() -> Finding:
    folder = shared_memory.folder()
    if os.access(folder, os.W_OK):
        return Finding("shared", "ok", f"{shared_memory.room() / 2**30:.1f} GiB free in {folder}")
    return Finding("shared", "absent", f"{folder} cannot be written, so ranks send messages; set DISTFFT_SHM_DIR")


def _launcher() -> Finding:
    try:
        own = launcher()[0]
    except DistFFTError as error:
        return Finding("launcher", "absent", str(error))
    on_path = shutil.which("mpiexec")
    if on_path and not Path(own).samefile(on_path):
        return Finding("launcher", "ok", f"{own}; use it or `distfft run -n N`, since PATH has another: {on_path}")
    return Finding("launcher", "ok", own)


def _tried(subject: str, comm: Any, options: dict[str, Any], advice: str | None) -> Finding:
    """Runs a transform. What comes with advice may be absent, but it must not be wrong."""
    whole = np.random.default_rng(0).random((18, 10, 32))
    try:
        fft = distfft.plan(whole.shape, whole.dtype, comm=comm, **options)
    except DistFFTError as error:
        if advice:
            return Finding(subject, "absent", f"{str(error).removeprefix('rank 0: ')}; {advice}")
        return Finding(subject, "fault", str(error))
    try:
        with fft:
            assert_matches(fft.spectrum, fft.forward(fft.space.scatter(whole)), reference(whole), comm)
            gpus = f", GPUs: {fft.gpu_count}" if fft.gpu_count else ""
            return Finding(subject, "ok", f"a transform by {fft.engine} is right{gpus}")
    except (DistFFTError, AssertionError) as error:
        return Finding(subject, "fault", str(error))
