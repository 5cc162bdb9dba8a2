"""A node's life, from opening its port to withdrawing its offer."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from dataclasses import replace as replace_field
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from layerswarm.common.progress import Track, track_silently
from layerswarm.common.tasks import Tasks, task_group
from layerswarm.common.units import Range
from layerswarm.dht.dial_back import answer_dial_backs
from layerswarm.dht.kademlia import Dht
from layerswarm.dht.known import MAX_KNOWN, KnownPeers
from layerswarm.dht.members import member_addresses
from layerswarm.node.duty import Duty
from layerswarm.node.p2p.addresses import OwnAddresses, local_host
from layerswarm.node.p2p.announcer import Announcer
from layerswarm.node.p2p.discovery import Discovery
from layerswarm.node.p2p.duplicate_identity import check_for_duplicate_identity
from layerswarm.node.p2p.invitation import Inviter
from layerswarm.node.p2p.limiter import Limiter
from layerswarm.node.p2p.reachability import Reachability, Standing
from layerswarm.node.p2p.relay import Relay
from layerswarm.node.placement.placer import Placer
from layerswarm.node.served_count import ServedCount
from layerswarm.node.serving.preemption import Tenancy
from layerswarm.node.settings import Settings
from layerswarm.protocol.host import Host
from layerswarm.protocol.messages import Contact, Describe, Description
from layerswarm.protocol.transport.address import Address, Locality
from layerswarm.protocol.transport.peers import Peers

if TYPE_CHECKING:
    from layerswarm.engine.runner import Engine
    from layerswarm.node.service import Service

STOP_DRAIN_S = 5.0


@dataclass(frozen=True)
class Ready:
    """Where a node that has started can be dialled, and the layers that it serves, if any."""

    address: Address
    layers: Range | None


class Node:
    """Puts a node's parts together, and starts and stops them in order."""

    def __init__(self, settings: Settings, host: Host, track: Track = track_silently) -> None:
        self._settings = settings
        self._now = asyncio.get_running_loop().time
        self._instance = host.rng.randbytes(16)
        self._started_at = self._now()
        self._tasks = Tasks()

        limits = settings.limits or settings.usual_limits
        host.network.limits = limits
        peers = Peers(host.identity, host.network, settings.secret)
        self._peers = peers
        self._limiter = Limiter(peers, limits)
        dht = Dht(peers, host.rng, limits)
        dht.is_unannounced = host.identity.starts > 1  # a key that has been used may be in use elsewhere
        self._dht = dht

        self._own = OwnAddresses(settings)
        known = KnownPeers(dht, peers, settings.secret, settings.join)
        on_lan = self._own.on_lan if self._own.uses_mdns else None
        discovery = Discovery(dht, peers.peer_id, known, on_lan)
        check_identity = partial(check_for_duplicate_identity, peers, dht, self.describe)
        self._announcer = Announcer(
            dht,
            settings.join,
            lambda: self.describe().offer,
            discovery,
            check_identity,
            may_start_alone=settings.swarm is not None,
        )
        self._inviter = Inviter(settings)
        self._reachability = Reachability(peers, dht, host.rng, self._own.endpoints, self._on_new_standing)
        self.relay = Relay(peers, settings.relay_bytes_per_s, lambda: dht.has_left, limits)

        self._service: Service | None = None
        self.duty: Duty | None = None
        if settings.serving is not None:
            from layerswarm.node import service  # a DHT peer runs without the engine installed

            self._service = service.Service(
                settings.serving,
                peers,
                host.compute,
                track,
                host.background,
                on_change=self._announcer.publish_soon,
                tenancy=Tenancy(limits.sessions, limits.sessions_per_client, settings.secret is None),
                uses_lan=self._own.uses_lan,
            )
            new_placer = partial(Placer, peers, dht, host.rng, self._service)
            share_weights = None
            if settings.secret is not None:  # weights are never taken from strangers, or given to them
                share_weights = partial(self._service.share_weights, dht, self._announcer.publish)
            self.duty = Duty(self._service, new_placer, self._become_known, share_weights)
        self._served = ServedCount(host.identity.path, lambda: self.describe().tokens_computed)
        peers.handle(Describe, lambda _link, _message: self.describe())
        answer_dial_backs(peers, self._tasks)

    def describe(self) -> Description:
        described = self._service.describe() if self._service else Description()
        offer = described.offer
        if offer is not None:
            offer = replace(offer, relay_round_trip_s=self._reachability.relay_round_trip_s)
            offer = replace(offer, nickname=self._settings.nickname)
        standing = self._reachability.standing
        return replace(
            described,
            offer=offer,
            reachability=standing.state if standing else "",
            instance=self._instance,
            uptime_s=self._now() - self._started_at,
            tokens_served=self._served.earlier + described.tokens_computed,
        )

    def work_done(self) -> int:
        """Return a count that rises while the node computes, for streams or for tasks."""
        return self.describe().tokens_computed + (self._service.task_progress if self._service else 0)

    @property
    def engine(self) -> "Engine | None":
        return self._service.engine if self._service else None

    @property
    def local_address(self) -> Address | None:
        """Where programs on this machine can dial the node, once it listens."""
        if not self._own.port:
            return None
        return Address(local_host(self._settings.listen), self._own.port, self._peers.peer_id)

    def member_addresses(self) -> list[Address]:
        """Return this node's addresses, and those of the peers that it knows now."""
        own = Contact(self._peers.peer_id, self._peers.addresses)
        others = self._dht.table.closest(self._peers.peer_id, MAX_KNOWN)
        return member_addresses([own], Locality.LOOPBACK) + member_addresses(others, self._peers.reach)

    def _on_new_standing(self, standing: Standing) -> None:
        self._inviter.report(standing)
        self._announcer.publish_soon()

    async def run(self, on_ready: Callable[[Ready], None]) -> None:
        """Serve until cancelled, and then hand the streams on. `on_ready` is called once the offer is stored."""
        serving = asyncio.create_task(self._serve(on_ready))
        try:
            try:
                await asyncio.wait([serving])
                serving.result()
            except asyncio.CancelledError:
                if self._service is not None:
                    await self._service.leave(STOP_DRAIN_S)
                raise
        finally:
            await self._close(serving)

    async def _serve(self, on_ready: Callable[[Ready], None]) -> None:
        async with self._serve_metrics(), task_group() as tasks:
            on_ready(await self._start(tasks))
            await asyncio.Event().wait()

    def _serve_metrics(self) -> AbstractAsyncContextManager[object]:
        if self._settings.metrics is None:
            return nullcontext()
        from layerswarm.node.metrics import serve_metrics

        return serve_metrics(self.describe, self.relay, self._settings.metrics)

    async def _close(self, serving: asyncio.Task[None]) -> None:
        self._served.save()
        if self._service is not None:
            self._service.close()
        serving.cancel()
        try:
            await asyncio.gather(serving, self._announcer.withdraw(), return_exceptions=True)
        finally:
            for part in (self._tasks, self.relay, self._dht, self._peers):
                await part.close()

    async def _start(self, tasks: asyncio.TaskGroup) -> Ready:
        await self._listen()
        tasks.create_task(self._limiter.limit_buffers_forever())
        tasks.create_task(self._served.save_forever())
        if self.duty is not None:
            await self.duty.plan()
        tasks.create_task(self._announcer.keep_forever())
        tasks.create_task(self._stay_reachable(tasks))
        if self.duty is None:
            await self._become_known()
        else:
            tasks.create_task(self.duty.run_forever())
            await self.duty.has_served.wait()
        offer = self.describe().offer
        address = replace_field(self._own.offered()[0], peer_id=self._peers.peer_id)
        layers = (offer.start, offer.stop) if offer else None
        return Ready(address, layers)

    async def _listen(self) -> None:
        self._own.port = await self._peers.listen(self._settings.listen)
        self._peers.addresses = self._own.endpoints()
        trusted = self._settings.join or self._own.offered()
        if self._settings.swarm is not None:  # its members' addresses may all be this node's own, or out of date
            trusted = [*trusted, *self._own.offered()]
        await self._peers.widen_reach(address.host for address in trusted)

    async def _become_known(self) -> None:
        await self._reachability.is_known.wait()
        await self._announcer.publish()

    async def _stay_reachable(self, tasks: asyncio.TaskGroup) -> None:
        await self._own.map_port(tasks)
        await self._announcer.joined.wait()
        await self._reachability.keep_forever()
