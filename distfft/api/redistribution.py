"""Moving an array from one layout to another: a plan that transforms no axis."""

from typing import Any

from distfft.api.arguments import NO_AXES
from distfft.api.plan import Plan
from distfft.api.planning import plan
from distfft.api.side import Side
from distfft.errors import DistFFTError


def redistribution(shape: Any, dtype: Any, source: Any, target: Any, **options: Any) -> Plan:
    """Collective. `forward` moves from `source`, which is the plan's `space`, to `target`, and `inverse` moves back."""
    return plan(shape, dtype, axes=NO_AXES, space=source, spectrum=target, **options)


def redistribute(x: Any, source: Side, target: Any, out: Any = None) -> Any:
    """Collective. Moves `x` once, from a side of some plan to any layout."""
    if not isinstance(source, Side):
        raise DistFFTError("source must be a plan's side, such as fft.space; distfft.redistribution takes any layout")
    communicator, backend = source.context.communicator, source.context.spec.backend
    options = {"comm": communicator.callers_comm, "backend": backend.name, "timeout": source.context.timeout}
    with redistribution(source.shape, source.dtype, source, target, **options) as move:
        return move.forward(x, out)
