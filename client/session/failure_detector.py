"""Whom to blame when a stream stops moving. It counts heartbeats, and does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from layerswarm.common.errors import printable
from layerswarm.protocol.messages import Failed, Progress

_DIAL_ROUND_TRIPS = 6  # a hop may have to dial its successor and ask what it holds


@dataclass(frozen=True)
class Timing:
    """How often a client sends heartbeats, and how long it waits before a node or link counts as failed."""

    heartbeat_s: float = 0.5
    step_timeout_s: float = 3.0  # for a silent node, and for a link that carries nothing
    stall_timeout_s: float = 20.0  # for a node that holds input and completes no batch
    queue_timeout_s: float = 180.0  # for a node or link that serves others but never this stream
    ring: bool = True  # False takes every token through the client


@dataclass(frozen=True)
class Failure:
    """`lost`: the node is gone or stuck. `wrong`: it sent nonsense. `link`: it cannot reach the next hop.

    `left`: it still works, but another would serve better. `disputed`: the next hop says that it sent nonsense.
    `doubled`: it cannot hold all its hops of this route at once. `gone`: it has dropped the session.

    A `lost` with a `symptom` is only a suspicion, which a diagnosis may turn into one of three others. `reset`: the
    node is up, and only the link to it broke. `outage`: it is up, and the trouble was the client's own.
    `unreachable`: neither it nor a peer as far away answers.
    """

    kind: Literal[
        "lost", "wrong", "link", "full", "gone", "left", "disputed", "doubled", "reset", "outage", "unreachable"
    ]
    hop: int
    reason: str
    is_excused: bool = False  # the node said beforehand that it would not serve, or is unlikely to be the cause
    symptom: Literal["", "closed", "silent"] = ""  # of a link, if that is all that was seen

    @property
    def is_node_up(self) -> bool:
        return self.kind in ("reset", "outage")


def blame(failed: Failed, hop: int, hop_count: int) -> Failure:
    reason = printable(failed.reason)
    match failed.fault:
        case "input" if hop:
            return Failure("disputed", hop - 1, reason)
        case "link" if hop < hop_count - 1:
            was_closed = reason.endswith("closed the connection")
            return Failure("link", hop, reason, symptom="closed" if was_closed else "")
        case "full" if failed.is_doubled:
            return Failure("doubled", hop, "has no room for several hops of so long a stream")
        case "full" | "gone":
            return Failure(failed.fault, hop, reason)
        case "refused":  # our view of its offer may be out of date
            return Failure("lost", hop, reason, is_excused=True)
    return Failure("wrong", hop, reason)


class _Stall:
    """Counts the heartbeats for which a number has stood still while more was due."""

    def __init__(self) -> None:
        self.beats = 0
        self._value = -1

    def note(self, due: bool, value: int) -> int:
        self.beats = self.beats + 1 if due and value == self._value else 0
        self._value = value
        return self.beats


class _Counter(NamedTuple):
    value: int
    timeout_s: float  # for how long it may stand still


class FailureDetector:
    """Follows one epoch. Counting heartbeats, not seconds, means that a client's own pause blames nobody."""

    def __init__(self, hop_count: int, timing: Timing, round_trip_s: float) -> None:
        self._timing = timing
        self._silence_timeout_s = timing.step_timeout_s + round_trip_s
        self._link_timeout_s = timing.step_timeout_s + _DIAL_ROUND_TRIPS * round_trip_s
        self.reports: list[Progress | None] = [None] * hop_count
        self._silent_beats = [0] * hop_count
        self._stalls: dict[tuple[str, int], list[_Stall]] = {}

    @property
    def all_answered(self) -> bool:
        return None not in self.reports

    @property
    def hears_nobody(self) -> bool:
        """Whether no hop has been heard since the last heartbeat."""
        return all(self._silent_beats)

    @property
    def quiet_hops(self) -> list[int]:
        """Those whose links have been silent for half of the time after which they are lost."""
        stalls = {hop: each[0] for (place, hop), each in self._stalls.items() if place == "silence"}
        least_beats = self._silence_timeout_s / 2 / self._timing.heartbeat_s
        return [hop for hop, stall in stalls.items() if stall.beats >= least_beats]

    def note_message(self, hop: int) -> None:
        self._silent_beats[hop] = 0

    def note_report(self, hop: int, report: Progress) -> None:
        self.reports[hop] = report

    def beat(self, sent: int, delivered: int, signs_of_life: Sequence[int]) -> Failure | None:
        """Call before each heartbeat, with the positions given to the first hop and those answered by the last.

        While the `signs_of_life` of a hop's link grow, its answers may merely be queued behind other traffic.
        """
        silences = self._silent_beats
        self._silent_beats = [beats + 1 for beats in silences]
        failure = self._find_silent_hop(silences, signs_of_life)
        if failure is not None:
            return failure
        if any(silences) or not self.all_answered:
            return None  # an old report could put a frozen node's fault on its link
        stalls = self._find_stalls(sent, delivered)
        return stalls[0] if stalls else None

    def _find_silent_hop(self, silences: Sequence[int], signs_of_life: Sequence[int]) -> Failure | None:
        for hop, beats in enumerate(silences):
            link = _Counter(signs_of_life[hop], self._silence_timeout_s)
            answers = _Counter(0, self._timing.queue_timeout_s)
            if self._is_stuck(("silence", hop), beats > 0, link, answers):
                reason = f"was silent for {self._timing.step_timeout_s:g} s"
                return Failure("lost", hop, reason, symptom="silent" if hop in self.quiet_hops else "")
        return None

    def _find_stalls(self, sent: int, delivered: int) -> list[Failure]:
        """Count this heartbeat at every link and node, and return those that are stuck, from the first to the last."""
        timing = self._timing
        reports = [report for report in self.reports if report is not None]
        failures = []
        given = sent  # to this hop
        for hop, report in enumerate(reports):
            arrivals = _Counter(report.arrivals, self._link_timeout_s)
            received = _Counter(report.received, timing.queue_timeout_s)
            if self._is_stuck(("link", hop), given > report.received, arrivals, received):
                failures.append(Failure("link" if hop else "lost", max(0, hop - 1), "did not get what was sent"))
            batches = _Counter(report.passes, timing.stall_timeout_s)
            computed = _Counter(report.computed, timing.queue_timeout_s)
            if self._is_stuck(("node", hop), report.received > report.computed, batches, computed):
                failures.append(Failure("lost", hop, "stopped computing"))
            # What lies beyond `sent` may be a wrong draft token, which a hop drops and nobody answers.
            given = min(report.computed, sent)
        if self._is_stuck(("results", 0), given > delivered, _Counter(delivered, timing.stall_timeout_s)):
            failures.append(Failure("lost", len(reports) - 1, "kept its results"))
        return failures

    def _is_stuck(self, place: tuple[str, int], due: bool, *counters: _Counter) -> bool:
        """Count this heartbeat, and say whether a counter has stood still for its timeout while more was due."""
        stalls = self._stalls.setdefault(place, [_Stall() for _ in counters])
        is_stuck = False
        for stall, counter in zip(stalls, counters, strict=True):
            still_s = stall.note(due, counter.value) * self._timing.heartbeat_s
            if still_s >= counter.timeout_s:
                is_stuck = True
        return is_stuck
