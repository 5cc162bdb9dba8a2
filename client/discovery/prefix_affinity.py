"""Which route probably still holds the start of a prompt in its prefix caches."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from layerswarm.node.serving.prefix_cache import KEEP_S
from layerswarm.routing.route import Route

REMEMBERED_STREAMS = 64


class CachedPrefix(NamedTuple):
    """A route that has lately computed so many leading tokens of a prompt."""

    route: Route
    tokens: int


class _Remembered(NamedTuple):
    ids: NDArray[np.int32]  # as Python's integers, long streams would take nine times the memory
    route: Route
    ended_at: float


def _shared_tokens(one: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    shorter = min(len(one), len(other))
    differs = one[:shorter] != other[:shorter]
    return int(differs.argmax()) if differs.any() else shorter


class PrefixAffinity:
    """Remembers a client's last streams, so that a prompt which begins like one can return to its nodes."""

    def __init__(self) -> None:
        self._streams: deque[_Remembered] = deque(maxlen=REMEMBERED_STREAMS)

    def remember(self, ids: Sequence[int], route: Route, now: float) -> None:
        if route:
            self._streams.appendleft(_Remembered(np.array(ids, np.int32), route, now))

    def find(self, prompt: Sequence[int], now: float) -> CachedPrefix | None:
        """Of streams that share equally many tokens, the latest counts."""
        ids = np.array(prompt, np.int32)
        recent = (each for each in self._streams if now < each.ended_at + KEEP_S)
        prefixes = (CachedPrefix(each.route, _shared_tokens(each.ids, ids)) for each in recent)
        return max((prefix for prefix in prefixes if prefix.tokens), key=lambda prefix: prefix.tokens, default=None)
