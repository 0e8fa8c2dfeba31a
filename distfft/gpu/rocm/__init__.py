"""AMD's side of the back end: HIP and hiprtc through hip-python, and librocfft through ctypes."""

from distfft.gpu.rocm.hip import hip_runtime
from distfft.gpu.rocm.hiprtc import Hiprtc
from distfft.gpu.rocm.rocfft import rocfft
from distfft.gpu.vendor import Vendor

ROCM = Vendor(
    library="rocFFT",
    runtime=hip_runtime,
    compiler=Hiprtc,
    planner=lambda: rocfft().plan,
    keeps_input=False,
    interleaves_any=False,
    measured=False,
    usual_shared_bytes=2**16,
    mpi_queries=("MPIX_Query_rocm_support", "MPIX_Query_hip_support"),
    mpich_gpu_type=2,
)
