"""Callbacks in C++, and by pointer."""

import numpy as np
import pytest
from drawing import draw_values
from holding import Mirror, assert_holds, parts
from launching import slow

import distfft
from distfft import (
    Brick,
    Callback,
    CallbackConflictError,
    CallbackError,
    CallbackModule,
    PointerCallback,
    SourceCallback,
)
from distfft.testing import FORMS, assert_matches, op_callback, reference

pytestmark = pytest.mark.mpi
WHOLE = draw_values(np.random.default_rng(2), (12, 6, 8), complex)
FACTOR, ADDEND = 0.457813941, 0.391504938
SCALED = """
#include <hip/hip_runtime.h>
struct Settings { double gain, shift; };
extern "C" __device__ double2 load(void* buffer, unsigned long long offset, void* data, void*) {
    double2 value = ((const double2*)buffer)[offset];
    value.x *= ((Settings*)data)->gain, value.y *= ((Settings*)data)->gain;
    return value;
}
extern "C" __device__ void store(Tdata* buffer, size_t offset, Tdata value, Settings* data, void*) {
    buffer[offset] += value + data->shift;
}
template <class T> __device__ T plain(T* buffer, size_t at, void* data, void*) { return data ? T{} : buffer[at]; }
__device__ auto through_a_variable = plain<Tdata>;
#define N 3
"""


@pytest.fixture
def fft():
    with distfft.plan(WHOLE.shape, complex) as fft:
        yield fft


@pytest.mark.parametrize("dtype", ["F", *map(slow, ["e", distfft.complex32, "f", "d", "D"])], ids=str)
def test_all_forms_agree_there_and_back(backend, dtype):
    real = np.dtype(dtype).kind == "f"
    whole = WHOLE.real if real else WHOLE
    whole = distfft.to_half(whole) if np.dtype(dtype) in ("e", distfft.complex32) else whole.astype(dtype)
    with distfft.plan(whole.shape, dtype, norm="ortho") as fft:
        wide = distfft.from_half(whole).astype(float if real else complex)
        for form in FORMS:

            def made(op, scalar, direction, side, form=form):
                return op_callback(op, scalar, form, direction=direction, side=side, backend=backend)

            there = {
                "load": made("multiply", FACTOR, "load", fft.space),
                "store": made("add", ADDEND, "store", fft.spectrum),
            }
            back = {
                "load": made("subtract", ADDEND, "load", fft.spectrum),
                "store": made("divide", FACTOR, "store", fft.space),
            }
            y = fft.forward(fft.space.scatter(whole), scale=2, **there)
            assert_matches(fft.spectrum, y, 2 * reference(wide * FACTOR, norm="ortho") + ADDEND)
            assert_matches(fft.space, fft.inverse(y, scale=0.5, **back), wide, slack=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "data",
    [{"gain": 3, "shift": 0.5}, np.array([3, 0.5]).tobytes(), np.array((3, 0.5), "f8,f8")[()]],
    ids=["mapping", "bytes", "structured"],
)
@pytest.mark.parametrize("on_host", [False, True])
def test_data_and_a_store_that_accumulates(fft, data, on_host):
    before = np.pad(parts(fft.spectrum, WHOLE), 1, constant_values=9)
    out = Mirror(fft, fft.space.bricks[0].device, before[1:-1, 1:-1, 1:-1], on_host=on_host)
    fft.forward(
        parts(fft.space, WHOLE),
        out.array,
        load=SourceCallback(SCALED, "load", data),
        store=SourceCallback(SCALED, "store", data),
    )
    out.fetch()
    assert_holds(fft.spectrum, before[1:-1, 1:-1, 1:-1], WHOLE + 3 * np.fft.fftn(WHOLE) + 0.5)
    assert (before[0] == 9).all()


@pytest.mark.slow
@pytest.mark.parametrize("symbol", ["plain", "plain<Tdata>", "through_a_variable"])
def test_templates_and_variables_by_name_and_by_address(backend, fft, symbol):
    address = CallbackModule(SCALED, complex, backend).address(symbol, fft.space.bricks[0].device)
    for load in SourceCallback(SCALED, symbol), PointerCallback(address):
        assert_holds(fft.spectrum, fft.forward(parts(fft.space, WHOLE), load=load), np.fft.fftn(WHOLE))


@pytest.mark.parametrize("on_host", [False, True])
def test_a_load_reads_a_neighbour_of_another_type_in_a_strided_brick(fft, on_host):
    source = """__device__ Tdata mirrored(const short* buffer, size_t offset, void* data, void*) {
        long long step = *(double*)data, column = (long long)offset % 20 / step;
        return {buffer[offset], buffer[offset + (7 - 2 * column) * step]};
    }"""
    samples = np.random.default_rng(0).integers(-99, 99, (12, 6, 20), np.int16)
    x = Mirror(fft, fft.space.bricks[0].device, samples[fft.space.slices[0]].copy()[..., :16:2], on_host=on_host).array
    result = fft.forward(x, load=SourceCallback(source, "mirrored", {"step": 2}))
    assert_holds(fft.spectrum, result, np.fft.fftn(samples[..., :16:2] + 1j * samples[..., 14::-2]))


def test_a_load_that_reads_a_neighbour_in_place():
    source = "__device__ Tdata next(Tdata* buffer, size_t offset, void*, void*) { return buffer[offset ^ 8]; }"
    with distfft.plan(WHOLE.shape, complex) as fft:
        x, swapped = fft.space.scatter(WHOLE), WHOLE.reshape(12, 3, 2, 8)[:, :, ::-1].reshape(WHOLE.shape)
        assert_holds(fft.spectrum, fft.forward(x, x, load=SourceCallback(source, "next")), np.fft.fftn(swapped))


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize("fields", [0, 2])
def test_a_load_that_reads_ghost_cells_in_place(fields, on_host):
    source = """__device__ Tdata slope(Tdata* buffer, size_t offset, void* data, void*) {
        Tdata* own = buffer + offset;
        return own[(int)*(double*)data] - own[-(int)*(double*)data];
    }"""
    with distfft.plan(WHOLE.shape, complex) as fft:
        rows, count = fft.space.slices[0], max(fields, 1)
        padded = np.stack([np.pad(WHOLE, 1, "wrap")[rows.start : rows.stop + 2]] * count, -1)
        load = SourceCallback(source, "slope", {"stride": padded.strides[0] // 16})
        expected = np.fft.fftn(np.roll(WHOLE, -1, 0) - np.roll(WHOLE, 1, 0))
        for _ in range(3):
            memory = Mirror(fft, fft.space.bricks[0].device, padded.copy(), on_host=on_host).array
            stack = memory[1:-1, 1:-1, 1:-1].transpose((3, 0, 1, 2))
            fft.forward(x := stack if fields else stack[0], x, load=load)
            for field in range(count):
                assert_holds(fft.spectrum, stack[field], expected)


def test_each_element_is_loaded_once(fft):
    source = "__device__ Tdata count(Tdata* buffer, size_t offset, void*, void*) { return buffer[offset] += Treal(1); }"
    x = fft.space.scatter(0 * WHOLE)
    assert_holds(fft.spectrum, fft.forward(x, load=SourceCallback(source, "count")), np.fft.fftn(0 * WHOLE + 1))
    assert (np.asarray(x) == 1).all()


def test_the_map_and_its_conflicts(comm, devices):
    if devices < 2:
        pytest.skip("needs two GPUs")
    bricks = [Brick(np.s_[:2], 1), Brick(np.s_[2:5], 0), Brick(np.s_[5:], 1)] * (comm.rank == 0)
    load = SourceCallback(SCALED, "load")
    with distfft.plan(WHOLE.shape, complex, space=bricks) as fft:
        entries = [load, None, Callback(None, {"gain": 2})][: len(bricks)]
        assert [(entry.load_fn, entry.load_data) for entry in fft.callback_map(entries).values()] == [
            (load, {"gain": 2})
        ][: len(bricks)]
        expected = np.fft.fftn(WHOLE * np.array([2, 2, 1, 1, 1, *[2] * 7])[:, None, None])
        assert_holds(fft.spectrum, fft.forward(parts(fft.space, WHOLE), load=entries), expected)
        for other in load, Callback(None, b"\0"):
            with pytest.raises(CallbackConflictError, match="Conflicting load callbacks for device 1"):
                fft.callback_map([SourceCallback(SCALED, "load", b"\0\0"), None, other][: len(bricks)])


@pytest.mark.backends("gpu")
def test_a_pointer_belongs_to_its_device(comm, backend, devices):
    if devices < 2:
        pytest.skip("needs two GPUs")
    module = CallbackModule(SCALED, complex, backend)
    addresses = {device: module.address("plain", device) for device in (0, 1)}
    with distfft.plan(WHOLE.shape, complex, devices=2) as fft:
        x = fft.space.scatter(WHOLE)
        assert_holds(fft.spectrum, fft.forward(x, load=PointerCallback(addresses)), np.fft.fftn(WHOLE))
        with pytest.raises(CallbackError, match="belongs to one device"):
            fft.forward(x, load=PointerCallback(addresses[0]))
        with pytest.raises(CallbackError, match="belongs to the CPU"):
            fft.forward(x, load=[PointerCallback(CallbackModule(SCALED, complex).address("plain")), None])


@pytest.mark.parametrize(
    ("callback", "cause"),
    [
        (
            SourceCallback("\n\n__device__ Tdata f(Tdata*, size_t, void*, void*) { return oops; }", "f"),
            r"callback[:(]3\b.*oops",
        ),
        (
            SourceCallback("__device__ float2 f(void* b, size_t o, void*, void*) { return ((float2*)b)[o]; }", "f"),
            "not the plan's",
        ),
        (
            SourceCallback("__device__ Tdata f(float* b, size_t o, void*, void*) { return {b[o], 0}; }", "f"),
            "buffer type",
        ),
        (SourceCallback(SCALED, "absent"), "absent"),
        (SourceCallback(SCALED, "load); evil("), "name of a C\\+\\+ function"),
        (SourceCallback(SCALED, "load", {"gain": 1j}), "real numbers"),
        (SourceCallback(SCALED, "load", shared_bytes=64), "no shared memory"),
        (PointerCallback(0), "needs a function's address"),
    ],
    ids=["line", "precision", "buffer", "absent", "symbol", "data", "shared", "null"],
)
def test_a_mistake_on_one_rank_reaches_all(comm, fft, callback, cause):
    with pytest.raises(CallbackError, match=f"(?s)rank {comm.size - 1}: .*{cause}"):
        fft.forward(parts(fft.space, WHOLE), load=callback if comm.rank == comm.size - 1 else None)


@pytest.mark.backends("cpu")
def test_a_missing_compiler(fft, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(CallbackError, match="no-such-compiler was not found"):
        fft.forward(parts(fft.space, WHOLE), load=SourceCallback(SCALED + "// never compiled before", "load"))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [float, complex])
@pytest.mark.parametrize("axes", [(0,), (1, 0), (2, 0)])
def test_lines_that_lie_across_memory(dtype, axes):
    whole = draw_values(np.random.default_rng(3), (10, 3, 7, 5), dtype)
    load, store = op_callback("multiply", 3, "source"), op_callback("add", 0.5, "source", direction="store")
    with distfft.plan(whole.shape, dtype, axes=axes) as fft:
        y = fft.forward(fft.space.scatter(whole), load=load, store=store, scale=2)
        assert_matches(fft.spectrum, y, 6 * reference(whole, axes=axes) + 0.5)
        assert_matches(
            fft.space, fft.inverse(fft.forward(fft.space.scatter(whole)), load=load, store=store), 3 * whole + 0.5
        )


def test_repeated_calls_see_new_data(fft):
    x, y, data = fft.space.scatter(WHOLE), fft.spectrum.empty(), np.ones(2)
    load = SourceCallback(SCALED, "load", data)
    for data[0] in 1, 1, 1, 2, 2, 1:
        assert_holds(fft.spectrum, fft.forward(x, y, load=load), data[0] * np.fft.fftn(WHOLE))
        assert_holds(fft.spectrum, fft.forward(x, y), np.fft.fftn(WHOLE))


@pytest.mark.backends("gpu")
def test_a_changed_header_is_compiled_again(comm, backend, tmp_path):
    header = tmp_path / f"gain{comm.rank}.h"
    source = f"""#include "{header}"
    __device__ Tdata f(Tdata* buffer, size_t offset, void*, void*) {{ return buffer[offset] * Treal(GAIN); }}"""
    for gain in 2, 3:
        header.write_text(f"#define GAIN {gain}\n")
        with distfft.plan(WHOLE.shape, complex) as fft:
            address = CallbackModule(source, complex, backend).address("f", fft.space.bricks[0].device)
            for load in SourceCallback(source, "f"), PointerCallback(address):
                assert_holds(fft.spectrum, fft.forward(parts(fft.space, WHOLE), load=load), gain * np.fft.fftn(WHOLE))


@pytest.mark.backends("cuda")
def test_nvidia_refuses_an_address_from_elsewhere(fft):
    with pytest.raises(CallbackError, match="cannot call another module's function"):
        fft.forward(parts(fft.space, WHOLE), load=PointerCallback(4096))
