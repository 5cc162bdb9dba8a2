"""Pure functions of plain data: what a route costs, and which one to take."""

from layerswarm.common.deprecation import keep_old_paths

keep_old_paths(__name__)
