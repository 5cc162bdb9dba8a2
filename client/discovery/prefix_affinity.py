"""Which route probably still holds the start of a prompt in its prefix caches."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from layerswarm.common.sequences import agreement
from layerswarm.node.serving.prefix_cache import KEEP_S
from layerswarm.routing.route import Route

REMEMBERED_STREAMS = 64


class CachedPrefix(NamedTuple):
    """A route that has lately computed so many leading tokens of a prompt."""

    route: Route
    tokens: int


class PrefixAffinity:
    """Remembers a client's last streams, so that a prompt which begins like one can return to its nodes."""

    def __init__(self) -> None:
        self._streams: deque[tuple[tuple[int, ...], Route, float]] = deque(maxlen=REMEMBERED_STREAMS)

    def remember(self, ids: Sequence[int], route: Route, now: float) -> None:
        self._streams.appendleft((tuple(ids), route, now))

    def find(self, prompt: Sequence[int], now: float) -> CachedPrefix | None:
        ids = tuple(prompt)
        recent = (
            CachedPrefix(route, agreement(old, ids)) for old, route, at in self._streams if route and now < at + KEEP_S
        )
        return max((prefix for prefix in recent if prefix.tokens), key=lambda prefix: prefix.tokens, default=None)
