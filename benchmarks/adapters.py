"""distfft behind other libraries' interfaces, beside those libraries. Each figure is the median of alternating rounds.

mpiexec -n 2 python benchmarks/adapters.py pfft 64x64x64 96x120x100    # needs mpi4py-fft
mpiexec -n 2 python benchmarks/adapters.py fluidsim 128x128x128        # needs fluidsim and an FFTW plug-in
python benchmarks/adapters.py torch 128x128x128 --backend cuda         # needs PyTorch
"""

import argparse
import contextlib
import io
from functools import partial
from statistics import median

import numpy as np
from clock import COMM, say, seconds

import distfft
from distfft.compat import mpi4py_fft as stand_in


def pfft(shape, options):
    """A round trip."""
    import mpi4py_fft

    def round_trip(library):
        fft = library.PFFT(COMM, shape, dtype=options.dtype, padding=[options.padding] * len(shape))
        u, u_hat = library.newDistArray(fft, False), library.newDistArray(fft)
        u[:] = np.random.default_rng(0).random(u.shape)
        return lambda: fft.backward(fft.forward(u, u_hat), u)

    return {"distfft": round_trip(stand_in), "mpi4py-fft": round_trip(mpi4py_fft)}


def fluidsim(shape, options):
    """A Runge-Kutta step of ns3d."""
    from fluidfft import get_methods
    from fluidsim.solvers.ns3d.solver import Simul

    def step(method):
        params = Simul.create_default_params()
        params.oper.nz, params.oper.ny, params.oper.nx = shape
        params.oper.type_fft, params.nu_2 = method, 0.01
        params.output.HAS_TO_SAVE, params.time_stepping.USE_CFL, params.time_stepping.deltat0 = False, False, 1e-4
        with contextlib.redirect_stdout(io.StringIO()):
            return Simul(params).time_stepping.one_time_step_computation

    methods = get_methods(ndim=3, sequential=COMM.size == 1)
    return {method: step(method) for word in ("distfft", "fftw") for method in sorted(methods) if word in method}


def torch(shape, options):
    """A transform and its gradient."""
    import torch

    device, dtype = "cpu" if options.backend == "cpu" else "cuda", getattr(torch, options.dtype)
    x = torch.rand(shape, dtype=dtype, device=device, requires_grad=True)
    theirs = torch.fft.fftn if dtype.is_complex else torch.fft.rfftn
    cotangent = torch.rand_like(theirs(x))

    def there_and_back(transform):
        for _ in range(10):
            torch.autograd.grad(transform(x), x, cotangent)
        if x.is_cuda:
            torch.cuda.synchronize()

    ours = distfft.plan(shape, dtype, backend=options.backend).forward
    return {"distfft, 10 times": partial(there_and_back, ours), "torch.fft, 10 times": partial(there_and_back, theirs)}


def main():
    works = {work.__name__: work for work in (pfft, fluidsim, torch)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("work", choices=works)
    parser.add_argument("shapes", nargs="+")
    parser.add_argument("--dtype", default="float64", help="for pfft and torch")
    parser.add_argument("--padding", type=float, default=1.0, help="for pfft")
    parser.add_argument("--backend", default="cpu", help="for torch")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    for shape in options.shapes:
        runs = works[options.work](tuple(map(int, shape.split("x"))), options)
        rounds = [[seconds(run) for run in runs.values()] for _ in range(1 + options.rounds)][1:]
        ours, *theirs = times = [median(each) for each in zip(*rounds, strict=True)]
        listed = ", ".join(f"{name} {1e3 * time:.2f} ms" for name, time in zip(runs, times, strict=True))
        say(f"{shape}: {listed}; {min(theirs) / ours:.2f}x")


if __name__ == "__main__":
    main()
