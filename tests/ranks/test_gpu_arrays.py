"""Device arrays, devices and streams."""

import ctypes
import gc
import pickle
import sys

import numpy as np
import pytest
from drawing import draw_values
from holding import Mirror, assert_holds, check_both_ways, parts
from stand_in import live_allocations, only_on_the_stand_in

import distfft
from distfft import Brick, Callback, CallbackError, DeviceArray, DistFFTError, LayoutError
from distfft.gpu import device as gpu_device
from distfft.gpu import interop, resources, selection
from distfft.gpu.kernels import launch
from distfft.gpu.releases import finish_releases

pytestmark = [pytest.mark.mpi, pytest.mark.backends("gpu")]
WHOLE = draw_values(np.random.default_rng(5), (12, 6, 8), complex)


class Foreign:
    """Another library's array, which offers one protocol only."""

    def __init__(self, array, *names):
        for name in names:
            setattr(self, name, getattr(array, name))
        self.owner = array


@pytest.fixture
def fft():
    with distfft.plan(WHOLE.shape, complex) as fft:
        yield fft


def test_results_are_device_arrays_that_outlive_the_plan(comm, devices):
    with distfft.plan(WHOLE.shape, complex) as fft:
        x = fft.space.scatter(WHOLE)
        y, z = fft.forward(x), fft.forward(x, scale=2)
    assert all(type(array) is DeviceArray and array.device == fft.space.bricks[0].device for array in (x, y, z))
    assert_holds(fft.spectrum, y, np.fft.fftn(WHOLE))
    assert_holds(fft.spectrum, z, 2 * np.fft.fftn(WHOLE))


def test_the_default_device_follows_the_number_within_the_node(comm, fft):
    assert fft.space.bricks[0].device == fft._communicator.node.rank % fft._backend.device_count()


@pytest.mark.parametrize("broadcast_bytes", [0, 2**24])
def test_indexing_and_assigning(fft, monkeypatch, broadcast_bytes):
    monkeypatch.setattr("distfft.gpu.arrays.BROADCAST_BYTES", broadcast_bytes)
    x, model = fft.space.scatter(WHOLE), parts(fft.space, WHOLE)
    for array in x, model:
        array[:, 1::2, ::-3] = [1, 2j, 3]
        array[:, :, 1:] = array[:, :, :-1]
        array[-1, None, 2] = 7
    np.testing.assert_array_equal(x, model)
    np.testing.assert_array_equal(x.transpose()[::-1, 3].copy(), model.T[::-1, 3])
    assert (x[0, 0, 0].shape, len(x), "DeviceArray complex128" in repr(x)) == ((), len(model), True)
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(x)
    for key in [0, 1], model.real > 0, True:
        with pytest.raises(DistFFTError, match="integers and slices"):
            x[key]


@pytest.mark.parametrize(
    "protocol", [("__dlpack__", "__dlpack_device__"), ("__cuda_array_interface__",)], ids=["dlpack", "interface"]
)
def test_foreign_arrays_are_used_where_they_lie(fft, protocol):
    device = fft.space.bricks[0].device
    x = Mirror(fft, device, np.pad(parts(fft.space, WHOLE), 1)[1:-1, 1:-1, 1:-1]).array
    y, weights = fft.spectrum.empty(), Mirror(fft, device, np.arange(8, dtype=np.float16)).array
    out = Foreign(y, *protocol)
    assert fft._backend.adopt(out).address == y.address
    load = Callback(lambda v, at, d: v * d["w"][::-1][at.index[2]] * d["w"][2], {"w": Foreign(weights, *protocol)})
    assert fft.forward(Foreign(x, *protocol), out, load=load) is out
    assert_holds(fft.spectrum, y, np.fft.fftn(WHOLE * np.arange(8)[::-1] * 2))


def test_a_capsule_keeps_its_memory_alive(fft):
    x = fft.space.scatter(WHOLE)
    adopted = fft._backend.adopt(Foreign(x, "__dlpack__", "__dlpack_device__"))
    del x
    gc.collect()
    fft.space.scatter(0 * WHOLE)
    np.testing.assert_array_equal(adopted, parts(fft.space, WHOLE))


def test_a_small_host_table_is_uploaded_again_only_when_it_changes(fft, monkeypatch):
    x, table, uploads = fft.space.scatter(WHOLE), np.ones(8), []
    load = Callback(lambda value, at, data: value * data["w"][at.index[2]], {"w": table})
    fft.forward(x, load=load)
    monkeypatch.setattr(DeviceArray, "upload", spying(DeviceArray.upload, uploads))
    for table[3], count in (1, 0), (5, 1), (5, 1), (-0.0, 2), (0.0, 3):
        assert_holds(fft.spectrum, fft.forward(x, load=load), np.fft.fftn(WHOLE * table))
        assert len(uploads) == count


def test_an_index_from_a_device_table_is_checked(fft):
    order = Mirror(fft, fft.space.bricks[0].device, np.arange(8) + 1).array
    load = Callback(lambda v, at, d: v * d["w"][d["order"][at.index[2]]], {"w": np.ones(8), "order": order})
    with pytest.raises(CallbackError, match="index 8 is out of range"):
        fft.forward(fft.space.empty(), load=load)


@pytest.mark.parametrize("condition", [bool, lambda table: table == 1])
def test_a_device_table_is_no_condition(fft, condition):
    data = {"w": Mirror(fft, fft.space.bricks[0].device, np.zeros(1)).array}
    with pytest.raises(CallbackError, match="can only be indexed"):
        fft.forward(fft.space.empty(), load=Callback(lambda v, at, d: v if condition(d["w"]) else -v, data))


def test_work_follows_the_stream_that_an_array_names(fft):
    x, source = fft.space.scatter(0 * WHOLE), fft.space.scatter(WHOLE)
    y, copy, device = fft.spectrum.empty(), fft.spectrum.empty(), x.storage.device
    for scale in 1, 2:  # each time on a new stream
        x[...] = 0
        given = Foreign(x, "__cuda_array_interface__")
        with device as runtime:
            given.__cuda_array_interface__["stream"] = stream = runtime.new_stream()
            runtime.copy(x.address, source.address, x.nbytes, "within", stream)
            fft.forward(given, y, scale=scale)
            runtime.copy(copy.address, y.address, y.nbytes, "within", stream)
            runtime.finish_stream(stream)
        assert_holds(fft.spectrum, copy, scale * np.fft.fftn(WHOLE))


def test_one_shape_on_each_device_in_turn(comm, fft, devices):
    runtime = fft._backend.vendor.runtime()
    for device in range(min(devices, 2)):
        with distfft.plan(WHOLE.shape, complex, space=Brick(fft.space.slices, device)) as other:
            check_both_ways(other)
            assert other.spectrum.empty().device == device
    if fft.backend != "cuda":
        assert runtime._call("hipGetDevice") == 0


def test_a_ranks_devices_all_do_their_share(comm, devices):
    if devices < 3:
        pytest.skip("needs three GPUs")
    rows = np.array_split(np.arange(12), 3 * comm.size)[3 * comm.rank :][:3]
    mine = [Brick(np.s_[part[0] : part[-1] + 1], device) for device, part in enumerate(rows)]
    with distfft.plan(WHOLE.shape, complex, space=mine) as fft:
        check_both_ways(fft)
        assert fft.backend == "rocm-native" or f"on {3 * comm.size} devices" in fft.explain()
        x = fft.space.empty()
        with pytest.raises(DistFFTError, match=r"x\[0\] is on device 1, but its brick is on device 0"):
            fft.forward([fft.space.view([fft.buffer(WHOLE.nbytes, 1)] * 3)[0], *x[1:]])


def test_a_device_that_does_not_exist(comm, fft):
    count = fft._backend.device_count()
    with pytest.raises(LayoutError, match=f"rank {comm.size - 1}: .* takes 100 GPUs, but the rank sees {count}"):
        distfft.plan((4,), complex, space=[Brick(np.s_[:], 99)] * (comm.rank == comm.size - 1))


def test_the_cpu_refuses_device_arrays(fft):
    with distfft.plan(WHOLE.shape, complex, backend="cpu") as other, pytest.raises(DistFFTError, match="on a GPU"):
        other.forward(fft.space.empty())


@pytest.mark.filterwarnings("ignore:.*passes over a GPU")
def test_auto_takes_a_gpu_only_if_every_rank_has_one(comm, backend, monkeypatch):
    with distfft.plan((4, 4), complex, backend="auto") as fft:
        assert f"on back end {backend.removesuffix('-native')}" in fft.explain()
    if comm.rank == comm.size - 1:
        monkeypatch.setattr("distfft.gpu.selection.gpu_fault", lambda name: "no GPU is visible")
    with distfft.plan((4, 4), complex, backend="auto") as fft:
        assert fft.backend == "cpu"
    with pytest.raises(DistFFTError, match=f"rank {comm.size - 1}: the {backend} back end cannot run here: no GPU"):
        distfft.plan((4, 4), complex)


def test_a_compile_error_reaches_all_ranks_with_its_log(comm, fft, monkeypatch):
    x = fft.space.scatter(WHOLE)
    with monkeypatch.context() as patch:
        if comm.rank == comm.size - 1:
            write = launch.function_source
            patch.setattr(launch, "function_source", lambda *given: write(*given).replace("cbrt", "unheard_of"))
        with pytest.raises(CallbackError, match=f"(?s)rank {comm.size - 1}: .*could not compile.*unheard_of"):
            fft.forward(x, store=lambda value, at, data: value * np.cbrt(at.index[0]))
    check_both_ways(fft)


def test_an_array_larger_than_the_device(comm):
    with (
        distfft.plan((2**14, 2**14, 2**14), complex) as fft,
        pytest.raises(DistFFTError, match="out of memory on device"),
    ):
        fft.space.scatter(np.broadcast_to(0j, fft.space.shape))


@only_on_the_stand_in
def test_running_out_of_memory_on_one_rank(comm, fft, monkeypatch):
    x, y = parts(fft.space, WHOLE), parts(fft.spectrum, WHOLE)
    with monkeypatch.context() as patch:
        if comm.rank == comm.size - 1:
            patch.setenv("HIP_ON_CPU_BYTES", "1000")
        with pytest.raises(DistFFTError, match=f"rank {comm.size - 1}: out of memory on device"):
            fft.forward(x, y)
    assert_holds(fft.spectrum, y, WHOLE)
    check_both_ways(fft)


def test_small_passes_are_timed_on_the_device_once_timings_are_read(fft, monkeypatch):
    x, recorded = fft.space.scatter(WHOLE), []
    fft.forward(x)
    monkeypatch.setattr(resources.GpuResources, "_end_pass", spying(resources.GpuResources._end_pass, recorded))
    fft.forward(x)
    assert (recorded, fft.timings["stage 1"] > 0) == ([], True)
    fft.forward(x)
    assert (bool(recorded), fft.timings["stage 1"] > 0) == (True, True)


def spying(function, calls):
    return lambda *arguments: (calls.append(function.__name__), function(*arguments))[1]


@pytest.mark.backends("cuda", "rocm")
def test_a_call_on_the_default_stream_needs_no_event_and_no_wait(comm, monkeypatch):
    own, calls = comm.Split(comm.rank), []
    with distfft.plan(WHOLE.shape, complex, comm=own) as fft:
        x, y = fft.space.scatter(WHOLE), fft.spectrum.empty()
        fft.forward(x, y)
        finish_releases()
        with monkeypatch.context() as patch:
            runtime = type(x.storage.device.runtime)
            for name in "record", "wait", "finish_stream", "finish_device", "allocate", "load_module":
                patch.setattr(runtime, name, spying(getattr(runtime, name), calls))
            fft.forward(x, y)
        assert_holds(fft.spectrum, y, np.fft.fftn(WHOLE))
    own.Free()
    assert calls == []


def test_masked_arrays_are_refused_in_every_protocol(fft):
    x = fft.space.scatter(WHOLE)
    by_interface, by_dlpack = Foreign(x, "__cuda_array_interface__"), Foreign(x, "__dlpack__", "__dlpack_device__")
    by_interface.__cuda_array_interface__["mask"] = by_dlpack.mask = Foreign(x, "__cuda_array_interface__")
    for masked in by_interface, by_dlpack:
        with pytest.raises(DistFFTError, match="masked"):
            fft.forward(masked)
    with pytest.raises(DistFFTError, match="masked"):
        x[...] = np.ma.masked_all(x.shape)


def test_an_interface_without_a_stream_gives_way_to_dlpack_but_stays_read_only(fft):
    x, streams = fft.space.scatter(WHOLE), []
    given = Foreign(x, "__cuda_array_interface__", "__dlpack_device__")
    given.__cuda_array_interface__["data"] = x.address, True
    given.__dlpack__ = lambda stream: (streams.append(stream), x.__dlpack__(stream=stream))[1]
    assert_holds(fft.spectrum, fft.forward(given), np.fft.fftn(WHOLE))
    assert streams == [1 if fft.backend == "cuda" else 0]
    with pytest.raises(DistFFTError, match="read-only"):
        fft.forward(x, given)


def test_bfloat16_is_converted():
    bits = (WHOLE.real.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    with distfft.plan(bits.shape, np.float32) as fft:
        x = fft.space.scatter(bits[:, ::-1].copy())[:, ::-1]

        def capsule(stream):
            made = x.__dlpack__(stream=stream)
            interop._Tensor.from_address(interop._pointer_in(made, b"dltensor")).code = 4
            return made

        given = Foreign(x, "__dlpack_device__")
        given.__dlpack__ = capsule
        assert_holds(fft.spectrum, fft.forward(given), np.fft.rfftn((bits.astype(np.uint32) << 16).view(np.float32)))
        with pytest.raises(DistFFTError, match="read-only"):
            fft.inverse(fft.spectrum.empty(), given)


def test_dropping_arrays_and_plans_runs_no_python_that_could_swallow_a_signal(fft):
    x = fft.space.scatter(WHOLE)
    dropped = [fft.forward(x) for _ in range(4)] + [fft.buffer(100), gpu_device.Event(x.storage.device)]
    called = []
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and called.append(frame.f_code.co_name))
    dropped.clear()
    sys.setprofile(None)
    assert called == []


def test_a_failure_to_free_is_raised_later(fft):
    def fail():
        raise DistFFTError("cannot free")

    fft.space.empty().storage.device.when_dropped(Foreign(None), fail)
    with pytest.raises(DistFFTError, match="cannot free"):
        fft.close()


@only_on_the_stand_in
def test_dropped_results_are_kept_two_of_a_size_until_the_plan_closes(comm):
    with distfft.plan((8,), complex) as fft:
        before, arrays = live_allocations(), [fft.buffer(64) for _ in range(6)]
        del arrays[2:]
        assert live_allocations() == before + 4
    del arrays[1:]
    assert live_allocations() == before + 1


@only_on_the_stand_in
def test_only_so_many_kernels_outlive_their_plans(fft, monkeypatch):
    monkeypatch.setattr(gpu_device, "KEPT_KERNELS", 2)
    device, loaded = gpu_device.Device(fft.space.empty().storage.device.runtime, 0), []
    for number in range(4):
        device.kernel(f'extern "C" __global__ void kernel(int) {{}} // {number}')
        finish_releases()
        loaded.append(ctypes.CDLL("libamdhip64.so").hip_on_cpu_live_modules())
    assert np.diff(loaded).tolist() == [1, 0, 0]


def test_auto_says_when_it_passes_over_a_gpu(backend, monkeypatch):
    vendor = backend.removesuffix("-native")
    monkeypatch.setattr(selection, "gpu_fault", lambda name: "a library is missing")
    with pytest.warns(UserWarning, match=f"passes over a GPU, since the {vendor} back end cannot run: a library is"):
        assert distfft.plan((4,), complex, backend="auto").backend == "cpu"


def test_ranks_that_plan_apart_keep_their_own_gpus(comm, fft):
    own = comm.Split(comm.rank)
    with distfft.plan((4,), complex, comm=own) as apart:
        assert apart.space.bricks[0].device == fft.space.bricks[0].device
    own.Free()
