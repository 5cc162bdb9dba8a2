"""Which grammar worker serves which request. It is pure.

A grammar that is new or has been slow may stall or end its worker. Such requests keep away from the workers of
running streams and never take them all, so that a bad grammar delays only itself and other new ones.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

MAX_WORKERS = 4
MAX_RISKY = 2
SERVING_S = 5.0  # a worker that gave a quick mask so lately has a running stream


@dataclass(frozen=True)
class WorkerState:
    """What the choice needs to know of one worker."""

    activity: Literal["starting", "idle", "quick", "risky"]
    quick_age_s: float  # since its last quick request


@dataclass(frozen=True)
class Ask:
    """What the choice needs to know of one request."""

    is_risky: bool
    home: int | None  # the worker that holds its grammar
    may_move: bool  # it has waited for that worker as long as compiling elsewhere would take


def assign(ask: Ask, workers: Sequence[WorkerState]) -> int | Literal["start", "wait"]:
    """Return the index of the worker to use now. Otherwise, say whether to start another meanwhile."""
    activities = [worker.activity for worker in workers]
    if ask.is_risky and activities.count("risky") >= MAX_RISKY:
        return "wait"
    idle = [index for index, activity in enumerate(activities) if activity == "idle"]
    if ask.home is not None and ask.home in idle:
        return ask.home
    if ask.home is not None and not ask.may_move:
        return "wait"
    idle.sort(key=lambda index: workers[index].quick_age_s)
    if idle and not ask.is_risky:
        return idle[0]
    if idle and workers[idle[-1]].quick_age_s > SERVING_S:
        return idle[-1]
    if "starting" in activities:
        return "wait"
    if len(workers) < MAX_WORKERS:
        return "start"
    return idle[-1] if idle else "wait"
