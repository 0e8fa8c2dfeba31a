"""Lowers the CPU's thresholds, so that small arrays take the paths of large ones."""

from drawing import draw

from distfft.cpu import backend, caching, folding, jit, jobs, resources


def shrink_thresholds(monkeypatch, rng):
    """Streaming stores, prefetches, wide tiles, threads, many blocks and items, split passes and folded lines."""
    monkeypatch.setattr(caching, "cache_sizes", lambda: (4000, 0))
    monkeypatch.setattr(jit, "EARLY_ZENS", draw(rng, [[], [jit.processor().name]]))
    monkeypatch.setattr(caching, "FAR_BYTES", 1000)
    monkeypatch.setattr(caching, "COPIED_FROM_BYTES", 1000)
    monkeypatch.setattr(resources, "ALIGNMENT_MATTERS_FROM", 0)
    monkeypatch.setattr(resources, "POLL_BYTES", 500)
    monkeypatch.setattr(backend, "ALIGNMENT_MATTERS_FROM", 0)
    monkeypatch.setattr(backend.CpuBackend, "cache_bytes", draw(rng, [1, 5000, 2**22]))
    monkeypatch.setattr(folding, "MOST_TILE_POINTS", points := draw(rng, [24, 4096]))
    monkeypatch.setattr(folding, "MOST_BATCHED_POINTS", points + 8)
    monkeypatch.setattr(jobs, "MOST_ITEM_BYTES", draw(rng, [256, 2**18]))
    monkeypatch.setattr(jobs, "LEAST_THREAD_BYTES", 64)
    monkeypatch.setattr(jobs, "LEAST_BLOCK_BYTES", 1)
    monkeypatch.setattr(jobs, "LIBRARY_BLOCK_BYTES", 1000)
