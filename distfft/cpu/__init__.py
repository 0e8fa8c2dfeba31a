"""The CPU back end: a compiled loop moves tiles through the cache, and MKL or SciPy transforms their lines."""
