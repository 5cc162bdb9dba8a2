"""Keeps draft tokens in flight for one stream, for as long as each is likely to save more time than it costs."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from layerswarm.client.decoding.drafters import GRADES, Drafter
from layerswarm.client.session.request import Claim
from layerswarm.client.session.transcript import Transcript

MAX_DEPTH = 24
LONE_COST = 0.5  # of a draft token that takes a batch of its own, in tokens' compute
BATCHED_COST = 0.2  # of one that shares a batch
PROBE_EVERY = 32  # tokens; so often a drafter that has been of no use gets another try
_PRIOR_TRIES = 4.0
_MEMORY = 0.98
_HOPEFUL_PRIOR = 0.8  # for all grades together, since a drafter that is never asked can never show its worth


class Odds:
    """How often draft tokens of each grade have been right lately. The last entry is for all grades together."""

    def __init__(self) -> None:
        self._priors = [(grade + 0.8) / (GRADES + 0.5) for grade in range(GRADES)]
        self._priors.append(_HOPEFUL_PRIOR)
        self._hits = [0.0] * (GRADES + 1)
        self._tries = [0.0] * (GRADES + 1)

    def note(self, grade: int, was_right: bool) -> None:
        for index in (grade, GRADES):
            self._hits[index] = _MEMORY * self._hits[index] + was_right
            self._tries[index] = _MEMORY * self._tries[index] + 1

    def of(self, grade: int = GRADES) -> float:
        return (self._hits[grade] + _PRIOR_TRIES * self._priors[grade]) / (self._tries[grade] + _PRIOR_TRIES)


class Conditions(NamedTuple):
    """What a draft token can save, and what it costs, on a route as it is now."""

    delay_s: float  # that a token spends between hops, which is what a right draft token saves
    compute_s: float
    streams: int  # on the busiest hop; a wrong draft token holds up each of them

    def least_odds(self, cost: float) -> float:
        """Return the chance of being right at which a draft token of this cost breaks even."""
        if not self.delay_s:
            return math.inf
        return cost * self.compute_s * max(1, self.streams) / self.delay_s

    @property
    def can_pay(self) -> bool:
        return self.least_odds(LONE_COST) < 1


@dataclass
class _OpenDraft:
    grade: int
    is_sent: bool = False


class Speculation:
    """Follows a transcript, drafts what may come after it, and learns from each token whether the draft was right."""

    def __init__(self, drafter: Drafter, odds: Odds, transcript: Transcript) -> None:
        self.sent = 0
        self.accepted = 0
        self._drafter = drafter
        self._odds = odds
        self._ids = transcript.ids
        self._vocab_size = transcript.request.spec.vocab_size
        self._sequence = list(transcript.ids)  # and then the open draft tokens
        self._open: list[_OpenDraft] = []
        self._tried_at = -PROBE_EVERY
        self._has_news = asyncio.Event()
        transcript.add_listener(self._note_claim)

    def _note_claim(self, claim: Claim) -> None:
        position = len(self._ids) - 1
        if self._open:
            draft = self._open.pop(0)
            was_right = self._sequence[position] == claim.token
            self._odds.note(draft.grade, was_right)
            if was_right:
                if draft.is_sent:
                    self.accepted += 1
                return
            self._open.clear()
        self._sequence[position:] = [claim.token]

    def wake(self) -> None:
        self._has_news.set()

    async def run(
        self, conditions: Callable[[], Conditions], limit: Callable[[], int], send: Callable[[list[int]], None]
    ) -> None:
        """Draft for one epoch. The stream, with its draft tokens, never grows past `limit`."""
        del self._sequence[len(self._ids) :]
        self._open.clear()
        while True:
            self._has_news.clear()
            present = conditions()
            if present.can_pay:
                await self._draft(present, limit, send)
            await self._has_news.wait()

    async def _draft(self, conditions: Conditions, limit: Callable[[], int], send: Callable[[list[int]], None]) -> None:
        is_free = self._drafter.is_free
        least_odds = conditions.least_odds(BATCHED_COST if is_free else LONE_COST)
        while len(self._open) < MAX_DEPTH and len(self._sequence) < limit() and self._is_worth_drafting(least_odds):
            self._tried_at = len(self._ids)
            length = len(self._sequence)
            before = self._sequence if is_free else list(self._sequence)  # tokens may come while a model works
            draft = await self._drafter.guess(before, len(self._ids))
            if draft is None or draft.token >= self._vocab_size:
                break
            if is_free or before == self._sequence[:length]:
                if len(self._sequence) > length:  # the token came first
                    self._odds.note(draft.grade, self._sequence[length] == draft.token)
                    continue
                self._sequence.append(draft.token)
                self._open.append(_OpenDraft(draft.grade))
            if not is_free:
                self._send(conditions, send)
        self._send(conditions, send)

    def _is_worth_drafting(self, least_odds: float) -> bool:
        is_free = self._drafter.is_free
        if not self._open and (is_free or len(self._ids) >= self._tried_at + PROBE_EVERY):
            return True  # if only to learn the odds
        chance = math.prod(self._odds.of(draft.grade) for draft in self._open)
        if not is_free:
            chance *= self._odds.of()
        return chance >= least_odds

    def _send(self, conditions: Conditions, send: Callable[[list[int]], None]) -> None:
        """Send the open draft tokens that are likely enough, if any of them is new."""
        chance = 1.0
        count = 0
        new = 0
        for draft in self._open:
            chance *= self._odds.of(draft.grade)
            if not draft.is_sent:
                if chance < conditions.least_odds(BATCHED_COST if new else LONE_COST):
                    break
                draft.is_sent = True
                new += 1
            count += 1
        if new:
            self.sent += new
            start = len(self._ids)
            send(self._sequence[start : start + count])
