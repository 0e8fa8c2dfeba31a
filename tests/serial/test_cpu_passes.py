"""The generated CPU pass against SciPy: every way to transform a line, at each width of vector."""

from types import SimpleNamespace

import numpy as np
import pytest
from drawing import DTYPES, assert_close, between_guards, draw, draw_values, spectral

import distfft
from distfft.cpu import caching, driver, folding, jit, jobs, records, tilings
from distfft.cpu.sweeps import Piece, Sweep, View
from distfft.geometry.box import Box, with_length
from distfft.planner.problem import KINDS, Problem
from distfft.runtime.memory import aligned_empty, workspace_memory
from distfft.testing import op_callback

# Each radix, twiddled and coprime factors, Rader's method alone, nested and as a factor, and Bluestein's.
LENGTHS = [*range(1, 33), 37, 47, 49, 64, 83, 100, 111, 120, 167, 243, 256, 359, 719, 1369]
COMPLEX = [np.dtype("F"), np.dtype("D")]
GUARD = 777


@pytest.fixture(params=[64, 32, 16])
def processor(request):
    """This one, held to narrower vectors."""
    host = jit.processor()
    if request.param > host.vector_bytes:
        pytest.skip("this processor's vectors are narrower")
    return host.limited_to(request.param)


def view_of(array, number, **options):
    box = Box.whole(array.shape)
    piece = Piece(box, records.FIRST_OPERAND + number, 0, array.strides)
    return View(box, (piece,), array.dtype, array.dtype, misalignment=array.ctypes.data % 64, **options)


def run_pass(x, y, operations, processor, threads=1, **options):
    whole = Sweep((view_of(x, 0),), tuple(operations), (view_of(y, 1, **options),))
    work = jobs.Pass(whole, processor, threads, by_library=False)
    scratch = workspace_memory(work.scratch_bytes + 64)
    scratch[:] = 0xFF
    arguments = np.array([0, 0, scratch.ctypes.data, x.ctypes.data, y.ctypes.data]).tobytes()
    for job in work.actions:
        driver.runner(work.record(job, 0, len(job.starts) - 1), work.threads, work)((arguments, None))
    assert (scratch[work.scratch_bytes :] == 0xFF).all()


def check(shape, dtype, axes, processor, kinds=None, modes=None, norm="none", order="C", s=(), **options):
    kinds, modes = kinds or ("fft",) * len(axes), modes or s or tuple(shape[axis] for axis in axes)
    problem, rng = Problem(shape, dtype, axes, norm, kinds=kinds, modes=modes, s=s), np.random.default_rng(shape)
    sides = (shape, dtype), (problem.spectrum_shape, problem.spectrum_dtype)
    for inverse in False, True:
        operations = [each.reversed() for each in problem.operations[::-1]] if inverse else problem.operations
        x, (extents, result) = draw_values(rng, *sides[inverse]), sides[not inverse]
        memory = np.full(np.add(extents, 2), GUARD, result, order=order)
        y, before = memory[(slice(1, -1),) * len(shape)], x.copy()
        run_pass(x, y, operations, processor, **options)
        assert_close(y * problem.norm_factor(inverse), spectral(x, shape, dtype, axes, norm, kinds, modes, inverse, s))
        np.testing.assert_array_equal(x, before)
        y[...] = GUARD
        assert (memory == GUARD).all()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_method(dtype, processor):
    widest = processor.vector_bytes == jit.processor().vector_bytes
    for length in LENGTHS if widest else LENGTHS[DTYPES.index(dtype) :: 8]:
        check((19, length) if length % 3 else (length, 19), dtype, (1,) if length % 3 else (0,), processor)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_butterflies_that_load_zeros_and_drop_modes(dtype, processor):
    for length, kept in (12, 5), (64, 43), (60, 30), (37, 2):
        check((length, 19), dtype, (0,), processor, modes=(kept,))
        check((kept, 19), dtype, (0,), processor, s=(length,))


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("norm", ["none", "ortho"])
def test_cosines_and_sines(kind, norm):
    for length in 1 + (kind == "dct1"), 2, 3, 4, 5, 12, 38:
        check((length, 9), np.dtype("dD"[length % 3 == 0]), (0,), jit.processor(), (kind,), norm=norm)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_rotations_beside_raders_and_bluesteins_methods(kind):
    for length in 37, 2 * 37, 167:
        check((length, 9), np.dtype("d"), (0,), jit.processor(), (kind,), norm="ortho")
        check((9, length - 5), np.dtype("d"), (1,), jit.processor(), (kind,), (length // 2,), s=(length,))


@pytest.mark.parametrize("length", [2, 4, 6, 64, 74])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_real_inverse_ignores_the_imaginary_parts_of_its_ends(length, axis):
    x = draw_values(np.random.default_rng(length), with_length((19, 19), axis, length), np.dtype("d"))
    y, back = np.fft.rfft(x, axis=axis), np.empty_like(x)
    np.moveaxis(y.imag, axis, 0)[[0, -1]] = np.nan
    run_pass(y, back, [Problem(x.shape, x.dtype, (axis,), "none").operations[0].reversed()], jit.processor())
    assert_close(back / length, x)


@pytest.mark.parametrize("seed", range(90))
def test_long_lines(seed, monkeypatch):
    monkeypatch.setattr(folding, "MOST_TILE_POINTS", 16)
    monkeypatch.setattr(folding, "MOST_BATCHED_POINTS", 16)
    rng = np.random.default_rng(seed)
    length, kind = draw(rng, [256, 360, 211, 2 * 211, 375, 1024]), KINDS[seed % 9] if seed % 2 else "fft"
    shape, axis = draw(rng, [((length,), 0), ((3, length), 1), ((length, 17), 0)])
    modes = (draw(rng, [length, length, length // 2, length - 1]),)
    shape = with_length(shape, axis, draw(rng, [length, length, length // 2, length - 1]))
    check(shape, draw(rng, DTYPES), (axis,), jit.processor(), (kind,), modes, s=(length,), threads=draw(rng, [1, 3]))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_tile_of_a_folded_line_finds_its_twiddles(dtype, processor):
    for length in 375, 45 * 49, 2 * 63 * 65:
        check((length,), dtype, (0,), processor, threads=1 + length % 4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("shape", "length", "dtype"), [((350,), 700, "f"), ((2, 675), 675, "d"), ((400, 2), 450, "d")])
def test_long_real_lines_that_are_cropped_scaled_or_strided(kind, shape, length, dtype):
    axes, x = (int(np.argmax(shape)),), draw_values(np.random.default_rng(0), shape, np.dtype(dtype))
    with distfft.plan(shape, dtype, axes=axes, kinds=[kind], s=(length,), comm=distfft.NO_MPI) as fft:
        y = fft.forward(x, scale=0.5)
        assert_close(2 * y, spectral(x, shape, x.dtype, axes, "backward", (kind,), (length,), False, (length,)))
        assert_close(fft.inverse(y, scale=2.0), x)
        assert_close(fft.inverse(y, store=lambda value, at, data: value + at.index[0]), x / 2 + fft.space.indices()[0])
        assert_close(fft.inverse(y, np.empty((*shape, 2), dtype)[..., 1]), x / 2)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((70, 6, 4), (1, 2)),
        ((30, 62, 3), (0, 1)),
        ((6, 62, 126), (1, 2)),
        ((5, 4, 6, 7), (0, 1, 2, 3)),
        ((200, 190), ()),
    ],
    ids=str,
)
def test_arrangements_with_threads_and_streaming_stores(shape, axes, order, processor):
    dtype = DTYPES[(len(shape) + processor.vector_bytes // 16) % 4]
    check(shape, dtype, axes, processor, order=order, threads=3, cold=True, streams=True)


@pytest.mark.parametrize("skipped", [0, 1])
@pytest.mark.parametrize(("shape", "dtype"), [((9, 48, 50), "d"), ((9, 64, 60), "f"), ((9, 48, 45), "D")])
def test_planes_whose_rows_start_within_cache_lines_stream_by_a_copy(shape, dtype, skipped):
    problem, x = Problem(shape, np.dtype(dtype), (1, 2), "none"), draw_values(np.random.default_rng(0), shape, dtype)
    expected = spectral(x, shape, x.dtype, (1, 2), "none", ("fft",) * 2, shape[1:], False, ())
    y = aligned_empty((skipped + expected.size,), problem.spectrum_dtype, (0,))[skipped:].reshape(expected.shape)
    assert caching.columns_stream_by_copy(view_of(y[:1], 1, streams=True), 1)
    run_pass(x, y, problem.operations, jit.processor(), cold=True, streams=True)
    assert_close(y, expected)


@pytest.mark.parametrize(("shape", "dtype"), [((401, 64), "d"), ((3, 328, 100), "f"), ((301, 45), "D")])
def test_rows_that_start_within_cache_lines_stream_by_a_copy(shape, dtype, monkeypatch):
    monkeypatch.setattr(caching, "COPIED_FROM_BYTES", 0)
    operations = Problem(shape, np.dtype(dtype), (len(shape) - 1,), "none").operations
    x = draw_values(np.random.default_rng(0), shape, np.dtype(dtype))
    expected = np.fft.fft(x) if dtype == "D" else np.fft.rfft(x.astype(float))
    y = between_guards(np.zeros(expected.shape, operations[0].dtype_out))
    assert caching.rows_stream_by_copy(Sweep((view_of(x, 0),), operations, (view_of(y, 1, streams=True),)))
    run_pass(x, y, operations, jit.processor(), threads=2, cold=True, streams=True)
    assert_close(y, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_short_lines_in_place_load_before_they_store(dtype, processor):
    for lines, length in (64, 4), (35, 6), (19, 14):
        room = between_guards(np.zeros((lines, length + 2), dtype))
        problem, x = Problem((lines, length), dtype, (1,), "none"), room[:, :length]
        x[...] = draw_values(np.random.default_rng(length), x.shape, dtype)
        expected = spectral(x, x.shape, dtype, (1,), "none", ("fft",), (length,), False, ())
        y = room.view(problem.spectrum_dtype)[:, : expected.shape[1]]
        run_pass(x, y, problem.operations, processor)
        assert_close(y, expected)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_rows_that_overflow_the_cache(dtype, processor, monkeypatch):
    monkeypatch.setattr(jit, "EARLY_ZENS", [processor.name])
    monkeypatch.setattr(caching, "FAR_BYTES", 0)
    for shape in (12, 1024), (caching.cache_sizes()[0] // caching.ROW_BYTES + 16, 77):
        check(shape, dtype, (0,), processor, cold=True, streams=True)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_ragged_tile_stays_inside_its_arrays(dtype, processor):
    for columns in range(65, 64 + processor.vector_bytes // np.finfo(dtype).dtype.itemsize):
        check((6, columns), dtype, (0,), processor)
        x = between_guards(np.ones((6, columns), dtype))
        problem = Problem(x.shape, dtype, (0,), "none")
        run_pass(x, y := np.empty(problem.spectrum_shape, problem.spectrum_dtype), problem.operations, processor)
        assert (y[0] == 6).all()


@pytest.mark.parametrize("spacing", [2, 3, 4, -2, -3])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_spaced_lines_leave_what_is_between_them(dtype, spacing):
    for columns in 48, 53:
        width = (columns - 1) * abs(spacing) + 1
        memories = [between_guards(np.full((12, width), GUARD, dtype)) for _ in range(2)]
        x, y = (memory[:, ::spacing] for memory in memories)
        x[...], kind = draw_values(np.random.default_rng(0), x.shape, dtype), "fft" if dtype.kind == "c" else "dct2"
        run_pass(x, y, Problem(x.shape, dtype, (0,), "none", kinds=(kind,)).operations, jit.processor())
        assert_close(y, spectral(x, x.shape, dtype, (0,), "none", (kind,), (12,), False, ()))
        y[...] = GUARD
        assert (memories[1] == GUARD).all()


@pytest.mark.parametrize(
    ("length", "dtype", "kind"), [(4099, "F", "fft"), (20000, "d", "fft"), (7000, "d", "dst4"), (6075, "f", "dct2")]
)
def test_long_lines_that_are_enough_to_fill_tiles(length, dtype, kind, monkeypatch):
    monkeypatch.setattr(jit, "EARLY_ZENS", [jit.processor().name])
    check((67, length), np.dtype(dtype), (1,), jit.processor(), (kind,))


@pytest.mark.parametrize("lines", [1, 2, 4, 5, 9, 12, 20, 40])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_lines_that_take_half_vectors(lines, dtype, processor):
    check((lines, 60), dtype, (1,), processor, s=(100,))
    check((lines, 1000), dtype, (1,), processor, threads=5)


@pytest.mark.parametrize("dtype", "FD")
@pytest.mark.parametrize("length", [480, 512, 768, 1250, 1280, 1875])
def test_contiguous_lines_that_would_crowd_a_tile(length, dtype, processor):
    check((35, length), np.dtype(dtype), (1,), processor, threads=2)


@pytest.fixture(params=[2, 4, 8, 16])
def columns(request, monkeypatch):
    """Lengthwise tiles take that many, wherever they can."""
    ways, chosen = tilings.lengthwise_ways, request.param
    monkeypatch.setattr(tilings, "lengthwise_ways", lambda *args: [way for way in ways(*args) if way.columns == chosen])
    monkeypatch.setattr(tilings, "LENGTHWISE_SHARE", 0)
    monkeypatch.setattr(jobs, "folds_alone", lambda *args: False)
    return chosen


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_lengthwise_tiles_with_overlapping_squares_and_missing_lines(columns, dtype, processor):
    if columns * dtype.itemsize > 2 * processor.vector_bytes:
        pytest.skip("a row would not fit in a vector")
    for lines, rows in (1, columns), (27, columns + 1), (7, 37):
        check((lines, rows * columns), dtype, (1,), processor, threads=2)
        x = between_guards(draw_values(np.random.default_rng(rows), (lines, rows * columns), dtype))
        expected = np.fft.fft(x.astype(complex))
        run_pass(x, x, Problem(x.shape, dtype, (1,), "none").operations, processor)
        assert_close(x, expected)


@pytest.mark.parametrize("dtype", "fd")
def test_real_lengthwise_tiles_mirror_their_modes_and_ignore_the_ends_imaginary_parts(columns, dtype):
    for lines, rows in (1, 2 * columns - 2), (27, 2 * columns), (7, 2 * columns + 1), (5, 74):
        x = draw_values(np.random.default_rng(rows), (lines, rows * columns), np.dtype(dtype))
        with distfft.plan(x.shape, dtype, axes=[1], comm=distfft.NO_MPI) as fft:
            table = draw_values(np.random.default_rng(0), fft.spectrum.shape, fft.spectrum.dtype)
            weigh = distfft.Callback(lambda value, at, data: value * data["table"][at.local], {"table": table})
            assert_close(fft.forward(between_guards(x), store=weigh), np.fft.rfft(x.astype(float)) * table)
            y = between_guards(fft.forward(x))
            assert not y.imag[:, [0, -1]].any()
            y.imag[:, [0, -1]] = np.nan
            assert_close(fft.inverse(y), x)


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_lengthwise_tiles_stream_only_to_whole_cache_lines(columns, dtype):
    for rows, gap, skipped in (16, 0, 0), (16, 0, 1), (16, 1, 0), (17, 0, 0):
        x = draw_values(np.random.default_rng(rows), (21, rows * columns), dtype)
        memory = aligned_empty((skipped + 21 * (rows * columns + gap),), dtype, (0,))
        y = memory[skipped:].reshape(21, -1)[:, : rows * columns]
        run_pass(x, y, Problem(x.shape, dtype, (1,), "none").operations, jit.processor(), cold=True, streams=True)
        assert_close(y, np.fft.fft(x.astype(complex)))


@pytest.mark.parametrize("dtype", "fd")
def test_real_lengthwise_tiles_stream_only_to_whole_cache_lines(columns, dtype):
    for gap, skipped in (0, 0), (0, 1), (1, 0):
        x = draw_values(np.random.default_rng(gap), (21, 32 * columns), np.dtype(dtype))
        y = np.fft.rfft(x)
        back = aligned_empty((skipped + 21 * (32 * columns + gap),), x.dtype, (0,))[skipped:].reshape(21, -1)
        operations = [each.reversed() for each in Problem(x.shape, x.dtype, (1,), "none").operations]
        run_pass(y, back[:, : x.shape[1]], operations, jit.processor(), cold=True, streams=True)
        assert_close(back[:, : x.shape[1]], x * x.shape[1])


@pytest.mark.parametrize("dtype", COMPLEX, ids=str)
def test_callbacks_in_lengthwise_tiles(columns, dtype):
    shape, rng = (3, 5, 17 * columns), np.random.default_rng(columns)
    x, table, weights = (draw_values(rng, each, dtype) for each in (shape, shape, (2,)))

    def by_place(value, at, data):
        return value * data["table"][at.index] + at.index[1] - at.index[2] / 64

    def by_sign(value, at, data):
        return value * data["table"][np.where(value.real > 0, 1, 0)]

    at = SimpleNamespace(index=tuple(np.indices(shape)))
    with distfft.plan(shape, dtype, axes=[2], comm=distfft.NO_MPI) as fft:
        for callback, data in (by_place, {"table": table}), (by_sign, {"table": weights}):
            loaded = np.fft.fft(callback(x.astype(complex), at, data))
            stored = callback(np.fft.ifft(x.astype(complex)), at, data)
            assert_close(fft.forward(x, load=distfft.Callback(callback, data)), loaded)
            assert_close(fft.inverse(x, store=distfft.Callback(callback, data)), stored)


@pytest.mark.parametrize(
    ("shape", "axes", "is_shared"),
    [((16, 25, 30), (0, 1, 2), False), ((16, 25, 30), (1, 2), True), ((32, 32, 32), (0, 1, 2), True)],
    ids=str,
)
def test_all_of_a_transforms_passes_take_threads_or_none(shape, axes, is_shared, monkeypatch):
    threads, runner = [], driver.runner
    monkeypatch.setattr(driver, "runner", lambda *args: threads.append(args[1]) or runner(*args))
    x = draw_values(np.random.default_rng(0), shape, np.dtype("f"))
    with distfft.plan(shape, x.dtype, axes=axes, threads=16, comm=distfft.NO_MPI) as fft:
        assert_close(fft.forward(x), np.fft.rfftn(x.astype(float), axes=axes))
    assert {count > 1 for count in threads} == {is_shared}


def test_lines_do_not_spoil_each_other():
    x = np.ones((20, 30))
    x[3], x[4] = np.nan, 1e300
    y = np.empty((20, 16), complex)
    run_pass(x, y, Problem(x.shape, x.dtype, (1,), "none").operations, jit.processor())
    assert_close(y[5:], np.fft.rfft(x[5:]))
    assert_close(y[:3], np.fft.rfft(x[:3]))


@pytest.mark.parametrize("length", [6075, 6250, 6400, 2 * 3**8, 2 * 3109])
def test_a_long_real_line_has_real_ends(length):
    x = np.random.default_rng(length).standard_normal(length)
    y, back = np.empty(length // 2 + 1, complex), np.empty(length)
    (operation,) = Problem(x.shape, x.dtype, (0,), "none").operations
    run_pass(x, y, [operation], jit.processor())
    assert_close(y, np.fft.rfft(x))
    ends = [0] if length % 2 else [0, -1]
    assert not y.imag[ends].any()
    y.imag[ends] = np.nan
    run_pass(y, back, [operation.reversed()], jit.processor())
    assert_close(back / length, x)


@pytest.mark.parametrize("shape", [(6075,), (6400,), (2, 6250)], ids=str)
def test_stores_after_a_long_real_line(shape):
    x = np.random.default_rng(0).standard_normal(shape)
    fft, expected = distfft.plan(shape, x.dtype, axes=[-1], comm=distfft.NO_MPI), np.fft.rfft(x)
    by_mode = fft.forward(x, store=lambda value, at, data: value * at.index[-1])
    assert_close(by_mode, expected * np.arange(expected.shape[-1]))
    assert_close(fft.forward(x, store=op_callback("add", 1.0, "source", direction="store")), expected + 1)
