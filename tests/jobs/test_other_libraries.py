"""Programs that were written for mpi4py-fft, fluidsim and PyTorch."""

import json
from importlib.util import find_spec

import numpy as np
import pytest
from launching import PYTHON, run, succeed

COMPAT = [PYTHON, "-m", "distfft.compat"]
MPI4PY_FFT_PROGRAM = """
import sys
from mpi4py import MPI
from mpi4py_fft import PFFT, fftw, newDistArray
from mpi4py_fft.pencil import Subcomm

fft = PFFT(Subcomm(MPI.COMM_WORLD, [0, 1]), (8, 8))
mean = fft.forward(newDistArray(fft, False, val=float(sys.argv[1])))[0, 0]
if MPI.COMM_WORLD.rank == 0:
    print(__name__, fftw.__name__, PFFT.__module__, mean.real)
"""
FLUIDSIM_PROGRAM = """
import json, sys
from importlib import import_module
import numpy as np
from fluiddyn.util import mpi

solver, method = sys.argv[1:]
Simul = import_module(f"fluidsim.solvers.{solver}.solver").Simul
params = Simul.create_default_params()
for axis, points in zip("xyz"[: int(solver[2])], (24, 16, 12)):
    params.oper[f"n{axis}"], params.oper[f"L{axis}"] = points, 2 * np.pi
params.oper.type_fft, params.nu_2, params.init_fields.type, params.output.HAS_TO_SAVE = method, 0.01, "in_script", False
stepping = params.time_stepping
stepping.USE_CFL, stepping.USE_T_END, stepping.deltat0, stepping.it_end = False, False, 0.05, 10
sim = Simul(params)
if solver == "ns2d":
    x, y = sim.oper.X, sim.oper.Y
    sim.state.init_from_rotfft(sim.oper.fft(np.sin(x) * np.cos(2 * y) + np.cos(3 * x + y)))
else:
    x, y, z = sim.oper.get_XYZ_loc()
    velocity = np.sin(x) * np.cos(y) * np.cos(z) + np.sin(2 * z), -np.cos(x) * np.sin(y) * np.cos(z), np.cos(x + y)
    sim.state.init_from_vxvyvzfft(*map(sim.oper.fft, velocity))
sim.time_stepping.start()
energy = sim.output.compute_energy_fft()
sums = [float(sim.oper.sum_wavenumbers(weight * energy)) for weight in (1, sim.oper.K2)]
mpi.printby0("RESULT", json.dumps([sim.oper.type_fft, sums]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("start", [["program.py"], ["-m", "program"]])
def test_distfft_stands_in_for_mpi4py_fft(tmp_path, start):
    (tmp_path / "program.py").write_text(MPI4PY_FFT_PROGRAM)
    output = succeed([*COMPAT, *start, "2.5"], ranks=2, cwd=tmp_path)
    assert output.split() == ["__main__", "mpi4py_fft.fftw", "distfft.compat.mpi4py_fft.mpifft", "2.5"]


@pytest.mark.parametrize("start", ["-O -m distfft.compat", "-Om distfft.compat", "-Omdistfft.compat"])
def test_the_interpreters_options_are_kept(start):
    assert succeed([PYTHON, *start.split(), "-c", "print(__debug__)"]) == "False\n"


def test_the_programs_exit_status_is_kept():
    assert run([*COMPAT, "-c", "raise SystemExit(7)"]) == (7, "")
    status, output = run(COMPAT)
    assert status == 1 and output.startswith("usage:")


@pytest.mark.slow
@pytest.mark.skipif(not (find_spec("fluidsim") and find_spec("pyfftw")), reason="needs fluidsim and pyFFTW")
@pytest.mark.parametrize("solver", ["ns2d", "ns3d"])
def test_fluidsim_has_the_same_energy_and_enstrophy_as_on_fftw(tmp_path, solver):
    def simulate(method, ranks=None):
        command = [PYTHON, "-c", FLUIDSIM_PROGRAM, solver, f"fft{solver[2:]}.{method}"]
        output = succeed(command, ranks=ranks, FLUIDSIM_PATH=tmp_path, FLUIDDYN_PATH_SCRATCH=tmp_path, MPLBACKEND="agg")
        return json.loads(output.partition("RESULT")[2].splitlines()[0])

    _, expected = simulate("with_pyfftw")
    for module, sums in simulate("with_distfft"), simulate("mpi_with_distfft", 2):
        assert module.startswith("distfft.")
        np.testing.assert_allclose(sums, expected, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_the_deconvolution_ends_alike_on_any_number_of_ranks():
    one, three = (
        succeed([PYTHON, "examples/deconvolution.py", 24], ranks=ranks, OMP_NUM_THREADS=1) for ranks in (1, 3)
    )
    assert "recovered" in one and one == three
