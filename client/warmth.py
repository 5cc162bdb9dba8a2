"""Which route probably still holds the start of a prompt in its prefix caches."""

from collections import deque
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from layerswarm.routing.route import Route

REMEMBERED_STREAMS = 64
KEEP_S = 900.0
MIN_SHARED_TOKENS = 48  # fewer, such as a template's opening, save too little to give up a faster route for


class Warmth:
    def __init__(self) -> None:
        self._streams: deque[tuple[NDArray[np.int32], Route, float]] = deque(maxlen=REMEMBERED_STREAMS)

    def remember(self, ids: Sequence[int], route: Route, now: float) -> None:
        self._streams.appendleft((np.array(ids, np.int32), route, now))

    def route_for(self, prompt: Sequence[int], now: float) -> Route:
        ids = np.array(prompt, np.int32)
        best: Route = ()
        most = MIN_SHARED_TOKENS - 1
        for earlier, route, ended_at in self._streams:
            length = min(len(earlier), len(ids))
            shared = int(np.append(earlier[:length] != ids[:length], True).argmax())
            if shared > most and now < ended_at + KEEP_S:
                best, most = route, shared
        return best
