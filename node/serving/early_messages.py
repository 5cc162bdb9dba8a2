"""Messages from a predecessor that outran the client's `Open`."""

from collections import Counter
from typing import NamedTuple

from layerswarm.protocol.messages import HopKey, Resume, Step
from layerswarm.protocol.transport.link import Link

KEEP_S = 10.0
MAX_BYTES = 16 << 20


class _Held(NamedTuple):
    link: Link
    message: Step | Resume
    since: float
    size_bytes: int


def _size_bytes(message: Step | Resume) -> int:
    size = 1024
    if isinstance(message, Step):
        size += 40 * len(message.ids) + sum(map(len, message.seals))
        tensors = [message.activations, *(each.activations for each in message.runner_ups)]
        size += sum(len(tensor.values) for tensor in tensors if tensor is not None)
    return size


class EarlyMessages:
    """What does not fit is dropped, from whoever sent most. The client sees that a step never came, and recovers."""

    def __init__(self) -> None:
        self._held: dict[HopKey, list[_Held]] = {}
        self._bytes_by_sender = Counter[str]()
        self._size_bytes = 0

    def hold(self, link: Link, message: Step | Resume, now: float) -> None:
        size = _size_bytes(message)
        while self._size_bytes + size > MAX_BYTES:
            sender, most = self._bytes_by_sender.most_common(1)[0]
            if most <= self._bytes_by_sender[link.peer_id] + size:
                return
            self.take(self._oldest_key_of(sender))
        self._held.setdefault(message.key, []).append(_Held(link, message, now, size))
        self._bytes_by_sender[link.peer_id] += size
        self._size_bytes += size

    def _oldest_key_of(self, sender: str) -> HopKey:
        return next(key for key, held in self._held.items() if any(each.link.peer_id == sender for each in held))

    def take(self, key: HopKey) -> list[tuple[Link, Step | Resume]]:
        taken = self._held.pop(key, [])
        for held in taken:
            self._bytes_by_sender[held.link.peer_id] -= held.size_bytes
            self._size_bytes -= held.size_bytes
        return [(held.link, held.message) for held in taken]

    def expire(self, now: float) -> None:
        stale = [key for key, held in self._held.items() if held[-1].since + KEEP_S < now]
        for key in stale:
            self.take(key)
        self._bytes_by_sender = +self._bytes_by_sender  # without the senders that have nothing held
