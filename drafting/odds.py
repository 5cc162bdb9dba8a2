"""How often draft tokens are right, and how often they must be to save more time than they cost. It is pure."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from layerswarm.drafting.drafters import GRADES

LONE_COST = 0.5  # of a draft token that takes a batch of its own, in tokens' compute
BATCHED_COST = 0.2  # of one that shares a batch
PROBE_EVERY = 32  # tokens; so often a drafter that has been of no use gets another try
HOPEFUL_PRIOR = 0.8  # for all grades together, since a drafter that is never asked can never show its worth
_USUAL_PRIORS = tuple((grade + 0.8) / (GRADES + 0.5) for grade in range(GRADES))
_PRIOR_TRIES = 4.0
_MEMORY = 0.98


class Odds:
    """How often draft tokens of each grade have been right lately. The last entry is for all grades together."""

    def __init__(self, priors: Sequence[float] = _USUAL_PRIORS) -> None:
        self._priors = [*priors, HOPEFUL_PRIOR]
        self._hits = [0.0] * (GRADES + 1)
        self._tries = [0.0] * (GRADES + 1)

    def note(self, grade: int, was_right: bool) -> None:
        for index in (grade, GRADES):
            self._hits[index] = _MEMORY * self._hits[index] + was_right
            self._tries[index] = _MEMORY * self._tries[index] + 1

    def of(self, grade: int = GRADES) -> float:
        return (self._hits[grade] + _PRIOR_TRIES * self._priors[grade]) / (self._tries[grade] + _PRIOR_TRIES)


def priced_compute_s(compute_s: float, row_bytes: int, uplinks_bytes_per_s: Sequence[float]) -> float:
    """Return what to count as a token's compute, so that a draft token also pays for its row on the thinnest uplink.

    Sharing a batch saves no bytes, so it pays for them in full even then. An uplink of 0 is not known.
    """
    thinnest = min(filter(None, uplinks_bytes_per_s), default=math.inf)
    return compute_s + row_bytes / thinnest / BATCHED_COST


class Conditions(NamedTuple):
    """What a draft token can save, and what it costs, on a route as it is now."""

    delay_s: float  # that a token spends between hops, which is what a right draft token saves
    compute_s: float  # of one token, as `priced_compute_s` counts it
    streams: int  # on the busiest hop; a wrong draft token holds up each of them

    def least_odds(self, cost: float) -> float:
        """Return the chance of being right at which a draft token of this cost breaks even."""
        if self.delay_s <= 0:
            return math.inf
        return cost * self.compute_s * max(1, self.streams) / self.delay_s

    @property
    def can_pay(self) -> bool:
        return self.least_odds(LONE_COST) < 1
