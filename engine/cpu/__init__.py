"""The CPU backend: Numba kernels whose results have the same bits on every machine."""
