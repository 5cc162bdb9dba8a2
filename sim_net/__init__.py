"""Swarms on one machine: real processes on loopback, or an in-memory network in virtual time."""

from layerswarm.common.deprecation import keep_old_paths

keep_old_paths(__name__)
