"""A test double of the calls by which newer releases of rocFFT take callbacks and work buffers. It is not rocFFT.

No library at hand has both MPI and working callbacks, or JIT callbacks. So the real one does the plain transform, and
this does what the documentation says of the rest: it checks every array that it is given, runs the callbacks on the
bricks, and refuses what that version refuses. The stand-in for HIP ends the process on another device's code or data.
The real plans that 1.0.38 distributes would crash the real one, so NumPy transforms those.
"""

import ctypes
import math
import struct
import weakref
from dataclasses import dataclass, field

import numpy as np

from distfft.gpu.device import device_numbered
from distfft.gpu.rocm.hip import hip_runtime
from distfft.gpu.rocm.rocfft import rocfft

SUCCESS, FAILURE = 0, 1
WORK_BYTES = 4096
APPLY = """
struct Element {{ {} parts[{}]; }};
struct Arguments {{ Element* buffer; void *function, *data; long long count, loads; }};
extern "C" __global__ void kernel(Arguments a) {{
    for (size_t at = 0; at < a.count; at++)
        if (a.loads) a.buffer[at] = ((Element (*)(Element*, size_t, void*, void*))a.function)(a.buffer, at, a.data, 0);
        else ((void (*)(Element*, size_t, Element, void*, void*))a.function)(a.buffer, at, a.buffer[at], a.data, 0);
}}"""


@dataclass
class Description:
    bricks: dict = field(default_factory=lambda: {"load": [], "store": []})  # each one's device and slices
    code: dict = field(default_factory=dict)
    comm: object = None
    kernels: dict = field(default_factory=dict)
    shapes: dict = field(default_factory=dict)
    dtypes: dict = field(default_factory=dict)
    by_numpy: bool = False

    def everyones(self, mine):
        return [each for some in self.comm.allgather(mine) for each in some] if self.comm else mine

    def is_distributed_real(self):
        """Whether each axis is whole on one side and the real one on the real side, and both sides have work."""
        whole = {}
        for end, shape in self.shapes.items():
            extents = np.array([extents_of(box) for _, box in self.everyones(self.bricks[end])])
            assert extents.all(), "an empty brick"
            assert extents.prod(axis=1).sum() == math.prod(shape), "the bricks do not cover the array"
            whole[self.dtypes[end].kind] = (extents == shape).all(axis=0)[1:]
        return "f" in whole and whole["f"][-1] and whole["c"][:-1].any() and (whole["f"] | whole["c"]).all()


def extents_of(box):
    return tuple(span.stop - span.start for span in box)


def value_of(handle):
    return getattr(handle, "_obj", handle).value


def as_list(array):
    return [entry or 0 for entry in array]


class RocfftDouble:
    """`runs` gets, for each execution of a plan with callbacks, the form of its load and its store."""

    def __init__(self, monkeypatch, version, comm):
        self.version, self.runs, self.work_buffers, self._comm = version, [], [], comm
        self.distributed_real_runs = 0
        self._real, self._hip = dict(rocfft()._functions), hip_runtime()
        self._bricks, self._fields, self._descriptions, self._plans, self._infos = {}, {}, {}, {}, {}
        monkeypatch.setattr(rocfft(), "version", (1, 0, version))
        for name in self._real:
            end = next((end for end in ("load", "store") if end in name), None)
            if method := getattr(self, name.replace(f"_{end}_", "_"), None):
                monkeypatch.setitem(rocfft()._functions, name, lambda *a, m=method, e=end: m(*filter(None, [e]), *a))

    def _current_device(self):
        return self._hip._call("hipGetDevice")

    def brick_create(self, handle, lower, upper, strides, dimensions, device):
        status = self._real["brick_create"](handle, lower, upper, strides, dimensions, device)
        box = tuple(map(slice, lower, upper))[::-1]
        assert list(strides) == [math.prod(extents_of(box)[::-1][:axis]) for axis in range(dimensions)]
        self._bricks[value_of(handle)] = device, box
        return status

    def field_create(self, handle):
        status = self._real["field_create"](handle)
        self._fields[value_of(handle)] = []
        return status

    def field_add_brick(self, handle, brick):
        self._fields[handle.value].append(self._bricks[brick.value])
        return self._real["field_add_brick"](handle, brick)

    def plan_description_create(self, handle):
        status = self._real["plan_description_create"](handle)
        self._descriptions[value_of(handle)] = Description()
        return status

    def plan_description_add_infield(self, handle, bricks):
        self._descriptions[handle.value].bricks["load"] = self._fields[bricks.value]
        return self._real["plan_description_add_infield"](handle, bricks)

    def plan_description_add_outfield(self, handle, bricks):
        self._descriptions[handle.value].bricks["store"] = self._fields[bricks.value]
        return self._real["plan_description_add_outfield"](handle, bricks)

    def plan_description_set_comm(self, handle, kind, address):
        self._descriptions[handle.value].comm = type(self._comm).f2py(ctypes.c_int.from_address(address).value)
        return self._real["plan_description_set_comm"](handle, kind, address)

    def plan_description_set_callback(self, end, handle, symbol, code, size, shared_bytes):
        assert self.version >= 40, "this version has no such function"
        assert (size, shared_bytes) == (len(code), 0)
        self._descriptions[handle.value].code[end] = symbol, code
        return SUCCESS

    def plan_create(self, handle, placement, kind, double, dimensions, lengths, batch, description):
        plan = self._descriptions[description.value]
        plan.has_fields = bool(plan.bricks["load"])
        if plan.code and plan.has_fields and self.version < 41:
            return FAILURE
        plan.comm = plan.comm and plan.comm.Dup()
        for end, real in ("load", kind == 2), ("store", kind == 3):
            fastest = lengths[0] // 2 + 1 if kind >= 2 and not real else lengths[0]
            plan.shapes[end] = shape = (batch, *lengths[:0:-1], fastest)
            plan.dtypes[end] = np.dtype(("FD", "fd")[real][double])
            plan.bricks[end] = plan.bricks[end] or [(self._current_device(), tuple(slice(0, n) for n in shape))]
            plan.kernels[end] = APPLY.format("double" if double else "float", 2 - real)
        plan.by_numpy = self.version >= 38 and plan.has_fields and plan.is_distributed_real()
        if plan.by_numpy:  # only for its handle
            status = self._real["plan_create"](handle, 1, 0, 0, 1, (ctypes.c_size_t * 1)(2), 1, None)
        else:
            status = self._real["plan_create"](handle, placement, kind, double, dimensions, lengths, batch, description)
        self._plans[value_of(handle)] = plan
        return status

    def plan_get_work_buffer_size(self, handle, size):
        if self.version < 38 or not self._plans[handle.value].has_fields:
            return self._real["plan_get_work_buffer_size"](handle, size)
        size._obj.value = WORK_BYTES + self._current_device()
        return SUCCESS

    def execution_info_create(self, handle):
        status = self._real["execution_info_create"](handle)
        self._infos[value_of(handle)] = {"work": {}}
        return status

    def execution_info_set_work_buffer(self, handle, address, size):
        assert self._hip.device_of(address) == self._current_device()
        self._infos[handle.value]["work"][self._current_device()] = address, size
        return SUCCESS

    def execution_info_set_callback(self, end, handle, functions, data, shared_bytes):
        # rocFFT keeps only the arrays' addresses.
        self._infos[handle.value][end] = weakref.ref(functions), weakref.ref(data)
        return FAILURE if shared_bytes else SUCCESS

    def execution_info_set_callback_data(self, end, handle, data, count):
        assert self.version >= 40, "this version has no such function"
        assert count == len(data)
        self._infos[handle.value][end] = None, weakref.ref(data)
        return SUCCESS

    def execute(self, handle, sources, targets, info):
        plan, given = self._plans[handle.value], self._infos[info.value]
        forms = {end: "pointers" if given[end][0] else "JIT" for end in ("load", "store") if end in given}
        assert {end for end in forms if forms[end] == "JIT"} == set(plan.code)
        if "pointers" in forms.values() and plan.has_fields and self.version >= 41:
            return FAILURE
        if plan.has_fields and self.version >= 38:
            sizes = {device: size for device, (_, size) in given["work"].items()}
            assert sizes == {device: WORK_BYTES + device for device, _ in plan.bricks["load"]}
            self.work_buffers.append(given["work"])
        self._apply(plan, "load", given, sources)
        if plan.by_numpy:
            status = self._transform_real(plan, sources, targets)
        else:
            status = self._real["execute"](handle, sources, targets, info)
        self._apply(plan, "store", given, targets)
        self.runs += [forms] * bool(forms)
        return status

    def _transform_real(self, plan, sources, targets):
        def copy(number, address, values, kind):
            device, ends = device_numbered(self._hip, number), (address, values.ctypes.data)
            device.copy(*ends[:: 1 if kind == "to device" else -1], values.nbytes, kind)
            device.finish()
            return values

        whole, mine = np.empty(plan.shapes["load"], plan.dtypes["load"]), []
        for (number, box), address in zip(plan.bricks["load"], sources, strict=True):
            mine.append((box, copy(number, address, np.empty(extents_of(box), whole.dtype), "to host")))
            copy(number, address, np.full(extents_of(box), np.nan, whole.dtype), "to device")  # rocFFT may overwrite it
        for box, values in plan.everyones(mine):
            whole[box] = values
        axes = range(1, whole.ndim)
        if whole.dtype.kind == "f":
            result = np.fft.rfftn(whole, axes=axes)
        else:
            result = np.fft.irfftn(whole, plan.shapes["store"][1:], axes, "forward")
            lost = np.abs(np.fft.rfftn(result, axes=axes, norm="forward") - whole).max()
            assert not lost > 100 * np.finfo(whole.dtype).eps * np.abs(whole).max(), "the input is not Hermitian"
        for (number, box), address in zip(plan.bricks["store"], targets, strict=True):
            copy(number, address, np.ascontiguousarray(result[box], plan.dtypes["store"]), "to device")
        self.distributed_real_runs += 1
        return SUCCESS

    def _apply(self, plan, end, given, buffers):
        if end not in given:
            return
        bricks, (functions, data) = plan.bricks[end], (each and as_list(each()) for each in given[end])
        if self.version == 36 and plan.comm:
            for entries in functions, data:
                assert [bool(entry) for entry in entries] == [rank == plan.comm.rank for rank in range(plan.comm.size)]
            functions, data = functions[plan.comm.rank :][:1], data[plan.comm.rank :][:1]
        functions = functions or [None] * len(bricks)
        for (number, box), buffer, function, datum in zip(bricks, buffers, functions, data, strict=True):
            device = device_numbered(self._hip, number)
            assert self._hip.device_of(buffer) == self._hip.device_of(datum) == number
            device.finish_all_streams()
            kernel = device.kernel(plan.kernels[end])
            with device as runtime:
                module = None if function else runtime.load_module(plan.code[end][1])
                function = function or self._function_in(module, plan.code[end][0])
                runtime.launcher(kernel.handle, 1, 1, 0, 0)(
                    struct.pack("5q", buffer, function, datum, math.prod(extents_of(box)), end == "load")
                )
                runtime.finish_device()
                if module:
                    runtime.unload_module(module)

    def _function_in(self, module, symbol):
        find = ctypes.CDLL("libamdhip64.so").hip_on_cpu_device_function
        find.restype = ctypes.c_size_t
        address = find(ctypes.c_size_t(int(module[0])), symbol)
        assert address, f"the bitcode has no function {symbol}"
        return address
