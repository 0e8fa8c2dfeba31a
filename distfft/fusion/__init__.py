"""Fused functions: traces NumPy code round transforms into a graph, and lowers that to passes and messages."""
