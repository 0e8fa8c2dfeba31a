"""Fast Fourier transforms spread over MPI ranks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from distfft.api.layouts import Fields
from distfft.api.halos import Halo
from distfft.api.jobs import explain, together, world
from distfft.api.packs import Override
from distfft.api.plan import Plan
from distfft.api.arrays import Planar
from distfft.api.planning import plan
from distfft.api.planning import redistribute, redistribution
from distfft.api.side import Side
from distfft.callbacks.cpp import PointerCallback, SourceCallback
from distfft.callbacks.forms import Callback, Position
from distfft.errors import CallbackConflictError, CallbackError, CaseError, DistFFTError, LayoutError
from distfft.geometry.bricks import Brick, Grid
from distfft.geometry.dtypes import complex32, from_half, to_half

if TYPE_CHECKING:
    from distfft.api.modules import CallbackModule
    from distfft.gpu.arrays import DeviceArray

# Imported on first use, so that a job on the CPU starts sooner.
_LATE = {"CallbackModule": "distfft.api.modules", "DeviceArray": "distfft.gpu.arrays"}


def __getattr__(name: str) -> Any:
    if name not in _LATE:
        raise AttributeError(f"module 'distfft' has no attribute {name!r}")
    return getattr(import_module(_LATE[name]), name)


__version__ = "0.1.0.dev0"
__all__ = [
    "Brick",
    "Callback",
    "CallbackConflictError",
    "CallbackError",
    "CallbackModule",
    "CaseError",
    "DeviceArray",
    "DistFFTError",
    "Fields",
    "Grid",
    "Halo",
    "LayoutError",
    "Override",
    "Plan",
    "Planar",
    "PointerCallback",
    "Position",
    "Side",
    "SourceCallback",
    "complex32",
    "explain",
    "from_half",
    "plan",
    "redistribute",
    "redistribution",
    "to_half",
    "together",
    "world",
]
