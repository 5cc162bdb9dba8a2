"""Signed records, and the store in which a peer holds them for others."""

from dataclasses import dataclass
from functools import lru_cache

import msgspec

from layerswarm.protocol.codec import decode_as
from layerswarm.protocol.errors import PeerError
from layerswarm.protocol.identity import Identity, is_signed_by, peer_id_of
from layerswarm.protocol.messages import RECORDS_PER_REPLY, Count, Digest, Record

TTL_S = 120.0
MAX_RECORDS = 20_000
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
    record = Record(identity.public_key, payload, identity.key.sign(_DOMAIN + payload))
    return Entry(identity.peer_id, key, sequence, value, record)


@lru_cache(maxsize=1024)  # a node reads the same offers every few seconds
def verify(record: Record) -> Entry:
    if not is_signed_by(record.public_key, record.signature, _DOMAIN + record.payload):
        raise PeerError("sent a record with a false signature")
    payload = decode_as(_Payload, record.payload)
    return Entry(peer_id_of(record.public_key), payload.key, payload.sequence, payload.value, record)


class RecordStore:
    def __init__(self) -> None:
        self._entries: dict[str, dict[str, Entry]] = {}  # by key, then by signer
        self._expiries: dict[tuple[str, str], float] = {}  # by key and signer, soonest first
        self._key_counts: dict[str, int] = {}  # by signer

    def put(self, entry: Entry, now: float) -> bool:
        """Keep an entry unless it is no newer than the one held, or there is no room."""
        self._expire(now)
        held = self._entries.get(entry.key, {}).get(entry.signer)
        if held is None:
            key_count = self._key_counts.get(entry.signer, 0)
            if len(self._expiries) >= MAX_RECORDS or key_count >= MAX_KEYS_PER_SIGNER:
                return False
            self._key_counts[entry.signer] = key_count + 1
        elif held.sequence >= entry.sequence:
            return False
        self._entries.setdefault(entry.key, {})[entry.signer] = entry
        self._expiries.pop((entry.key, entry.signer), None)
        self._expiries[entry.key, entry.signer] = now + TTL_S
        return True

    def get(self, key: str, now: float) -> list[Entry]:
        self._expire(now)
        return list(self._entries.get(key, {}).values())

    def page(self, key: str, after: str | None, now: float) -> tuple[Record, ...]:
        later = sorted((e for e in self.get(key, now) if e.signer > (after or "")), key=lambda entry: entry.signer)
        return tuple(entry.record for entry in later[:RECORDS_PER_REPLY])

    def _expire(self, now: float) -> None:
        while self._expiries and next(iter(self._expiries.values())) <= now:
            key, signer = next(iter(self._expiries))
            del self._expiries[key, signer], self._entries[key][signer]
            self._key_counts[signer] -= 1
            if not self._entries[key]:
                del self._entries[key]
            if not self._key_counts[signer]:
                del self._key_counts[signer]
