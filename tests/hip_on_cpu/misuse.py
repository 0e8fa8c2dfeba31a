"""misuse.py NAME: makes that one mistake with HIP, in a program that is otherwise right."""

import ctypes
import struct
import sys

import numpy as np

from distfft.gpu.rocm.hip import hip_runtime

SOURCE = """
struct Arguments { float* values; long long count; };
extern "C" __global__ void kernel(Arguments a) { if (threadIdx.x < a.count) a.values[threadIdx.x] = 7; }
"""
COUNT, SIZE = 16, 64


def main(mistake):
    hip, host = hip_runtime(), np.zeros(2 * COUNT, np.float32)
    hip.enter(1)
    elsewhere = hip.allocate(SIZE, pinned=False)
    foreign_kernel = hip.kernel_in(hip.load_module(hip.compiler.compile(SOURCE, "gfx90a")), 0)
    hip.enter(0)
    kernel = hip.kernel_in(hip.load_module(hip.compiler.compile(SOURCE, "gfx90a")), 0)
    memory, pinned, stream = hip.allocate(SIZE, pinned=False), hip.allocate(SIZE, pinned=True), hip.new_stream()

    def instead(name, wrong, right):
        return wrong if mistake == name else right

    values = instead(
        "host pointer in a kernel", host.ctypes.data, instead("memory of another device", elsewhere, memory)
    )
    argument = struct.pack("2q", values, instead("kernel out of bounds", COUNT + 1, COUNT))
    hip.launcher(instead("code of another device", foreign_kernel, kernel), 1, 64, 0, stream)(argument)
    if mistake != "copy on another stream":
        hip.finish_stream(stream)
    source = instead("host pointer in a copy", host.ctypes.data, instead("copy from another device", elsewhere, memory))
    target = instead("device pointer in a copy", memory, host.ctypes.data)
    hip.copy(target, source, instead("copy out of bounds", SIZE + 1, SIZE), "to host", 0)
    hip.copy(pinned, memory, SIZE, "to host", stream)
    if mistake != "pinned memory read early":
        hip.finish_stream(stream)
    print(ctypes.c_float.from_address(instead("device pointer on the host", memory, pinned)).value, host[COUNT - 1])
    hip.free(pinned, pinned=True)
    hip.free(elsewhere, pinned=False)
    if mistake != "leak":
        hip.free(memory, pinned=False)
    if mistake == "freed twice":
        hip.free(memory, pinned=False)


if __name__ == "__main__":
    main(sys.argv[1])
