"""AMD's run-time compiler, through hip-python."""

import ctypes
from typing import Any

from distfft.errors import DistFFTError
from distfft.gpu.rtc import RuntimeCompiler

# The architecture of the code that rocFFT takes for its JIT callbacks.
SPIRV = "amdgcnspirv"


def bindings() -> tuple[Any, Any]:
    try:
        from hip import hip, hiprtc
    except ImportError as error:
        raise DistFFTError(f"hip-python could not be imported; install distfft's rocm extra: {error}") from error
    return hip, hiprtc


class Hiprtc(RuntimeCompiler):
    options: tuple[str, ...] = "-std=c++17", "-O3", "-w"  # warnings would bury an error

    def __init__(self, runtime_version: object = "") -> None:
        super().__init__(bindings()[1], "hiprtc", b"distfft.hip")
        # hiprtc's own version number stays the same over releases of ROCm.
        self.version = f"hiprtc {self._rtc.hiprtcVersion()[1:]} of HIP {runtime_version}"

    def compile(self, source: str, architecture: str, relocatable: bool = False) -> bytes:
        code = self._translate(source, architecture, relocatable)
        return self._link(code) if relocatable and architecture != SPIRV else code

    def bitcode(self, source: str, architecture: str) -> bytes:
        return self._translate(source, architecture, True)

    def _translate(self, source: str, architecture: str, relocatable: bool) -> bytes:
        options = f"--offload-arch={architecture}", *["-fgpu-rdc"] * (relocatable and architecture != SPIRV)
        return self._built(
            "Bitcode" if relocatable or architecture == SPIRV else "Code", source, architecture, *options
        )

    def _destroy(self, program: Any) -> None:
        super()._destroy(program.createRef())

    def _link(self, bitcode: bytes) -> bytes:
        state = self._call("LinkCreate", 0, None, None)
        try:
            if hasattr(self._rtc, "hipJitInputType"):
                kind = self._rtc.hipJitInputType.hipJitInputLLVMBitcode
            else:  # hip-python 6.3
                kind = self._rtc.hiprtcJITInputType.HIPRTC_JIT_INPUT_LLVM_BITCODE
            self._call("LinkAddData", state, kind, bitcode, len(bitcode), b"distfft", 0, None, None)
            code, size = self._call("LinkComplete", state)
            return ctypes.string_at(int(code), size)
        finally:
            self._call("LinkDestroy", state)
