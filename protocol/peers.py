"""One process's links: it dials each peer once, and hands incoming messages to whoever asked for them."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from layerswarm.protocol.address import Address, Locality, locality_of
from layerswarm.protocol.errors import LocalError, PeerError
from layerswarm.protocol.identity import Identity, short
from layerswarm.protocol.link import Link
from layerswarm.protocol.messages import Contact, Message
from layerswarm.protocol.network import Network, Pipe, SelfPipe
from layerswarm.protocol.tasks import Tasks

M = TypeVar("M", bound=Message)

DIAL_TIMEOUT_S = 5.0


class Peers:
    def __init__(self, identity: Identity, network: Network) -> None:
        self.identity = identity
        self.peer_id = identity.peer_id
        self.addresses: tuple[str, ...] = ()  # where others can dial us; a client has none
        self.reach = Locality.PUBLIC  # how local an address from a peer may be
        self._network = network
        self._links: dict[str, list[Link]] = {}
        self._given: dict[Address, Link] = {}
        self._dials: dict[Contact, asyncio.Task[Link | PeerError]] = {}
        self._handlers: dict[type[Message], Callable[[Link, Any], Message | None]] = {}
        self._close_handlers: list[Callable[[Link], None]] = []
        self._tasks = Tasks()

    def handle(self, kind: type[M], handler: Callable[[Link, M], Message | None]) -> None:
        """Call `handler`, which must not block, for each such message. What it returns goes back to the sender."""
        self._handlers[kind] = handler

    def on_link_closed(self, handler: Callable[[Link], None]) -> None:
        self._close_handlers.append(handler)

    async def listen(self, address: Address) -> int:
        async def accept(pipe: Pipe) -> None:
            await asyncio.wait([self._adopt(pipe)[1]])

        return await self._network.listen(address.host, address.port, accept)

    async def widen_reach(self, hosts: Iterable[str]) -> None:
        """Let peers name addresses as local as these hosts, which come from our own settings."""
        for host in hosts:
            try:
                localities = [locality_of(ip) for ip in await self._network.resolve(host)]
            except PeerError:
                continue
            self.reach = max([self.reach, *(each for each in localities if each < Locality.FORBIDDEN)])

    def open_link(self, peer_id: str) -> Link | None:
        return next((link for link in reversed(self._links.get(peer_id, ())) if link.failure is None), None)

    def round_trips_s(self) -> dict[str, float]:
        links = (link for each in self._links.values() for link in each)
        return {link.peer_id: link.round_trip_s for link in links if link.round_trip_s is not None}

    async def connect(self, contact: Contact) -> Link:
        """Return a link to a peer that another peer told us of."""
        if (link := self.open_link(contact.peer_id)) is not None:
            return link
        if contact.peer_id == self.peer_id:
            return self._adopt(SelfPipe(self.peer_id))[0]
        if contact not in self._dials:
            self._dials[contact] = self._tasks.spawn(self._dial_contact(contact))
        outcome = await asyncio.shield(self._dials[contact])
        if isinstance(outcome, PeerError):
            raise outcome
        return outcome

    async def _dial_contact(self, contact: Contact) -> Link | PeerError:
        failure = PeerError("offers no address")
        try:
            for text in contact.addresses:
                try:
                    address = Address.parse(text)
                    return await self._dial(Address(address.host, address.port, contact.peer_id), self.reach)
                except LocalError:
                    failure = PeerError("offers a malformed address")
                except PeerError as error:
                    failure = error
            return failure
        finally:
            del self._dials[contact]

    async def dial(self, address: Address) -> Link:
        """Return a link to an address that our own user gave."""
        if (link := self._given.get(address)) is None or link.failure is not None:
            await self.widen_reach([address.host])
            link = self._given[address] = await self._dial(address, Locality.LOOPBACK)
        return link

    async def _dial(self, address: Address, reach: Locality) -> Link:
        try:
            async with asyncio.timeout(DIAL_TIMEOUT_S):
                pipe = await self._first_pipe(address, reach)
        except TimeoutError:
            raise PeerError(f"did not answer within {DIAL_TIMEOUT_S:g} s") from None
        if address.peer_id not in (None, pipe.peer_id):
            await pipe.close()
            raise PeerError(f"is peer {short(pipe.peer_id)}, not {short(address.peer_id or '')}")
        return self._adopt(pipe)[0]

    async def _first_pipe(self, address: Address, reach: Locality) -> Pipe:
        failure = PeerError(f"is at {address.endpoint}, which is more local than this program's --join allows")
        for ip in await self._network.resolve(address.host):
            if locality_of(ip) <= reach:
                try:
                    return await self._network.dial(ip, address.port)
                except PeerError as error:
                    failure = error
        raise failure

    def _adopt(self, pipe: Pipe) -> tuple[Link, asyncio.Task[None]]:
        link = Link(pipe, self._dispatch)
        self._links.setdefault(link.peer_id, []).append(link)
        return link, self._tasks.spawn(link.run(self._forget))

    def _dispatch(self, link: Link, message: Message) -> Message | None:
        handler = self._handlers.get(type(message))
        return handler(link, message) if handler else None

    def _forget(self, link: Link) -> None:
        self._links[link.peer_id].remove(link)
        if not self._links[link.peer_id]:
            del self._links[link.peer_id]
        for handler in self._close_handlers:
            handler(link)

    async def close(self) -> None:
        await self._tasks.close()
        await self._network.close()
