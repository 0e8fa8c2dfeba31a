"""Arrays in .npy and HDF5 files."""

import errno
import itertools
import os
import re
import shutil
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from drawing import draw_values

import distfft
from distfft import DistFFTError, files
from distfft.cases.reading import read_cases
from distfft.cases.running import Job, run_case
from distfft.files import raw, stripes, writing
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


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("in_stripes", [True, False])
def test_any_bricks_in_small_portions(folder, monkeypatch, seed, in_stripes):
    rng = np.random.default_rng(seed)
    for module in raw, stripes, writing:
        monkeypatch.setattr(module, "PORTION", int(rng.integers(1, 80)))
    monkeypatch.setattr(raw, "SHORTEST_GAP", int(rng.integers(200)))
    monkeypatch.setattr(writing, "SHORTEST_WRITE", 10**6 * in_stripes)
    monkeypatch.setattr(files, "MOST_REREADS", 10**6 * (not in_stripes))
    with (
        distfft.plan(WHOLE.shape, complex, space=random_bricks(WHOLE.shape, seed)) as fft,
        distfft.plan(WHOLE.shape[1:], np.complex64, space=distfft.Grid(1, -1)) as plane,
    ):
        u, v = fft.space.scatter(WHOLE), fft.space.scatter(2 * WHOLE)
        files.write(fft.space, {"u": u, "v": v}, folder / "new.h5", dtype="c8")
        with h5py.File(folder / "new.h5") as file:
            assert (np.array([file["u"], file["v"]]) == np.array([WHOLE, 2 * WHOLE], "c8")).all()
        assert_matches(fft.space, files.read(fft.space, folder / "plain.npy"), WHOLE, slack=0)
        for index in 3, fft.comm.rank:
            got = files.read(plane.space, folder / "new.h5:u", index=index)
            assert (np.asarray(got) == WHOLE[index].astype("c8")[plane.space.slices]).all()


@pytest.mark.parametrize("failing", ["pwrite", "preadv"])
def test_a_failure_among_the_stripes_reaches_all_ranks(comm, folder, monkeypatch, failing):
    real, calls, before = getattr(os, failing), itertools.count(), contents(folder)

    def third_fails(*arguments):
        if next(calls) == 2 and comm.rank == comm.size // 2:
            raise OSError(errno.EIO, "Input/output error")
        return real(*arguments)

    monkeypatch.setattr(stripes, "PORTION", 5)
    monkeypatch.setattr(writing, "PORTION", 5)
    monkeypatch.setattr(files, "MOST_REREADS", 0)
    monkeypatch.setattr(os, failing, third_fails)
    with (
        distfft.plan(WHOLE.shape, complex, space=distfft.Grid(1, 1, -1)) as fft,
        pytest.raises(DistFFTError, match=r"cannot (read|write) .*Input/output"),
    ):
        files.write(fft.space, files.read(fft.space, folder / "plain.npy"), folder / "turned.npy")
    comm.Barrier()
    assert contents(folder) == before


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

    before = contents(folder)
    with distfft.plan(WHOLE.shape, complex) as fft:
        x = fft.space.scatter(2 * WHOLE)
        with pytest.raises(DistFFTError, match="run is a group"):
            files.write(fft.space, x, f"{folder}/two.h5:run")
        if comm.rank == comm.size - 1:
            monkeypatch.setattr("os.fsync", full_disk)
        for name in "plain.npy", "two.h5:/new/v", "two.h5:pairs", "new.h5":
            with pytest.raises(DistFFTError, match="No space left"):
                files.write(fft.space, x, folder / name)
    comm.Barrier()
    assert contents(folder) == before


def test_a_writer_holds_the_range_lock_that_nfs_needs(folder, monkeypatch):
    held = []

    def look(descriptor):
        held.append(Path(f"/proc/self/fdinfo/{descriptor}").read_text())

    monkeypatch.setattr("os.fsync", look)
    with distfft.plan(WHOLE.shape, complex) as fft:
        files.write(fft.space, fft.space.scatter(WHOLE), folder / "locked.npy")
    assert re.search(r"POSIX +ADVISORY +READ .* 0 0$", held[0], re.M)


def contents(folder):
    return {file: file.read_bytes() for file in folder.iterdir()}


def test_nothing_is_published_unless_all_ranks_write_one_side(comm, folder):
    if comm.size == 1:
        pytest.skip("needs several ranks")
    before, first, alone = contents(folder), comm.rank == 0, comm.Split(comm.rank)
    with (
        distfft.plan(WHOLE.shape, complex) as fft,
        distfft.plan(WHOLE.shape, complex, space=distfft.Grid(1, -1, 1)) as other,
    ):
        x, name = fft.space.scatter(WHOLE), folder / "plain.npy"
        if first:
            with pytest.raises(DistFFTError, match="do not cover the array"):
                files.write(fft.space, x, name, comm=alone)
        for cause, arguments, options in [
            ("do not cover", (other.space, other.space.empty(), name), {}),
            ("disagree on the side", (fft.spectrum, x, name), {}),
            ("disagree on the file", (fft.space, x, folder / "turned.npy"), {}),
            ("disagree on the dtype", (fft.space, x, name), {"dtype": "c8"}),
        ]:
            with pytest.raises(DistFFTError, match=cause):
                files.write(*arguments, **options) if first else files.write(fft.space, x, name)
        with pytest.raises(DistFFTError, match="disagree on the datasets"):
            files.write(fft.space, {"u" if first else "v": x}, folder / "two.h5")
    alone.Free()
    assert contents(folder) == before


def test_each_rank_alone_adds_its_own_side_to_one_file(comm, folder):
    alone = comm.Split(comm.rank)
    with distfft.plan(WHOLE.shape, complex, comm=alone) as fft:
        for step in range(3 + comm.rank):
            files.write(fft.space, fft.space.scatter(step * WHOLE), name := f"{folder}/all.h5:/{comm.rank}/{step}")
            assert_matches(fft.space, files.read(fft.space, name), step * WHOLE, slack=0)
    alone.Free()
    comm.Barrier()
    with h5py.File(folder / "all.h5") as file:
        assert [len(file[str(rank)]) for rank in range(comm.size)] == [3 + rank for rank in range(comm.size)]


def test_after_a_read_any_rank_may_write_the_file(comm, folder, monkeypatch):
    close = h5py.File.close
    monkeypatch.setattr(h5py.File, "close", lambda file: (time.sleep(0.05 * bool(comm.rank)), close(file)))
    with distfft.plan(WHOLE.shape, complex) as fft:
        files.read(fft.space, folder / "two.h5:pairs")
    if comm.rank == 0:
        with h5py.File(folder / "two.h5", "a") as file:
            assert "pairs" in file


def test_a_checkpoint_keeps_the_rest_of_its_file(comm, folder):
    whole, run = WHOLE.real, folder / "two.h5"
    with (
        distfft.plan(whole.shape, float, space=random_bricks(whole.shape, 3)) as fft,
        distfft.plan(whole.shape, float) as other,
        distfft.plan(whole.shape[1:], float) as plane,
    ):
        u, v = fft.space.scatter(whole), fft.space.scatter(2 * whole)
        files.write(fft.space, {"u": u, "ω": v}, f"{run}:/7", attrs={"t": 0.7, "by": "née"}, dtype="f4")
        files.write(fft.space, v, f"{run}:/7/u", attrs={"t": 0.8})
        assert files.attrs(f"{run}:/7") == files.attrs(f"{run}:/7/ω") == {"t": 0.7, "by": "née"}
        assert files.attrs(f"{run}:/7/u") == {"t": 0.8}
        assert_matches(other.space, files.read(other.space, f"{run}:/7/u"), 2 * whole, slack=0)
        assert_matches(plane.space, files.read(plane.space, f"{run}:/7/u", index=-2), 2 * whole[5], slack=0)
    files.xdmf(run)
    assert (folder / "two.xdmf").exists()
    with h5py.File(run) as file:
        assert (list(file), file["7/ω"].dtype) == (["7", "pairs", "run"], "f4")
        assert (file["7/ω"][...] == (2 * whole).astype("f4")).all()
        assert (file["run/u"][...] == WHOLE).all()


def test_bad_arrays_and_sides_are_refused_on_all_ranks(comm, folder):
    before, last = contents(folder), comm.rank == comm.size - 1
    with distfft.plan(WHOLE.shape, complex) as fft:
        x = WHOLE[fft.space.slices]
        masked = np.ma.masked_array(x, mask=last)
        for cause, local, name, options in [
            ("masked elements", masked, "plain.npy", {}),
            ("masked elements", distfft.Planar(x.real, masked.imag), "plain.npy", {}),
            ("needs shape", x[:, 1:] if last else x, "plain.npy", {}),
            ("pass dtype=", x.real, "plain.npy", {}),
            ("cannot be converted", x, "plain.npy", {"dtype": "f8"}),
            ("floating-point type", x, "plain.npy", {"dtype": "i2"}),
            ("overflow", x * (1e300 if last else 1), "two.h5:/new", {"dtype": "c8"}),
            ("cannot hold attributes", x, "plain.npy", {"attrs": {"t": 1}}),
            ("the attribute 't'", x, "two.h5:/new", {"attrs": {"t": None}}),
            ("the attribute 't'", x, "two.h5:/new", {"attrs": {"t": np.ones(10**5)}}),
            ("holds one array", {"u": x}, "plain.npy", {}),
            ("without a slash", {"a/b": x}, "two.h5", {}),
            ("pairs is not a group", x, "two.h5:/pairs/u", {}),
        ]:
            with pytest.raises(DistFFTError, match=cause):
                files.write(fft.space, local, folder / name, **options)
    with distfft.plan(WHOLE.shape, complex, space=distfft.Fields(None, None)) as fft:
        with pytest.raises(DistFFTError, match="pass one of its `fields`"):
            files.write(fft.space, fft.space.empty(), folder / "plain.npy")
        with pytest.raises(DistFFTError, match="pass one of its `fields`"):
            files.read(fft.space, folder / "plain.npy")
    assert contents(folder) == before


def run_text(comm, folder, backend, text):
    if comm.rank == 0:
        (folder / "case.yaml").write_text(f"shape: [7, 6, 5]\n{text}")
    return run_case(comm.bcast(comm.rank or next(read_cases([folder / "case.yaml"]))), Job(comm, backend))


@pytest.mark.parametrize("more", ["round_trip: true\nplacement: in_place", "validate: distributed", "validate: none"])
def test_a_case_from_file_to_file(comm, folder, backend, more):
    text = f"input: {{file: 'two.h5:run/u'}}\noutput: {{file: out.npy, store: {{op: add, scalar: 1}}}}\n{more}"
    assert run_text(comm, folder, backend, text).status == ("unchecked" if "none" in more else "passed")
    np.testing.assert_allclose(np.load(folder / "out.npy"), np.fft.fftn(WHOLE) + 1, atol=1e-12)


def test_a_case_saves_no_wrong_result(comm, folder, backend, monkeypatch):
    monkeypatch.setattr(distfft.Plan, "forward", lambda *args, **options: None)
    assert run_text(comm, folder, backend, "output: {file: plain.npy}").status == "failed"
    assert (np.load(folder / "plain.npy") == WHOLE).all()


def test_a_read_gives_the_last_write_while_the_file_is_open(folder):
    with distfft.plan(WHOLE.shape, complex) as fft:
        for name in "abcd":
            files.write(fft.space, fft.space.zeros(), folder / f"open.h5:{name}", attrs={"t": 1})
        with h5py.File(folder / "open.h5") as file:
            held = file["a"]
            files.write(fft.space, fft.space.scatter(WHOLE), folder / "open.h5:a", attrs={"t": 2})
            assert_matches(fft.space, files.read(fft.space, folder / "open.h5:a"), WHOLE, slack=0)
            assert (files.attrs(folder / "open.h5:a"), held.shape) == ({"t": 2}, WHOLE.shape)


def write_view(comm, folder, side):
    """Writes zeros to source.h5, and a view.h5 that leads to them by a link, a virtual dataset, and both."""
    for name in "abcd":
        files.write(side, side.zeros(), folder / f"source.h5:{name}")
    if comm.rank == 0:
        with h5py.File(folder / "view.h5", "w") as file:
            file["link"] = h5py.ExternalLink("source.h5", "a")
            for name, source in ("virtual", ("source.h5", "a")), ("both", (".", "link")):
                layout = h5py.VirtualLayout(WHOLE.shape, complex)
                layout[:] = h5py.VirtualSource(*source, WHOLE.shape)
                file.create_virtual_dataset(name, layout)
    comm.Barrier()


@pytest.mark.parametrize(("held_file", "held_name"), [("source.h5", "a"), ("view.h5", "virtual")])
def test_a_read_gives_the_last_write_while_a_source_is_open(comm, folder, held_file, held_name):
    with distfft.plan(WHOLE.shape, complex) as fft:
        write_view(comm, folder, fft.space)
        with h5py.File(folder / held_file) as file:
            held = file[held_name]
            assert not held[:].any()
            files.write(fft.space, fft.space.scatter(WHOLE), folder / "source.h5:a")
            for name in "view.h5:link", "view.h5:virtual", "view.h5:both", "source.h5:a":
                assert_matches(fft.space, files.read(fft.space, folder / name), WHOLE, slack=0)


def test_a_virtual_dataset_is_refused_while_its_file_is_open_for_writing(comm, folder):
    with distfft.plan(WHOLE.shape, complex) as fft:
        write_view(comm, folder, fft.space)
        own = shutil.copy(folder / "view.h5", folder / f"view{comm.rank}.h5")
        with h5py.File(own, "r+"), pytest.raises(DistFFTError, match="open for writing; close it first"):
            files.read(fft.space, f"{own}:virtual")


def test_attributes_that_would_change_the_values_are_refused(folder):
    with distfft.plan((4, 4), float) as fft, pytest.raises(DistFFTError, match="scale_factor would"):
        files.write(fft.space, fft.space.zeros(), folder / "new.h5", attrs={"scale_factor": 0.25})


@pytest.mark.mpi(min_size=2)
def test_ranks_in_different_calls(comm, folder):
    with distfft.plan(WHOLE.shape, complex) as fft, pytest.raises(DistFFTError, match=r"called files\.attrs"):
        files.read(fft.space, folder / "plain.npy") if comm.rank else files.attrs(folder / "two.h5")


def test_a_read_only_file_stays(folder, monkeypatch):
    with distfft.plan(WHOLE.shape, complex) as fft, pytest.raises(DistFFTError, match="Permission denied"):
        monkeypatch.setattr(os, "access", lambda *arguments: False)  # since root may write any
        files.write(fft.space, fft.space.zeros(), folder / "plain.npy")
    assert (np.load(folder / "plain.npy") == WHOLE).all()
