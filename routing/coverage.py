"""Which layers are served."""

from collections.abc import Iterable

from layerswarm.common.units import Range


def missing_ranges(served: Iterable[Range], wanted: Range) -> list[Range]:
    missing = []
    covered = wanted[0]
    for start, stop in [*sorted(served), (wanted[1], wanted[1])]:
        gap_end = min(start, wanted[1])
        if covered < gap_end:
            missing.append((covered, gap_end))
        covered = max(covered, stop)
    return missing
