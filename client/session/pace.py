"""Whether a route, or one of its hops, is slower than it offered. It counts heartbeats, and does no I/O."""

from collections import Counter

from layerswarm.client.session.plan import EpochPlan
from layerswarm.client.session.transcript import Transcript
from layerswarm.routing.cost import CONTEXT_DOUBLES_TIME
from layerswarm.routing.route import Hop, offered_compute_s, token_delay_s

SLOW_FACTOR = 3.0  # a hop that is this many times as slow as it offered may be left
SLOW_BEATS = 6  # after so many heartbeats in a row
_SLOW_AT_LEAST_S = 0.02
_TIMED_TOKENS = 16  # fewer say too little
_CLIENT_S = 0.01  # our own share of a token's time


class PaceMeter:
    """Times one epoch's whole route by the client's own clock, which no node can falsify."""

    def __init__(self, transcript: Transcript, plan: EpochPlan, heartbeat_s: float) -> None:
        self._transcript = transcript
        self._plan = plan
        self._heartbeat_s = heartbeat_s
        self._delivered_before = transcript.delivered
        self._delivered_seen = transcript.delivered
        self._busy_beats = 0  # at which a token was awaited
        self._open_beats = 0  # such beats since the last token; if none follows, they were a failure and not slowness

    def note_heartbeat(self, limit: int) -> None:
        """`limit` is how many ids the nodes may work on."""
        self._count_open_beats()
        transcript = self._transcript
        if self._delivered_before < transcript.delivered < min(len(transcript.ids), limit):
            self._open_beats += 1

    def _count_open_beats(self) -> None:
        if self._transcript.delivered > self._delivered_seen:
            self._delivered_seen = self._transcript.delivered
            self._busy_beats += self._open_beats
            self._open_beats = 0

    def fair_token_s(self, streams: int) -> float:
        """Return how long a token may take by the offers, with so many streams on the busiest hop."""
        drag = (1 + len(self._transcript.ids) / CONTEXT_DOUBLES_TIME) * max(1, streams)
        return self._plan.compute_s * drag + token_delay_s(self._plan.route, ring=False) + _CLIENT_S

    def slowness(self, streams: int) -> float | None:
        """Return how many times as long as offered a token has taken, if there have been enough."""
        self._count_open_beats()
        tokens = self._transcript.delivered - self._delivered_before
        if tokens < _TIMED_TOKENS or self._transcript.request.goal != "generate":
            return None
        return self._busy_beats * self._heartbeat_s / tokens / self.fair_token_s(streams)


class SlowHopDetector:
    """Finds the hops of one session that stay slow by their own reports."""

    def __init__(self) -> None:
        self._slow_beats = Counter[Hop]()

    def note_report(self, hop: Hop, token_s: float, tokens: int) -> bool:
        """Call at each heartbeat. Return whether the hop has been slow for another `SLOW_BEATS` of them."""
        fair_s = offered_compute_s((hop,)) * (1 + tokens / CONTEXT_DOUBLES_TIME)
        is_slow = token_s > SLOW_FACTOR * fair_s + _SLOW_AT_LEAST_S
        self._slow_beats[hop] = self._slow_beats[hop] + 1 if is_slow else 0
        if self._slow_beats[hop] < SLOW_BEATS:
            return False
        self._slow_beats[hop] = 0
        return True
