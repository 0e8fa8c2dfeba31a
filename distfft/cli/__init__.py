"""The `distfft` command."""
