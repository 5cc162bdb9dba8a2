"""How far two sequences begin alike."""

from collections.abc import Sequence


def agreement(one: Sequence[object], other: Sequence[object]) -> int:
    """Return the length of the longest common prefix."""
    first = tuple(one)
    second = tuple(other)
    shorter = min(len(first), len(second))
    if first[:shorter] == second[:shorter]:
        return shorter
    # Comparing slices is many times faster than a loop over items. The first difference is from `low` to before `high`.
    low = 0
    high = shorter
    while high - low > 1:
        middle = (low + high) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle
    return low
