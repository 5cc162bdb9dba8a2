"""The routing table: k-buckets of contacts, by XOR distance."""

import heapq
import random
from collections import Counter

from layerswarm.protocol.messages import Contact

K = 20
PEERS_PER_SUBNET = 2
ID_BITS = 256


def distance(one: str, other: str) -> int:
    return int(one, 16) ^ int(other, 16)


class Table:
    """Kademlia's routing table, with a replacement cache (the reserve) for each bucket.

    A full bucket keeps its old contacts, which are the likeliest to stay, and holds newcomers in reserve. But a subnet
    has a right to only `PEERS_PER_SUBNET` places. It holds more only while no other wants them.
    """

    def __init__(self, own_id: str) -> None:
        self._own_id = own_id
        self._buckets: dict[int, dict[str, Contact]] = {}  # each from least to most recently seen
        self._reserves: dict[int, dict[str, Contact]] = {}
        self._subnets: dict[str, str] = {}  # by peer id

    def _index(self, peer_id: str) -> int:
        return distance(self._own_id, peer_id).bit_length() - 1

    def see(self, contact: Contact, subnet: str = "") -> None:
        if contact.peer_id == self._own_id or not contact.addresses:
            return
        index = self._index(contact.peer_id)
        bucket = self._buckets.setdefault(index, {})
        self._subnets[contact.peer_id] = subnet
        if contact.peer_id not in bucket and len(bucket) >= K:
            surplus = self._surplus(bucket, subnet)
            if surplus is None:
                bucket = self._reserves.setdefault(index, {})
            else:
                self._evict(bucket, surplus)
        self._reserves.get(index, {}).pop(contact.peer_id, None)
        bucket.pop(contact.peer_id, None)
        bucket[contact.peer_id] = contact
        if len(bucket) > K:
            stalest = self._surplus(bucket, None) or next(iter(bucket))
            self._evict(bucket, stalest)

    def _evict(self, bucket: dict[str, Contact], peer_id: str) -> None:
        del bucket[peer_id]
        del self._subnets[peer_id]

    def _surplus(self, bucket: dict[str, Contact], newcomer_subnet: str | None) -> str | None:
        """Return the stalest peer of the subnet with the most, if that is over its limit and well ahead."""
        counts = Counter(self._subnets[peer_id] for peer_id in bucket)
        subnet, most = counts.most_common(1)[0]
        with_newcomer = 0 if newcomer_subnet is None else counts[newcomer_subnet] + 1
        if most <= max(PEERS_PER_SUBNET, with_newcomer):
            return None
        return next(peer_id for peer_id in bucket if self._subnets[peer_id] == subnet)

    def drop(self, contact: Contact) -> None:
        """Forget a contact that failed, unless the peer has since been seen at other addresses."""
        index = self._index(contact.peer_id)
        bucket = self._buckets.get(index, {})
        reserve = self._reserves.get(index, {})
        if reserve.get(contact.peer_id) == contact:
            self._evict(reserve, contact.peer_id)
        elif bucket.get(contact.peer_id) == contact:
            self._evict(bucket, contact.peer_id)
            if reserve:
                peer_id, newest = reserve.popitem()
                bucket[peer_id] = newest

    def forget(self, peer_id: str) -> None:
        index = self._index(peer_id)
        for buckets in (self._reserves, self._buckets):
            contact = buckets.get(index, {}).get(peer_id)
            if contact is not None:
                self.drop(contact)

    def closest(self, target: str, count: int = K) -> list[Contact]:
        contacts = (contact for bucket in self._buckets.values() for contact in bucket.values())
        return heapq.nsmallest(count, contacts, key=lambda contact: distance(contact.peer_id, target))

    def refresh_targets(self, rng: random.Random) -> list[str]:
        """Return our own id, and a random id in each bucket that a lookup of our own id does not cover."""
        neighbours = self.closest(self._own_id)
        first = self._index(neighbours[-1].peer_id) if len(neighbours) == K else ID_BITS
        offsets = [1 << index | rng.getrandbits(index) for index in range(first, ID_BITS)]
        return [f"{int(self._own_id, 16) ^ offset:064x}" for offset in [0, *offsets]]

    def __contains__(self, contact: Contact) -> bool:
        bucket = self._buckets.get(self._index(contact.peer_id), {})
        return bucket.get(contact.peer_id) == contact

    def __len__(self) -> int:
        return sum(map(len, self._buckets.values()))
