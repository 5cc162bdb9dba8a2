"""The nodes of one model in a private swarm, and which units each can give."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from layerswarm.common.errors import PeerError
from layerswarm.common.stopwatch import awake_timeout
from layerswarm.dht.kademlia import Dht
from layerswarm.dht.offers import find_offers
from layerswarm.protocol.messages import Contact, Describe, Description, Fingerprint, ListUnits, Offer, UnitList
from layerswarm.protocol.transport.peers import Peers

ANSWER_TIMEOUT_S = 8.0


class UnitKey(NamedTuple):
    """One packed unit of the model."""

    label: str  # a precision, or `gguf` for a file's own values
    unit: str


@dataclass(frozen=True)
class Member:
    """A node of the model. One that is too old to share has only an offer."""

    peer_id: str
    offer: Offer
    held: frozenset[UnitKey] = frozenset()
    coming: frozenset[UnitKey] = frozenset()
    source: str = ""  # "disk" or "hub"
    spare_room_bytes: int = 0
    shares: bool = True

    @property
    def contact(self) -> Contact:
        return Contact(self.peer_id, self.offer.addresses)

    def can_give(self, key: UnitKey) -> bool:
        return bool(self.source) or key in self.held


def encode_units(keys: Iterable[UnitKey], units: Sequence[str]) -> dict[str, bytes]:
    places = {unit: place for place, unit in enumerate(units)}
    bits: dict[str, int] = {}
    for label, unit in sorted(keys):
        bits[label] = bits.get(label, 0) | 1 << places[unit]
    return {label: number.to_bytes((number.bit_length() + 7) // 8, "little") for label, number in bits.items()}


def decode_units(sets: Mapping[str, bytes], units: Sequence[str]) -> frozenset[UnitKey]:
    numbers = {label: int.from_bytes(bits, "little") for label, bits in sets.items()}
    return frozenset(
        UnitKey(label, unit) for label in numbers for place, unit in enumerate(units) if numbers[label] >> place & 1
    )


class Survey:
    """Finds the other members in the DHT, and asks each what it has."""

    def __init__(self, peers: Peers, dht: Dht, fingerprint: Fingerprint, key: str, units: Sequence[str]) -> None:
        self._peers = peers
        self._dht = dht
        self._fingerprint = fingerprint
        self._key = key
        self._units = units
        self._last_seen: dict[str, Offer] = {}

    async def take(self) -> list[Member]:
        """Return those that answer, in the order of their ids."""
        offers = self._last_seen | await find_offers(self._dht, self._fingerprint.config)
        offers.pop(self._peers.peer_id, None)
        contacts = [Contact(peer_id, offer.addresses) for peer_id, offer in sorted(offers.items())]
        answers = await asyncio.gather(*map(self._ask, contacts))
        members = [member for member in answers if member is not None]
        self._last_seen = {member.peer_id: member.offer for member in members}
        return members

    async def _ask(self, contact: Contact) -> Member | None:
        try:
            async with awake_timeout(ANSWER_TIMEOUT_S):
                listed, shares = await self._list_units(contact)
        except (PeerError, TimeoutError):
            return None
        offer = listed.offer
        layer_count = sum(unit.startswith("layer-") for unit in self._units)
        if offer is None or offer.is_paused:
            return None
        if (offer.fingerprint, offer.layer_count) != (self._fingerprint, layer_count):
            return None
        held = decode_units(listed.held, self._units)
        coming = decode_units(listed.coming, self._units)
        return Member(contact.peer_id, offer, held, coming, listed.source, listed.spare_room_bytes, shares)

    async def _list_units(self, contact: Contact) -> tuple[UnitList, bool]:
        """Also say whether the node shares weights at all."""
        link = await self._peers.connect(contact)
        try:
            return await link.request(ListUnits(self._key), UnitList), True
        except PeerError:  # a node of version 0.1.0 refuses, and still serves its layers
            description = await link.request(Describe(), Description)
            return UnitList(description.offer), False
