"""A client's place in a swarm: its links and its view of the DHT."""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

from layerswarm.dht.kademlia import Dht, JoinError
from layerswarm.dht.offers import find_offers
from layerswarm.protocol.address import Address
from layerswarm.protocol.home import resolve_home
from layerswarm.protocol.host import Host, real_host
from layerswarm.protocol.keystore import client_identity
from layerswarm.protocol.messages import Contact, Describe, Description, Offer
from layerswarm.protocol.peers import Peers

Join = str | Address | Iterable[str | Address] | None


def parse_join(join: Join) -> list[Address]:
    given = join if isinstance(join, Iterable) and not isinstance(join, str) else [join] if join else []
    addresses = [each if isinstance(each, Address) else Address.parse(str(each)) for each in given]
    if not addresses:
        raise JoinError("No swarm to join. Give the address of any of its nodes: --join HOST:PORT, or join=[...].")
    return addresses


def client_host(home: str | os.PathLike[str] | None) -> Host:
    return real_host(client_identity(resolve_home(home)))


class Connection:
    def __init__(self, host: Host, join: list[Address]) -> None:
        self.peers = Peers(host.identity, host.network)
        self.dht = Dht(self.peers, host.rng)
        self.rng = host.rng
        self._join = join

    async def join(self) -> None:
        await self.dht.join(self._join)

    async def find_offers(self, key: str) -> dict[str, Offer]:
        offers = await find_offers(self.dht, key)
        if offers and len(self.dht.table):
            return offers
        with suppress(JoinError):  # every peer that we knew may have gone, and a first address come back
            await self.join()
        return await find_offers(self.dht, key)

    async def describe(self, contact: Contact) -> tuple[Description, float]:
        """Ask a node how it is now. Also returns the round-trip time."""
        link = await self.peers.connect(contact)
        return await link.request(Describe(), Description), link.round_trip_s or 0.0

    async def close(self) -> None:
        await self.dht.close()
        await self.peers.close()


@asynccontextmanager
async def joined(join: Join, home: str | os.PathLike[str] | None = None) -> AsyncIterator[Connection]:
    addresses = parse_join(join)
    connection = Connection(client_host(home), addresses)
    try:
        await connection.join()
        yield connection
    finally:
        await connection.close()
