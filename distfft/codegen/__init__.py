"""What the CPU's and the GPUs' code generators share: butterflies, C++ sources and the disk cache."""
