"""What a node can hold of one model, worked out before any weights are read."""

import copy
from dataclasses import replace

from msgspec import structs

from layerswarm.common.errors import LocalError
from layerswarm.common.units import format_size
from layerswarm.engine.devices.selection import NO_FLOAT32_EXPERTS, Device
from layerswarm.model.formats import round_up, table_bytes
from layerswarm.model.gguf.own_values import as_served, format_terms, has_own_values
from layerswarm.model.spec import ModelSpec
from layerswarm.node.placement.budget import (
    Budget,
    check_context,
    footprint,
    plan_memory,
)
from layerswarm.node.placement.disk import layers_beyond_disk, without_layers
from layerswarm.node.placement.offload import Offload, can_offload
from layerswarm.node.settings import Serving
from layerswarm.protocol.messages import Footprint, Memories, Placing, Precision, Share
from layerswarm.routing.holding import LADDER, Holder, memory_needed
from layerswarm.routing.placement import place_newcomers

DEFAULT_CONTEXT = 32_768
DEFAULT_SHARE = 0.7  # of the memory that is free, for a node that chooses its layers and has no --memory
CARD_SHARE = 0.9
_CONTAINER_SHARE = 0.9  # of a limit that --memory exceeds; the rest is for what --memory does not count
_CONTEXT_BYTES = 300_000_000  # the least that CUDA took of a card before its free memory could be asked


class Sizing:
    """The memory that a node takes, and the layers and cache that fit in it.

    `memory_bytes` and `footprints` are what placement goes by. Once `is_wide`, they count main memory beside a card's.
    """

    def __init__(
        self,
        spec: ModelSpec,
        serving: Serving,
        free_bytes: int,
        uses_lan: bool = False,
        device: Device = Device(),
        container_bytes: int | None = None,
        disk_bytes: int | None = None,
    ) -> None:
        """`free_bytes` is the machine's, and `container_bytes` the limit of the process's container or service.

        Beside a card with memory of its own, both count only for experts on the CPU. `disk_bytes` is `disk_room`.
        """
        check_context(spec, serving.context)
        if (serving.backend, serving.precision) == ("kernels", "float32"):
            raise LocalError("The CPU kernels do not run float32. Leave out --backend, or choose another --precision.")
        if (serving.experts_on, serving.precision) == ("cpu", "float32") and not device.is_cpu:
            raise LocalError(NO_FLOAT32_EXPERTS)
        spec, precision = as_served(spec, serving.precision)
        serving = replace(serving, precision=precision)
        self.spec = spec
        self.warning = ""
        self._advice = ""  # for the end of a refusal
        if container_bytes is not None and not device.is_card:
            serving = self._keep_within(container_bytes, serving)
        host_bytes = _host_bytes(serving, free_bytes, container_bytes)
        if device.free_bytes is not None:
            free_bytes = device.free_bytes + (0 if device.backend == "wgpu" else _CONTEXT_BYTES)
            if serving.memory_bytes:
                serving = replace(serving, memory_bytes=min(serving.memory_bytes, free_bytes))
        self._serving = serving
        self._free_bytes = free_bytes
        self._device = device
        self._share = CARD_SHARE if device.is_card else DEFAULT_SHARE
        self._uses_lan = uses_lan
        self._context = serving.context or min(DEFAULT_CONTEXT, spec.context)
        limit_bytes = int(self._share * free_bytes) if serving.memory_bytes is None else serving.memory_bytes
        self.memory_bytes = min(2**50, limit_bytes)
        self._limit_bytes = self.memory_bytes
        is_plain_gpu = not device.is_cpu and device.backend == "torch"  # where int8 is far slower than the other two
        ladder = tuple(each for each in LADDER if each != "int8" or not is_plain_gpu)
        self._precisions = (serving.precision,) if serving.precision else ladder
        sized = self._precisions if has_own_values(spec) else (*LADDER, *self._precisions)
        self.footprints = {
            each: footprint(spec, each, self._uses_torch(each), self._context, uses_lan, device)
            for each in dict.fromkeys(sized)
        }
        if disk_bytes is not None and serving.layers is None:
            self._keep_to_disk(disk_bytes)
        self.is_wide = False
        self.memories = None
        self._offloads: dict[Precision, Offload] = {}
        if device.is_card and serving.experts_on != "gpu":
            self.memories = Memories(self.memory_bytes, host_bytes)
            self._offloads = {
                each: Offload(spec, each, self._context, device, self.memories)
                for each in self._precisions
                if can_offload(spec, each)
            }
        if self._offloads:
            self._advice += " Experts that the card cannot hold need a higher --host-memory."
            if serving.experts_on == "cpu" or self._place_alone().share is None:
                self._widen()

    def widened(self) -> "Sizing | None":
        """Return this sizing with main memory counted too, unless it is already, or that would gain nothing."""
        if self.is_wide or not any(offload.gain_bytes for offload in self._offloads.values()):
            return None
        wider = copy.copy(self)
        wider._widen()
        return wider

    def _widen(self) -> None:
        """An offer has one memory for all precisions, so each footprint's base takes what it cannot use of that."""
        gains = {precision: offload.gain_bytes for precision, offload in self._offloads.items()}
        most_bytes = max(gains.values())
        self.is_wide = True
        self.memory_bytes = min(2**50, self._limit_bytes + most_bytes)
        self.footprints = {
            precision: _with_more_base(sizes, most_bytes - gains.get(precision, most_bytes))
            for precision, sizes in self.footprints.items()
        }

    def _keep_to_disk(self, disk_bytes: int) -> None:
        beyond = {each: layers_beyond_disk(self.spec, each, self.memory_bytes, disk_bytes) for each in self.footprints}
        self.footprints = {each: without_layers(sizes, beyond[each]) for each, sizes in self.footprints.items()}
        lowest = self._precisions[-1]
        for index in beyond[lowest]:
            table = format_size(table_bytes(self.spec, (index, index + 1), lowest))
            news = (
                f"Layer {index} has a table of {table}, and the cache's disk has room for {format_size(disk_bytes)} in "
                "all. This node leaves that layer to others. --cache chooses another disk."
            )
            self.warning = f"{self.warning} {news}".strip()

    def _keep_within(self, container_bytes: int, serving: Serving) -> Serving:
        """Lower a --memory that would have the process killed."""
        if serving.memory_bytes is not None and serving.memory_bytes <= container_bytes:
            return serving
        limited = f"This container or service is limited to {format_size(container_bytes)} of memory"
        self._advice = f" {limited}, so a higher --memory needs a higher limit too."
        if serving.memory_bytes is None:
            return serving
        memory_bytes = int(_CONTAINER_SHARE * container_bytes)
        self.warning = (
            f"{limited}, which is less than --memory {format_size(serving.memory_bytes)}. "
            f"This node keeps to {format_size(memory_bytes)}."
        )
        return replace(serving, memory_bytes=memory_bytes)

    def _uses_torch(self, precision: Precision) -> bool:
        if self._device.backend == "wgpu":
            return False
        return self._serving.backend == "torch" or precision == "float32" or not self._device.is_cpu

    def first_share(self) -> tuple[Share, Placing | None]:
        """Return the layers given, or those that the node would take if it were alone."""
        serving = self._serving
        if serving.layers is not None:
            self.spec.check_layers(serving.layers)
            return Share(*serving.layers, serving.precision or LADDER[0]), None
        placed = self._place_alone()
        if placed.share is None:
            raise self._too_small()
        return placed.share, Placing(self.memory_bytes, self._precisions, placed.share, is_new=True)

    def _place_alone(self) -> Holder:
        allowed = {each: self.footprints[each] for each in self._precisions}
        alone = Holder("", self.spec.layer_count, None, None, self.memory_bytes, allowed, is_new=True)
        return place_newcomers([alone])[0]

    def _too_small(self) -> LocalError:
        precision = self._precisions[-1]
        sizes = self.footprints[precision]
        count = self.spec.layer_count
        least_bytes = min(memory_needed(sizes, self.spec.widened((layer, layer + 1)), count) for layer in range(count))
        least_bytes -= self.memory_bytes - self._limit_bytes
        least_mb = round_up(least_bytes, 10**6) // 10**6
        have = "--memory allows less"
        if self._serving.memory_bytes is None:
            have = f"this node takes only {self._share:.0%} of the {format_size(self._free_bytes)} that is free"
        lower = "" if precision == "int4" or has_own_values(self.spec) else ", a lower --precision"
        return LocalError(
            f"One layer {format_terms(self.spec, precision)} and its cache for {self._context} tokens need at least "
            f"{least_mb}MB of memory, and {have}. "
            f"Choose a higher --memory{lower} or a shorter --context.{self._advice}"
        )

    def cpu_experts(self, share: Share) -> frozenset[int]:
        """Return the layers whose experts the CPU is to compute."""
        serving = self._serving
        layers = (share.start, share.stop)
        offload = self._offloads.get(share.precision)
        if offload is None:
            is_told = serving.experts_on == "cpu" and not self._device.is_cpu  # in memory that the two share
            return frozenset(index for index in range(*layers) if is_told and self.spec.layers[index].experts)
        if serving.experts_on == "auto" and serving.layers and not serving.context:
            shortest = replace(offload, context=1)  # given layers that fit the card stay there, with any context
            if not shortest.cpu_experts(layers, only_if_needed=True):
                return frozenset()
        return offload.cpu_experts(layers, only_if_needed=serving.experts_on == "auto")

    def budget(self, share: Share, cpu_experts: frozenset[int] | None = None) -> Budget:
        """`cpu_experts` is for layers that are loaded already."""
        serving = self._serving
        layers = (share.start, share.stop)
        budget = plan_memory(
            self.spec,
            layers,
            share.precision,
            uses_torch=self._uses_torch(share.precision),
            limit_bytes=serving.memory_bytes if serving.layers else self._limit_bytes,
            free_bytes=self._free_bytes,
            context=serving.context,
            uses_lan=self._uses_lan,
            device=self._device,
            is_limit_chosen=serving.memory_bytes is not None,
            advice=self._advice,
            cpu_experts=self.cpu_experts(share) if cpu_experts is None else cpu_experts,
        )
        offload = self._offloads.get(share.precision)
        return offload.with_host_share(budget, layers) if offload and budget.cpu_experts else budget


def _host_bytes(serving: Serving, free_bytes: int, container_bytes: int | None) -> int:
    """Return the main memory that a node on a card may take."""
    if serving.host_memory_bytes is None:
        return int(DEFAULT_SHARE * free_bytes)
    most_bytes = 2**50 if container_bytes is None else int(_CONTAINER_SHARE * container_bytes)
    return min(serving.host_memory_bytes, most_bytes)


def _with_more_base(sizes: Footprint, more_bytes: int) -> Footprint:
    by_layer = sizes.by_layer and structs.replace(sizes.by_layer, base_bytes=sizes.by_layer.base_bytes + more_bytes)
    return structs.replace(sizes, base_bytes=sizes.base_bytes + more_bytes, by_layer=by_layer)
