"""A node's life, from opening its port to withdrawing its offer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from layerswarm.dht.kademlia import Dht
from layerswarm.model.progress import Track, track_silently
from layerswarm.node.addresses import offered_addresses
from layerswarm.node.presence import Presence
from layerswarm.node.settings import Settings
from layerswarm.protocol.address import Address
from layerswarm.protocol.host import Host
from layerswarm.protocol.messages import Describe, Description
from layerswarm.protocol.peers import Peers
from layerswarm.protocol.units import Range

if TYPE_CHECKING:
    from layerswarm.node.service import Service


@dataclass(frozen=True)
class Ready:
    address: Address
    layers: Range | None


class Node:
    def __init__(self, settings: Settings, host: Host, track: Track = track_silently) -> None:
        self._settings = settings
        self._peers = Peers(host.identity, host.network)
        self._dht = Dht(self._peers, host.rng)
        self._presence = Presence(self._dht, settings.join, lambda: self.describe().offer)
        self._service: Service | None = None
        if settings.serving is not None:
            from layerswarm.node import service  # a DHT peer runs without the engine installed

            self._service = service.Service(settings.serving, self._peers, host.compute, track)
        self._peers.handle(Describe, lambda _link, _message: self.describe())

    def describe(self) -> Description:
        return self._service.describe() if self._service else Description()

    async def run(self, on_ready: Callable[[Ready], None]) -> None:
        """Serve until cancelled. `on_ready` is called once the node serves and its offer is stored."""
        try:
            async with asyncio.TaskGroup() as tasks:
                on_ready(await self._start(tasks))
                await asyncio.Event().wait()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            if self._service is not None:
                self._service.close()
            try:
                await self._presence.withdraw()
            finally:
                await self._dht.close()
                await self._peers.close()

    async def _start(self, tasks: asyncio.TaskGroup) -> Ready:
        settings, peers = self._settings, self._peers
        addresses = offered_addresses(settings.listen, await peers.listen(settings.listen), settings.announce)
        peers.addresses = tuple(address.endpoint for address in addresses)
        await peers.widen_reach(address.host for address in settings.join or addresses)
        offer = await self._service.plan() if self._service else None
        tasks.create_task(self._presence.keep_forever())
        if self._service is not None and offer is not None:
            await self._service.start(offer, tasks)
        await self._presence.publish()
        address = Address(addresses[0].host, addresses[0].port, peers.peer_id)
        return Ready(address, (offer.start, offer.stop) if offer else None)
