"""An HDF5 file is whole, for plain h5py, before and after every write to the disk."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import h5py
import numpy as np
import pytest

from distfft import DistFFTError
from distfft.files import storage
from distfft.files.hdf5_update import Addition, Update

LENGTH = 512
FORMATS = [{}, {"libver": "latest"}, {"libver": "v108", "track_order": True}]  # the last is netCDF-4's


def add(path, group, names, value, attrs_on_group=True):
    with closing(Update(path)) as update:
        target, offsets, _ = update.prepare(
            Addition(group, names, (LENGTH,), np.dtype(float), {"is": str(value)}, attrs_on_group)
        )
        with target.open("r+b") as stream:
            for offset in offsets:
                os.pwrite(stream.fileno(), np.full(LENGTH, float(value)).tobytes(), offset)
        update.publish()


def state(path):
    """Each dataset's value, having read all of the file and looked each name up."""
    found = {}

    def note(name, item):
        if isinstance(item, h5py.Dataset):
            (found[name],) = np.unique(file[name][...])
            assert item.attrs["is"] == str(int(found[name]))
        dict(item.attrs)

    with h5py.File(path) as file:
        file.visititems(note)
    return found


def begin(path, members, **options):
    with h5py.File(path, "w", **options) as file:
        file.attrs["title"] = "kept"
        for number in range(members):
            file.create_dataset(f"old{number}", data=np.zeros(LENGTH)).attrs["is"] = "0"
    return path


@pytest.mark.parametrize(
    ("members", "steps", "options"),
    [
        (3, 14, {}),
        (6, 6, {"libver": "latest"}),
        (9, 4, {"track_order": True}),
        (9, 4, {"libver": "v108", "track_order": True}),
        (3, 2, {"userblock_size": 512}),
        (3, 2, {"fs_strategy": "fsm", "fs_persist": True}),
    ],
    ids=str,
)
def test_a_kill_within_any_write_leaves_the_old_file_or_the_new(tmp_path, monkeypatch, members, steps, options):
    path, rng, pwrite = begin(tmp_path / "run.h5", members, **options), np.random.default_rng(0), os.pwrite
    before, snapshot = state(path), tmp_path / "snapshot.h5"

    def watched(descriptor, content, offset):
        # The first sector is written whole. Any other write may be torn.
        pwrite(descriptor, content[: rng.integers(len(content) + 1) if offset else None], offset)
        assert state(shutil.copy(path, snapshot)) in (before, after)
        return pwrite(descriptor, content, offset)

    monkeypatch.setattr(os, "pwrite", watched)
    for step in range(1, steps + 1):
        group = [[], ["a"], ["a", "deep" * 20], [str(step)]][rng.integers(4)]
        names = [f"field{number}" for number in rng.choice(4, rng.integers(1, 4), replace=False)]
        after = before | {"/".join([*group, name]): step for name in names}
        add(path, group, names, step)
        before = state(path)
        assert before == after
    with h5py.File(path) as file:
        assert file.attrs["title"] == "kept"


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_a_file_left_on_its_shadow_goes_on_working(tmp_path, monkeypatch, options):
    path, pwrite = begin(tmp_path / "run.h5", 100, **options), os.pwrite
    with h5py.File(path, "a") as file:
        file.attrs.update({f"note{number}": number for number in range(12)})
        file["deep/soft"], file["way"] = h5py.SoftLink("/old0"), h5py.SoftLink("deep")
        file["deep/née"] = h5py.ExternalLink("other.h5", "/u")
        order = list(file)
    expected = state(path)

    def killed_after_the_commit(descriptor, content, offset):
        pwrite(descriptor, content, offset)
        if not offset:
            raise KeyboardInterrupt
        return len(content)

    for step in range(1, 14):
        group, names = ["way"] * (step % 2), [f"old{7 * step}", f"new{step}"]
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(os, "pwrite", killed_after_the_commit)
            add(path, group, names, step, attrs_on_group=bool(group))
        expected |= {"deep/" * len(group) + name: step for name in names}
    assert state(path) == expected
    with h5py.File(path, "a") as file:
        assert (len(file.attrs), file["deep/soft"]) == (13, file["old0"])
        assert file["deep"].get("née", getlink=True).filename == "other.h5"
        assert list(file)[:7] == (order if "track_order" in options else sorted(file))[:7]
        for name in list(expected)[::2]:
            file.move(name, f"moved {name}")
            expected[f"moved {name}"] = expected.pop(name)
    assert state(path) == expected


@pytest.mark.parametrize("sharing", ["dataset", "group", "type", "attributes"])
def test_a_change_that_reaches_beyond_the_shadow_is_made_in_a_copy(tmp_path, sharing):
    with h5py.File(path := begin(tmp_path / "run.h5", 8, libver="latest"), "a", libver="latest") as file:
        file["type"] = np.dtype(float)
        file.create_dataset("a/u", data=np.zeros(LENGTH), dtype=file["type"] if sharing == "type" else float)
        file["alias"] = file[{"dataset": "a/u", "group": "a"}.get(sharing, "old0")]
        file["a/u"].attrs["is"] = "0"
        file["a"].attrs.update({str(number): number for number in range(12 * (sharing == "attributes"))})
    before = path.stat().st_ino
    add(path, ["a"], ["u"], 1)
    assert (path.stat().st_ino != before, state(path)["a/u"]) == (True, 1)


@pytest.mark.parametrize("options", FORMATS, ids=str)
def test_a_step_touches_little_of_a_large_file(tmp_path, monkeypatch, options):
    path, moved, pread, pwrite = begin(tmp_path / "run.h5", 500, **options), [], os.pread, os.pwrite
    monkeypatch.setattr(os, "pread", lambda file, count, at: moved.append(count) or pread(file, count, at))
    monkeypatch.setattr(os, "pwrite", lambda file, content, at: moved.append(len(content)) or pwrite(file, content, at))
    add(path, ["7"], ["u"], 7)
    assert sum(moved) < path.stat().st_size / 20
    with h5py.File(path) as file:  # netCDF writes to no file in which a group lacks the order of creation
        assert bool(file["7"].id.get_create_plist().get_link_creation_order()) == ("track_order" in options)


@pytest.mark.parametrize(("members", "options"), [(0, {}), (8, {}), (8, {"libver": "latest"})], ids=str)
def test_replacing_a_checkpoint_uses_its_space_again(tmp_path, monkeypatch, members, options):
    monkeypatch.setitem(globals(), "LENGTH", 2**15)
    path = begin(tmp_path / "run.h5", members, **options)
    for step in range(12):
        add(path, ["latest"], ["u", "v"], step)
    assert path.stat().st_size < (members + (5 if members else 3)) * LENGTH * 8
    assert state(path) == {f"old{number}": 0 for number in range(members)} | {"latest/u": 11, "latest/v": 11}


def test_other_links_and_other_programs_keep_their_values(tmp_path):
    path = begin(tmp_path / "run.h5", 8)
    with h5py.File(path, "a") as file:
        file["alias"] = file["old0"]
        with pytest.raises(DistFFTError, match="open for writing elsewhere"):
            add(path, [], ["old0"], 1)
    add(path, [], ["old0"], 1)
    with h5py.File(path) as reader:
        held = reader["old1"]
        add(path, [], ["old0", "old1"], 1)
        add(path, [], ["new"], 2)
        assert not held[...].any()
    with h5py.File(path, "a") as file:
        file.create_dataset("theirs", data=np.full(LENGTH, 3.0)).attrs["is"] = "3"
    add(path, [], ["last", "later"], 4)
    changed = {name: value for name, value in state(path).items() if value or name == "alias"}
    assert changed == {"alias": 0, "old0": 1, "old1": 1, "new": 2, "theirs": 3, "last": 4, "later": 4}


@pytest.mark.parametrize("has_flock", [True, False])
def test_writers_take_turns_and_clear_up_after_a_killed_one(tmp_path, monkeypatch, has_flock):
    path, order = tmp_path / "run.h5", []
    if not has_flock:
        monkeypatch.setattr(storage, "try_lock", lambda stream, kind: None)
    with storage.only_writer(path):
        (lock,) = tmp_path.iterdir()
    lock.write_text("another host")
    storage.Draft(path).stream.close()
    with monkeypatch.context() as patch:
        patch.setattr(storage, "DEAD_SECONDS", 0.01)
        with storage.only_writer(path):
            assert list(tmp_path.iterdir()) == [lock]

    def write(number):
        with storage.only_writer(path):
            order.append(number)
            time.sleep(0.01)
            order.append(number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(write, range(12)))
    assert (len(order), order[::2], list(tmp_path.iterdir())) == (24, order[1::2], [])


def test_a_file_that_is_not_hdf5_is_kept(tmp_path):
    (path := tmp_path / "notes.h5").write_text("precious")
    with pytest.raises(DistFFTError, match="HDF5 cannot open it"):
        add(path, [], ["u"], 1)
    assert path.read_text() == "precious"


def test_a_file_with_an_swmr_writer_is_refused(tmp_path):
    with h5py.File(path := tmp_path / "log.h5", "w", libver="latest") as file:
        file["log"], file.swmr_mode = np.ones(4 * LENGTH), True
        with pytest.raises(DistFFTError, match="h5clear"):
            add(path, [], ["u"], 1)


def test_a_backup_by_a_hard_link_keeps_its_contents(tmp_path):
    add(path := tmp_path / "run.h5", [], list("abcd"), 1)
    (tmp_path / "backup.h5").hardlink_to(path)
    add(path, [], ["a"], 2)
    assert (state(path)["a"], state(tmp_path / "backup.h5")["a"]) == (2, 1)
