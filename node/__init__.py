"""The daemon: it offers layers, holds sessions, and batches their work."""

from layerswarm.common.deprecation import keep_old_paths

keep_old_paths(__name__)
