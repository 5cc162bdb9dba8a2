"""A checkpoint without torch: its shape, its fingerprint, its files and its text."""

from layerswarm.common.deprecation import keep_old_paths

keep_old_paths(__name__)
