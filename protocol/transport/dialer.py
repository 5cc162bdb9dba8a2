"""From a peer's addresses to a link: which to try, in what order, and with which transport."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from layerswarm.common.errors import LocalError, PeerError
from layerswarm.common.tasks import Tasks
from layerswarm.protocol.messages import Contact, DialBack, DialledBack
from layerswarm.protocol.transport.address import RELAY_SCHEME, Address, Locality, direct_only, relay_of
from layerswarm.protocol.transport.circuit import Circuits
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.link_table import LinkTable
from layerswarm.protocol.transport.network import Network, SelfPipe
from layerswarm.protocol.transport.resolver import Resolver
from layerswarm.protocol.transport.transports.direct import DirectTransport
from layerswarm.protocol.transport.transports.interface import Connection, DialTarget, Transport
from layerswarm.protocol.transport.transports.proxy import ProxyTransport
from layerswarm.protocol.transport.transports.relay import RelayTransport
from layerswarm.protocol.transport.upgrader import Upgrader

HEAD_START_S = 0.25  # of each of a peer's addresses over the next
_REVERSAL_S = 1.0  # how long a relayed link waits for the peer to dial us instead

_Attempt = Callable[[], Coroutine[Any, Any, Link]]


class Dialer:
    """Makes a process's outbound links. Callers that want the same peer at the same time share one dial."""

    def __init__(
        self,
        network: Network,
        upgrader: Upgrader,
        resolver: Resolver,
        links: LinkTable,
        circuits: Circuits,
        tasks: Tasks,
        own_addresses: Callable[[], Sequence[str]],
    ) -> None:
        self._transports: dict[str, Transport] = {  # by the address's scheme
            "": DirectTransport(network, upgrader),
            "ws": ProxyTransport(network, upgrader),
            "wss": ProxyTransport(network, upgrader),
            RELAY_SCHEME: RelayTransport(network, upgrader, circuits, self.connect),
        }
        self._own_id = upgrader.own_id
        self._resolver = resolver
        self._links = links
        self._tasks = tasks
        self._own_addresses = own_addresses
        self._own_link: Link | None = None
        self._bootstrap_links: dict[Address, Link] = {}
        self._dials: dict[Contact, asyncio.Task[Link | PeerError]] = {}

    async def connect(self, contact: Contact) -> Link:
        if contact.peer_id == self._own_id:  # never an open link: one with our id may lead to a copy of this node
            return self._link_to_self()
        link = self._links.best_link(contact.peer_id)
        if link is not None:
            return link
        if contact not in self._dials:
            self._dials[contact] = self._start(partial(self._dial_contact, contact))
        outcome = await asyncio.shield(self._dials[contact])
        if not isinstance(outcome, PeerError):
            return outcome
        link = self._links.best_link(contact.peer_id)  # a later dial may have overtaken this one
        if link is None:
            raise outcome
        return link

    def _link_to_self(self) -> Link:
        if self._own_link is None or self._own_link.failure is not None:
            self._own_link = self._links.add(Connection(SelfPipe(self._own_id)))
        return self._own_link

    async def _dial_contact(self, contact: Contact) -> Link:
        try:
            link = await self.redial(contact)
            if link.is_relayed:
                await self._ask_for_reversal(link)
            return self._links.best_link(contact.peer_id) or link
        finally:
            del self._dials[contact]

    async def _ask_for_reversal(self, relayed: Link) -> None:
        """A peer that we cannot dial may be able to dial us, which makes a direct link."""
        ours = direct_only(self._own_addresses())
        if ours:
            with suppress(PeerError, TimeoutError):
                async with asyncio.timeout(_REVERSAL_S):
                    await relayed.request(DialBack(ours), DialledBack)

    async def redial(self, contact: Contact) -> Link:
        attempts = self._attempts(contact)
        # Behind one router, the address that our user gave may be the only one that works.
        given = [address for address, link in self._bootstrap_links.items() if link.peer_id == contact.peer_id]
        if given:
            attempts.append(partial(self._dial_given, given[-1], contact.peer_id))
        return await self._race(attempts)

    async def dial_afresh(self, contact: Contact) -> Link:
        return await self._race(self._attempts(contact))

    async def dial_bootstrap(self, address: Address) -> Link:
        link = self._bootstrap_links.get(address)
        if link is None or link.failure is not None:
            await self._resolver.widen_reach([address.host])
            link = await self._dial_given(address, address.peer_id)
            self._bootstrap_links[address] = link
        return link

    def _attempts(self, contact: Contact) -> list[_Attempt]:
        return [partial(self._dial_offered, text, contact.peer_id) for text in contact.addresses]

    async def _race(self, attempts: Sequence[_Attempt]) -> Link:
        """Start one attempt after another, and return the first link. After a relayed one, the others go on."""
        waiting = list(attempts)
        running: list[asyncio.Task[Link | PeerError]] = []
        failure = PeerError("offers no address")
        while waiting or running:
            if waiting:
                running.append(self._start(waiting.pop(0)))
            head_start_s = HEAD_START_S if waiting else None
            try:
                await asyncio.wait(running, timeout=head_start_s, return_when=asyncio.FIRST_COMPLETED)
            except asyncio.CancelledError:
                _cancel(running)
                raise
            finished = [task for task in running if task.done()]
            for task in finished:
                running.remove(task)
                outcome = task.result()
                if isinstance(outcome, Link):
                    if not outcome.is_relayed:
                        _cancel(running)
                    return outcome
                failure = outcome
        raise failure

    def _start(self, attempt: _Attempt) -> asyncio.Task[Link | PeerError]:
        return self._tasks.spawn(_outcome(attempt))

    async def _dial_offered(self, text: str, peer_id: str) -> Link:
        """Dial an address that came from a peer."""
        try:
            relay = relay_of(text)
            address = relay or Address.parse(text)
        except LocalError:
            raise PeerError("offers a malformed address") from None
        scheme = address.scheme if relay is None else RELAY_SCHEME
        return await self._dial(DialTarget(scheme, address, peer_id, self._resolver.reach))

    async def _dial_given(self, address: Address, peer_id: str | None) -> Link:
        """Dial an address that came from our own user, however local it is."""
        return await self._dial(DialTarget(address.scheme, address, peer_id, Locality.LOOPBACK))

    async def _dial(self, target: DialTarget) -> Link:
        transport = self._transports[target.scheme]
        return self._links.add(await transport.dial(target))


async def _outcome(attempt: _Attempt) -> Link | PeerError:
    try:
        return await attempt()
    except PeerError as error:
        return error


def _cancel(tasks: Sequence[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
