"""What finished sessions computed, kept so that a chat's next turn computes only its new tokens.

An entry serves only the client that made it, so nobody can tell by timing what another has asked.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from layerswarm.protocol.messages import HopKey

Cache = TypeVar("Cache")

KEEP_S = 900.0
MAX_ENTRIES = 256


@dataclass(frozen=True, eq=False)
class Prefix(Generic[Cache]):
    key: HopKey
    digests: Sequence[bytes]
    outputs: Sequence[bytes]
    cache: Cache
    size_bytes: int

    def shared_length(self, key: HopKey, digests: Sequence[bytes], limit: int) -> int:
        if (key.client, key.start, key.stop) != (self.key.client, self.key.start, self.key.stop):
            return 0
        positions = range(min(limit, len(self.outputs)))
        # Running hashes agree up to some position, and nowhere after it.
        return bisect.bisect_left(positions, True, key=lambda position: digests[position] != self.digests[position])


class Prefixes(Generic[Cache]):
    def __init__(self) -> None:
        self._used_at: dict[Prefix[Cache], float] = {}  # least recently used first
        self.size_bytes = 0

    def find(self, key: HopKey, digests: Sequence[bytes], limit: int, now: float) -> tuple[Prefix[Cache], int] | None:
        """Return the entry that shares most positions with these inputs, up to `limit`, and how many."""
        matches = ((entry, entry.shared_length(key, digests, limit)) for entry in self._used_at)
        best = max(matches, key=lambda match: match[1], default=None)
        if best is None or best[1] == 0:
            return None
        del self._used_at[best[0]]
        self._used_at[best[0]] = now
        return best

    def add(self, new: Prefix[Cache], now: float) -> None:
        for old in list(self._used_at):
            shared = old.shared_length(new.key, new.digests, len(new.outputs))
            if shared == len(old.outputs):
                self._remove(old)
            elif shared == len(new.outputs):
                return
        self._used_at[new] = now
        self.size_bytes += new.size_bytes

    def shrink(self, room_bytes: int, now: float) -> None:
        """Drop what is stale, and then the least recently used until the rest fits."""
        while self._used_at:
            oldest, used_at = next(iter(self._used_at.items()))
            if self.size_bytes <= room_bytes and len(self._used_at) <= MAX_ENTRIES and now < used_at + KEEP_S:
                return
            self._remove(oldest)

    def _remove(self, entry: Prefix[Cache]) -> None:
        del self._used_at[entry]
        self.size_bytes -= entry.size_bytes
