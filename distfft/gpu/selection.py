"""Finds out which GPU back ends can run in this process, and makes them. Without a GPU it imports none of them."""

import ctypes
import os
import warnings
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from distfft.errors import DistFFTError

if TYPE_CHECKING:
    from distfft.gpu.backend import GpuBackend
    from distfft.gpu.vendor import Vendor

_EMPTY_KERNEL = 'extern "C" __global__ void kernel() {}'


def vendor_of(name: str) -> "Vendor":
    from distfft.gpu.cuda import CUDA
    from distfft.gpu.rocm import ROCM

    return CUDA if name == "cuda" else ROCM


def gpu_backend(name: str, engine: str, *, offline: bool = False) -> "GpuBackend":
    """Returns the back end of that name. Offline, it only explains plans, and needs no GPU."""
    from distfft.gpu.backend import GpuBackend
    from distfft.gpu.rocm.executor import RocfftBackend

    if not offline and (fault := gpu_fault(name)):
        raise DistFFTError(f"the {name} back end cannot run here: {fault}")
    return (RocfftBackend if name == "rocm-native" else GpuBackend)(name, vendor_of(name), engine, offline=offline)


def works(name: str, number_in_node: int) -> bool:
    """Whether `backend="auto"` can take this one. It warns if it cannot, although there is a GPU of that vendor."""
    if not sees_gpu(name):
        return False
    from distfft.gpu.device import device_numbered

    if not (fault := gpu_fault(name)):
        runtime = vendor_of(name).runtime()
        try:  # a GPU that is there may still be taken, or too old for the compiler
            device_numbered(runtime, number_in_node % runtime.device_count()).kernel(_EMPTY_KERNEL)
        except DistFFTError as error:
            fault = str(error)
    if fault:
        warnings.warn(f'backend="auto" passes over a GPU, since the {name} back end cannot run: {fault}', stacklevel=4)
    return not fault


@cache
def sees_gpu(name: str) -> bool:
    """Asks the vendor's driver, which needs none of distfft's extras."""
    with suppress(OSError):
        if name == "cuda":
            return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
        count = ctypes.c_int()
        return ctypes.CDLL("libamdhip64.so").hipGetDeviceCount(ctypes.byref(count)) == 0 and count.value > 0
    return name != "cuda" and os.access("/dev/kfd", os.R_OK | os.W_OK)


@cache
def gpu_fault(name: str) -> str | None:
    """Returns why that back end cannot run here, or None."""
    vendor = vendor_of(name)
    try:
        if vendor.runtime().device_count() < 1:
            return "no GPU is visible"
        vendor.planner()
    except DistFFTError as error:
        return str(error)
    return None
