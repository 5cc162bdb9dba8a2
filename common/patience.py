"""Waiting for several peers without letting a frozen one hold up the rest."""

import asyncio
from typing import Generic, TypeVar

from layerswarm.common.stopwatch import Stopwatch

Key = TypeVar("Key")
Answer = TypeVar("Answer")

MIN_PATIENCE_S = 0.5
_SLOWER = 3  # a peer straggles when it takes this many times as long as the slowest that has answered


class Patience(Generic[Key, Answer]):
    """Watches tasks that give a false value on failure. Until one succeeds, it waits for as long as they take."""

    def __init__(self) -> None:
        self._stopwatch = Stopwatch()  # our own pause makes nobody a straggler
        self._now = self._stopwatch.elapsed_s
        self._running: dict[asyncio.Task[Answer], tuple[Key, float]] = {}
        self._grace_s: dict[asyncio.Task[Answer], float] = {}  # of those not yet reported as stragglers
        self._ended_at: dict[asyncio.Task[Answer], float] = {}
        self._slowest_s: float | None = None

    def add(self, key: Key, task: asyncio.Task[Answer], *, suspect: bool = False) -> None:
        """A suspect gets no longer than the others need."""
        self._running[task] = key, self._now()
        self._grace_s[task] = 0.0 if suspect else MIN_PATIENCE_S
        task.add_done_callback(lambda _: self._ended_at.setdefault(task, self._now()))

    @property
    def is_waiting(self) -> bool:
        return bool(self._grace_s)

    def _deadlines(self) -> dict[asyncio.Task[Answer], float]:
        if self._slowest_s is None:
            return {}
        fair_s = _SLOWER * self._slowest_s
        return {task: self._running[task][1] + max(grace_s, fair_s) for task, grace_s in self._grace_s.items()}

    async def wait(self) -> tuple[list[tuple[Key, Answer]], list[Key]]:
        """Wait for news, and return the new answers and the new stragglers."""
        deadline = min(self._deadlines().values(), default=None)
        timeout_s = None if deadline is None else max(deadline - self._now(), 0.001)
        with self._stopwatch:
            await asyncio.wait(self._running, timeout=timeout_s, return_when=asyncio.FIRST_COMPLETED)
        answers = []
        for task in [task for task in self._running if task.done()]:
            key, started_at = self._running.pop(task)
            self._grace_s.pop(task, None)
            if task.cancelled():
                continue
            answer = task.result()
            answers.append((key, answer))
            if answer:
                took_s = self._ended_at.get(task, self._now()) - started_at
                self._slowest_s = max(self._slowest_s or 0.0, took_s)
        overdue = [task for task, due in self._deadlines().items() if due <= self._now()]
        for task in overdue:
            del self._grace_s[task]
        return answers, [self._running[task][0] for task in overdue]
