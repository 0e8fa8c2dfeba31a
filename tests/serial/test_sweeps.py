"""A GPU pass's library calls and copies, played out with NumPy on random layouts."""

import numpy as np
import pytest
from drawing import DTYPES, assert_close, draw, draw_axes, draw_shape, draw_values, numpy_forward, numpy_inverse

from distfft.callbacks.expression import Node
from distfft.geometry.box import Box
from distfft.geometry.strides import lay_out
from distfft.gpu import sweeps
from distfft.gpu.ends import Base, End, Piece
from distfft.gpu.kernels.launch import Launch
from distfft.gpu.kernels.shapes import best_shape
from distfft.gpu.kernels.tiles import Workload
from distfft.gpu.library import LibraryCall
from distfft.gpu.sweeps import Policy, plan_sweeps
from distfft.planner.problem import Problem

PLAN_TARGET_OFFSET = 2**20


def view(memory, piece, dtype):
    return np.ndarray(piece.box.shape, dtype, memory[piece.base], piece.offset, piece.strides)


def draw_end(rng, shape, dtype, base, offset):
    """The caller's array, or plan memory that may be in two pieces. Either may have a map that negates."""
    order = tuple(rng.permutation(len(shape))) if rng.random() < 0.4 else tuple(range(len(shape)))
    strides, _ = lay_out(tuple(np.add(shape, rng.random() < 0.2).tolist()), order, dtype.itemsize, pad=False)
    nodes = (Node("value", dtype), Node("negative", dtype, (0,))) * (rng.random() < 0.4)
    if rng.random() < 0.5:
        return End.of(Piece(Box.whole(shape), base, 0, strides), dtype, nodes)
    end, axis = End.of(Piece(Box.whole(shape), Base.ARENAS, offset, strides), dtype, nodes), rng.integers(len(shape))
    cut = int(rng.integers(shape[axis])) * (rng.random() < 0.5)
    return end._replace(pieces=end.along(axis, 0, cut).pieces + end.along(axis, cut, shape[axis]).pieces)


def call_library(memory, call, dtypes, keeps_input):
    """As strict as the real ones: it needs a Hermitian input, and spoils whatever input it may."""
    transform = call.transform
    half = (*transform.lengths[:-1], transform.lengths[-1] // 2 + 1) if transform.real else transform.lengths
    sides = [(transform.lengths, dtypes[0] if transform.real else dtypes[1]), (half, dtypes[1])]
    ends = list(
        zip(sides[:: -1 if transform.inverse else 1], (call.source, call.target), transform[2:4], call[4:], strict=True)
    )
    for run in range(call.runs):
        source, target = (
            np.ndarray(
                (transform.batch, *shape),
                dtype,
                memory[piece.base],
                piece.offset + run * step,
                np.multiply(strides, dtype.itemsize),
            )
            for (shape, dtype), piece, strides, step in ends
        )
        assert (
            (source.ctypes.data == target.ctypes.data) if transform.in_place else not np.shares_memory(source, target)
        )
        axes = tuple(range(1, source.ndim))
        if transform.real and transform.inverse:
            assert not source[..., [0, -1 * (transform.lengths[-1] % 2 == 0)]].imag.any()
        result = (
            numpy_inverse(source, target.shape, target.dtype, axes, "none")
            if transform.inverse
            else numpy_forward(source, axes)
        )
        if not keeps_input or (transform.real and transform.inverse):
            source[...] = np.nan
        target[...] = result


@pytest.mark.parametrize("seed", range(400))
def test_random_passes(seed, monkeypatch):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(sweeps, "LEAST_CHUNK_BYTES", draw(rng, [500, 2**24]))
    monkeypatch.setattr(sweeps, "LEAST_RUN_BYTES", draw(rng, [1, 2**22]))
    shape, inverse, keeps_input = draw_shape(rng, 1500), rng.random() < 0.5, rng.random() < 0.5
    problem = Problem(shape, draw(rng, DTYPES), draw_axes(rng, len(shape)), "none")
    sides = [(shape, problem.dtype), (problem.spectrum_shape, problem.spectrum_dtype)][:: -1 if inverse else 1]
    operations = tuple(each.reversed() for each in problem.operations[::-1]) if inverse else problem.operations
    source, target = draw_end(rng, *sides[0], Base.SOURCE, 0), draw_end(rng, *sides[1], Base.TARGET, PLAN_TARGET_OFFSET)
    if overlapping := problem.dtype.kind == "c" and rng.random() < 0.3:
        target = source._replace(nodes=target.nodes)
    plan_sweeps(source, target, operations, overlapping, Policy("always", keeps_input, 2**16))
    planned, scratch_bytes = plan_sweeps(source, target, operations, overlapping, Policy("never", keeps_input, 0))

    memory = [np.full(size, 0xFF, np.uint8) for size in (2 * PLAN_TARGET_OFFSET, 2**20, 2**20, scratch_bytes)]
    given = draw_values(rng, *sides[0])
    for piece in source.pieces:
        view(memory, piece, source.dtype)[...] = given[piece.box.slices]
    callers_input = memory[Base.SOURCE].copy()
    for sweep in planned:
        if isinstance(sweep, LibraryCall):
            call_library(memory, sweep, (problem.dtype, problem.spectrum_dtype), keeps_input)
            continue
        values = view(memory, sweep.source.main, sweep.source.dtype)
        for node in sweep.source.nodes + sweep.target.nodes:
            values = getattr(np, node.op)(values) if node.op in ("negative", "real") else values
        view(memory, sweep.target.main, sweep.target.dtype)[...] = values

    result = np.empty(*sides[1])
    for piece in target.pieces:
        result[piece.box.slices] = view(memory, piece, target.dtype)
    expected = (
        numpy_inverse(given, shape, problem.dtype, problem.axes, "none")
        if inverse
        else numpy_forward(given, problem.axes)
    )
    assert_close(result, expected * (-1) ** (bool(source.nodes) + bool(target.nodes)))
    assert overlapping or np.array_equal(memory[Base.SOURCE], callers_input)


@pytest.mark.parametrize(
    ("shape", "dtype", "axes", "launches"),
    [
        ((128, 128, 128), "F", (0, 1, 2), 2),
        ((96, 100, 90), "d", (0, 1, 2), 2),
        ((5000, 24, 32), "f", (1, 2), 1),
        ((2**20,), "f", (0,), 2),
        ((100, 509), "D", (1,), 1),
    ],
    ids=str,
)
def test_generated_kernels_go_through_memory_few_times(shape, dtype, axes, launches):
    problem, order = Problem(shape, np.dtype(dtype), axes, "none"), tuple(range(len(shape)))
    sides = (shape, problem.dtype, Base.SOURCE), (problem.spectrum_shape, problem.spectrum_dtype, Base.TARGET)
    ends = [
        End.of(Piece(Box.whole(own), base, 0, lay_out(own, order, kind.itemsize, pad=False)[0]), kind)
        for own, kind, base in sides
    ]
    planned, _ = plan_sweeps(*ends, problem.operations, False, Policy("always", True, 2**17))
    assert [type(sweep) for sweep in planned] == [Launch] * launches


def test_a_long_map_keeps_wide_turns_where_narrow_ones_do_not_fit():
    def widest(length):
        work = Workload(Problem((length,), np.dtype("d"), (0,), "none").operations, has_long_maps=True)
        return best_shape(work, 2**16).width

    assert widest(512) == 8
    assert widest(2 * 1901) > 8  # a convolution of 3840 points, rather than 4096


@pytest.mark.parametrize(
    ("length", "mapped", "kind"), [(1024, False, LibraryCall), (1024, True, Launch), (1000, False, Launch)]
)
def test_the_library_takes_plain_rows_of_a_power_of_two(length, mapped, kind):
    shape, dtype = (2**13, length), np.dtype("F")
    nodes = (Node("value", dtype), Node("negative", dtype, (0,))) * mapped
    source, target = (
        End.of(Piece(Box.whole(shape), base, 0, (8 * length, 8)), dtype, nodes) for base in (Base.SOURCE, Base.TARGET)
    )
    operations = Problem(shape, dtype, (1,), "none").operations
    (sweep,), _ = plan_sweeps(source, target, operations, False, Policy("where it pays", True, 2**16))
    assert type(sweep) is kind
