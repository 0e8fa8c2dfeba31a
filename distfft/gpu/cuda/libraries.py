"""Finds NVIDIA's Python packages and shared libraries."""

import ctypes
import importlib
from typing import Any

from distfft.errors import DistFFTError


def package(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.{name}")
    except ImportError as error:
        raise DistFFTError(
            f"cuda.{name} could not be imported; install distfft's extra cuda, or cuda12 for CUDA 12: {error}"
        ) from error


def shared_library(name: str) -> ctypes.CDLL:
    """Returns the copy that CuPy or PyTorch has loaded, if one has."""
    try:
        return ctypes.CDLL(package("pathfinder").load_nvidia_dynamic_lib(name).abs_path)
    except (RuntimeError, OSError) as error:
        raise DistFFTError(
            f"lib{name} could not be loaded; install distfft's extra cuda, or cuda12 for CUDA 12: {error}"
        ) from error
