"""How a node finds its swarm without being told: peers that it remembers, and mDNS."""

import asyncio
import logging
from collections.abc import Callable, Sequence

from layerswarm.common.errors import PeerError
from layerswarm.common.tasks import Tasks, task_group
from layerswarm.common.waiting import wait_for_event
from layerswarm.dht.kademlia import Dht, OwnAddressError
from layerswarm.dht.known import KnownPeers
from layerswarm.dht.mdns import SEARCH_S, Lan, open_lan
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.transport.address import Address

log = logging.getLogger(__name__)

ROUND_S = 5.0
_MAX_NEIGHBOURS = 256


class Discovery:
    """Greets remembered peers and those on the local network, at the start and whenever the routing table is empty.

    `on_lan` gives the addresses to announce by mDNS; without it, there is no mDNS.
    """

    def __init__(
        self, dht: Dht, own_id: str, known: KnownPeers, on_lan: Callable[[], Sequence[Address]] | None
    ) -> None:
        self.known = known
        self._dht = dht
        self._own_id = own_id
        self._on_lan = on_lan
        self._neighbours: dict[Address, None] = {}
        self._met_neighbour = asyncio.Event()
        self._tasks = Tasks()

    async def find_first(self) -> None:
        """Give the swarm a moment to show, so that a node does not choose its layers as if it were alone."""
        listening = wait_for_event(self._met_neighbour, SEARCH_S if self._on_lan else 0)
        recalled, _ = await asyncio.gather(self.known.recall(), listening)
        if recalled:
            log.info("Joined the swarm through peers remembered from the last run.")

    async def run_forever(self, joined: asyncio.Event, on_met: Callable[[], None]) -> None:
        try:
            if self._on_lan is not None:
                self._tasks.spawn(self._use_lan(self._on_lan, joined, on_met))
            await joined.wait()
            while True:
                self.known.save()
                await asyncio.sleep(ROUND_S)
                if not len(self._dht.table) and await self._greet_everyone():
                    on_met()
        finally:
            self.known.save()
            await self._tasks.close()

    async def _greet_everyone(self) -> bool:
        """Say whether any remembered peer or neighbour has answered."""
        answered = await asyncio.gather(self.known.recall(), *map(self._greet, self._neighbours))
        return any(answered)

    async def _use_lan(
        self, on_lan: Callable[[], Sequence[Address]], joined: asyncio.Event, on_met: Callable[[], None]
    ) -> None:
        """mDNS binds to the interfaces that there are, so it starts anew whenever this machine's addresses change."""
        while True:
            addresses = on_lan()
            async with open_lan() as lan, task_group() as tasks:
                announcing = tasks.create_task(self._announce(lan, addresses, joined))
                listening = tasks.create_task(self._meet_neighbours(lan, on_met))
                while on_lan() == addresses:
                    await asyncio.sleep(ROUND_S)
                announcing.cancel()
                listening.cancel()
            self._neighbours = {}

    async def _announce(self, lan: Lan, addresses: Sequence[Address], joined: asyncio.Event) -> None:
        await joined.wait()
        lan.announce(self._own_id, [address.host for address in addresses], addresses[0].port)

    async def _meet_neighbours(self, lan: Lan, on_met: Callable[[], None]) -> None:
        async def meet(address: Address) -> None:
            if await self._greet(address):
                log.info("Found node %s on the local network, at %s.", short(address.peer_id or ""), address.endpoint)
                self._met_neighbour.set()
                on_met()

        while True:
            address = await lan.found.get()
            if address not in self._neighbours:
                newest_first = [address, *self._neighbours]
                self._neighbours = dict.fromkeys(newest_first[:_MAX_NEIGHBOURS])
                self._tasks.spawn(meet(address))

    async def _greet(self, address: Address) -> bool:
        try:
            await self._dht.greet(address)
        except OwnAddressError:
            return False
        except PeerError as error:
            log.debug("The node at %s on the local network %s.", address.endpoint, error)
            return False
        return True
