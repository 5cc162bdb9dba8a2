"""What a generating client owes its first and last hop: tokens, guesses and the ring's budget. It does no I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from layerswarm.protocol.messages import MAX_STEP_TOKENS


class Portion(NamedTuple):
    position: int
    ids: tuple[int, ...]
    guesses: int  # how many of the final ids are guessed


class FlowControl:
    """Until the first hop reports that the ring keeps up, the client carries every token too. A double does no harm."""

    def __init__(self, held: int, limit: int, *, has_ring: bool) -> None:
        self.sent = held  # positions that the first hop has been given as fact, by us
        self.budget = limit if has_ring else 0  # how long the ring may make the stream
        self.furthest = max(held, self.budget)  # no result can be due beyond this
        self.ring_works = False
        self._has_ring = has_ring
        self._due = 0  # what the ring should have carried by the last heartbeat

    def note_heartbeat(self, held: int, ringed: int) -> None:
        self.ring_works = 0 < self._due <= ringed
        self._due = min(held, self.budget)

    def top_up(self, limit: int, slack: int) -> int | None:
        """Return a new budget for the last hop, once the old one is more than `slack` tokens behind."""
        if not self._has_ring or limit <= self.budget + slack:
            return None
        self.budget, self.furthest = limit, max(self.furthest, limit)
        return limit

    def portions(self, ids: Sequence[int], limit: int, guesses: Sequence[int], *, insist: bool) -> list[Portion]:
        """Return the steps for the first hop. All open guesses go with them, so that it can check each."""
        facts, portions = min(len(ids), limit), []
        if self.ring_works and facts <= self.budget and not insist and not guesses:
            return []
        while self.sent < facts:
            some = tuple(ids[self.sent : min(facts, self.sent + MAX_STEP_TOKENS - len(guesses))])
            portions.append(Portion(self.sent, some, 0))
            self.sent += len(some)
        if guesses and self.sent == len(ids):
            position, known, _ = portions.pop() if portions else (self.sent, (), 0)
            portions.append(Portion(position, (*known, *guesses), len(guesses)))
        self.furthest = max(self.furthest, self.sent + len(guesses))
        return portions
