"""Compiles device code through the disk cache."""

from functools import partial

from distfft.codegen import cache
from distfft.gpu.vendor import Compiler


def compiled(compiler: Compiler, source: str, architecture: str, relocatable: bool = False) -> bytes:
    inputs = source, architecture, relocatable
    return cache.compiled((compiler.version, *inputs), partial(compiler.compile, *inputs))
