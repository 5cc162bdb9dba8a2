"""One process's links: it dials each peer once, and hands incoming messages to whoever asked for them."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from layerswarm.common.errors import LocalError, PeerError
from layerswarm.common.tasks import Tasks
from layerswarm.protocol.identity.keys import Identity, short
from layerswarm.protocol.messages import Bridge, Contact, Credit, DialBack, DialledBack, Message, Piece
from layerswarm.protocol.transport.address import Address, Locality, direct_only, relay_of
from layerswarm.protocol.transport.circuit import Circuit, Circuits
from layerswarm.protocol.transport.dialer import Dialer
from layerswarm.protocol.transport.link import Link, Reply
from layerswarm.protocol.transport.network import Network, Pipe, SelfPipe

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Message)

DIAL_TIMEOUT_S = 5.0
HEAD_START_S = 0.25  # of each of a peer's addresses over the next
_TURN_ROUND_S = 1.0  # how long a relayed link waits for the peer to dial us instead

_Attempt = Callable[[], Coroutine[Any, Any, Link]]


class Peers:
    def __init__(self, identity: Identity, network: Network, secret: bytes | None = None) -> None:
        self.identity = identity
        self.peer_id = identity.peer_id
        self.addresses: tuple[str, ...] = ()  # where others can dial us; a client has none
        self.reach = Locality.PUBLIC  # how local an address from a peer may be
        self.circuits = Circuits(self.peer_id)
        self._network, self._dialer = network, Dialer(self.peer_id, network, secret)
        self._links: dict[str, list[Link]] = {}
        self._own_link: Link | None = None
        self._uplink_bytes_per_s = 0.0
        self._given: dict[Address, Link] = {}
        self._dials: dict[Contact, asyncio.Task[Link | PeerError]] = {}
        self._handlers: dict[type[Message], Callable[[Link, Any], Reply]] = {}
        self._close_handlers: list[Callable[[Link], None]] = [self.circuits.drop]
        self._open_handlers: list[Callable[[Link], None]] = []
        self._unproven = 0  # callers of whom the secret is still due
        self._tasks = Tasks()
        self.handle(Piece, self.circuits.deliver)
        self.handle(Credit, self.circuits.deliver)

    def handle(self, kind: type[M], handler: Callable[[Link, M], Reply]) -> None:
        """Call `handler`, which must not block, for each such message. What it returns goes back to the sender."""
        self._handlers[kind] = handler

    def on_link_opened(self, handler: Callable[[Link], None]) -> None:
        self._open_handlers.append(handler)

    def on_link_closed(self, handler: Callable[[Link], None]) -> None:
        self._close_handlers.append(handler)

    def forget_handlers(self, owner: object) -> None:
        """Stop calling an object's methods."""
        self._handlers = {k: h for k, h in self._handlers.items() if getattr(h, "__self__", None) is not owner}
        self._close_handlers = [h for h in self._close_handlers if getattr(h, "__self__", None) is not owner]

    async def listen(self, address: Address) -> int:
        return await self._network.listen(address.host, address.port, self._serve)

    async def _serve(self, pipe: Pipe, circuit: Circuit | None = None) -> None:
        try:
            await self._await_proof(pipe)
        except (PeerError, TimeoutError) as error:
            log.debug("Caller %s %s.", short(pipe.peer_id), str(error) or "gave no proof of the secret")
            await pipe.close()
        else:
            await asyncio.wait([self._adopt(pipe, circuit=circuit)[1]])

    async def _await_proof(self, pipe: Pipe) -> None:
        if self._unproven >= self._network.limits.handshakes:
            raise PeerError("came while too many others were proving the secret")
        self._unproven += 1
        try:
            async with asyncio.timeout(DIAL_TIMEOUT_S):
                await self._dialer.admit(pipe)
        finally:
            self._unproven -= 1

    async def answer(self, circuit: Circuit) -> None:
        """Serve a caller that has come through a relay."""
        try:
            async with asyncio.timeout(DIAL_TIMEOUT_S):
                pipe = await self._network.secure(circuit, listening=True)
        except (PeerError, TimeoutError):
            circuit.hang_up()
        else:
            await self._serve(pipe, circuit)

    async def widen_reach(self, hosts: Iterable[str]) -> None:
        """Let peers name addresses as local as these hosts, which come from our own settings."""
        for host in hosts:
            localities = await self._dialer.localities(host)
            self.reach = max([self.reach, *localities])

    async def resolve(self, host: str) -> list[str]:
        """Return the IP addresses of a host, if it has any."""
        try:
            return await self._network.resolve(host)
        except PeerError:
            return []

    async def locality(self, address: str) -> Locality:
        """Say from how far away a direct address can be dialled."""
        try:
            return min(await self._dialer.localities(Address.parse(address).host), default=Locality.FORBIDDEN)
        except LocalError:
            return Locality.FORBIDDEN

    def links_to(self, peer_id: str) -> list[Link]:
        return list(self._links.get(peer_id, ()))

    def all_links(self) -> list[Link]:
        return [link for each in self._links.values() for link in each if link.failure is None]

    def open_link(self, peer_id: str) -> Link | None:
        """Return the newest link to a peer, and a direct one if there is one."""
        links = (link for link in reversed(self._links.get(peer_id, ())) if link.failure is None)
        return min(links, key=lambda link: link.is_relayed, default=None)

    def round_trips_s(self) -> dict[str, float]:
        links = (link for each in self._links.values() for link in sorted(each, key=lambda one: not one.is_relayed))
        return {link.peer_id: link.round_trip_s for link in links if link.round_trip_s is not None}

    def uplink_bytes_per_s(self) -> float:
        """Return the best rate of the direct links that have had a backlog, or 0 if none ever has."""
        rates = [link.bytes_per_s for each in self._links.values() for link in each if not link.is_relayed]
        self._uplink_bytes_per_s = max(rates, default=0.0) or self._uplink_bytes_per_s
        return self._uplink_bytes_per_s

    async def connect(self, contact: Contact) -> Link:
        """Return a link to a peer that another peer told us of."""
        if contact.peer_id == self.peer_id:  # never an open link: one with our id may lead to a copy of this node
            if self._own_link is None or self._own_link.failure is not None:
                self._own_link = self._adopt(SelfPipe(self.peer_id))[0]
            return self._own_link
        if (link := self.open_link(contact.peer_id)) is not None:
            return link
        if contact not in self._dials:
            self._dials[contact] = self._tasks.spawn(_outcome(partial(self._dial_contact, contact)))
        if isinstance(outcome := await asyncio.shield(self._dials[contact]), PeerError):
            if (link := self.open_link(contact.peer_id)) is not None:  # a later dial has overtaken this one
                return link
            raise outcome
        return outcome

    async def _dial_contact(self, contact: Contact) -> Link:
        try:
            link = await self.redial(contact)
            if link.is_relayed and (ours := direct_only(self.addresses)):
                with suppress(PeerError, TimeoutError):
                    async with asyncio.timeout(_TURN_ROUND_S):
                        await link.request(DialBack(ours), DialledBack)
            return self.open_link(contact.peer_id) or link
        finally:
            del self._dials[contact]

    async def redial(self, contact: Contact) -> Link:
        """Return a new link to a peer, whatever links and dials there are already."""
        # Behind one router, the address that our user gave may be the only one that works.
        given = [address for address, link in self._given.items() if link.peer_id == contact.peer_id][-1:]
        attempts = [partial(self._dial, replace(a, peer_id=contact.peer_id), Locality.LOOPBACK) for a in given]
        return await self._race([*self._attempts(contact), *attempts])

    async def dial_afresh(self, contact: Contact) -> Link:
        """Return a new link, which shows that one of the addresses works."""
        return await self._race(self._attempts(contact))

    def _attempts(self, contact: Contact) -> list[_Attempt]:
        return [partial(self._dial_offered, contact.peer_id, text) for text in contact.addresses]

    async def _race(self, attempts: Sequence[_Attempt]) -> Link:
        """Start one attempt after another, and return the first link. After a relayed one, the others go on."""
        waiting, failure = list(attempts), PeerError("offers no address")
        running: list[asyncio.Task[Link | PeerError]] = []
        while waiting or running:
            if waiting:
                running.append(self._tasks.spawn(_outcome(waiting.pop(0))))
            head_start_s = HEAD_START_S if waiting else None
            try:
                await asyncio.wait(running, timeout=head_start_s, return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                for task in running:
                    task.cancel()
                raise
            for task in [task for task in running if task.done()]:
                running.remove(task)
                if isinstance(outcome := task.result(), Link):
                    for other in () if outcome.is_relayed else running:
                        other.cancel()
                    return outcome
                failure = outcome
        raise failure

    async def _dial_offered(self, peer_id: str, text: str) -> Link:
        try:
            relay = relay_of(text)
            address = relay or Address.parse(text)
        except LocalError:
            raise PeerError("offers a malformed address") from None
        if relay is None:
            return await self._dial(replace(address, peer_id=peer_id), self.reach)
        try:
            if relay.peer_id in (None, self.peer_id):
                raise PeerError("has no link to it")
            carrier = await self.connect(Contact(relay.peer_id or "", (relay.endpoint,)))
        except PeerError as error:
            raise PeerError(f"is behind a relay that {error}") from None
        circuit = self.circuits.open(carrier)
        carrier.send(Bridge(circuit.number, peer_id))
        return self._adopt(await self._dialer.dial_through(circuit, peer_id, DIAL_TIMEOUT_S), circuit=circuit)[0]

    async def dial(self, address: Address) -> Link:
        """Return a link to an address that our own user gave."""
        if (link := self._given.get(address)) is None or link.failure is not None:
            await self.widen_reach([address.host])
            link = self._given[address] = await self._dial(address, Locality.LOOPBACK)
        return link

    async def _dial(self, address: Address, reach: Locality) -> Link:
        return self._adopt(await self._dialer.dial(address, reach, DIAL_TIMEOUT_S), dialled=address)[0]

    def _adopt(
        self, pipe: Pipe, *, dialled: Address | None = None, circuit: Circuit | None = None
    ) -> tuple[Link, asyncio.Task[None]]:
        link = Link(pipe, self._dispatch)
        link.dialled, link.circuit = dialled, circuit
        if circuit is not None:  # all who come through one relay count as one address, but not as the relay's own
            link.origin = f"behind {circuit.link.origin}"
        self._links.setdefault(link.peer_id, []).append(link)
        for handler in self._open_handlers:
            handler(link)
        return link, self._tasks.spawn(link.run(self._forget))

    def _dispatch(self, link: Link, message: Message) -> Reply:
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


async def _outcome(attempt: _Attempt) -> Link | PeerError:
    try:
        return await attempt()
    except PeerError as error:
        return error
