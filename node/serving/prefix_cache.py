"""What finished sessions computed, kept so that a chat's next turn computes only its new tokens.

An entry serves only the client that made it, so nobody can tell by timing what another has asked.
"""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec.structs import replace

from layerswarm.common.sequences import agreement
from layerswarm.node.serving.sealer import SealedPrefix
from layerswarm.protocol.messages import HopKey

Cache = TypeVar("Cache")

KEEP_S = 900.0
MAX_ENTRIES = 256


@dataclass(frozen=True, eq=False)
class Prefix(Generic[Cache]):
    """The positions that one hop had computed when its session ended, with their KV cache."""

    key: HopKey
    ids: tuple[int, ...]  # these three have one item for each position
    digests: tuple[bytes, ...]
    outputs: tuple[bytes, ...]
    cache: Cache
    size_bytes: int
    sealed: SealedPrefix

    def cut(self, length: int) -> "Prefix[Cache]":
        return dataclasses.replace(
            self, ids=self.ids[:length], digests=self.digests[:length], outputs=self.outputs[:length]
        )


class PrefixCache(Generic[Cache]):
    """Prefixes by client and range of layers, kept in whatever memory live sessions leave."""

    def __init__(self) -> None:
        self._used_at: dict[Prefix[Cache], float] = {}  # least recently used first
        self.size_bytes = 0

    def _entries_for(self, key: HopKey) -> list[Prefix[Cache]]:
        return [entry for entry in reversed(self._used_at) if replace(entry.key, session=key.session) == key]

    def find(self, key: HopKey, ids: Sequence[int], now: float) -> Prefix[Cache] | None:
        """Return the longest stored beginning of these ids. Its digests have the last word.

        A session's own entry comes first: activations that a client uploads all have the same ids.
        """
        lengths = {entry: agreement(entry.ids, ids) for entry in self._entries_for(key)}
        best = max(lengths, key=lambda entry: (entry.key == key, lengths[entry]), default=None)
        if best is None or lengths[best] == 0:
            return None
        del self._used_at[best]
        self._used_at[best] = now
        return best.cut(lengths[best])

    def add(self, new: Prefix[Cache], now: float) -> None:
        for old in self._entries_for(new.key):
            shorter = min(len(old.digests), len(new.digests))
            if old.digests[shorter - 1] == new.digests[shorter - 1]:  # running hashes: one begins with the other
                if shorter < len(old.digests):
                    return
                self._remove(old)
        self._used_at[new] = now
        self.size_bytes += new.size_bytes

    def shrink(self, room_bytes: int, now: float) -> None:
        """Drop what is stale, and then the least recently used of the client that has most, until the rest fits."""
        while self._used_at:
            oldest = next(iter(self._used_at))
            if self._used_at[oldest] + KEEP_S > now:
                break
            self._remove(oldest)
        while self._used_at and (self.size_bytes > room_bytes or len(self._used_at) > MAX_ENTRIES):
            lacks_room = self.size_bytes > room_bytes
            held = Counter[str]()
            for entry in self._used_at:
                held[entry.key.client] += entry.size_bytes if lacks_room else 1
            greediest = held.most_common(1)[0][0]
            self._remove(next(entry for entry in self._used_at if entry.key.client == greediest))

    def _remove(self, entry: Prefix[Cache]) -> None:
        del self._used_at[entry]
        self.size_bytes -= entry.size_bytes
