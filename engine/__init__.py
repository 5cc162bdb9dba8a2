"""Runs a range of layers. Only this package imports torch or Numba."""
