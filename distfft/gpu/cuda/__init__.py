"""NVIDIA's side of the back end: the driver and NVRTC through cuda-bindings, and cuFFT and NCCL through ctypes."""

from distfft.gpu.cuda.cufft import cufft
from distfft.gpu.cuda.driver import cuda_runtime
from distfft.gpu.cuda.nvrtc import Nvrtc
from distfft.gpu.vendor import Vendor

CUDA = Vendor(
    library="cuFFT",
    runtime=cuda_runtime,
    compiler=Nvrtc,
    planner=lambda: cufft().plan,
    keeps_input=True,
    interleaves_any=True,
    measured=True,
    usual_shared_bytes=99 * 1024,
    mpi_queries=("MPIX_Query_cuda_support",),
    mpich_gpu_type=0,
)
