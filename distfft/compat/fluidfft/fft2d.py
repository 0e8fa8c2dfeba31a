"""The method `fft2d.with_distfft`."""

from distfft.compat.fluidfft import FluidFFT


class FFT2DWithDistFFT(FluidFFT):
    """A transform of `n0` by `n1` points on this process."""

    fft2d, ifft2d = FluidFFT.fft, FluidFFT.ifft

    def __init__(self, n0: int, n1: int) -> None:
        super().__init__(n0, n1)


FFTclass = FFT2DWithDistFFT
