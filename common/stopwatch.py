"""Timing that leaves out the time for which this process was frozen, asleep, or had its event loop blocked."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Self

TICK_S = 0.5
MAX_LAG_S = 0.5  # a timer that is later than this shows that the process did not run


class Stopwatch:
    """Inside `with`, it ticks on the event loop, and a tick that comes late counts only as long as it was meant to be.

    Outside, it follows the loop's clock. `on_limit` is called once `limit_s` have been counted.
    """

    def __init__(self, limit_s: float = float("inf"), on_limit: Callable[[], None] = lambda: None) -> None:
        self._loop = asyncio.get_running_loop()
        self._limit_s = limit_s
        self._on_limit = on_limit
        self._started_at = self._loop.time()
        self._paused_s = 0.0
        self._due_at = float("inf")  # of the next tick
        self._timer: asyncio.TimerHandle | None = None

    def __enter__(self) -> Self:
        self._schedule()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    @property
    def paused_s(self) -> float:
        lag_s = self._loop.time() - self._due_at
        return self._paused_s + (lag_s if lag_s > MAX_LAG_S else 0.0)

    def elapsed_s(self) -> float:
        return self._loop.time() - self._started_at - self.paused_s

    def _schedule(self) -> None:
        left_s = self._limit_s - self.elapsed_s()
        self._due_at = self._loop.time() + min(TICK_S, left_s)
        self._timer = self._loop.call_at(self._due_at, self._tick, left_s <= TICK_S)

    def _stop(self) -> None:
        self._paused_s = self.paused_s
        self._due_at = float("inf")
        if self._timer is not None:
            self._timer.cancel()

    def _tick(self, is_last: bool) -> None:
        self._stop()
        if is_last:
            self._on_limit()
        else:
            self._schedule()


@asynccontextmanager
async def awake_timeout(timeout_s: float) -> AsyncIterator[Stopwatch]:
    """Like `asyncio.timeout`, but our own pause is not held against whomever we wait for."""

    def expire() -> None:
        # What arrived during a pause has yet to be read.
        grace_s = TICK_S if stopwatch.paused_s else 0.0
        timeout.reschedule(asyncio.get_running_loop().time() + grace_s)

    async with asyncio.timeout(None) as timeout:
        with Stopwatch(timeout_s, expire) as stopwatch:
            yield stopwatch
