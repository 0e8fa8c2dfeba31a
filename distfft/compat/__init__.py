"""Other libraries' interfaces on top of distfft, so that programs written for them run unchanged."""
