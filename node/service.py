"""The life of a node's shard: loaded, measured and served, and exchanged for other layers when the node moves."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.common.progress import Track
from layerswarm.common.stopping import StoppedError
from layerswarm.common.units import format_ranges
from layerswarm.dht.kademlia import Dht
from layerswarm.engine.devices.probe import Trial, take_device
from layerswarm.engine.runner import Engine
from layerswarm.engine.weights.loader import MissingUnitsError
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.gguf.own_values import as_served
from layerswarm.model.sources.backoff import current_stop, run_stoppably
from layerswarm.node.drafting.drafter import Drafting
from layerswarm.node.drafting.source import find_source
from layerswarm.node.model_loader import ModelLoader, bare_offer
from layerswarm.node.own_offer import OwnOffer, sized
from layerswarm.node.placement.budget import Budget
from layerswarm.node.serving.preemption import Tenancy
from layerswarm.node.serving.session_table import USUAL_TENANCY
from layerswarm.node.serving.shard import Shard
from layerswarm.node.settings import Serving
from layerswarm.node.shard_slot import ShardSlot
from layerswarm.node.sharing.store import UnitStore
from layerswarm.node.sharing.supplier import Supplier
from layerswarm.node.tasks.host import TaskHost
from layerswarm.protocol.features import Feature
from layerswarm.protocol.host import Compute
from layerswarm.protocol.messages import Description, Offer, Precision, Share
from layerswarm.protocol.transport.peers import Peers
from layerswarm.routing.holding import rank

log = logging.getLogger(__name__)

MOVE_DRAIN_S = 20.0
STAY_AFTER_FAILURE_S = 600.0
STAY_WITHOUT_SOURCE_S = 20.0
# After a step down a node keeps its precision, and twice as long each time, since a member may keep coming and going.
KEEP_PRECISION_S = 120.0
LONGEST_KEEP_PRECISION_S = 3600.0
_PACKING_BYTES = 100_000_000


class Service:
    """Keeps a node's shard on the layers that it should serve. Call `plan`, and then `start`.

    A `ModelLoader` makes the engines, a `ShardSlot` serves them, and an `OwnOffer` says what is served. `on_change` is
    called when the offer should be stored again.
    """

    _loader: ModelLoader  # from `plan` on
    _target: Share

    def __init__(
        self,
        serving: Serving,
        peers: Peers,
        compute: Compute,
        track: Track,
        background: Compute | None = None,
        *,
        on_change: Callable[[], None] = lambda: None,
        tenancy: Tenancy = USUAL_TENANCY,
        uses_lan: bool = False,
    ) -> None:
        self.fetch_layer_s = 0.0
        self.is_planned = False
        self.chooses_layers = serving.layers is None
        self._serving = serving
        self._peers = peers
        self._compute = compute
        self._track = track
        self._background = background or compute
        self._task_host = TaskHost(serving, self._background)
        self._on_change = on_change
        self._tenancy = tenancy
        self._uses_lan = uses_lan
        self._planned_slot: ShardSlot | None = None
        self._supplier: Supplier | None = None
        self._drafting: Drafting | None = None
        self._stop = threading.Event()  # of the present download
        self._has_new_target = asyncio.Event()
        self._is_stepping = False  # the move to the target is to disturb no stream
        self._is_spare = False  # when that step began, others served all its layers too
        self._keep_precision_s = KEEP_PRECISION_S

    @property
    def engine(self) -> Engine | None:
        return self._shard.engine if self._shard else None

    @property
    def _slot(self) -> ShardSlot:
        assert self._planned_slot is not None
        return self._planned_slot

    @property
    def _shard(self) -> Shard | None:
        return self._planned_slot.shard if self._planned_slot else None

    @property
    def _offer(self) -> OwnOffer:
        return self._slot.offer

    def _begin_with(self, first: Offer) -> None:
        offer = OwnOffer(first, self._peers, self._serving.uplink_bytes_per_s)
        idle_timeout_s = self._serving.idle_timeout_s
        self._planned_slot = ShardSlot(
            offer,
            self._peers,
            self._compute,
            self._tenancy,
            idle_timeout_s,
            self._on_change,
            self._task_host,
            self._drafting,
        )

    def current_offer(self) -> Offer:
        return self._offer.current()

    async def plan(self) -> Offer:
        """Return the first offer, or refuse what cannot work, before any weights are read."""
        self._loader, offer = await run_stoppably(self._compute, self._open_model)
        self._target = self._loader.first_share
        self.fetch_layer_s = self._loader.fetch_layer_s
        self._begin_with(offer)
        self.is_planned = True
        return offer

    async def offer_as_paused(self) -> None:
        """Take the place of `plan` in a node that starts paused, which must neither try a card nor size it now."""

        def make_offer() -> Offer:
            checkpoint = open_checkpoint(self._serving.model, self._serving.cache)
            return bare_offer(self._serving, checkpoint, self._track, self._peers.identity.public_key)

        self._begin_with(await run_stoppably(self._compute, make_offer))
        self._offer.mark_paused()

    def _open_model(self) -> tuple[ModelLoader, Offer]:
        serving = self._serving
        checkpoint = open_checkpoint(serving.model, serving.cache)
        spec, precision = as_served(checkpoint.spec, serving.precision)
        trial = Trial(spec, precision or "int4", serving.threads, serving.device, serving.backend)
        device = take_device(trial, self._stop)
        loader = ModelLoader(serving, checkpoint, device, self._uses_lan, self._track, self._stop)
        offer = loader.first_offer(self._peers.identity.public_key)
        if serving.draft is None:
            return loader, replace(offer, features=tuple(each for each in offer.features if each != Feature.DRAFTS))
        self._drafting = Drafting(find_source(serving, checkpoint, current_stop()), self._background)
        return loader, offer

    def share_weights(self, dht: Dht, announce: Callable[[], Awaitable[None]]) -> Supplier:
        """In a private swarm, call this after `plan`. Units then come from members, and the result serves them."""
        if self._supplier is None:
            store = UnitStore(self._loader.weights)
            self._supplier = Supplier(
                store, self._serving, self, self._peers, dht, self._background, self._track, announce
            )
        return self._supplier

    @property
    def task_progress(self) -> int:
        return self._task_host.progress

    @property
    def is_busy(self) -> bool:
        return self._shard is not None and self._shard.stream_count > 0

    def lending_for_packing(self) -> AbstractContextManager[None]:
        return self._shard.table.lending(_PACKING_BYTES) if self._shard else nullcontext()

    def limit_precisions(self, precisions: tuple[Precision, ...]) -> None:
        self._offer.limit_precisions(precisions)

    def settle_for(self, share: Share) -> None:
        """Placement would choose the same layers again, so a node that serves is left out of it for a while."""
        if self._shard is not None:
            self._offer.pin(STAY_WITHOUT_SOURCE_S)
        self.go(share)

    def propose(self, share: Share) -> None:
        """Tell others of a move, without making it."""
        self._offer.set_target(share)

    def is_on_disk(self, share: Share) -> bool:
        return self._loader.is_on_disk(share)

    def wider_offer(self) -> Offer | None:
        wider = self._loader.sizing.widened()
        return sized(self.current_offer(), wider) if wider else None

    def widen(self) -> None:
        self._loader.sizing = self._loader.sizing.widened() or self._loader.sizing
        self._offer.set_sizing(self._loader.sizing)
        self._on_change()

    def go(self, share: Share) -> None:
        """Begin to move, and call off a move that is under way."""
        self.propose(share)
        self._is_stepping = False
        if self._shard is None:
            self._offer.set_share(share)
        elif rank(share.precision) < rank(self._shard.engine.precision):
            self._offer.keep_precision(self._keep_precision_s)
            self._keep_precision_s = min(2 * self._keep_precision_s, LONGEST_KEEP_PRECISION_S)
        if share != self._target:
            self._target = share
            self._stop.set()
            self._has_new_target.set()

    def step(self, share: Share, *, is_spare: bool) -> None:
        """Like `go`, but change at a moment when the node has no stream."""
        self.go(share)
        self._is_stepping = True
        self._is_spare = is_spare

    async def start(self, tasks: asyncio.TaskGroup) -> None:
        """Return once the first layers are served. A node that chooses its layers then goes where `go` says."""
        while not await self._move(tasks):
            pass
        if self.chooses_layers:
            tasks.create_task(self._follow_forever(tasks))

    async def _follow_forever(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            self._has_new_target.clear()
            offer = self.current_offer()
            held = Share(offer.start, offer.stop, offer.precision)
            has_arrived = self._shard is not None and self._target == held
            if self._offer.is_leaving or has_arrived:
                await self._has_new_target.wait()
                continue
            try:
                await self._move(tasks)
            except LocalError as error:
                if self._shard is None:
                    raise
                log.warning("%s This node stays at layers %s.", error, format_ranges((held.start, held.stop)))
                self._offer.pin(STAY_AFTER_FAILURE_S)
                self.go(held)

    async def _move(self, tasks: asyncio.TaskGroup) -> bool:
        """Serve the old layers until the new ones are on disk. Return False if the target changed meanwhile."""
        share = self._target
        self._stop = threading.Event()
        budget = self._loader.plan_memory(share)
        try:
            await self._obtain(share)
            if self._shard is not None:
                await self._replace_shard(share, budget, tasks)
                if self._shard is not None:
                    return not self._stop.is_set()
                self._offer.mark_loading(share)
                await self._slot.free_memory(self._loader.device)
            self._offer.mark_loading(share)
            self._slot.refuse_streams("is loading")
            self._on_change()
            engine, device = await self._compute(partial(self._loader.load, share, self._stop))
        except StoppedError:
            return False
        except MissingUnitsError:  # one turned out to be damaged, and members have it
            if self._supplier is None:
                raise
            return False
        if device != self._loader.device:
            budget = self._loader.fall_back_to(device, share)
            self._offer.set_sizing(self._loader.sizing)
        await self._slot.serve(engine, budget, tasks)
        return True

    async def _obtain(self, share: Share) -> None:
        if self._supplier is None:
            return
        if self._shard is None:
            self._slot.refuse_streams("is loading")
            self._on_change()
        await self._supplier.obtain(share, self._stop)

    async def _replace_shard(self, share: Share, budget: Budget, tasks: asyncio.TaskGroup) -> None:
        """Close the shard once the share is on disk. A step may put the new one in its place, and `_stop` keeps it."""
        prepare = self._loader.stage if self._is_stepping else self._loader.prepare
        with self.lending_for_packing():
            staged = await self._background(partial(prepare, share, self._stop))
        if staged is not None or self._is_stepping:
            await self._slot.exchange_in_a_lull(staged, budget, tasks, self._stop, is_spare=self._is_spare)
        elif not self._stop.is_set():
            await self._slot.drain(MOVE_DRAIN_S)
            self._slot.close()

    async def leave(self, timeout_s: float) -> None:
        """Hand the streams to other nodes."""
        if self._planned_slot is not None:
            self._offer.mark_leaving()
        if self._shard is not None:
            self._stop.set()
            await self._slot.drain(timeout_s)

    async def pause(self) -> None:
        """Call after `leave`, once the tasks given to `start` have ended. Return when the memory is given back."""
        self._stop.set()
        self._slot.close()
        self._slot.refuse_streams("is paused")
        await self._slot.free_memory(self._loader.device)
        self._offer.mark_paused()
        self._on_change()

    def resume(self) -> None:
        """Call before `start`, which then loads the layers that were held last."""
        self._offer.mark_resumed()
        offer = self.current_offer()
        has_chosen = self.chooses_layers and not (offer.placing and offer.placing.is_new)
        if has_chosen:
            self.go(Share(offer.start, offer.stop, offer.precision))

    def describe(self) -> Description:
        return self._planned_slot.describe() if self._planned_slot else Description()

    def close(self) -> None:
        self._stop.set()
        if self._shard is not None:
            self._shard.close()
