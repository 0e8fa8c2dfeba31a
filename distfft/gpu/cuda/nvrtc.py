"""NVIDIA's run-time compiler, through cuda-bindings."""

from typing import Any

from distfft.errors import CallbackError, DistFFTError
from distfft.gpu.cuda.libraries import package, shared_library


class Nvrtc:
    """Implements `vendor.Compiler`."""

    # A callback's helpers need not say that they are for the device. Warnings would bury an error.
    options: tuple[str, ...] = "--std=c++17", "-default-device", "--disable-warnings"

    def __init__(self) -> None:
        self._rtc = package("bindings.nvrtc")
        shared_library("nvrtc")
        self.version = f"NVRTC {self._rtc.nvrtcVersion()[1:]}"

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._rtc, name)(*arguments)
        if int(status):
            raise DistFFTError(f"{name} failed: {status.name}")
        return results[0] if results else None

    def compile(self, source: str, architecture: str, relocatable: bool = False) -> bytes:
        """Machine code rather than PTX, which a driver older than NVRTC would refuse."""
        return self._translate(source, architecture, "CUBIN")

    def bitcode(self, source: str, architecture: str) -> bytes:
        return self._translate(source, architecture, "LTOIR", b"-dlto", b"--relocatable-device-code=true")

    def _translate(self, source: str, architecture: str, product: str, *more: bytes) -> bytes:
        options = [*map(str.encode, self.options), f"--gpu-architecture={architecture}".encode(), *more]
        program = self._call("nvrtcCreateProgram", source.encode(), b"distfft.cu", 0, [], [])
        try:
            if int(self._rtc.nvrtcCompileProgram(program, len(options), options)[0]):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise CallbackError(f"NVRTC could not compile for {architecture}:\n{log}")
            return self._fetch(program, product)
        finally:
            self._call("nvrtcDestroyProgram", program)

    def _fetch(self, program: Any, what: str) -> bytes:
        self._call(f"nvrtcGet{what}", program, content := bytearray(self._call(f"nvrtcGet{what}Size", program)))
        return bytes(content)
