"""Signed records, and the store in which a peer holds them for others."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec

from layerswarm.common.errors import PeerError
from layerswarm.protocol.codec import decode_as
from layerswarm.protocol.identity.keys import Identity, is_signed_by, peer_id_of
from layerswarm.protocol.messages import RECORDS_PER_REPLY, Count, Digest, Record

TTL_S = 120.0
MAX_RECORDS = 20_000
PLACE_BYTES = 2048
MAX_KEYS_PER_SIGNER = 16
_DOMAIN = b"layerswarm record 1\0"  # keeps a record's signature from passing as any other


class _Payload(msgspec.Struct):
    key: Digest
    sequence: Count
    value: bytes


@dataclass(frozen=True, slots=True)
class Entry:
    """A record whose signature is good. An empty value withdraws the signer's earlier ones."""

    signer: str
    key: str
    sequence: int
    value: bytes
    record: Record


def sign(identity: Identity, key: str, sequence: int, value: bytes) -> Entry:
    payload = msgspec.msgpack.encode(_Payload(key, sequence, value))
    record = Record(identity.public_key, payload, identity.sign(_DOMAIN + payload))
    return Entry(identity.peer_id, key, sequence, value, record)


@lru_cache(maxsize=1024)  # a node reads the same offers every few seconds
def verify(record: Record) -> Entry:
    if not is_signed_by(record.public_key, record.signature, _DOMAIN + record.payload):
        raise PeerError("sent a record with a false signature")
    payload = decode_as(_Payload, record.payload)
    return Entry(peer_id_of(record.public_key), payload.key, payload.sequence, payload.value, record)


class _Held(NamedTuple):
    until: float
    origin: str
    places: int


class RecordStore:
    """Holds records until they expire. Each takes one of `MAX_RECORDS` places for each `PLACE_BYTES` begun."""

    def __init__(self, places_per_origin: int = MAX_RECORDS) -> None:
        self._places_per_origin = places_per_origin
        self._entries: dict[str, dict[str, Entry]] = {}  # by key, then by signer
        self._held: dict[tuple[str, str], _Held] = {}  # by key and signer, the soonest to expire first
        self._key_counts = Counter[str]()  # by signer
        self._places = Counter[str]()  # by origin
        self._places_in_all = 0

    def put(self, entry: Entry, now: float, origin: str = "") -> bool:
        """Keep an entry unless it is no newer than the one held, or there is no room."""
        self._expire(now)
        old = self._held.get((entry.key, entry.signer))
        places = math.ceil(len(entry.record.payload) / PLACE_BYTES)
        if old is None and self._key_counts[entry.signer] >= MAX_KEYS_PER_SIGNER:
            return False
        if old is not None and self._entries[entry.key][entry.signer].sequence >= entry.sequence:
            return False
        if not self._fits(places, origin, old):
            return False
        if old is not None:
            self._remove(entry.key, entry.signer)
        self._entries.setdefault(entry.key, {})[entry.signer] = entry
        self._held[entry.key, entry.signer] = _Held(now + TTL_S, origin, places)
        self._key_counts[entry.signer] += 1
        self._places[origin] += places
        self._places_in_all += places
        return True

    def _fits(self, places: int, origin: str, replaced: _Held | None) -> bool:
        in_all = self._places_in_all + places
        at_origin = self._places[origin] + places
        if replaced is not None:
            in_all -= replaced.places
            if replaced.origin == origin:
                at_origin -= replaced.places
        return in_all <= MAX_RECORDS and at_origin <= self._places_per_origin

    def get(self, key: str, now: float) -> list[Entry]:
        self._expire(now)
        return list(self._entries.get(key, {}).values())

    def page(self, key: str, after: str | None, now: float) -> tuple[Record, ...]:
        later = [entry for entry in self.get(key, now) if entry.signer > (after or "")]
        later.sort(key=lambda entry: entry.signer)
        return tuple(entry.record for entry in later[:RECORDS_PER_REPLY])

    def _expire(self, now: float) -> None:
        while self._held:
            key, signer = next(iter(self._held))
            if self._held[key, signer].until > now:
                return
            self._remove(key, signer)

    def _remove(self, key: str, signer: str) -> None:
        held = self._held.pop((key, signer))
        del self._entries[key][signer]
        if not self._entries[key]:
            del self._entries[key]
        self._places_in_all -= held.places
        _count_down(self._key_counts, signer, 1)
        _count_down(self._places, held.origin, held.places)


def _count_down(counts: Counter[str], name: str, amount: int) -> None:
    counts[name] -= amount
    if not counts[name]:
        del counts[name]
