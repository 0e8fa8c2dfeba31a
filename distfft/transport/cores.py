from distfft.transport.environment import bound_cpus, numa_domain, own_cores

__all__ = ["bound_cpus", "numa_domain", "own_cores"]
