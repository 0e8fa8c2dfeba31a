"""The disk cache of compiled code, and the memory that loaded code takes."""

import os
import stat

import numpy as np
import pytest
from launching import PYTHON, succeed

from distfft.codegen import cache

TRANSFORM = """
import numpy as np, distfft
x = np.random.default_rng(0).random((12, 10))
with distfft.plan(x.shape, float, threads=2) as fft:
    assert np.allclose(fft.forward(x, load=lambda value, at, data: np.exp(value)), np.fft.rfftn(np.exp(x)))
    source = "__device__ Tdata load(Tdata* buffer, size_t at, void*, void*) { return 2 * buffer[at]; }"
    assert np.allclose(fft.forward(x, load=distfft.SourceCallback(source, "load")), np.fft.rfftn(2 * x))
"""
GAIN = """
import sys, numpy as np, distfft
source = sys.argv[1] + "\\n__device__ Tdata load(Tdata* buffer, size_t at, void*, void*) { return GAIN; }"
with distfft.plan((1,), float) as fft:
    pointer = distfft.PointerCallback(distfft.CallbackModule(source, float).address("load"))
    forms = distfft.SourceCallback(source, "load"), pointer
    print({fft.forward(np.ones(1), load=each)[0].real.item() for each in forms})
"""


@pytest.mark.slow
def test_damaged_entries_are_rebuilt_and_repaired(tmp_path):
    succeed([PYTHON, "-c", TRANSFORM], DISTFFT_CACHE_DIR=tmp_path)
    entries, rng = {path: path.read_bytes() for path in sorted(tmp_path.iterdir())}, np.random.default_rng(0)
    others = np.roll(list(entries), 1)
    assert len(entries) >= 5
    for number, (path, content) in enumerate(entries.items()):
        cut = rng.integers(len(content) - 1)
        flipped = content[:cut] + bytes([content[cut] ^ 1]) + content[cut + 1 :]
        path.write_bytes(
            [b"", content[:cut], content[:32] + bytes(len(content) - 32), flipped, entries[others[number]]][number % 5]
        )
    damaged = {path: path.read_bytes() for path in entries}
    succeed([PYTHON, "-c", TRANSFORM], DISTFFT_CACHE_DIR=tmp_path)
    repaired = {path: (path.read_bytes(), path.stat().st_ino) for path in tmp_path.iterdir()}
    assert all(repaired[path][0] != damaged[path] for path in entries)
    succeed([PYTHON, "-c", TRANSFORM], DISTFFT_CACHE_DIR=tmp_path)
    assert repaired == {path: (path.read_bytes(), path.stat().st_ino) for path in tmp_path.iterdir()}


def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch):
    (tmp_path / "file").touch(stat.S_IRUSR)
    monkeypatch.setenv("DISTFFT_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cache.compiled(("text",), lambda: b"code") == b"code"


def test_the_cache_has_a_size_limit(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFFT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "MOST_BYTES", 20_000)
    monkeypatch.setattr(cache, "BYTES_PER_TRIM", 1000)
    (tmp_path / "not ours").write_bytes(bytes(30_000))
    for number in range(100):
        assert cache.compiled((number,), lambda: bytes(1000)) == bytes(1000)
    assert 10 < len(list(tmp_path.glob("*.code"))) <= 20
    assert (tmp_path / "not ours").exists()


@pytest.mark.slow
def test_an_edited_header_and_new_options_are_compiled_anew(tmp_path):
    header, environment = tmp_path / "gain.h", {"DISTFFT_CACHE_DIR": tmp_path / "cache"}
    for gain in 2, 3:
        header.write_text(f"#define GAIN {gain}")
        os.utime(header, (0, 0))
        assert succeed([PYTHON, "-c", GAIN, f'#include "{header}"'], **environment) == f"{{{gain}.0}}\n"
    for gain in 4, 5:
        assert succeed([PYTHON, "-c", GAIN, ""], CXX=f"c++ -DGAIN={gain}", **environment) == f"{{{gain}.0}}\n"


@pytest.mark.slow
def test_unlike_processors_share_a_cache(tmp_path):
    counts = []
    for width in 32, 16:
        succeed([PYTHON, "-c", TRANSFORM], DISTFFT_CACHE_DIR=tmp_path, DISTFFT_VECTOR_BYTES=width)
        counts.append(len(list(tmp_path.iterdir())))
    assert counts[1] > counts[0] or os.uname().machine != "x86_64"


@pytest.mark.slow
def test_closed_plans_leave_bounded_memory():
    program = """
import gc, numpy as np, distfft
from pathlib import Path
def transform(lengths):
    for length in lengths:
        with distfft.plan((8, length), complex) as fft:
            fft.inverse(fft.forward(np.ones((8, length))))
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096
before = transform(range(16, 416))
print(transform(range(416, 816)) - before)
"""
    assert int(succeed([PYTHON, "-c", program])) < 8 * 2**20
