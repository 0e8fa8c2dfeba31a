"""A pytest plug-in that runs the tests in SciPy's wheel on `distfft.fft`. docs/scipy.md has the command."""

import scipy.fft
import scipy.signal
from scipy.fft import _pocketfft

import distfft.fft

# SciPy's functions, also the private ones that some of its tests call, and what stands in for each.
OURS = {
    id(getattr(module, name)): getattr(distfft.fft, name)
    for module in (scipy.fft, _pocketfft, scipy.signal)
    for name in distfft.fft.__all__
    if hasattr(module, name) and not name.endswith("freq")
}


def pytest_configure():
    scipy.fft.set_global_backend(distfft.fft)
    scipy.fft.register_backend("scipy")  # for the Hankel transforms
    scipy.fft.fftshift, scipy.fft.ifftshift = distfft.fft.fftshift, distfft.fft.ifftshift


def pytest_itemcollected(item):
    if item.path.name == "test_backend.py":  # it tests SciPy's own dispatch, which ends here anyway
        return
    tolerances = vars(item.module).get("dec_map", {})  # looked up by the function under test
    tolerances |= {(OURS[id(key[0])], *key[1:]): value for key, value in tolerances.items() if id(key[0]) in OURS}
    for names in vars(item.module), item.callspec.params if hasattr(item, "callspec") else {}:
        names.update({name: OURS[id(value)] for name, value in names.items() if id(value) in OURS})
