"""The method `fft3d.mpi_with_distfft`."""

from distfft.compat.fluidfft.fft3d import FFT3DWithDistFFT


class FFT3DMPIWithDistFFT(FFT3DWithDistFFT):
    """The same transform, in slabs over all ranks of the job."""

    is_distributed = True


FFTclass = FFT3DMPIWithDistFFT
