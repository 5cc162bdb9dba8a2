"""The routing table: k-buckets of contacts, by XOR distance."""

import heapq
import random

from layerswarm.protocol.messages import Contact

K = 20
ID_BITS = 256


def distance(one: str, other: str) -> int:
    return int(one, 16) ^ int(other, 16)


class Table:
    """A full bucket keeps its old contacts, which are the likeliest to stay, and holds newcomers in reserve."""

    def __init__(self, own_id: str) -> None:
        self._own_id = own_id
        self._buckets: dict[int, dict[str, Contact]] = {}  # each from least to most recently seen
        self._reserves: dict[int, dict[str, Contact]] = {}

    def _index(self, peer_id: str) -> int:
        return distance(self._own_id, peer_id).bit_length() - 1

    def see(self, contact: Contact) -> None:
        if contact.peer_id == self._own_id or not contact.addresses:
            return
        index = self._index(contact.peer_id)
        bucket = self._buckets.setdefault(index, {})
        if contact.peer_id not in bucket and len(bucket) >= K:
            bucket = self._reserves.setdefault(index, {})
        bucket.pop(contact.peer_id, None)
        bucket[contact.peer_id] = contact
        if len(bucket) > K:
            del bucket[next(iter(bucket))]

    def drop(self, contact: Contact) -> None:
        """Forget a contact that failed, unless the peer has since been seen at other addresses."""
        index = self._index(contact.peer_id)
        bucket, reserve = self._buckets.get(index, {}), self._reserves.get(index, {})
        reserve.pop(contact.peer_id, None)
        if bucket.get(contact.peer_id) == contact:
            del bucket[contact.peer_id]
            if reserve:
                peer_id, newest = reserve.popitem()
                bucket[peer_id] = newest

    def forget(self, peer_id: str) -> None:
        self.drop(self._buckets.get(self._index(peer_id), {}).get(peer_id, Contact(peer_id, ())))

    def closest(self, target: str, count: int = K) -> list[Contact]:
        contacts = (contact for bucket in self._buckets.values() for contact in bucket.values())
        return heapq.nsmallest(count, contacts, key=lambda contact: distance(contact.peer_id, target))

    def refresh_targets(self, rng: random.Random) -> list[str]:
        """Return our own id, and a random id in each bucket that a lookup of our own id does not cover."""
        neighbours = self.closest(self._own_id)
        first = self._index(neighbours[-1].peer_id) if len(neighbours) == K else ID_BITS
        offsets = [1 << index | rng.getrandbits(index) for index in range(first, ID_BITS)]
        return [f"{int(self._own_id, 16) ^ offset:064x}" for offset in [0, *offsets]]

    def __len__(self) -> int:
        return sum(map(len, self._buckets.values()))
