"""The JIT callbacks that rocFFT takes, as real SPIR-V.

No hiprtc at hand has that target. So clang 23 compiles them, with hiprtc's own header, and spirv-val checks them.
"""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest

from distfft import CallbackModule, DistFFTError
from distfft.callbacks.cpp import cpp_expression
from distfft.gpu.rocm.callbacks import SYMBOL, callback_source, placeless
from distfft.gpu.rocm.hiprtc import SPIRV, Hiprtc
from distfft.testing import op_callback

pytestmark = pytest.mark.parametrize("direction", ["load", "store"])
CLANG = ["clang-23", "-cc1", "-triple", "spirv64-amd-amdhsa", "-aux-triple", "x86_64-linux-gnu", "-fcuda-is-device"]
# The header of ROCm 6.3 names things that only a particular GPU has. No callback uses them.
MACROS = ["-fgnuc-version=4.2.1", "-D__HIPCC_RTC__", "-D__AMDGCN_WAVEFRONT_SIZE=64"]
MACROS += [f"-D__builtin_amdgcn_{name}(...)=0" for name in ("mov_dpp", "s_memtime", "flat_atomic_fadd_v2f16")]


@pytest.fixture
def hiprtc(monkeypatch, tmp_path):
    try:
        library, real = ctypes.CDLL("libhiprtc-builtins.so"), Hiprtc()
    except (OSError, DistFFTError):
        library = None
    if not (library and shutil.which(CLANG[0]) and shutil.which("spirv-val")):
        pytest.skip("hiprtc, clang-23 or spirv-tools is not installed; docs/gpus.md says how to get them")
    size = ctypes.c_uint.in_dll(library, "__hipRTC_header_size").value
    (tmp_path / "hip.h").write_bytes((ctypes.c_char * size).in_dll(library, "__hipRTC_header").raw)

    def translate(compiler, source, architecture, relocatable):
        assert architecture == SPIRV
        options = [*compiler.options, *MACROS, "-include", tmp_path / "hip.h", "-x", "hip", "-emit-obj", "-", "-o", "-"]
        return subprocess.check_output([*CLANG, *options], input=source.encode())

    monkeypatch.setattr(Hiprtc, "_translate", translate)
    return real


def assert_exports(code, symbol):
    subprocess.run(["spirv-val", "-"], input=code, check=True)
    assert f'LinkageAttributes "{symbol}" Export'.encode() in subprocess.check_output(["spirv-dis", "-"], input=code)


@pytest.mark.parametrize("dtype", [np.dtype("f"), np.dtype("D")], ids=str)
def test_the_callbacks_of_rocffts_plan(hiprtc, direction, dtype):
    source = op_callback("add", 1, "source", direction=direction)
    traced = placeless(lambda value, at, data: np.exp(value) + 1, dtype)
    for expression in traced, cpp_expression(source, None, direction, 0, dtype, dtype.itemsize, 1):
        assert_exports(hiprtc.compile(callback_source(direction, expression.nodes), SPIRV), SYMBOL.format(direction))


def test_a_modules_function(hiprtc, direction):
    module = CallbackModule(op_callback("add", 1, "source", direction=direction).source, np.complex64, "rocm")
    assert_exports(module.bitcode(direction, SPIRV, direction), "distfft_callback")
