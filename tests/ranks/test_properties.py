"""Random problems, layouts, views and callbacks against NumPy."""

import time
from dataclasses import replace

import numpy as np
import pytest
from drawing import DTYPES, draw, draw_axes, draw_boxes, draw_shape, draw_values, numpy_forward, numpy_inverse
from holding import Mirror, as_list, assert_holds
from shrinking import shrink_thresholds

import distfft
from distfft.gpu import sweeps, transports
from distfft.planner import delivery
from distfft.runtime.executor import Executor

pytestmark = pytest.mark.mpi
GHOST = 777


def draw_layout(rng, shape, comm, devices):
    kind = draw(rng, [None, "any", "grid", "bricks", "bricks"])
    if kind == "grid":
        counts = [1] * len(shape)
        for factor in (2, 2) if comm.size == 4 else (comm.size,):
            counts[rng.integers(len(shape))] *= factor
        return distfft.Grid(*counts)
    if kind == "bricks":
        boxes = draw_boxes(rng, shape, comm.size)[comm.rank]
        return [distfft.Brick(box.slices, device=number % devices) for number, box in enumerate(boxes)]
    return kind


def draw_view(rng, shape, dtype):
    """A view with its axes in any order, some reversed or spaced out, inside ghost cells; and its memory."""
    if rng.random() < 0.4:
        memory = np.full(shape, GHOST, dtype)
        return memory, memory
    order, steps = rng.permutation(len(shape)), [draw(rng, [1, 1, 1, -1, 2]) for _ in shape]
    extents = np.multiply(shape, np.abs(steps)) + 2
    memory = np.full(extents[order], GHOST, dtype).transpose(np.argsort(order))
    return memory[(slice(1, -1),) * len(shape)][tuple(slice(None, None, step) for step in steps)], memory


def ramp(value, at, data):
    return value * (data["slope"] * (at.index[0] + 1) + 0.125 * abs(at.freq[-1]))


def ramped(whole, side, is_spectrum, axes, real):
    last = whole.ndim - 1
    signed = last in axes and not (real and is_spectrum and last == axes[-1])
    length = side.shape[-1]
    freq = np.fft.fftfreq(length, 1 / length).round() if signed else np.arange(length)
    return ramp(whole, distfft.Position(np.indices(whole.shape), (freq,), ()), {"slope": 1 / len(whole)})


def spoil_workspace(fft):
    held = getattr(fft._executor, "resources", None)
    if fft.backend == "cpu":
        held.memory[:] = 0xFF
    for block in arenas.blocks.values() if (arenas := getattr(held, "arenas", None)) else ():
        spoiled = np.full(block.size, 0xFF, np.uint8)
        block.device.copy(block.address, spoiled.ctypes.data, block.size, "to device")
        block.device.finish()


@pytest.fixture
def jitter(monkeypatch, comm):
    """Ranks pause at random between steps, so that one that runs ahead would be caught."""
    rng, run = np.random.default_rng(comm.rank), Executor.run

    def late(runner):
        return lambda arguments: (time.sleep(0.002 * (rng.random() < 0.2)), runner(arguments))

    def run_late(self, program, *rest):
        run(self, replace(program, runners=map(late, program.runners)), *rest)

    monkeypatch.setattr(Executor, "run", run_late)


@pytest.mark.parametrize("seed", range(60))
def test_random_transforms(comm, devices, engine, jitter, monkeypatch, seed):
    rng = np.random.default_rng([seed, comm.size, engine == "mkl"])
    own_rng = np.random.default_rng([seed, comm.rank])
    if rng.random() < 0.6:
        shrink_thresholds(monkeypatch, rng)
        monkeypatch.setattr(sweeps, "LEAST_CHUNK_BYTES", 4000)
        monkeypatch.setattr(transports, "SLICE_BYTES", 4096)
        monkeypatch.setattr(delivery, "LEAST_GPU_MESSAGE_BYTES", 64)
        monkeypatch.setattr(delivery, "LEAST_SHREDDING_BYTES", 64)
        monkeypatch.setattr(delivery, "LEAST_GPU_PASS_BYTES", 512)
    if seed % 4 == 0:
        monkeypatch.setattr("distfft.runtime.executor.is_fortran", lambda array: True)
    shape, dtype = draw_shape(rng, 60_000), draw(rng, DTYPES)
    axes, norm = draw_axes(rng, len(shape)), draw(rng, ["backward", "ortho", "forward", "none"])
    spectrum_shape = numpy_forward(np.zeros(shape, dtype), axes).shape
    layouts = {
        "space": draw_layout(rng, shape, comm, devices),
        "spectrum": draw_layout(rng, spectrum_shape, comm, devices),
    }
    with distfft.plan(shape, dtype, axes=axes, norm=norm, transport=draw(rng, [None, None, "mpi"]), **layouts) as fft:
        for inverse in False, True, False:
            source, target = (fft.spectrum, fft.space) if inverse else (fft.space, fft.spectrum)
            whole, scale = draw_values(rng, source.shape, source.dtype), draw(rng, [1, 1, -0.25])
            loading, storing = rng.random(2) < 0.3
            expected = ramped(whole, source, inverse, axes, dtype.kind == "f") if loading else whole
            if inverse:
                expected = scale * numpy_inverse(expected, shape, dtype, axes, norm)
            else:
                expected = scale * numpy_forward(expected, axes, norm)
            if storing:
                expected = ramped(expected, target, not inverse, axes, dtype.kind == "f")

            inputs = [draw_view(own_rng, whole[brick.slices].shape, source.dtype)[0] for brick in source.bricks]
            for view, brick in zip(inputs, source.bricks, strict=True):
                view[...] = whole[brick.slices]
            outputs = [draw_view(own_rng, expected[brick.slices].shape, target.dtype) for brick in target.bricks]
            views = [view for view, _ in outputs]
            given, taken = (
                [
                    Mirror(fft, brick.device, view, on_host=own_rng.random() < 0.2)
                    for brick, view in zip(side.bricks, arrays, strict=True)
                ]
                for side, arrays in ((source, inputs), (target, views))
            )
            x, out = (
                [mirror.array for mirror in mirrors] if isinstance(side.slices, list) else mirrors[0].array
                for side, mirrors in ((source, given), (target, taken))
            )
            result = (fft.inverse if inverse else fft.forward)(
                x,
                out,
                scale=scale,
                load=distfft.Callback(ramp, {"slope": 1 / source.shape[0]}) if loading else None,
                store=distfft.Callback(ramp, {"slope": 1 / target.shape[0]}) if storing else None,
            )

            assert result is out
            for mirror in given + taken:
                mirror.fetch()
            assert_holds(target, out, expected)
            gathered = target.gather(out)
            assert (gathered is None) == (comm.rank != 0)
            for again, view in zip(as_list(target.scatter(gathered)), views, strict=True):
                np.testing.assert_array_equal(again, view)
            for view, brick in zip(inputs, source.bricks, strict=True):
                np.testing.assert_array_equal(view, whole[brick.slices])
            for view, memory in outputs:
                view[...] = GHOST
                assert (memory == GHOST).all()
            with distfft.together(comm):  # no rank is still reading what the next line spoils
                pass
            spoil_workspace(fft)


@pytest.mark.parametrize("seed", range(25))
def test_random_overlapping_calls(comm, devices, engine, jitter, seed):
    rng = np.random.default_rng([seed, comm.size])
    shape, dtype = draw_shape(rng), draw(rng, DTYPES)
    axes = draw_axes(rng, len(shape))
    whole = draw_values(rng, shape, dtype)
    expected = numpy_forward(whole, axes)
    spectrum = draw_layout(rng, expected.shape, comm, devices) if seed % 2 else None
    with distfft.plan(shape, dtype, axes=axes, space=draw_layout(rng, shape, comm, devices), spectrum=spectrum) as fft:
        memory = [fft.buffer(32 * whole.size + 64, device) for device in range(devices)]
        if fft.backend == "cpu":
            memory = memory[:1] * devices

        def carve(side, offset):
            buffers = []
            for brick in side.bricks:
                buffers.append(memory[brick.device][offset:])
                offset += np.empty(side.shape, bool)[brick.slices].size * side.dtype.itemsize
            return side.view(buffers if isinstance(side.slices, list) else buffers[0])

        x, y = carve(fft.space, draw(rng, [0, 0, 32, 3])), carve(fft.spectrum, draw(rng, [0, 0, 32, 3]))
        for _ in range(3):
            for array, brick in zip(as_list(x), fft.space.bricks, strict=True):
                array[...] = whole[brick.slices]
            assert_holds(fft.spectrum, fft.forward(x, y), expected)
            assert_holds(fft.space, fft.inverse(y, x), whole)


@pytest.mark.backends("cpu")
@pytest.mark.mpi(min_size=2)
@pytest.mark.parametrize("dissenters", [0, 1])
def test_the_stages_take_the_order_of_most_ranks_first_arrays(comm, dissenters):
    whole = draw_values(np.random.default_rng(0), (12, 10, 15), np.dtype(complex))
    with distfft.plan(whole.shape, complex, space=distfft.Grid(1, 1, comm.size)) as fft:
        for order in "C" if comm.rank < dissenters else "F", "C":
            assert_holds(fft.spectrum, fft.forward(np.array(whole[fft.space.slices], order=order)), np.fft.fftn(whole))
        assert fft._executor.spec.fortran == (comm.size > 2 * dissenters)
