"""Fast Fourier transforms spread over MPI ranks."""

from distfft.api.layouts import Fields
from distfft.api.halos import Halo
from distfft.api.jobs import explain, together, world
from distfft.api.modules import CallbackModule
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
from distfft.gpu.arrays import DeviceArray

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
