"""The peers that a node or client knew when it last ran, so that a restart needs no bootstrap peer."""

import asyncio
import hmac
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

import msgspec

from layerswarm.common.errors import LocalError
from layerswarm.common.home import replacing
from layerswarm.dht.kademlia import Dht
from layerswarm.dht.landmarks import is_landmark, landmarks_of, parse_landmarks
from layerswarm.protocol.messages import Contact
from layerswarm.protocol.transport.address import Address, Locality
from layerswarm.protocol.transport.peers import Peers

log = logging.getLogger(__name__)

MAX_KNOWN = 32
MAX_LANDMARKS = 256


class _Stored(msgspec.Struct, omit_defaults=True):
    format: Literal[1]
    join: list[str]  # the bootstrap addresses through which they were met
    reach: Literal[0, 1, 2]  # how local those let peers' addresses be
    contacts: list[Contact]
    landmarks: list[str] = []  # the swarm's bootstrap addresses and peers in earlier runs; a file may lack it


class KnownPeers:
    """A peer store on disk. Each identity has one list for open swarms and one for each secret.

    A list is used only if no bootstrap peer is given, or one that belongs to the list's swarm. Any other may mean
    another swarm, which the remembered peers would stand in for, or merge with theirs.
    """

    def __init__(self, dht: Dht, peers: Peers, secret: bytes | None, join: Sequence[Address]) -> None:
        self._dht = dht
        self._peers = peers
        self._path = _path_beside(peers.identity.path, secret)
        self._join = list(join)
        self._join_texts = sorted(map(str, join))
        self._stored = _Stored(1, [], 0, [])
        self._is_current = False  # the list is of the swarm that this run is in
        if self._path is not None:
            with suppress(OSError, UnicodeError, msgspec.DecodeError):
                self._stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored)

    def __len__(self) -> int:
        return len(self._stored.contacts) if self._is_meant(self._join, self._landmarks()) else 0

    def _landmarks(self) -> list[Address]:
        stored = self._stored
        return [*parse_landmarks(stored.join), *landmarks_of(stored.contacts), *parse_landmarks(stored.landmarks)]

    def _is_meant(self, given: Sequence[Address], landmarks: Sequence[Address]) -> bool:
        if self._is_current or not self._join or self._join_texts == self._stored.join:
            return True
        own = {*self._peers.addresses, *self._dht.own_id_seen_at}  # they are in whichever swarm this node is in
        others = (each for each in given if each.endpoint not in own and each.peer_id != self._peers.peer_id)
        return any(is_landmark(each, landmarks) for each in others)

    async def _is_meant_by_another_name(self) -> bool:
        """Compare IP addresses, for the names that our own user has given."""
        earlier_join = parse_landmarks(self._stored.join)
        given, earlier = await asyncio.gather(self._resolve(self._join), self._resolve(earlier_join))
        return self._is_meant(given, [*self._landmarks(), *earlier])

    async def _resolve(self, addresses: Sequence[Address]) -> list[Address]:
        direct = [each for each in addresses if not each.scheme]  # one proxy can serve many names
        found = await asyncio.gather(*(self._peers.resolve(each.host) for each in direct))
        return [replace(address, host=ip) for address, ips in zip(direct, found, strict=True) for ip in ips]

    async def recall(self) -> bool:
        """Greet the remembered peers, if they are of the swarm that is meant. Return as soon as one has answered."""
        if not self._stored.contacts:
            return False
        if not len(self) and not await self._is_meant_by_another_name():
            return False
        self._peers.reach = max(self._peers.reach, Locality(self._stored.reach))
        meetings = [asyncio.create_task(self._dht.meet(contact)) for contact in self._stored.contacts[:MAX_KNOWN]]
        try:
            for meeting in asyncio.as_completed(meetings):
                if await meeting:
                    self._is_current = True
                    return True
            return False
        finally:
            for each in meetings:
                each.cancel()

    def save(self, *, has_looked: bool = True) -> None:
        """Without `has_looked`, the table lacks peers only because nobody has asked for them, so they are kept."""
        stored = self._stored
        contacts = self._dht.table.closest(self._peers.peer_id, MAX_KNOWN)
        if self._path is None or not contacts:
            return
        met = {each.peer_id for each in contacts}
        is_same_swarm = self._is_current or any(each.peer_id in met for each in stored.contacts)
        if is_same_swarm and not has_looked:
            unmet = [each for each in stored.contacts if each.peer_id not in met]
            contacts = [*contacts, *unmet][:MAX_KNOWN]
        if self._is_current and contacts == stored.contacts and self._join_texts in ([], stored.join):
            return
        join = self._join_texts
        landmarks = []
        if is_same_swarm:
            join = join or stored.join
            distinct = dict.fromkeys(str(each) for each in self._landmarks())
            landmarks = list(distinct)[:MAX_LANDMARKS]
        reach = int(self._peers.reach)
        self._stored = msgspec.structs.replace(stored, join=join, reach=reach, contacts=contacts, landmarks=landmarks)
        self._is_current = True
        try:
            with replacing(self._path) as file:
                file.write(msgspec.json.encode(self._stored))
        except LocalError as error:
            log.debug("%s", error)


def _path_beside(identity_file: Path | None, secret: bytes | None) -> Path | None:
    if identity_file is None:
        return None
    swarm = hmac.digest(secret, b"layerswarm known peers", "sha256").hex()[:12] if secret else "open"
    return identity_file.with_suffix(f".peers-{swarm}.json")
