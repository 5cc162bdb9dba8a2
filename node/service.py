"""A node's model: planned, loaded, measured and served."""

import asyncio
import logging
import threading
from functools import partial

import psutil
from msgspec.structs import replace

from layerswarm.engine.cpu.precompile import call_every_kernel
from layerswarm.engine.loading import Loader
from layerswarm.engine.runner import Engine
from layerswarm.model.checkpoint import open_checkpoint
from layerswarm.model.progress import Track
from layerswarm.node.budget import plan_memory
from layerswarm.node.seats import Seats
from layerswarm.node.sessions import Sessions
from layerswarm.node.settings import Serving
from layerswarm.node.worker import Worker
from layerswarm.protocol.errors import LocalError
from layerswarm.protocol.host import Compute
from layerswarm.protocol.messages import Description, Offer
from layerswarm.protocol.peers import Peers
from layerswarm.protocol.units import check_range, format_ranges, format_size

log = logging.getLogger(__name__)

_ROUND_TRIPS_OFFERED = 16


class Service:
    def __init__(self, serving: Serving, peers: Peers, compute: Compute, track: Track) -> None:
        self.offer: Offer | None = None
        self._serving, self._peers, self._compute, self._track = serving, peers, compute, track
        self._stop = threading.Event()
        self._running: tuple[Engine, Seats, Worker] | None = None

    def _plan(self) -> Offer:
        """Refuse what cannot work, before any weights are read."""
        serving = self._serving
        checkpoint = open_checkpoint(serving.model, serving.cache)
        spec, name = checkpoint.spec, serving.name or checkpoint.source.name
        layers = serving.layers or (0, spec.layer_count)
        check_range(layers, spec.layer_count)
        if (serving.backend, serving.precision) == ("kernels", "float32"):
            raise LocalError("The CPU kernels do not run float32. Leave out --backend, or choose another --precision.")
        self._budget = budget = plan_memory(
            spec,
            layers,
            serving.precision,
            uses_torch=serving.backend == "torch" or serving.precision == "float32",
            limit_bytes=serving.memory_bytes,
            free_bytes=psutil.virtual_memory().available,
            context=serving.context,
        )
        log.info(
            "Layers %s of %s at %s: up to %s of memory, with %s of weights and %s of cache, for streams of %d tokens.",
            *(format_ranges(layers), name, serving.precision),
            *map(format_size, (budget.total_bytes, budget.weight_bytes, budget.cache_bytes)),
            budget.context,
        )
        self._loader = Loader(checkpoint, serving.precision, serving.cache, self._track, self._stop)
        return Offer(
            name=name[:512],
            fingerprint=self._loader.fingerprint,
            layer_count=spec.layer_count,
            start=layers[0],
            stop=layers[1],
            precision=serving.precision,
            backend="",
            state="loading",
            addresses=self._peers.addresses,
            context=budget.context,
        )

    def _load(self, offer: Offer) -> Engine:
        weights = self._loader.load((offer.start, offer.stop))
        call_every_kernel()
        return Engine(weights, self._serving.threads, self._serving.backend)

    async def plan(self) -> Offer:
        self.offer = await self._compute(self._plan)
        return self.offer

    async def start(self, offer: Offer, tasks: asyncio.TaskGroup) -> None:
        engine = await self._compute(partial(self._load, offer))
        seats = Seats(engine, self._budget.cache_bytes)
        worker = Worker(engine, seats, self._compute)
        self._running = engine, seats, worker
        await worker.measure()
        self.offer = replace(offer, state="serving", backend=engine.backend_name, layer_s=worker.layer_s)
        sessions = Sessions(self._peers, engine, self.offer, seats, worker)
        tasks.create_task(worker.run_forever())
        tasks.create_task(sessions.sweep_forever(self._serving.idle_timeout_s))

    def describe(self) -> Description:
        if self.offer is None or self._running is None:
            return Description(self.offer)
        _, seats, worker = self._running
        nearest = sorted(self._peers.round_trips_s().items(), key=lambda item: item[1])[:_ROUND_TRIPS_OFFERED]
        free_bytes = seats.capacity_bytes - seats.used_bytes
        offer = replace(self.offer, free_cache_bytes=free_bytes, round_trips_s=dict(nearest))
        sessions = len({(seat.hop.plan.key.client, seat.hop.plan.key.session) for seat in seats})
        return Description(offer, sessions, seats.used_bytes, seats.prefixes.size_bytes, worker.tokens_computed)

    def close(self) -> None:
        self._stop.set()
        if self._running is not None:
            self._running[0].close()
