"""Callbacks: their forms, the per-device map, and tracing. Devices are numbers; back ends are unknown."""
