"""When to ask the hub again: after as long as it says, or else after pauses that double."""

import logging
import math
import re
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import TypeVar
from weakref import WeakKeyDictionary

from layerswarm.common.stopping import check_stop

log = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_PAUSE_S = 0.25
LONGEST_PAUSE_S = 5.0
MAX_WAIT_S = 600.0  # two of the hub's five-minute windows
_STOP_CHECK_S = 0.5  # on Windows, Ctrl-C cannot interrupt a longer wait

_stop = ContextVar[threading.Event]("stop")
_announced_until = WeakKeyDictionary[threading.Event, float]()  # by a job's stop, so that its threads speak once
_announcing = threading.Lock()


@contextmanager
def stopped_by(stop: threading.Event) -> Iterator[None]:
    """In this block, setting `stop` ends a model's wait for the hub with `StoppedError`."""
    previous = _stop.set(stop)
    try:
        yield
    finally:
        _stop.reset(previous)


async def run_stoppably(compute: Callable[[Callable[[], T]], Awaitable[T]], work: Callable[[], T]) -> T:
    """Do work on another thread. Cancelling this call ends the work's wait for the hub."""
    stop = threading.Event()
    try:
        return await compute(stopped_by(stop)(work))
    finally:
        stop.set()


def current_stop() -> threading.Event:
    return _stop.get(threading.Event())


class TransientError(Exception):
    """A request failed in a way that another try may mend. Its text is the reason, as a clause."""

    def __init__(self, reason: str, status: int | None = None, retry_after_s: float | None = None) -> None:
        super().__init__(reason)
        self.status = status  # None if no answer came
        self.retry_after_s = retry_after_s


def read_retry_after(headers: Mapping[str, str], now: float) -> float | None:
    """Return the longest wait that `Retry-After` or a used-up quota in `RateLimit` asks for."""
    waits = []
    named = headers.get("retry-after", "").strip()
    if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", named):
        waits.append(float(named))
    else:
        until = _read_date(named)
        if until is not None:
            sent_at = _read_date(headers.get("date", "")) or now  # this machine's clock may be wrong
            waits.append(max(0.0, until - sent_at))
    for quota in headers.get("ratelimit", "").split(","):
        parameters = dict(re.findall(r";\s*([rt])\s*=\s*([0-9]{1,12})", quota))
        if parameters.get("r") == "0" and "t" in parameters:
            waits.append(float(parameters["t"]))
    return max(waits, default=None)


def _read_date(text: str) -> float | None:
    with suppress(ValueError, OverflowError):
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return None


class Backoff:
    """The pauses in one run of failures. A wait that the hub asks for uses up `max_wait_s` instead of a try."""

    def __init__(self, stop: threading.Event, tries: int, max_wait_s: float = MAX_WAIT_S) -> None:
        self._stop = stop
        self._tries = tries
        self._max_wait_s = max_wait_s
        self.reset()

    def reset(self) -> None:
        self.failures = 0
        self._waited_s = 0.0
        self._next_pause_s = FIRST_PAUSE_S

    def pause(self, error: TransientError) -> None:
        """Return when the next try is due, or raise the error if there is to be none."""
        pause_s = self._next_pause_s
        self._next_pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
        if error.retry_after_s is None:
            self.failures += 1
            if self.failures >= self._tries:
                raise error
        else:
            pause_s = max(pause_s, error.retry_after_s)
            self._waited_s += pause_s
            if self._waited_s > self._max_wait_s:
                raise error
            self._announce(error, pause_s)
        while pause_s > 0:
            self._stop.wait(min(pause_s, _STOP_CHECK_S))
            check_stop(self._stop)
            pause_s -= _STOP_CHECK_S

    def _announce(self, error: TransientError, pause_s: float) -> None:
        with _announcing:
            until = time.monotonic() + pause_s
            if until - _announced_until.get(self._stop, -math.inf) >= min(pause_s, 2.0):
                log.warning("Waiting for the hub, for at most %.0f minutes in all: %s.", self._max_wait_s / 60, error)
                _announced_until[self._stop] = until

    def call(self, attempt: Callable[[], T]) -> T:
        while True:
            check_stop(self._stop)
            try:
                return attempt()
            except TransientError as error:
                self.pause(error)
