"""Every kind of generated kernel, through the vendors' own compilers. Neither needs a GPU."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from callback_samples import DATA, FUNCTIONS, ufunc_cases, ufunc_sample
from stand_in import ACTIVE

import distfft
from distfft import CallbackError, CallbackModule, DistFFTError, PointerCallback, complex32
from distfft.callbacks.cpp import cpp_expression
from distfft.callbacks.expression import NOTHING, Node, Place
from distfft.callbacks.tracing import trace
from distfft.codegen.cpp import reads_files
from distfft.geometry.box import Box
from distfft.geometry.dtypes import computed_as
from distfft.geometry.strides import lay_out
from distfft.gpu.cuda.nvrtc import Nvrtc
from distfft.gpu.ends import Base, End, Piece
from distfft.gpu.kernels.maps import ArrayMap, elementwise_launches
from distfft.gpu.kernels.merged import merged_launches
from distfft.gpu.kernels.turns import Turn
from distfft.gpu.library import LibraryCall
from distfft.gpu.passes import composed, cpp_nodes
from distfft.gpu.reductions import reduction_source, shell_source
from distfft.gpu.rocm.callbacks import SYMBOL, callback_source
from distfft.gpu.rocm.hiprtc import Hiprtc
from distfft.gpu.sweeps import Policy, plan_sweeps
from distfft.gpu.vendor import compiled
from distfft.planner.problem import Operation, Problem
from distfft.testing import op_callback

PLACE = Place(Box((0, 0), (1, 12)), 0, 1, (1, 12), (1, 6))


@pytest.fixture(params=["hiprtc-gfx90a", "hiprtc-gfx942", "nvrtc-sm_80", "nvrtc-sm_90"])
def target(request):
    name, architecture = request.param.split("-")
    if name == "hiprtc" and ACTIVE:
        pytest.skip("the stand-in hides the real hiprtc")
    try:
        return (Hiprtc if name == "hiprtc" else Nvrtc)(), architecture
    except (DistFFTError, RuntimeError):
        pytest.skip(f"{name} is not installed; docs/gpus.md says how to get it")


def nodes_of(function, dtype):
    return tuple(trace(function, DATA, PLACE, np.dtype(dtype), scale=2).nodes)


def end(shape, dtype, base, *, order=(0, 1), nodes=(), cut=None):
    whole = Piece(Box.whole(shape), base, 0, lay_out(shape, order, np.dtype(dtype).itemsize, pad=False)[0])
    found = End.of(whole, np.dtype(dtype), nodes)
    if cut is None:
        return found
    halves = found.along(cut, 0, 1), found.along(cut, 1, shape[cut])
    return found._replace(pieces=tuple(half.main._replace(base=Base.ARENAS) for half in halves))


def check(target, source, goal, operations=(), generates="always"):
    sweeps, _ = plan_sweeps(source, goal, operations, False, Policy(generates, False, 2**16))
    codes = {sweep.code for sweep in sweeps if not isinstance(sweep, LibraryCall)}
    assert codes
    for code in codes:
        assert target[0].compile(code, target[1]).startswith(b"\x7fELF")
    return codes


@pytest.mark.parametrize(("stored", "reduction"), [("e", "max"), ("?", "sum"), ("d", "min")])
def test_reductions(target, stored, reduction):
    for code in reduction_source(np.dtype(stored), 2, reduction), shell_source(np.dtype(stored), 3, np.dtype("f")):
        assert target[0].compile(code, target[1]).startswith(b"\x7fELF")


@pytest.mark.parametrize(("kind", "dtype"), ["ld", "dd", "df", "DD", "DF"])
def test_every_ufunc(target, kind, dtype):
    def total(value, at, data):
        return sum(ufunc_sample(name, kind)(value, at, data) for name, other in ufunc_cases() if other == kind)

    check(target, end((2, 12), dtype, Base.SOURCE, nodes=nodes_of(total, dtype)), end((2, 12), dtype, Base.TARGET))


@pytest.mark.parametrize(("stored", "computed"), ["ef", "?F", "hD", "Ld", "FD"])
def test_converting_transposing_and_tables(target, stored, computed):
    def total(value, at, data):
        return sum(function(value, at, data) for function in FUNCTIONS.values())

    nodes = composed(np.dtype(stored), [nodes_of(None, computed)] * 2, np.dtype(computed))
    source = end((64, 64), nodes[0].dtype, Base.SOURCE, nodes=nodes)
    check(target, source, end((64, 64), computed, Base.TARGET, order=(1, 0), nodes=nodes_of(total, computed)))


@pytest.mark.parametrize(
    ("shape", "dtype", "cut", "generates"),
    [
        ((512, 512), "F", None, "always"),
        ((8192, 13), "F", 0, "always"),
        ((7, 480), "d", 0, "always"),
        ((360, 75), "f", 1, "always"),
        ((1, 2**20), "f", None, "always"),
        ((74, 67), "D", None, "always"),
        ((16, 16), "d", None, "never"),
    ],
    ids=str,
)
@pytest.mark.parametrize("inverse", [False, True])
def test_transforms(target, shape, dtype, cut, generates, inverse):
    problem = Problem(shape, np.dtype(dtype), (0, 1)[shape[0] == 1 :], "none")
    bases = [Base.SOURCE, Base.TARGET][:: -1 if inverse else 1]
    space = end(shape, dtype, bases[0], nodes=nodes_of(FUNCTIONS["wave numbers"], dtype))
    spectrum = end(problem.spectrum_shape, problem.spectrum_dtype, bases[1], cut=cut)
    if inverse:
        check(target, spectrum, space, tuple(each.reversed() for each in reversed(problem.operations)), generates)
    else:
        check(target, space, spectrum, problem.operations, generates)


@pytest.mark.parametrize(("kind", "dtype"), [("fft", "F"), ("rfft", "d"), ("dct2", "f"), ("dst4", "D")])
@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("generates", ["always", "never"])
def test_padded_truncated_and_mirrored_transforms(target, kind, dtype, inverse, generates):
    operation = Operation(1, kind, 48, 32, np.dtype(dtype), inverse, padding=11)
    source = end((6, operation.length_in), operation.dtype_in, Base.SOURCE)
    check(target, source, end((6, operation.length_out), operation.dtype_out, Base.TARGET), (operation,), generates)


@pytest.mark.parametrize("length", [8, 512])
def test_a_filter_in_one_kernel(target, length):
    operation, source = Operation(0, "fft", length, length, np.dtype("F")), end((length, 12), "F", Base.ARENAS)
    goal = source._replace(nodes=nodes_of(FUNCTIONS["wave numbers"], "F"))
    assert len(check(target, source, goal, (operation, operation.reversed()))) == 1


@pytest.mark.parametrize(("kind", "dtype", "cut"), [("rfft", "d", None), ("fft", "F", 0)])
def test_the_kernels_of_a_fused_function(target, kind, dtype, cut):
    operation = Operation(0, kind, 96, 63, np.dtype(dtype), inverse=True)
    values = [Node("value", operation.dtype, slot=slot) for slot in range(3)]
    total = Node("absolute", np.finfo(dtype).dtype, (2,))
    nodes = (*values, Node("multiply", operation.dtype, (0, 1)), total, Node("results", NOTHING, (3, 2, 4)))
    array = end((96, 5), dtype, Base.SOURCE)
    fields = end((operation.length_in, 5, 2), operation.dtype_in, Base.ARENAS, order=(2, 0, 1), cut=cut)
    turn = Turn(operation, arrivals=2, departures=1, lines=5, across=True)
    for launch in (
        *merged_launches(turn, fields, ArrayMap(nodes, (array,), (array,), ("max",)), 2**16),
        *elementwise_launches(ArrayMap(nodes, (array,) * 3, (array,) * 2, ("sum",))),
    ):
        assert target[0].compile(launch.code, target[1]).startswith(b"\x7fELF")


def test_two_axes_in_one_kernel(target):
    shape, order = (128, 512, 512), (0, 1, 2)
    source, goal = (end(shape, "F", base, order=order) for base in (Base.SOURCE, Base.TARGET))
    assert "second::transform" in "".join(
        check(target, source, goal, Problem(shape, source.dtype, (1, 2), "none").operations)
    )


@pytest.mark.parametrize("target", ["hiprtc-gfx90a", "hiprtc-gfx942"], indirect=True)
@pytest.mark.parametrize("direction", ["load", "store"])
def test_the_functions_that_rocfft_calls(target, direction):
    dtype, source = np.dtype("D"), op_callback("add", 1, "source", direction=direction)
    forms = [cpp_expression(each, None, direction, 0, dtype, 16, 1).nodes for each in (source, PointerCallback(4096))]
    for nodes in nodes_of(lambda value, at, data: np.exp(value) + 1, dtype), *forms:
        assert SYMBOL.format(direction).encode() in target[0].bitcode(callback_source(direction, nodes), target[1])


@pytest.mark.parametrize("dtype", [np.dtype("e"), complex32, np.dtype("F"), np.dtype("d")], ids=str)
def test_cpp_callbacks_by_source_by_pointer_and_as_bitcode(target, dtype):
    problem = Problem((64, 64), computed_as(dtype), (1,), "none")
    load, store = op_callback("multiply", 2, "source"), PointerCallback(4096)
    result = dtype if dtype.kind != "f" else complex32 if dtype == "e" else np.dtype("D")
    ends = [
        end(shape, computed_as(stored), base)._replace(
            dtype=NOTHING, nodes=cpp_nodes(call, (64 * stored.itemsize, stored.itemsize))
        )
        for shape, base, callback, name, stored in (
            (problem.shape, Base.SOURCE, load, "load", dtype),
            (problem.spectrum_shape, Base.TARGET, store, "store", result),
        )
        for call in cpp_expression(callback, None, name, 0, stored, stored.itemsize, 1).nodes
    ]
    check(target, *ends, problem.operations)
    backend = "cuda" if isinstance(target[0], Nvrtc) else "rocm"
    assert len(CallbackModule(load.source, dtype, backend).bitcode("load", target[1])) > 100


MOCK_HIP = """
#include <string.h>
struct Properties { char earlier_members[1160], gcnArchName[256]; };
extern "C" int hipGetDevice(int* device) { return *device = 0; }
extern "C" int hipGetDevicePropertiesR0600(Properties* found, int) { return strcpy(found->gcnArchName, "gfx90a"), 0; }
"""
LINKING = """
import numpy as np
from distfft.callbacks.cpp import cpp_expression
from distfft.gpu.rocm.callbacks import callback_source
from distfft.gpu.rocm.hiprtc import Hiprtc
from distfft.testing import op_callback
nodes = cpp_expression(op_callback("add", 1, "source"), None, "load", 0, np.dtype("D"), 16, 1).nodes
kernel = 'extern "C" __global__ void kernel(void** found) { *found = (void*)distfft_load_callback; }'
code = Hiprtc().compile(callback_source("load", nodes) + kernel, "gfx90a", relocatable=True)
print(code.startswith(b"\\x7fELF"), b"gfx90a" in code, b"distfft_load_callback" in code)
"""


@pytest.mark.parametrize("target", ["hiprtc-gfx90a"], indirect=True)
def test_hiprtc_links_a_callback(target, tmp_path):
    """The linker asks HIP for the architecture, so a mock of that library reports one device."""
    options = ["-shared", "-fPIC", "-Wl,-soname,libamdhip64.so", "-x", "c++", "-"]
    subprocess.run(["c++", *options, "-o", tmp_path / "mock.so"], input=MOCK_HIP, text=True, check=True)
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "mock.so")}
    assert subprocess.check_output([sys.executable, "-c", LINKING], env=environment, text=True) == "True True True\n"


def test_an_error_carries_the_log_without_warnings_before_it(target):
    source = "#warning distracting\n__global__ void kernel() { int unused; unheard_of(); }"
    with pytest.raises(CallbackError, match=r"could not compile.*\n.*error.*unheard_of") as caught:
        target[0].compile(source, target[1])
    assert "distracting" not in str(caught.value)


def test_a_changed_header_changes_the_code(target, tmp_path):
    header, codes = tmp_path / "gain.h", set()
    source = (
        f'#define HEADER "{header}"\n#inc\\\nlude HEADER\nextern "C" __global__ void kernel(int* x) {{ *x = GAIN; }}'
    )
    for gain in 2, 3:
        header.write_text(f"#define GAIN {gain}\n")
        codes.add(compiled(target[0], source, target[1]))
    assert len(codes) == 2


def test_distffts_own_source_reads_no_file():
    """Otherwise no kernel would be cached."""
    package = Path(distfft.__file__).parent
    assert not any(
        reads_files(file.read_text()) for room in ("gpu", "codegen") for file in (package / room).rglob("*.hpp")
    )


class CountingCompiler:
    version, options, calls = "1", (), 0

    def compile(self, source, architecture, relocatable):
        self.calls += 1
        return f"{source} for {architecture}".encode()


def test_the_cache_survives_damage_and_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFFT_CACHE_DIR", str(tmp_path))
    compiler = CountingCompiler()
    assert [compiled(compiler, "a", each) for each in "xxy"] == [b"a for x", b"a for x", b"a for y"]
    assert compiler.calls == 2
    for file in tmp_path.iterdir():
        file.write_bytes(file.read_bytes()[:-1])
    assert compiled(compiler, "a", "x") == b"a for x"
    monkeypatch.setenv("DISTFFT_CACHE_DIR", str(file))
    assert (compiled(compiler, "a", "x"), compiler.calls) == (b"a for x", 4)


def test_options_from_the_compiler_and_the_environment_are_part_of_the_key(tmp_path, monkeypatch):
    monkeypatch.setenv("DISTFFT_CACHE_DIR", str(tmp_path))
    compiler, counts = CountingCompiler(), []
    for compiler.options, appended in ((), ""), (("-O1",), ""), (("-O1",), "-DGAIN=3"), ((), "-include gain.h"):
        monkeypatch.setenv("HIPRTC_COMPILE_OPTIONS_APPEND", appended)
        compiled(compiler, "a", "x"), compiled(compiler, "a", "x")
        counts.append(compiler.calls)
    assert counts == [1, 2, 3, 5]
