"""The functions of `scipy.fft`, and `fftconvolve`, on distfft's plans. They run where the array lives.

Without `comm=` they act on this process's array alone, and start no MPI. With it, each rank passes its slab along
axis 0, of any thickness, and gets a slab of the result, balanced as by `np.array_split`.

The module is also a back end for SciPy's own functions: `with scipy.fft.set_backend(distfft.fft): ...`.
"""

from collections.abc import Callable
from typing import Any

from numpy.fft import fftfreq, rfftfreq

from distfft.fft.cache import clear_cache
from distfft.fft.convolution import fftconvolve
from distfft.fft.shifts import fftshift, ifftshift
from distfft.fft.signatures import fourier_functions, trigonometric_functions

fft, fft2, fftn = fourier_functions("fft")
ifft, ifft2, ifftn = fourier_functions("ifft")
rfft, rfft2, rfftn = fourier_functions("rfft")
irfft, irfft2, irfftn = fourier_functions("irfft")
hfft, hfft2, hfftn = fourier_functions("hfft")
ihfft, ihfft2, ihfftn = fourier_functions("ihfft")
dct, dctn = trigonometric_functions("dct")
idct, idctn = trigonometric_functions("idct")
dst, dstn = trigonometric_functions("dst")
idst, idstn = trigonometric_functions("idst")

__all__ = [
    "clear_cache", "dct", "dctn", "dst", "dstn", "fft", "fft2", "fftconvolve", "fftfreq", "fftn", "fftshift", "hfft",
    "hfft2", "hfftn", "idct", "idctn", "idst", "idstn", "ifft", "ifft2", "ifftn", "ifftshift", "ihfft", "ihfft2",
    "ihfftn", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

__ua_domain__ = "numpy.scipy.fft"


def __ua_function__(method: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """SciPy's protocol for back ends. `scipy.fft.set_workers` applies unless the call gives `workers`."""
    from scipy.fft import get_workers

    if method.__name__ not in __all__:
        return NotImplemented
    function = globals()[method.__name__]
    if len(args) <= function.__code__.co_varnames.index("workers") and options.get("workers") is None:
        options = options | {"workers": get_workers()}
    return function(*args, **options)
