"""Runs a range of layers. Only this package imports torch or Numba."""

from layerswarm.common.deprecation import keep_old_paths

keep_old_paths(__name__)
