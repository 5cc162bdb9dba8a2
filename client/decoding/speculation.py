"""Keeps guesses in flight for one stream, for as long as each is likely to save more time than it costs."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from layerswarm.client.decoding.drafters import GRADES, Drafter

MAX_DEPTH = 24
LONE_COST, BATCHED_COST = 0.5, 0.2  # of a guess that takes a pass of its own, or shares one; in tokens' compute
PROBE_EVERY = 32  # tokens; so often a drafter that has been of no use gets another try
_PRIOR_TRIES, _MEMORY = 4.0, 0.98


class Odds:
    """How often guesses of each grade have been right lately. The last entry is for all grades together."""

    def __init__(self) -> None:
        # The last is hopeful, since a drafter that is never asked can never show its worth.
        self._priors = [*((grade + 0.8) / (GRADES + 0.5) for grade in range(GRADES)), 0.8]
        self._hits, self._tries = [0.0] * (GRADES + 1), [0.0] * (GRADES + 1)

    def note(self, grade: int, was_right: bool) -> None:
        for index in (grade, GRADES):
            self._hits[index] = _MEMORY * self._hits[index] + was_right
            self._tries[index] = _MEMORY * self._tries[index] + 1

    def of(self, grade: int = GRADES) -> float:
        return (self._hits[grade] + _PRIOR_TRIES * self._priors[grade]) / (self._tries[grade] + _PRIOR_TRIES)


class Conditions(NamedTuple):
    delay_s: float  # that a token spends between hops, which is what a right guess saves
    compute_s: float
    streams: int  # on the busiest hop; a wrong guess holds up each of them

    def least_odds(self, cost: float) -> float:
        return cost * self.compute_s * max(1, self.streams) / self.delay_s if self.delay_s else math.inf

    @property
    def can_pay(self) -> bool:
        return self.least_odds(LONE_COST) < 1


@dataclass
class _Open:
    grade: int
    is_sent: bool = False


class Speculation:
    """`ids` is the stream's own list, and `note_token` must be called as each is appended to it."""

    def __init__(self, drafter: Drafter, odds: Odds, ids: list[int], vocab_size: int) -> None:
        self.sent = self.accepted = 0
        self._drafter, self._odds, self._ids, self._vocab_size = drafter, odds, ids, vocab_size
        self._sequence = list(ids)  # and then the open guesses
        self._open: list[_Open] = []
        self._tried_at = -PROBE_EVERY
        self._has_news = asyncio.Event()

    def note_token(self) -> None:
        position, token = len(self._ids) - 1, self._ids[-1]
        if self._open:
            guess, was_right = self._open.pop(0), self._sequence[position] == token
            self._odds.note(guess.grade, was_right)
            self.accepted += was_right and guess.is_sent
            if was_right:
                return
            self._open.clear()
        self._sequence[position:] = [token]

    def wake(self) -> None:
        self._has_news.set()

    async def run(
        self, conditions: Callable[[], Conditions], limit: Callable[[], int], send: Callable[[list[int]], None]
    ) -> None:
        """Guess for one epoch. The stream, with its guesses, never grows past `limit`."""
        del self._sequence[len(self._ids) :], self._open[:]
        while True:
            self._has_news.clear()
            if (now := conditions()).can_pay:
                await self._guess_on(now, limit, send)
            await self._has_news.wait()

    async def _guess_on(self, now: Conditions, limit: Callable[[], int], send: Callable[[list[int]], None]) -> None:
        least = now.least_odds(BATCHED_COST if self._drafter.is_free else LONE_COST)
        while len(self._open) < MAX_DEPTH and len(self._sequence) < limit() and self._is_worth_guessing(least):
            self._tried_at, length = len(self._ids), len(self._sequence)
            before = self._sequence if self._drafter.is_free else list(self._sequence)
            guess = await self._drafter.guess(before, len(self._ids))
            if guess is None or guess.token >= self._vocab_size:
                break
            if before is self._sequence or before == self._sequence[:length]:
                if len(self._sequence) > length:  # the token came first
                    self._odds.note(guess.grade, self._sequence[length] == guess.token)
                    continue
                self._sequence.append(guess.token)
                self._open.append(_Open(guess.grade))
            if not self._drafter.is_free:
                self._send(now, send)
        self._send(now, send)

    def _is_worth_guessing(self, least: float) -> bool:
        if not self._open and (self._drafter.is_free or len(self._ids) >= self._tried_at + PROBE_EVERY):
            return True  # if only to learn the odds
        chance = math.prod(self._odds.of(guess.grade) for guess in self._open)
        return chance * (1 if self._drafter.is_free else self._odds.of()) >= least

    def _send(self, now: Conditions, send: Callable[[list[int]], None]) -> None:
        chance, new, count = 1.0, 0, 0
        for guess in self._open:
            chance *= self._odds.of(guess.grade)
            if not guess.is_sent:
                if chance < now.least_odds(BATCHED_COST if new else LONE_COST):
                    break
                guess.is_sent, new = True, new + 1
            count += 1
        if new:
            self.sent += new
            send(self._sequence[len(self._ids) :][:count])
