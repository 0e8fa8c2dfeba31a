"""The rocm-native back end, which hands the distribution to rocFFT."""
