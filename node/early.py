"""Messages from a predecessor that outran the client's `Open`."""

from typing import NamedTuple

from layerswarm.protocol.link import Link
from layerswarm.protocol.messages import HopKey, Resume, Step

KEEP_S = 10.0
MAX_BYTES = 16 << 20


class _Held(NamedTuple):
    link: Link
    message: Step | Resume
    since: float
    size_bytes: int


class EarlyMessages:
    """What does not fit is dropped. The client then sees a step that never arrived, and recovers."""

    def __init__(self) -> None:
        self._held: dict[HopKey, list[_Held]] = {}
        self._size_bytes = 0

    def hold(self, link: Link, message: Step | Resume, now: float) -> None:
        size = 1024
        if isinstance(message, Step):
            size += 40 * len(message.ids) + (len(message.activations.values) if message.activations else 0)
        if self._size_bytes + size <= MAX_BYTES:
            self._held.setdefault(message.key, []).append(_Held(link, message, now, size))
            self._size_bytes += size

    def take(self, key: HopKey) -> list[tuple[Link, Step | Resume]]:
        taken = self._held.pop(key, [])
        self._size_bytes -= sum(held.size_bytes for held in taken)
        return [(held.link, held.message) for held in taken]

    def expire(self, now: float) -> None:
        for key in [key for key, held in self._held.items() if held[-1].since + KEEP_S < now]:
            self.take(key)
