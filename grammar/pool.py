"""The grammar workers of one model. They start when they are needed, and any thread may borrow one."""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from layerswarm.common.errors import SwarmError
from layerswarm.grammar.assignment import Ask, WorkerState, assign
from layerswarm.grammar.ipc import Vocabulary
from layerswarm.grammar.rules import GrammarError

if TYPE_CHECKING:
    from layerswarm.grammar.process import WorkerProcess

# With the time that the request itself may take, this stays below the time after which a node counts as stalled.
MAX_QUEUE_S = 10.0
_LOOK_S = 0.05


class PoolBusyError(SwarmError):
    """No grammar worker became free in time."""


@dataclass(eq=False)
class _Waiter:
    is_risky: bool
    home: WorkerProcess | None
    may_move_at: float
    worker: WorkerProcess | None = None
    error: SwarmError | None = None
    is_answered: threading.Event = field(default_factory=threading.Event)


@dataclass
class _Slot:
    borrower: _Waiter | None = None
    quick_at: float = -math.inf


class WorkerPool:
    """Lends workers in the order of asking, as far as `assign` allows."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary = vocabulary
        self._slots: dict[WorkerProcess, _Slot] = {}
        self._waiters: list[_Waiter] = []
        self._is_closed = False
        self._lock = threading.Lock()

    @contextmanager
    def borrow(self, home: WorkerProcess | None, patience_s: float, *, is_risky: bool) -> Iterator[WorkerProcess]:
        """Wait up to `patience_s` for the worker `home`, and then for any."""
        waiter = _Waiter(is_risky, home, time.monotonic() + patience_s)
        try:
            yield self._wait_for_worker(waiter)
        finally:
            with self._lock:
                if waiter in self._waiters:
                    self._waiters.remove(waiter)
                if waiter.worker in self._slots:
                    self._slots[waiter.worker].borrower = None
            self._dispatch()

    def _wait_for_worker(self, waiter: _Waiter) -> WorkerProcess:
        with self._lock:
            self._waiters.append(waiter)
        # Counting the looks means that time for which this machine slept is no waiting.
        for _ in range(round(MAX_QUEUE_S / _LOOK_S)):
            self._dispatch()
            if waiter.is_answered.wait(_LOOK_S):
                break
        if waiter.worker is None:
            raise waiter.error or PoolBusyError("Other schemas and grammars keep every worker busy. Try again soon.")
        return waiter.worker

    def _dispatch(self) -> None:
        with self._lock:
            try:
                self._drop_ended()
                self._serve_waiters()
            except SwarmError as error:
                for waiter in self._waiters:
                    waiter.error = error
                    waiter.is_answered.set()
                self._waiters.clear()

    def _drop_ended(self) -> None:
        if self._is_closed:
            raise SwarmError("The swarm was closed before the work ended.")
        for worker in [each for each in self._slots if not each.is_alive]:
            del self._slots[worker]
            if worker.start_error is not None and not self._slots:
                raise GrammarError(worker.start_error)

    def _serve_waiters(self) -> None:
        now = time.monotonic()
        workers, states = self._survey(now)
        for waiter in list(self._waiters):
            home = workers.index(waiter.home) if waiter.home in workers else None
            choice = assign(Ask(waiter.is_risky, home, now >= waiter.may_move_at), states)
            if choice == "wait":
                continue
            if choice == "start":
                self._start_worker()
            else:
                self._lend(workers[choice], waiter, now)
            workers, states = self._survey(now)

    def _start_worker(self) -> None:
        from layerswarm.grammar.process import WorkerProcess  # a client that uses no grammar needs no psutil

        self._slots[WorkerProcess(self._vocabulary(), self._dispatch)] = _Slot()

    def _survey(self, now: float) -> tuple[list[WorkerProcess], list[WorkerState]]:
        states = []
        for worker, slot in self._slots.items():
            age_s = now - slot.quick_at
            if slot.borrower is not None:
                states.append(WorkerState("risky" if slot.borrower.is_risky else "quick", age_s))
            else:
                states.append(WorkerState("idle" if worker.is_ready else "starting", age_s))
        return list(self._slots), states

    def _lend(self, worker: WorkerProcess, waiter: _Waiter, now: float) -> None:
        slot = self._slots[worker]
        slot.borrower = waiter
        if not waiter.is_risky:
            slot.quick_at = now
        self._waiters.remove(waiter)
        waiter.worker = worker
        waiter.is_answered.set()

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            for worker in self._slots:
                worker.stop()
        self._dispatch()
