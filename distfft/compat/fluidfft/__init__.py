"""fluidfft's plug-ins. fluidfft wants a module for each method, with its class under the name `FFTclass`."""
