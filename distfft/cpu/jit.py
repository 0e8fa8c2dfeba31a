"""Compiles LLVM's text for this processor through the disk cache, and loads it into the process."""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from distfft.array_libraries import BYTES_OFFSET
from distfft.codegen.cache import compiled
from distfft.cpu.ir import Function
from distfft.errors import DistFFTError

LOADS_PER_LINKER = 64
EARLY_ZENS = "znver1", "znver2", "znver3"
_NAME, _METH_FASTCALL = b"native", 0x80

_loads = itertools.count()
_lock = threading.Lock()
# A child must not inherit LLVM in the middle of another thread's work.
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class Processor(NamedTuple):
    """What code is generated for."""

    triple: str
    name: str
    features: str
    widest: int = 64  # in bytes: the vectors that kernels use, if it has them

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    def limited_to(self, vector_bytes: int) -> "Processor":
        """The same processor without its wider vectors."""
        if vector_bytes >= self.vector_bytes:
            return self
        wider = (
            ("+avx512", "+avx10", "+evex", "+amx")
            if vector_bytes == 32
            else ("+avx", "+evex", "+amx", "+fma", "+f16c", "+v")
        )
        features = ("-" + each[1:] if each.startswith(wider) else each for each in self.features.split(","))
        return self._replace(features=",".join(features))

    def halved(self) -> "Processor":
        """The same processor, using half of each vector."""
        return self._replace(widest=self.vector_bytes // 2)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_early_zen(self) -> bool:
        """Whether it is AMD's Zen 1 to 3, whose cores have small caches of their own, and share a fast one."""
        return self.name in EARLY_ZENS

    @property
    def registers(self) -> int:
        """The number of vector registers."""
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @property
    def vector_bytes(self) -> int:
        return min(self.widest, 64 if self.has("avx512f") else 32 if self.has("avx") else 16)


class MachineCode(NamedTuple):
    """A loaded function. Its memory is freed with `owner`."""

    address: int
    owner: Any

    def callable(self, *parameters: type, result: type | None = None) -> Any:
        """Returns it as a Python function, which runs without the interpreter's lock."""
        function: Any = ctypes.CFUNCTYPE(result, *parameters)(self.address)
        function.owner = self.owner
        return function

    def builtins(self) -> Callable[[bytes], Any]:
        """Returns what makes it a built-in function of Python's, which is called ten times as fast as through ctypes.

        It must have the parameters of `METH_FASTCALL`, and its `self` is then those bytes.
        """
        definition = (ctypes.c_void_p * 4)(id(_NAME) + BYTES_OFFSET, self.address, _METH_FASTCALL, None)
        ctypes.pythonapi.Py_IncRef(
            ctypes.py_object((definition, _NAME, self))
        )  # since a function reads it as it is freed
        make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)
        return lambda bound: make(("PyCFunction_NewEx", ctypes.pythonapi))(definition, bound, None)


@cache
def processor() -> Processor:
    """This one, with vectors no wider than `DISTFFT_VECTOR_BYTES`."""
    llvm, widest = _llvm(), os.environ.get("DISTFFT_VECTOR_BYTES") or "64"
    if widest not in ("16", "32", "64"):
        raise DistFFTError(f"DISTFFT_VECTOR_BYTES must be 16, 32 or 64, not {widest!r}")
    host = Processor(llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    return host.limited_to(int(widest))


def load(function: Function, target: Processor | None = None, *, optimize: bool = False) -> MachineCode:
    """Compiles and loads a function. With `optimize`, LLVM also simplifies it and moves work out of its loops."""
    llvm, text, target = _llvm(), str(function), target or processor()
    with _lock:
        code = compiled((text, optimize, target, llvm.llvm_version_info), partial(_compile, text, optimize, target))
        library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("entry")
        number = next(_loads)
        owner = library.link(_linker(number // LOADS_PER_LINKER), f"distfft{number}")
    return MachineCode(owner["entry"], owner)


@lru_cache(maxsize=1)
def _linker(generation: int) -> Any:
    """It keeps a little of every library that it has loaded, until it goes with the last of them."""
    return _llvm().create_lljit_compiler(use_jit_link=True)


def _compile(text: str, optimize: bool, target: Processor) -> bytes:
    llvm, machine = _llvm(), _machine(target)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        _passes(target, optimize).run(module.get_function("entry"), _pass_builder(machine))
        # LLVM's scheduler would undo the order of a butterfly, and spill three times as many registers.
        llvm.set_option("distfft", "-enable-misched=false")
        try:
            return bytes(machine.emit_object(module))
        finally:
            llvm.set_option("distfft", "-enable-misched=true")


@cache
def _passes(target: Processor, optimize: bool) -> Any:
    """Kept, since llvmlite never frees them."""
    if optimize:
        return _pass_builder(_machine(target)).getFunctionPassManager()
    passes = _llvm().create_new_function_pass_manager()
    passes.add_sroa_pass()
    return passes


def _pass_builder(machine: Any) -> Any:
    options = _llvm().create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = False
    return _llvm().create_pass_builder(machine, options)


@cache
def _machine(target: Processor) -> Any:
    family = _llvm().Target.from_triple(target.triple)
    return family.create_target_machine(target.name, target.features, reloc="pic", codemodel="small")


@cache
def _llvm() -> Any:
    """Imported late, so that planning and `distfft explain` do not wait for it."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding
