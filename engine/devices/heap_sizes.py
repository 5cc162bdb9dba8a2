"""How the wgpu backend's heaps grow, which a node's budget must know without importing wgpu."""

from collections.abc import Sequence

from layerswarm.model.formats import round_up

MAX_BUFFER_BYTES = 1 << 30  # so that no index overflows, and a buffer can be copied beside itself
_STEP_BYTES = 2 << 20
_SPARE_SHARE = 16  # a heap grows by this fraction more than it must


def grown_bytes(used_bytes: int) -> int:
    """Return the size of a heap that has grown to hold so much."""
    return round_up(max(used_bytes + used_bytes // _SPARE_SHARE, 1), _STEP_BYTES)


def moving_bytes(used_bytes: Sequence[int]) -> int:
    """A buffer grows by moving to a larger one. Return the most that stands beside these heaps meanwhile."""
    return min(grown_bytes(max(used_bytes, default=0)), MAX_BUFFER_BYTES)


def excess_bytes(used_bytes: Sequence[int]) -> int:
    """Return the most that these heaps take beyond what they hold."""
    return sum(grown_bytes(each) - each for each in used_bytes) + moving_bytes(used_bytes)
