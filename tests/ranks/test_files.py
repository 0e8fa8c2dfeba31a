"""Arrays in .npy and HDF5 files."""

import errno
import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from drawing import draw_values

import distfft
from distfft import DistFFTError, files
from distfft.cases.files import read_cases
from distfft.cases.job import Job
from distfft.cases.running import run_case
from distfft.testing import assert_matches, random_bricks

pytestmark = pytest.mark.mpi
WHOLE = draw_values(np.random.default_rng(4), (7, 6, 5), complex)


@pytest.fixture
def folder(comm, tmp_path):
    """Rank 0's, with WHOLE saved in several ways."""
    if comm.rank == 0:
        np.save(tmp_path / "plain.npy", WHOLE)
        np.save(tmp_path / "turned.npy", np.asfortranarray(WHOLE.astype(">c16")))
        (tmp_path / "short.npy").write_bytes((tmp_path / "plain.npy").read_bytes()[:-9])
        with h5py.File(tmp_path / "two.h5", "w") as file:
            file.create_dataset("run/u", data=WHOLE.astype(">c16"), compression="gzip")
            file["pairs"] = WHOLE.view([("real", "f8"), ("imag", "f8")])
    yield Path(comm.bcast(tmp_path))
    comm.Barrier()


@pytest.mark.parametrize("name", ["plain.npy", "turned.npy", "two.h5:/run/u", "two.h5:pairs"])
def test_reading(folder, name):
    with distfft.plan(WHOLE.shape, complex, space=random_bricks(WHOLE.shape, 1)) as fft:
        assert_matches(fft.space, files.read(fft.space, f"{folder}/{name}"), WHOLE, slack=0)


@pytest.mark.parametrize("dtype", ["D", "f", distfft.complex32], ids=str)
@pytest.mark.parametrize("shape", [(7, 6, 5), (14, 15), (210,)], ids=str)
def test_writing_twice(folder, dtype, shape):
    whole = WHOLE.reshape(shape)
    whole = whole.real.astype(dtype) if dtype == "f" else whole if dtype == "D" else distfft.to_half(whole)
    for space in None, random_bricks(shape, 2):
        with distfft.plan(shape, dtype, space=space) as fft:
            for name in "out.npy", "out.h5:a/b":
                files.write(fft.space, fft.space.scatter(whole), f"{folder}/{name}")
                assert_matches(fft.space, files.read(fft.space, f"{folder}/{name}"), distfft.from_half(whole), slack=0)
        with h5py.File(folder / "out.h5") as file:
            assert np.load(folder / "out.npy").tobytes() == file["a/b"][...].tobytes() == whole.tobytes()


@pytest.mark.parametrize(
    ("shape", "dtype", "name", "cause"),
    [
        ((7, 6, 4), complex, "plain.npy", r"shape \(7, 6, 5\), but \(7, 6, 4\)"),
        (WHOLE.shape, float, "plain.npy", "cannot be converted"),
        (WHOLE.shape, complex, "short.npy", "cannot read .*short.npy"),
        (WHOLE.shape, complex, "absent.npy", "No such file"),
        (WHOLE.shape, complex, "two.h5", "name a dataset.*run/u"),
        (WHOLE.shape, complex, "plain.txt", "a name like"),
    ],
)
def test_bad_input_reaches_all_ranks(folder, shape, dtype, name, cause):
    with distfft.plan(shape, dtype) as fft, pytest.raises(DistFFTError, match=cause):
        files.read(fft.space, folder / name)


def test_a_failed_write_loses_nothing(comm, folder, monkeypatch):
    def full_disk(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {file: file.read_bytes() for file in folder.iterdir()}
    with distfft.plan(WHOLE.shape, complex) as fft:
        x = fft.space.scatter(2 * WHOLE)
        with pytest.raises(DistFFTError, match="would lose"):
            files.write(fft.space, x, f"{folder}/two.h5:pairs")
        if comm.rank == comm.size - 1:
            monkeypatch.setattr("os.fsync", full_disk)
        with pytest.raises(DistFFTError, match="No space left"):
            files.write(fft.space, x, folder / "plain.npy")
    comm.Barrier()
    assert {file: file.read_bytes() for file in folder.iterdir()} == before


def test_a_writer_holds_the_range_lock_that_nfs_needs(folder, monkeypatch):
    held = []

    def look(descriptor):
        held.append(Path(f"/proc/self/fdinfo/{descriptor}").read_text())

    monkeypatch.setattr("os.fsync", look)
    with distfft.plan(WHOLE.shape, complex) as fft:
        files.write(fft.space, fft.space.scatter(WHOLE), folder / "locked.npy")
    assert re.search(r"POSIX +ADVISORY +READ .* 0 0$", held[0], re.M)


def run_text(comm, folder, backend, text):
    if comm.rank == 0:
        (folder / "case.yaml").write_text(f"shape: [7, 6, 5]\n{text}")
    return run_case(comm.bcast(comm.rank or next(read_cases([folder / "case.yaml"]))), Job(comm, backend))


@pytest.mark.parametrize("more", ["round_trip: true\nplacement: in_place", "validate: distributed", "validate: none"])
def test_a_case_from_file_to_file(comm, folder, backend, more):
    text = f"input: {{file: 'two.h5:run/u'}}\noutput: {{file: out.npy, store: {{op: add, scalar: 1}}}}\n{more}"
    assert run_text(comm, folder, backend, text).status == ("unchecked" if "none" in more else "passed")
    np.testing.assert_allclose(np.load(folder / "out.npy"), np.fft.fftn(WHOLE) + 1, atol=1e-12)


def test_a_case_keeps_its_input_and_saves_no_wrong_result(comm, folder, backend, monkeypatch):
    result = run_text(comm, folder, backend, "input: {file: plain.npy}\noutput: {file: ./plain.npy}")
    assert (result.status, "would overwrite the input" in result.message) == ("error", True)
    monkeypatch.setattr(distfft.Plan, "forward", lambda *args, **options: None)
    assert run_text(comm, folder, backend, "output: {file: plain.npy}").status == "failed"
    assert (np.load(folder / "plain.npy") == WHOLE).all()
