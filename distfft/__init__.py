"""Fast Fourier transforms spread over MPI ranks, CPUs and GPUs. `distfft.plan` is the place to start."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distfft.errors import CallbackConflictError, CallbackError, CaseError, DistFFTError, LayoutError
from distfft.transport.aborting import watch_process

if TYPE_CHECKING:
    from distfft.api.arrays import Planar
    from distfft.api.explaining import explain
    from distfft.api.halos import Halo
    from distfft.api.jobs import together, world
    from distfft.api.layouts import Fields
    from distfft.api.modules import CallbackModule
    from distfft.api.packs import Override
    from distfft.api.plan import Plan
    from distfft.api.planning import plan, redistribute, redistribution
    from distfft.api.side import Side
    from distfft.callbacks.cpp import PointerCallback, SourceCallback
    from distfft.callbacks.forms import Callback, Position
    from distfft.geometry.bricks import Brick, Grid
    from distfft.geometry.dtypes import complex32, from_half, to_half
    from distfft.gpu.arrays import DeviceArray
    from distfft.transport.alone import NO_MPI

__version__ = "0.1.0.dev0"
__all__ = [
    "NO_MPI", "Brick", "Callback", "CallbackConflictError", "CallbackError", "CallbackModule", "CaseError",
    "DeviceArray", "DistFFTError", "Fields", "Grid", "Halo", "LayoutError", "Override", "Plan", "Planar",
    "PointerCallback", "Position", "Side", "SourceCallback", "complex32", "explain", "from_half", "plan",
    "redistribute", "redistribution", "to_half", "together", "world",
]  # fmt: skip

# Names are imported on first use, so that a command which only launches a job, or a job on the CPU, starts sooner.
_NAMES_BY_MODULE = {
    "api.arrays": ("Planar",),
    "api.halos": ("Halo",),
    "api.explaining": ("explain",),
    "api.jobs": ("together", "world"),
    "api.layouts": ("Fields",),
    "api.modules": ("CallbackModule",),
    "api.packs": ("Override",),
    "api.plan": ("Plan",),
    "api.planning": ("plan", "redistribute", "redistribution"),
    "api.side": ("Side",),
    "callbacks.cpp": ("PointerCallback", "SourceCallback"),
    "callbacks.forms": ("Callback", "Position"),
    "geometry.bricks": ("Brick", "Grid"),
    "geometry.dtypes": ("complex32", "from_half", "to_half"),
    "gpu.arrays": ("DeviceArray",),
    "transport.alone": ("NO_MPI",),
}
_SUBMODULES = ("fft", "files", "service", "testing")


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"distfft.{name}")
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"distfft.{module}"), name))
    raise AttributeError(f"module 'distfft' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, *_SUBMODULES, "__version__"]


watch_process()
