"""Whom to blame when a stream stops moving. It counts heartbeats, and does no I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from layerswarm.common.errors import printable
from layerswarm.protocol.messages import Failed, Progress

_DIAL_ROUND_TRIPS = 6  # a hop may have to dial its successor and ask what it holds


@dataclass(frozen=True)
class Timing:
    heartbeat_s: float = 0.5
    step_timeout_s: float = 3.0  # for a silent node, and for a link that carries nothing
    stall_timeout_s: float = 20.0  # for a node that holds input and completes no pass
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
            return Failure("link", hop, reason, symptom="closed" if reason.endswith("closed the connection") else "")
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
        self._value, self.beats = -1, 0

    def note(self, due: bool, value: int) -> int:
        self.beats = self.beats + 1 if due and value == self._value else 0
        self._value = value
        return self.beats


class FailureDetector:
    """Watches one epoch. Counting heartbeats, not seconds, means that a client's own pause blames nobody."""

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

    def hear(self, hop: int, report: Progress | None = None) -> None:
        self._silent_beats[hop] = 0
        self.reports[hop] = report or self.reports[hop]

    def _stuck(self, place: tuple[str, int], due: bool, *counters: tuple[int, float]) -> bool:
        """Say whether one of the counters has stood still for its timeout, while more was due."""
        stalls = self._stalls.setdefault(place, [_Stall() for _ in counters])
        beats = [stall.note(due, value) for stall, (value, _) in zip(stalls, counters, strict=True)]
        return any(n * self._timing.heartbeat_s >= limit_s for n, (_, limit_s) in zip(beats, counters, strict=True))

    def beat(self, sent: int, delivered: int, signs_of_life: Sequence[int] = ()) -> Failure | None:
        """Call before each heartbeat, with the positions given to the first hop and those answered by the last.

        While the `signs_of_life` of a hop's link grow, its answers may merely be queued behind other traffic.
        """
        timing, silences = self._timing, self._silent_beats
        self._silent_beats = [beats + 1 for beats in silences]
        for hop, beats in enumerate(silences):
            counters = (
                (signs_of_life[hop] if signs_of_life else 0, self._silence_timeout_s),
                (0, timing.queue_timeout_s),
            )
            if self._stuck(("silence", hop), beats > 0, *counters):
                symptom: Literal["", "silent"] = "silent" if hop in self.quiet_hops else ""
                return Failure("lost", hop, f"was silent for {timing.step_timeout_s:g} s", symptom=symptom)
        reports = [report for report in self.reports if report is not None]
        if any(silences) or not self.all_answered:
            return None  # an old report could put a frozen node's fault on its link
        failures, queue_s = [], timing.queue_timeout_s
        for hop, report in enumerate(reports):
            # What lies beyond `sent` may be a wrong guess, which a hop drops and nobody answers.
            due = (min(reports[hop - 1].computed, sent) if hop else sent) > report.received
            if self._stuck(("link", hop), due, (report.arrivals, self._link_timeout_s), (report.received, queue_s)):
                failures.append(Failure("link" if hop else "lost", max(0, hop - 1), "did not get what was sent"))
            due = report.received > report.computed
            if self._stuck(("node", hop), due, (report.passes, timing.stall_timeout_s), (report.computed, queue_s)):
                failures.append(Failure("lost", hop, "stopped computing"))
        if self._stuck(
            ("results", 0), min(reports[-1].computed, sent) > delivered, (delivered, timing.stall_timeout_s)
        ):
            failures.append(Failure("lost", len(reports) - 1, "kept its results"))
        return failures[0] if failures else None
