"""The peers that a node or client knew when it last ran, so that a restart needs no first address."""

import asyncio
import hmac
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from layerswarm.dht.kademlia import Dht
from layerswarm.protocol.address import Address, Locality
from layerswarm.protocol.errors import LocalError
from layerswarm.protocol.home import replacing
from layerswarm.protocol.messages import Contact
from layerswarm.protocol.peers import Peers

log = logging.getLogger(__name__)

MAX_KNOWN = 32


class _Stored(msgspec.Struct):
    format: Literal[1]
    join: list[str]  # the first addresses through which they were met
    reach: Literal[0, 1, 2]  # how local those let peers' addresses be
    contacts: list[Contact]


class KnownPeers:
    """Each identity has one list for open swarms and one for each secret."""

    def __init__(self, dht: Dht, peers: Peers, secret: bytes | None, join: Sequence[Address]) -> None:
        self._dht, self._peers = dht, peers
        self._path = _path_beside(peers.identity.path, secret)
        self._stored = _Stored(1, sorted(map(str, join)), 0, [])
        try:
            stored = msgspec.json.decode(self._path.read_bytes(), type=_Stored) if self._path else None
        except (OSError, msgspec.DecodeError):
            stored = None
        # Other first addresses may mean another swarm, which old acquaintances would merge with this one.
        if stored is not None and (not join or stored.join == self._stored.join):
            self._stored = stored

    def __len__(self) -> int:
        return len(self._stored.contacts)

    async def recall(self) -> bool:
        """Greet the remembered peers, and return as soon as one has answered."""
        self._peers.reach = max(self._peers.reach, Locality(self._stored.reach))
        meetings = [asyncio.create_task(self._dht.meet(contact)) for contact in self._stored.contacts[:MAX_KNOWN]]
        try:
            for meeting in asyncio.as_completed(meetings):
                if await meeting:
                    return True
            return False
        finally:
            for each in meetings:
                each.cancel()

    def save(self) -> None:
        contacts = self._dht.table.closest(self._peers.peer_id, MAX_KNOWN)
        if self._path is None or not contacts or contacts == self._stored.contacts:
            return
        self._stored = msgspec.structs.replace(self._stored, reach=int(self._peers.reach), contacts=contacts)
        try:
            with replacing(self._path) as file:
                file.write(msgspec.json.encode(self._stored))
        except LocalError as error:
            log.debug("%s", error)


def _path_beside(identity_file: Path | None, secret: bytes | None) -> Path | None:
    swarm = hmac.digest(secret, b"layerswarm known peers", "sha256").hex()[:12] if secret else "open"
    return identity_file and identity_file.with_suffix(f".peers-{swarm}.json")
