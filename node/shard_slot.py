"""The one shard that a node has at a time: opened, measured, exchanged, drained, and its memory given back."""

import asyncio
import threading
from collections.abc import Awaitable, Callable
from functools import partial

from layerswarm.engine.devices.selection import Device
from layerswarm.engine.runner import Engine
from layerswarm.node.archive.archive import Archive
from layerswarm.node.drafting.drafter import Drafting
from layerswarm.node.guest.memory import give_back_memory
from layerswarm.node.own_offer import OwnOffer
from layerswarm.node.placement.budget import Budget
from layerswarm.node.placement.lull import in_a_lull
from layerswarm.node.serving.preemption import Tenancy
from layerswarm.node.serving.shard import Shard
from layerswarm.node.tasks.host import TaskHost
from layerswarm.protocol.host import Compute
from layerswarm.protocol.messages import Description, Failed, Open
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

_WIND_DOWN_S = 0.1  # for the cancelled tasks to let go of the engine


class ShardSlot:
    """Holds a node's shard, if it has one, and keeps `offer` true to it. `on_change` has the offer stored again."""

    def __init__(
        self,
        offer: OwnOffer,
        peers: Peers,
        compute: Compute,
        tenancy: Tenancy,
        idle_timeout_s: float,
        on_change: Callable[[], None],
        task_host: TaskHost,
        drafting: Drafting | None = None,
    ) -> None:
        self.offer = offer
        self.shard: Shard | None = None
        self._peers = peers
        self._compute = compute
        self._tenancy = tenancy
        self._idle_timeout_s = idle_timeout_s
        self._on_change = on_change
        self._task_host = task_host
        self._drafting = drafting
        self._archive = Archive(peers)
        self._tokens_before = 0  # computed on earlier shards

    async def serve(self, engine: Engine, budget: Budget, tasks: asyncio.TaskGroup) -> None:
        shard = self._take(engine, budget)
        await self._measure(shard)
        self._open(shard, budget, tasks)

    def _take(self, engine: Engine, budget: Budget) -> Shard:
        self.shard = Shard(engine, budget, self._compute, self._tenancy, self._task_host, self._drafting)
        return self.shard

    def _open(
        self, shard: Shard, budget: Budget, tasks: asyncio.TaskGroup, first: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self.offer.mark_serving(shard, budget.context)
        shard.open(self._peers, self.offer.current(), self._idle_timeout_s, tasks, first, archive=self._archive)
        self._on_change()

    async def _measure(self, shard: Shard) -> None:
        await shard.worker.measure()
        self.offer.set_speeds(shard)

    async def exchange_in_a_lull(
        self, engine: Engine | None, budget: Budget, tasks: asyncio.TaskGroup, stop: threading.Event, *, is_spare: bool
    ) -> None:
        """Close the shard once it has no stream, unless `stop` is set first. `engine` serves from that instant."""

        async def settle_in(shard: Shard) -> None:
            await self.free_memory(Device())
            await self._measure(shard)
            self._on_change()

        def exchange() -> None:
            self.close()
            if engine is not None:
                shard = self._take(engine, budget)
                self._open(shard, budget, tasks, partial(settle_in, shard))

        assert self.shard is not None
        try:
            await in_a_lull(self.shard, exchange, stop, is_spare=is_spare)
        finally:
            is_in_use = self.shard is not None and self.shard.engine is engine
            if engine is not None and not is_in_use:
                engine.close()

    async def drain(self, timeout_s: float) -> None:
        if self.shard is not None:
            self.offer.mark_draining()
            await self.shard.drain(timeout_s)

    def close(self) -> None:
        if self.shard is not None:
            self._tokens_before += self.shard.worker.tokens_computed
            self.shard.close()
            self.shard = None
            self.refuse_streams("is loading")

    def refuse_streams(self, reason: str) -> None:
        """Call while there is no shard."""
        self._peers.handle(Open, partial(_refuse, reason))

    async def free_memory(self, device: Device) -> None:
        """A closed shard's weights must leave before new ones come, which they can only after their last batch."""
        await asyncio.sleep(_WIND_DOWN_S)
        await self._compute(partial(give_back_memory, device))

    def describe(self) -> Description:
        if self.shard is None:
            return Description(self.offer.current(), tokens_computed=self._tokens_before)
        sessions = self.shard.table
        free_bytes = max(0, sessions.capacity_bytes - sessions.used_bytes)
        return Description(
            offer=self.offer.with_load(free_bytes),
            sessions=self.shard.stream_count,
            cache_bytes=sessions.used_bytes,
            prefix_bytes=sessions.prefixes.size_bytes,
            tokens_computed=self._tokens_before + self.shard.worker.tokens_computed,
        )


def _refuse(reason: str, _: Link, plan: Open) -> Failed:
    return Failed(plan.key, plan.epoch, "refused", reason)
