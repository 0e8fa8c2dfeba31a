"""hiprtc, through hip-python."""

import ctypes
from typing import Any

from distfft.errors import CallbackError, DistFFTError


def bindings() -> tuple[Any, Any]:
    try:
        from hip import hip, hiprtc
    except ImportError as error:
        raise DistFFTError(f"hip-python could not be imported; install distfft's rocm extra: {error}") from error
    return hip, hiprtc


class Hiprtc:
    def __init__(self, runtime_version: object = "") -> None:
        self._rtc = bindings()[1]
        # hiprtc's own version number stays the same over releases of ROCm.
        self.version = f"hiprtc {self._rtc.hiprtcVersion()[1:]} of HIP {runtime_version}"

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._rtc, name)(*arguments)
        if int(status):
            raise DistFFTError(f"{name} failed: {status.name}")
        return results[0] if len(results) == 1 else results

    def compile(self, source: str, architecture: str, relocatable: bool = False) -> bytes:
        code = self._translate(source, architecture, relocatable)
        return self._link(code) if relocatable else code

    def bitcode(self, source: str, architecture: str) -> bytes:
        return self._translate(source, architecture, True)

    def _translate(self, source: str, architecture: str, relocatable: bool) -> bytes:
        options = [b"-std=c++17", b"-O3", f"--offload-arch={architecture}".encode(), *[b"-fgpu-rdc"] * relocatable]
        program = self._call("hiprtcCreateProgram", source.encode(), b"distfft.hip", 0, [], [])
        try:
            if int(self._rtc.hiprtcCompileProgram(program, len(options), options)[0]):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CallbackError(f"hiprtc could not compile for {architecture}:\n{log}")
            return self._fetch(program, "Bitcode" if relocatable else "Code")
        finally:
            self._call("hiprtcDestroyProgram", program.createRef())

    def _fetch(self, program: Any, what: str) -> bytes:
        size = self._call(f"hiprtcGet{what}Size", program)
        self._call(f"hiprtcGet{what}", program, content := bytearray(size + 1))
        return bytes(content[:size])

    def _link(self, bitcode: bytes) -> bytes:
        state = self._call("hiprtcLinkCreate", 0, None, None)
        try:
            kind = self._rtc.hipJitInputType.hipJitInputLLVMBitcode
            self._call("hiprtcLinkAddData", state, kind, bitcode, len(bitcode), b"distfft", 0, None, None)
            code, size = self._call("hiprtcLinkComplete", state)
            return ctypes.string_at(int(code), size)
        finally:
            self._call("hiprtcLinkDestroy", state)
