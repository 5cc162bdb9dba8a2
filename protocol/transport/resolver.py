"""Where hosts are, and how local a host that a peer names may be."""

from collections.abc import Iterable

from layerswarm.common.errors import LocalError, PeerError
from layerswarm.protocol.transport.address import Address, Locality, locality_of
from layerswarm.protocol.transport.network import Network


class Resolver:
    """Looks up hosts, and holds this process's reach: the most local kind of address that a peer can make it dial."""

    def __init__(self, network: Network) -> None:
        self.reach = Locality.PUBLIC
        self._network = network

    async def widen_reach(self, hosts: Iterable[str]) -> None:
        for host in hosts:
            localities = await self._localities(host)
            self.reach = max([self.reach, *localities])

    async def resolve(self, host: str) -> list[str]:
        try:
            return await self._network.resolve(host)
        except PeerError:
            return []

    async def locality(self, address: str) -> Locality:
        try:
            localities = await self._localities(Address.parse(address).host)
        except LocalError:
            return Locality.FORBIDDEN
        return min(localities, default=Locality.FORBIDDEN)

    async def _localities(self, host: str) -> list[Locality]:
        """Return those of a host's addresses that may ever be dialled."""
        localities = map(locality_of, await self.resolve(host))
        return [each for each in localities if each < Locality.FORBIDDEN]
