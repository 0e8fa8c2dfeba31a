"""What a stored array means, and which files it comes from."""

import os
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import h5py
import numpy as np
import pytest

from distfft import DistFFTError, complex32
from distfft.files import raw, reading
from distfft.files.names import ArrayName
from distfft.files.paraview import write_xdmf

VALUES = np.arange(24.0).reshape(4, 6)


def read(name, dtype=float, index=None):
    with reading.open_array(ArrayName.parse(name), index) as stored:
        stored.check_fits(stored.shape, np.dtype(dtype))
        stored.read_into(array := np.empty(stored.shape, dtype), tuple(slice(0, n) for n in stored.shape))
    return array


def save(path, values, attrs=(), **options):
    with h5py.File(path, "w") as file:
        file.create_dataset("u", data=values, **options).attrs.update(attrs)
    return path


@pytest.mark.parametrize("name", ["a.nc", "a.he5", "a.H5", "a.h5.bak", "plt0001", "12:30.out"])
def test_hdf5_under_any_name(tmp_path, name):
    path = save(tmp_path / name, VALUES)
    for spelling in path, f"{path}:u", f"{path}:/u":
        assert (read(spelling) == VALUES).all()


def test_netcdf_coordinates_do_not_hide_the_only_variable(tmp_path):
    with h5py.File(save(tmp_path / "a.nc", VALUES), "a") as file:
        file.create_dataset("x", data=np.arange(4)).make_scale()
    assert (read(tmp_path / "a.nc") == VALUES).all()
    (tmp_path / "old.nc").write_bytes(b"CDF\x01")
    with pytest.raises(DistFFTError, match="classic netCDF"):
        read(tmp_path / "old.nc")


@pytest.mark.parametrize(
    ("real", "imag"), [("re", "im"), ("Re", "Im"), ("r", "i"), ("REAL", "IMAG"), ("real", "imaginary")]
)
@pytest.mark.parametrize("order", [1, -1])
def test_complex_pairs_are_read_exactly(tmp_path, real, imag, order):
    expected = np.array([complex(-0.0, np.inf), complex(1.5, -0.0), 3 + 4j])
    pairs = np.empty(3, [(real, ">f8"), (imag, "f4")][::order])
    pairs[real], pairs[imag] = expected.real, expected.imag
    np.save(tmp_path / "a.npy", pairs)
    for name in save(tmp_path / "a.h5", pairs), tmp_path / "a.npy":
        assert read(name, complex).tobytes() == expected.tobytes()
        assert read(name, complex32)["imag"].tolist() == [np.inf, 0, 4]
        with pytest.raises(DistFFTError, match="cannot be converted"):
            read(name, float)


def test_plain_reads_give_what_hdf5_would(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["u"] = VALUES
        file.create_dataset("unwritten", VALUES.shape, float, fillvalue=7)
        (shifted := h5py.h5t.STD_U16LE.copy()).set_precision(10)
        shifted.set_offset(3)
        h5py.Dataset(h5py.h5d.create(file.id, b"bits", shifted, h5py.h5s.create_simple(VALUES.shape)))[...] = VALUES
    for name, expected in ("u", VALUES), ("unwritten", 7), ("bits", VALUES):
        assert (read(f"{path}:{name}") == expected).all()
    with h5py.File(path, "a") as file:
        (held := file["u"])[0] = -1  # which stays in HDF5's buffer
        assert (read(f"{path}:u") == held[...]).all()


def test_packed_values_are_unpacked(tmp_path):
    attrs = {"scale_factor": [0.01], "add_offset": 280.0, "_FillValue": np.int16(-1), "valid_range": [0, 23]}
    assert (read(save(tmp_path / "a.nc", VALUES.astype(">i2"), attrs)) == VALUES * 0.01 + 280).all()
    unsigned = {"_Unsigned": np.bytes_("true"), "scale_factor": np.float32(2), "valid_max": np.int8(-2)}
    assert read(save(tmp_path / "a.nc", np.array([-2, 1], "i1"), unsigned)).tolist() == [508, 2]


@pytest.mark.parametrize(
    ("dtype", "mark", "attrs", "options"),
    [
        ("i2", -32767, {"_FillValue": -32767, "scale_factor": 0.5}, {}),
        ("f4", 1e20, {"missing_value": [-1, 1e20]}, {}),
        ("f4", -999, {"missing_value": "-999"}, {}),
        ("f8", np.nan, {"_FillValue": np.nan}, {}),
        ("f8", 99, {"valid_max": 50}, {}),
        ("f8", -1, {"valid_min": 0}, {}),
        ("u1", 99, {"valid_range": [0, 50]}, {}),
        ("f4", 9.969209968386869e36, {}, {"fillvalue": 9.969209968386869e36}),
        ("i4", -2147483647, {}, {"fillvalue": -2147483647}),
    ],
)
def test_a_missing_value_is_an_error_where_it_is_read(tmp_path, dtype, mark, attrs, options):
    values = VALUES.astype(dtype)
    values[2, 5] = mark
    with pytest.raises(DistFFTError, match=r"a.nc has no value at \(2, 5\)"):
        read(save(tmp_path / "a.nc", values, attrs, **options))
    assert (read(tmp_path / "a.nc", index=1) == VALUES[1] * attrs.get("scale_factor", 1)).all()


@pytest.mark.parametrize("attrs", [{"missing_value": "none"}, {"valid_max": [0, 0, 0]}, {"_Unsigned": False}])
def test_a_mark_without_a_meaning_is_ignored(tmp_path, attrs):
    assert (read(save(tmp_path / "a.h5", VALUES.astype(int), attrs)) == VALUES).all()


def test_a_npy_file_may_be_named_after_a_netcdf_one(tmp_path):
    np.save(tmp_path / "ocean.nc:salt.npy", VALUES)
    assert (read(tmp_path / "ocean.nc:salt.npy") == VALUES).all()


def virtual(path, names, shape=(6,)):
    layout = h5py.VirtualLayout((len(names), *shape), float)
    for row, name in enumerate(names):
        layout[row] = h5py.VirtualSource(name, "u", shape)
    with h5py.File(path, "w") as file:
        file.create_virtual_dataset("u", layout)
    return path


@pytest.mark.parametrize("damage", ["removed", "not hdf5", "no dataset", "shorter"])
def test_a_virtual_dataset_names_the_source_that_it_lacks(tmp_path, damage):
    rows = [save(tmp_path / f"row{number}.h5", row) for number, row in enumerate(VALUES)]
    inner = virtual(tmp_path / "inner.h5", [rows[0], "/moved/row1.h5", "row2.h5", "row3.h5"])
    outer = virtual(tmp_path / "outer.h5", ["inner.h5"], VALUES.shape)
    assert (read(inner) == read(outer)[0]).all()
    assert (read(inner) == VALUES).all()
    rows[2].unlink()
    if damage == "not hdf5":
        rows[2].write_text("text")
    elif damage == "no dataset":
        h5py.File(rows[2], "w").close()
    elif damage == "shorter":
        save(rows[2], VALUES[2, :3])
    for name in inner, outer:
        with pytest.raises(DistFFTError, match=r"needs .*row2\.h5"):
            read(name)
    assert (read(inner, index=3) == VALUES[3]).all()


def test_a_growing_virtual_dataset_ends_with_its_shortest_source(tmp_path):
    layout, rows = h5py.VirtualLayout((4, 6), float, maxshape=(None, 6)), slice(0, h5py.h5s.UNLIMITED)
    for name, columns, length in ("left.h5", slice(0, 3), 4), ("right.h5", slice(3, 6), 2):
        save(tmp_path / name, VALUES[:length, columns], maxshape=(None, 3))
        layout[rows, columns] = h5py.VirtualSource(name, "u", (4, 3), maxshape=(None, 3))[rows, :]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_virtual_dataset("u", layout)
    assert read(tmp_path / "a.h5").tolist() == VALUES[:2].tolist()


def test_external_storage_and_links_name_what_they_lack(tmp_path):
    values = tmp_path / "raw.bin"
    with h5py.File(save(tmp_path / "a.h5", VALUES, external=[(values, 0, h5py.h5f.UNLIMITED)]), "a") as file:
        file["linked"] = h5py.ExternalLink("other.h5", "/")
    save(tmp_path / "other.h5", VALUES)
    assert (read(tmp_path / "a.h5:u") == VALUES).all()
    assert (read(tmp_path / "a.h5:linked/u") == VALUES).all()
    os.truncate(values, 100)
    (tmp_path / "other.h5").unlink()
    for name, cause in ("u", r"raw\.bin, which is missing or cut short"), ("linked/u", r"link to other\.h5"):
        with pytest.raises(DistFFTError, match=cause):
            read(tmp_path / f"a.h5:{name}")


@pytest.mark.parametrize(("dtype", "shortest"), [("f4", 1), ("f8", 1), ("f8", 100)])
def test_portions_and_indices(tmp_path, monkeypatch, dtype, shortest):
    monkeypatch.setattr(reading, "PORTION", 5)
    np.save(tmp_path / "a.npy", np.asfortranarray(VALUES))
    monkeypatch.setattr(raw, "PORTION", 5)
    monkeypatch.setattr(raw, "SHORTEST_GAP", shortest)
    np.save(tmp_path / "c.npy", VALUES)
    for name in tmp_path / "a.npy", tmp_path / "c.npy", save(tmp_path / "a.h5", VALUES, chunks=(3, 2)):
        assert (read(name, dtype) == VALUES).all()
        assert (read(name, dtype, index=np.int64(-1)) == VALUES[3]).all()
        with reading.open_array(ArrayName.parse(name)) as stored:
            stored.read_into(part := np.empty((3, 2), dtype), np.s_[1:4, 3:5])
        assert (part == VALUES[1:4, 3:5]).all()
        for index in 4, -5, 1.0:
            with pytest.raises(DistFFTError, match="no index"):
                read(name, index=index)


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="needs a C compiler, and LD_PRELOAD")
def test_a_file_system_without_flock(tmp_path):
    source = "#include <errno.h>\nint flock(int file, int kind) { errno = ENOLCK; return -1; }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "no.so"], input=source.encode(), check=True)
    save(tmp_path / "row.h5", VALUES[1])
    virtual(tmp_path / "all.out", ["row.h5"])
    program = """
import distfft, distfft.files as files
side = distfft.plan((1, 6), float).space
for step in range(2):
    files.write(side, files.read(side, "all.out"), f"run.h5:/{step}/u")
print(files.read(side, "run.h5:/1/u").sum())
"""
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "no.so")}
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=environment) == b"51.0\n"


def test_xdmf_lists_the_steps_in_order(tmp_path):
    with h5py.File(tmp_path / "a&b.h5", "w") as file:
        for step in 10, 9:
            file[f"{step}/<u>"], file[f"{step}/spectrum"] = VALUES.astype("f4"), VALUES + 1j
        file["9"].attrs["t"], file["mesh/x"] = 0.25, VALUES
    write_xdmf(ArrayName.parse(tmp_path / "a&b.h5"), (0.5, 2))
    (series,) = ElementTree.parse(tmp_path / "a&b.xdmf").findall("Domain/Grid")
    assert [time.get("Value") for time in series.iter("Time")] == ["0.25", "10.0"]
    assert [(item.text, item.get("Dimensions"), item.get("Precision")) for item in series.findall("*/Attribute/*")] == [
        (f"a&b.h5:/{step}/<u>", "1 4 6", "4") for step in (9, 10)
    ]
    assert series.findall("Grid/Geometry/*")[1].text == "1 0.5 2.0"
