"""NVIDIA's run-time compiler, through cuda-bindings."""

from distfft.gpu.cuda.libraries import package, shared_library
from distfft.gpu.rtc import RuntimeCompiler


class Nvrtc(RuntimeCompiler):
    # A callback's helpers need not say that they are for the device. Warnings would bury an error.
    options: tuple[str, ...] = "--std=c++17", "-default-device", "--disable-warnings"

    def __init__(self) -> None:
        super().__init__(package("bindings.nvrtc"), "NVRTC", b"distfft.cu")
        shared_library("nvrtc")
        self.version = f"NVRTC {self._rtc.nvrtcVersion()[1:]}"

    def compile(self, source: str, architecture: str, relocatable: bool = False) -> bytes:
        """Machine code rather than PTX, which a driver older than NVRTC would refuse."""
        return self._translate("CUBIN", source, architecture)

    def bitcode(self, source: str, architecture: str) -> bytes:
        return self._translate("LTOIR", source, architecture, "-dlto", "--relocatable-device-code=true")

    def _translate(self, product: str, source: str, architecture: str, *options: str) -> bytes:
        return self._built(product, source, architecture, f"--gpu-architecture={architecture}", *options)
