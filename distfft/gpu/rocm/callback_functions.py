"""Traced callbacks as the device functions that rocFFT calls."""

from functools import cache

from distfft.callbacks.expression import index_axes
from distfft.codegen.cpp import header
from distfft.gpu.compiling import compiled
from distfft.gpu.device import Device
from distfft.gpu.kernels.expressions import Nodes, function_source
from distfft.gpu.rocm.hip_runtime import hip_runtime
from distfft.gpu.rocm.rocfft import rocfft

# Earlier versions apply a callback once per stage, and later ones refuse function pointers with bricks.
VERSIONS_FROM, VERSIONS_BEFORE = (1, 0, 36), (1, 0, 41)
_FUNCTIONS = {
    "load": """
__device__ Value callback(Value* buffer, size_t offset, void* data, void*) {
    return on_load(buffer[offset], nullptr, nullptr, *(const LoadParameters*)data);
}""",
    "store": """
__device__ void callback(Value* buffer, size_t offset, Value value, void* data, void*) {
    buffer[offset] = on_store(value, nullptr, nullptr, *(const StoreParameters*)data);
}""",
}
_loaded_code: list[bytes] = []


def rocfft_takes_callbacks() -> bool:
    return VERSIONS_FROM <= rocfft().version < VERSIONS_BEFORE


def is_interchangeable(nodes: Nodes) -> bool:
    """rocFFT may call any brick's function on any element, at an offset into a buffer of its own."""
    return (
        not index_axes(nodes)
        and nodes[0].dtype == nodes[-1].dtype
        and nodes[0].dtype.kind == "c"
        and all(node.op != "lookup" for node in nodes)
    )


def callback_source(direction: str, nodes: Nodes) -> str:
    dtype = nodes[-1].dtype
    parts = (
        header("codegen/numerics"),
        f"typedef {dtype.name} Value;",
        function_source(direction, nodes, dtype, {}, {}),
    )
    return "\n".join([*parts, _FUNCTIONS[direction], 'extern "C" { __device__ auto function_pointer = callback; }'])


@cache
def function_address(device: Device, direction: str, nodes: Nodes) -> int:
    with device as runtime:
        _loaded_code.append(
            compiled(runtime.compiler, callback_source(direction, nodes), device.hardware.architecture, True)
        )
        return hip_runtime().load_function_pointer(_loaded_code[-1], "function_pointer", device.stream)
