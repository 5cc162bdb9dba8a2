"""The commands: parse, call, print."""

from layerswarm.common.deprecation import keep_old_paths

keep_old_paths(__name__)
