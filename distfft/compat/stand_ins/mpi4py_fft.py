"""What `import mpi4py_fft` finds under `python -m distfft.compat`: distfft's modules, under that package's names."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType


def _alias(name: str, *, is_package: bool = False) -> ModuleType:
    """Copies one of distfft's modules under a new name, since programs tell FFT libraries apart by `__name__`."""
    alias = sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=is_package))
    for key, value in vars(import_module(f"distfft.compat.{name}")).items():
        if not key.startswith("_") or key in ("__all__", "__doc__", "__version__"):
            setattr(alias, key, value)
    return alias


_package = _alias("mpi4py_fft", is_package=True)
for _name in ("distarray", "fftw", "io", "libfft", "mpifft", "pencil"):
    setattr(_package, _name, _alias(f"mpi4py_fft.{_name}"))
