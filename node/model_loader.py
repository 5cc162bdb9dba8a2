"""From a checkpoint to an engine for one share of its layers, within the memory of the node's device."""

import logging
import threading

from layerswarm.common.errors import LocalError
from layerswarm.common.progress import Track
from layerswarm.common.resources import usable_memory
from layerswarm.common.units import format_ranges, format_size
from layerswarm.engine.cpu.precompile import call_every_kernel
from layerswarm.engine.devices.selection import Device
from layerswarm.engine.devices.selfcheck import start_checked
from layerswarm.engine.runner import Engine
from layerswarm.engine.weights.loader import Loader
from layerswarm.model.checkpoint import Checkpoint
from layerswarm.model.gguf.own_values import as_served, explain_widening, format_terms, offered_backend, stored_bytes
from layerswarm.node.placement.budget import Budget
from layerswarm.node.placement.disk import disk_room
from layerswarm.node.placement.sizing import Sizing
from layerswarm.node.settings import Serving
from layerswarm.protocol.features import OFFERED
from layerswarm.protocol.messages import REVISION, Offer, Share

log = logging.getLogger(__name__)

_MAX_NAME_CHARACTERS = 512
_SLOW_DOWNLOAD_BYTES_PER_S = 5e6  # assumed, since a start from the cache measures nothing


def _offered_name(serving: Serving, checkpoint: Checkpoint) -> str:
    name = serving.name or checkpoint.source.name
    return name.encode(errors="replace").decode()[:_MAX_NAME_CHARACTERS]


def bare_offer(serving: Serving, checkpoint: Checkpoint, track: Track, public_key: bytes) -> Offer:
    """Return the offer of a node that has taken no device yet, which tells only what model it belongs to."""
    spec, precision = as_served(checkpoint.spec, serving.precision)
    start, stop = serving.layers or spec.widened((0, 1))
    spec.check_layers((start, stop))
    return Offer(
        name=_offered_name(serving, checkpoint),
        fingerprint=checkpoint.weights(track)[0],
        layer_count=spec.layer_count,
        start=start,
        stop=stop,
        precision=precision or "bf16",
        backend=offered_backend(spec, ""),
        state="draining",
        addresses=(),
        context=0,
        revision=REVISION,
        public_key=public_key,
    )


class ModelLoader:
    """Owns a node's device and what fits on it. Making one refuses what cannot work, before any weights are read.

    That, `first_offer`, `prepare` and `load` block. Setting their `stop` calls a download off with `StoppedError`.
    """

    def __init__(
        self,
        serving: Serving,
        checkpoint: Checkpoint,
        device: Device,
        uses_lan: bool,
        track: Track,
        stop: threading.Event,
    ) -> None:
        self._serving = serving
        self._spec = checkpoint.spec
        self._uses_lan = uses_lan
        self._disk_bytes = disk_room(self._spec, serving.cache, checkpoint.source.name)
        self.device = device
        self.sizing = self._size_for(device)
        self._name = _offered_name(serving, checkpoint)
        self.first_share, self._placing = self.sizing.first_share()
        self._first_budget = self.sizing.budget(self.first_share)
        self.fetch_layer_s = self._layer_download_bytes() / _SLOW_DOWNLOAD_BYTES_PER_S
        self.weights = Loader(checkpoint, serving.precision, serving.cache, track, stop)

    def _layer_download_bytes(self) -> float:
        count = self._spec.layer_count
        if self._spec.gguf is not None:
            return stored_bytes(self._spec, (0, count)) / count
        return self.sizing.footprints["bf16"].layer_bytes

    def _size_for(self, device: Device) -> Sizing:
        memory = usable_memory()
        limits = memory.limit_bytes, self._disk_bytes
        sizing = Sizing(self._spec, self._serving, memory.free_bytes, self._uses_lan, device, *limits)
        if sizing.warning:
            log.warning("%s", sizing.warning)
        return sizing

    def first_offer(self, public_key: bytes) -> Offer:
        return Offer(
            name=self._name,
            fingerprint=self.weights.fingerprint,
            layer_count=self._spec.layer_count,
            start=self.first_share.start,
            stop=self.first_share.stop,
            precision=self.first_share.precision,
            backend=offered_backend(self.sizing.spec, ""),
            state="loading",
            addresses=(),
            context=self._first_budget.context,
            footprints=self.sizing.footprints,
            placing=self._placing,
            revision=REVISION,
            features=OFFERED,
            public_key=public_key,
            memories=self.sizing.memories,
        )

    def plan_memory(self, share: Share) -> Budget:
        """Return how the memory is divided for a share, and tell the volunteer."""
        budget = self.sizing.budget(share)
        log.info(
            "Layers %s of %s %s: up to %s of memory, with %s of weights and %s of cache, for streams of %d tokens.",
            format_ranges((share.start, share.stop)),
            self._name,
            format_terms(self.sizing.spec, share.precision),
            format_size(budget.total_bytes),
            format_size(budget.weight_bytes),
            format_size(budget.cache_bytes),
            budget.context,
        )
        self._tell_of_experts(share, budget)
        widening = explain_widening(self.sizing.spec, (share.start, share.stop))
        if widening:
            log.info("%s", widening)
        return budget

    def _tell_of_experts(self, share: Share, budget: Budget) -> None:
        count = sum(layer.experts is not None for layer in self._spec.layers[share.start : share.stop])
        if budget.cpu_experts:
            memory = f", with up to {format_size(budget.host_bytes)} of main memory" if budget.host_bytes else ""
            log.info("The CPU computes the experts of %d of %d layers%s.", len(budget.cpu_experts), count, memory)
        if self._serving.experts_on == "cpu" and self.device.is_card and len(budget.cpu_experts) < count:
            log.info("The experts that main memory cannot hold stay on the card. --host-memory gives it more.")

    def prepare(self, share: Share, stop: threading.Event) -> None:
        """Download and pack a share's layers, without loading them."""
        self.weights.at(share.precision, stop).prepare((share.start, share.stop))

    def is_on_disk(self, share: Share) -> bool:
        return not self.weights.at(share.precision, threading.Event()).missing_units((share.start, share.stop))

    def stage(self, share: Share, stop: threading.Event) -> Engine | None:
        """Prepare a share beside the one that is served, and return its engine if that takes no memory before it runs.

        The CPU kernels compute on the mapped files, whose pages come back as they are read. Other backends copy them.
        """
        self.prepare(share, stop)
        if not self.device.is_cpu or self.device.backend == "torch":
            return None
        weights = self.weights.at(share.precision, stop).load((share.start, share.stop), for_gpu=True)
        return Engine(weights, self._serving.threads, self.device.backend)

    def load(self, share: Share, stop: threading.Event) -> tuple[Engine, Device]:
        """Return the engine and its device, which is another than ours if ours has failed its self-check."""
        loader = self.weights.at(share.precision, stop)
        weights = loader.load((share.start, share.stop), for_gpu=not self.device.is_cpu)
        call_every_kernel()
        if self.device.is_cpu:
            return Engine(weights, self._serving.threads, self.device.backend), self.device
        return start_checked(weights, self._serving.threads, self.device, self.sizing.cpu_experts(share))

    def fall_back_to(self, device: Device, share: Share) -> Budget:
        """Take another device, and plan anew: another backend needs other memory, and the CPU has other memory."""
        before = self.sizing
        self.device = device
        self.sizing = self._size_for(device)
        if before.is_wide:
            self.sizing = self.sizing.widened() or self.sizing
        try:
            return self.sizing.budget(share, frozenset() if device.is_cpu else before.cpu_experts(share))
        except LocalError:
            flag = "--device cpu" if device.is_cpu else "--backend torch"
            raise LocalError(
                f"Layers {format_ranges((share.start, share.stop))} fitted the way that failed, and do not "
                f"fit {device}. Start again with {flag}."
            ) from None
