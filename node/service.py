"""A node's model: planned, loaded, measured and served, and exchanged for other layers when the node moves."""

import asyncio
import gc
import logging
import threading
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from layerswarm.common.errors import LocalError
from layerswarm.common.progress import Track
from layerswarm.common.resources import usable_memory
from layerswarm.common.stopping import StoppedError
from layerswarm.common.units import Range, format_ranges, format_size
from layerswarm.engine.cpu.precompile import call_every_kernel
from layerswarm.engine.devices.probe import Trial, take_device
from layerswarm.engine.devices.selection import Device
from layerswarm.engine.devices.selfcheck import start_checked
from layerswarm.engine.runner import Engine
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.sources.backoff import run_stoppably
from layerswarm.node.placement.budget import Budget
from layerswarm.node.placement.sizing import Sizing
from layerswarm.node.serving.session_table import USUAL_TENANCY
from layerswarm.node.serving.shard import Shard
from layerswarm.node.settings import Serving
from layerswarm.protocol.features import OFFERED
from layerswarm.protocol.host import Compute
from layerswarm.protocol.messages import REVISION, Description, Failed, Offer, Open, Share
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

log = logging.getLogger(__name__)

MOVE_DRAIN_S = 20.0
STAY_AFTER_FAILURE_S = 600.0
_ROUND_TRIPS_OFFERED = 16
_PACKING_BYTES = 100_000_000
_WIND_DOWN_S = 0.1  # for the cancelled tasks to let go of the engine
_SLOW_DOWNLOAD_BYTES_PER_S = 5e6  # assumed, since a start from the cache measures nothing


class Service:
    def __init__(
        self, serving: Serving, peers: Peers, compute: Compute, track: Track, background: Compute | None = None
    ) -> None:
        self.offer: Offer | None = None
        self.on_change: Callable[[], None] = lambda: None  # the offer should be stored again
        self.fetch_layer_s = 0.0
        self.uses_lan, self.tenancy = False, USUAL_TENANCY
        self._serving, self._peers, self._compute, self._track = serving, peers, compute, track
        self._background = background or compute
        self._stop = threading.Event()  # of the present download
        self._has_moved = asyncio.Event()
        self._shard: Shard | None = None
        self._tokens_before = 0  # computed on earlier layers
        self._is_leaving = False
        self._now = asyncio.get_running_loop().time
        self._stays_until = self._now()

    @property
    def engine(self) -> Engine | None:
        return self._shard.engine if self._shard else None

    def _plan(self) -> Offer:
        """Refuse what cannot work, before any weights are read."""
        serving = self._serving
        checkpoint = open_checkpoint(serving.model, serving.cache)
        trial = Trial(checkpoint.spec, serving.precision or "int4", serving.threads, serving.device, serving.backend)
        self._spec = checkpoint.spec
        sizing = self._size_for(take_device(trial, self._stop))
        self._name = (serving.name or checkpoint.source.name).encode(errors="replace").decode()
        self._target, placing = sizing.first_share()
        budget = sizing.budget(self._target)
        self.fetch_layer_s = sizing.footprints["bf16"].layer_bytes / _SLOW_DOWNLOAD_BYTES_PER_S
        self._loader = Loader(checkpoint, self._target.precision, serving.cache, self._track, self._stop)
        return Offer(
            name=self._name[:512],
            fingerprint=self._loader.fingerprint,
            layer_count=checkpoint.spec.layer_count,
            start=self._target.start,
            stop=self._target.stop,
            precision=self._target.precision,
            backend="",
            state="loading",
            addresses=self._peers.addresses,
            context=budget.context,
            footprints=sizing.footprints,
            placing=placing,
            revision=REVISION,
            features=OFFERED,
            public_key=self._peers.identity.public_key,
        )

    def _size_for(self, device: Device) -> Sizing:
        self._device = device
        memory = usable_memory()
        self._sizing = Sizing(self._spec, self._serving, memory.free_bytes, self.uses_lan, device, memory.limit_bytes)
        if self._sizing.warning:
            log.warning("%s", self._sizing.warning)
        return self._sizing

    async def plan(self) -> Offer:
        self.offer = await run_stoppably(self._compute, self._plan)
        return self.offer

    def current_offer(self) -> Offer:
        assert self.offer is not None
        placing = self.offer.placing
        if placing is not None and (self._is_leaving or self._now() < self._stays_until):
            return replace(self.offer, addresses=self._peers.addresses, placing=None)
        return replace(self.offer, addresses=self._peers.addresses)

    def _update(self, **changes: object) -> None:
        assert self.offer is not None
        self.offer = replace(self.offer, **changes)
        if self._is_leaving:
            self.offer = replace(self.offer, state="draining")

    def propose(self, share: Share) -> None:
        assert self.offer is not None and self.offer.placing is not None
        self._update(placing=replace(self.offer.placing, target=share, is_new=False))

    def go(self, share: Share) -> None:
        self.propose(share)
        if self._shard is None:
            self._update(start=share.start, stop=share.stop, precision=share.precision)
        if share != self._target:
            self._target = share
            self._stop.set()
            self._has_moved.set()

    async def start(self, offer: Offer, tasks: asyncio.TaskGroup) -> None:
        """Return once the first layers are served. A node that chooses its layers then goes where `go` says."""
        while not await self._move(tasks):
            pass
        if offer.placing is not None:
            tasks.create_task(self._follow_forever(tasks))

    async def _follow_forever(self, tasks: asyncio.TaskGroup) -> None:
        while True:
            self._has_moved.clear()
            offer = self.current_offer()
            held = Share(offer.start, offer.stop, offer.precision)
            if self._is_leaving or (self._shard is not None and self._target == held):
                await self._has_moved.wait()
                continue
            try:
                await self._move(tasks)
            except LocalError as error:
                if self._shard is None:
                    raise
                log.warning("%s This node stays at layers %s.", error, format_ranges((held.start, held.stop)))
                self._stays_until = self._now() + STAY_AFTER_FAILURE_S
                self.go(held)

    async def _move(self, tasks: asyncio.TaskGroup) -> bool:
        """Serve the old layers until the new ones are on disk. Return False if the target changed meanwhile."""
        share, self._stop = self._target, threading.Event()
        budget, layers = self._sizing.budget(share), (share.start, share.stop)
        loader = self._loader.at(share.precision, self._stop)
        log.info(
            "Layers %s of %s at %s: up to %s of memory, with %s of weights and %s of cache, for streams of %d tokens.",
            *(format_ranges(layers), self._name, share.precision),
            *map(format_size, (budget.total_bytes, budget.weight_bytes, budget.cache_bytes)),
            budget.context,
        )
        try:
            if self._shard is not None:
                with self._shard.seats.lending(_PACKING_BYTES):
                    await self._background(partial(loader.prepare, layers))
                if self._stop.is_set():
                    return False
                await self._unload()
            self._update(state="loading", start=share.start, stop=share.stop, precision=share.precision)
            self._peers.handle(Open, _refuse_while_loading)
            self.on_change()
            engine, device = await self._compute(partial(self._load, loader, layers))
        except StoppedError:
            return False
        if device != self._device:
            budget = self._fall_back_to(device, share)
        await self._serve(engine, budget, tasks)
        return True

    def _load(self, loader: Loader, layers: Range) -> tuple[Engine, Device]:
        weights, device = loader.load(layers, for_gpu=not self._device.is_cpu), self._device
        call_every_kernel()
        if device.is_cpu:
            return Engine(weights, self._serving.threads, device.backend), device
        return start_checked(weights, self._serving.threads, device)

    def _fall_back_to(self, device: Device, share: Share) -> Budget:
        """Another backend needs other memory, and the CPU has other memory."""
        sizing, placing = self._size_for(device), self.offer and self.offer.placing
        self._update(
            footprints=sizing.footprints, placing=placing and replace(placing, memory_bytes=sizing.memory_bytes)
        )
        try:
            return sizing.budget(share)
        except LocalError:
            raise LocalError(
                f"Layers {format_ranges((share.start, share.stop))} fitted the way that failed, and do not "
                f"fit {device}. Start again with {'--device cpu' if device.is_cpu else '--backend torch'}."
            ) from None

    async def _serve(self, engine: Engine, budget: Budget, tasks: asyncio.TaskGroup) -> None:
        shard = self._shard = Shard(engine, budget.cache_bytes, self._compute, self.tenancy)
        await shard.worker.measure()
        layers, layer_s = engine.layers, shard.worker.layer_s
        self._update(start=layers[0], stop=layers[1], precision=engine.precision, context=budget.context)
        self._update(state="serving", backend=engine.backend_name, layer_s=layer_s, head_s=shard.worker.head_s)
        shard.open(self._peers, self.current_offer(), self._serving.idle_timeout_s, tasks)
        self.on_change()

    async def _unload(self) -> None:
        await self._drain(MOVE_DRAIN_S)
        assert self._shard is not None
        self._tokens_before += self._shard.worker.tokens_computed
        self._shard.close()
        self._shard = None
        await asyncio.sleep(_WIND_DOWN_S)
        await self._compute(gc.collect)  # after the last pass: the old weights must leave before new ones come

    async def _drain(self, timeout_s: float) -> None:
        if self._shard is not None:
            self._update(state="draining")
            await self._shard.drain(timeout_s)

    async def leave(self, timeout_s: float) -> None:
        """Hand the streams to other nodes."""
        self._is_leaving = True
        if self._shard is not None:
            self._stop.set()
            await self._drain(timeout_s)

    def describe(self) -> Description:
        if self.offer is None or self._shard is None:
            return Description(self.offer and self.current_offer(), tokens_computed=self._tokens_before)
        seats, tokens = self._shard.seats, self._tokens_before + self._shard.worker.tokens_computed
        nearest = sorted(self._peers.round_trips_s().items(), key=lambda item: item[1])[:_ROUND_TRIPS_OFFERED]
        free_bytes = max(0, seats.capacity_bytes - seats.used_bytes)
        uplink = int(self._serving.uplink_bytes_per_s or self._peers.uplink_bytes_per_s())
        offer = replace(
            self.current_offer(), free_cache_bytes=free_bytes, round_trips_s=dict(nearest), uplink_bytes_per_s=uplink
        )
        return Description(offer, self._shard.stream_count, seats.used_bytes, seats.prefixes.size_bytes, tokens)

    def close(self) -> None:
        self._stop.set()
        if self._shard is not None:
            self._shard.close()


def _refuse_while_loading(_: Link, plan: Open) -> Failed:
    return Failed(plan.key, plan.epoch, "refused", "is loading")
