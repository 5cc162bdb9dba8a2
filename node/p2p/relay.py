"""Carrying other peers' links to nodes that cannot be dialled. A relay sees only ciphertext."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from layerswarm.common.errors import PeerError
from layerswarm.common.tasks import Tasks
from layerswarm.protocol.limits import Limits
from layerswarm.protocol.messages import Bridge, Bridged, Refusal, Reserve, Reserved
from layerswarm.protocol.transport.circuit import Circuit
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

MAX_GUESTS = 64
MAX_BRIDGES = 256
_BURST_S = 0.25


class Relay:
    """Takes reservations from guests, and joins each caller's circuit to one to its guest, at a capped rate."""

    def __init__(
        self, peers: Peers, bytes_per_s: float, is_hidden: Callable[[], bool], limits: Limits = Limits()
    ) -> None:
        self.relayed_bytes = 0
        self._peers = peers
        self._bytes_per_s = bytes_per_s
        self._is_hidden = is_hidden
        self._limits = limits
        self._guests: dict[str, Link] = {}  # the peers that hold a reservation
        self._bridges = Counter[str]()  # by the caller's address
        self._turns = WeakValueDictionary[str, asyncio.Lock]()  # by caller
        self._now = asyncio.get_running_loop().time
        self._paid_until = self._now() - _BURST_S
        self._tasks = Tasks()
        peers.handle(Reserve, self._reserve)
        peers.handle(Bridge, self._bridge)
        peers.on_link_closed(self._link_closed)

    def _reserve(self, link: Link, _: Reserve) -> Reserved | Refusal:
        if not self._bytes_per_s:
            return Refusal("this node does not relay")
        if link.is_relayed or link.dialled is not None or self._is_hidden():
            return Refusal("a relay has to be dialled directly")
        others = [guest.origin for peer_id, guest in self._guests.items() if peer_id != link.peer_id]
        if len(others) >= MAX_GUESTS or others.count(link.origin) >= self._limits.guests_per_address:
            return Refusal("this relay is full")
        self._guests[link.peer_id] = link
        return Reserved()

    def _link_closed(self, link: Link) -> None:
        if self._guests.get(link.peer_id) is link:
            del self._guests[link.peer_id]

    def _bridge(self, link: Link, bridge: Bridge) -> None:
        caller = self._peers.circuits.accept(link, bridge.circuit)
        guest = self._guests.get(bridge.target)
        if guest is None:
            caller.hang_up("is no longer behind its relay")
        elif self._is_full_for(link.origin) or caller.failure is not None:
            caller.hang_up("is behind a relay that is full")
        else:
            callee = self._peers.circuits.open(guest)
            guest.send(Bridged(callee.number))
            self._bridges[link.origin] += 1
            self._tasks.spawn(self._join(caller, callee))

    def _is_full_for(self, origin: str) -> bool:
        return self._bridges.total() >= MAX_BRIDGES or self._bridges[origin] >= self._limits.bridges_per_address

    async def _join(self, caller: Circuit, callee: Circuit) -> None:
        turn = self._turns.setdefault(caller.link.peer_id, asyncio.Lock())  # more circuits buy no more of the rate
        try:
            await asyncio.gather(self._pump(caller, callee, turn), self._pump(callee, caller, turn))
        finally:
            self._bridges -= Counter([caller.link.origin])

    async def _pump(self, source: Circuit, sink: Circuit, turn: asyncio.Lock) -> None:
        with suppress(PeerError):
            while True:
                piece = await source.receive()
                async with turn:
                    await self._throttle(len(piece))
                await sink.send(piece)
        sink.hang_up()

    async def _throttle(self, size_bytes: int) -> None:
        """Circuits take turns piece by piece, so a heartbeat never waits for another circuit's whole step."""
        self.relayed_bytes += size_bytes
        starts_at = max(self._paid_until, self._now() - _BURST_S)
        self._paid_until = starts_at + size_bytes / self._bytes_per_s
        wait_s = self._paid_until - self._now()
        if wait_s > 0:
            await asyncio.sleep(wait_s)

    async def close(self) -> None:
        await self._tasks.close()
