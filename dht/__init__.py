"""Kademlia with signed, expiring records, many to a key."""

from layerswarm.common.deprecation import keep_old_paths

keep_old_paths(__name__)
