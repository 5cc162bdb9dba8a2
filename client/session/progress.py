"""Whether a stream's prefill got any further in an epoch. It does no I/O."""

from collections import Counter
from collections.abc import Mapping

from layerswarm.client.session.failure_detector import Failure
from layerswarm.routing.route import Hop, Route

MAX_SETBACKS = 2  # so often may a hop lose its cache, and have computing it again count as progress


class Headway:
    """Keeps a high-water mark of the positions that each hop has computed.

    Only a hop's own word says how far it is. But a mark cannot pass the stream's length, and falls only `MAX_SETBACKS`
    times, so false reports and a failure that recurs at one position buy a limited time.
    """

    def __init__(self) -> None:
        self._marks = Counter[Hop]()
        self._setbacks = Counter[Hop]()

    def note_epoch(self, route: Route, computed: Mapping[Hop, int], length: int, failure: Failure) -> bool:
        """Return whether the stream advanced. What merely piled up in front of the failure does not count."""
        moved = [hop for hop, count in computed.items() if self._move_mark(hop, min(count, length))]
        blocked = failure.hop + 1 if failure.kind == "link" else failure.hop
        held = self._marks[route[blocked]]
        return any(hop in route[blocked:] or self._marks[hop] <= held for hop in moved)

    def _move_mark(self, hop: Hop, count: int) -> bool:
        if 0 < count < self._marks[hop] and self._setbacks[hop] < MAX_SETBACKS:
            self._setbacks[hop] += 1
        elif count <= self._marks[hop]:
            return False
        self._marks[hop] = count
        return True
