"""How long a session may go without progress, and how often it tries a broken link again. It does no I/O."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from layerswarm.client.session.failure_detector import Failure
from layerswarm.common.stopwatch import Stopwatch

RESET_PATIENCE_S = 3.0  # how long a link may go on being reset, without progress, before the stream leaves it

# Where something broke: a node and its successor, or a node and "" for the client's own link or session there.
Place = tuple[str, str]


class WaitBudget:
    """Counts the time without progress against `wait`. While `stopwatch` is entered, a sleep does not count."""

    def __init__(self, wait_s: float) -> None:
        self.wait_s = wait_s
        self.waited_s = 0.0  # since the last progress
        self.stopwatch = Stopwatch()
        self.now = self.stopwatch.elapsed_s
        self._counted_at = 0.0  # up to when the time has been counted as waiting, or let off
        self._is_waiting = False

    @property
    def left_s(self) -> float:
        uncounted_s = self.now() - self._counted_at if self._is_waiting else 0.0
        return self.wait_s - self.waited_s - uncounted_s

    def reset(self) -> None:
        self.waited_s = 0.0
        self._counted_at = self.now()

    def spend(self, seconds: float) -> None:
        self.waited_s += seconds

    def count_time(self, *, as_waiting: bool) -> None:
        """Count the time since the last call, or let it off."""
        if as_waiting:
            self.spend(self.now() - self._counted_at)
        self._counted_at = self.now()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self._is_waiting = True
        try:
            yield
        finally:
            self._is_waiting = False
            self.count_time(as_waiting=True)


class RetryPolicy:
    """Decides whether a route gets another try, after a link broke or a node lost the session."""

    def __init__(self, budget: WaitBudget) -> None:
        self._budget = budget
        self._breaks = Counter[Place]()  # since the last progress
        self._outages = Counter[Place]()  # those of them that were the client's own

    @property
    def most_breaks(self) -> int:
        """At any one place."""
        return max(self._breaks.values(), default=0)

    def has_broken(self, place: Place) -> bool:
        return place in self._breaks

    def reset(self) -> None:
        self._breaks.clear()
        self._outages.clear()

    def note_failure(self, place: Place, failure: Failure) -> bool:
        """Return whether the route gets another try."""
        if failure.kind not in ("link", "gone") and not failure.is_node_up:
            return False
        waited_s = self._budget.waited_s
        self._breaks[place] += 1
        if failure.kind == "outage":
            self._outages[place] += 1
            return self._outages[place] <= 2 or waited_s < max(RESET_PATIENCE_S, self._budget.wait_s)
        breaks = self._breaks[place] - self._outages[place]
        if failure.symptom == "closed":
            return breaks <= 2 or waited_s < RESET_PATIENCE_S
        if failure.kind == "gone":
            return breaks <= 2
        return breaks <= 1
