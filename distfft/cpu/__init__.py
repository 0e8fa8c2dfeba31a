"""The CPU back end: generated kernels take tiles of lines through the cache, a line in each lane of a vector."""
