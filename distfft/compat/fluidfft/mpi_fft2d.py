"""The method `fft2d.mpi_with_distfft`."""

from distfft.compat.fluidfft.fft2d import FFT2DWithDistFFT


class FFT2DMPIWithDistFFT(FFT2DWithDistFFT):
    """The same transform, in slabs over all ranks of the job."""

    is_distributed = True


FFTclass = FFT2DMPIWithDistFFT
