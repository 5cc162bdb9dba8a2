"""Experts in the main memory beside a card: how many more layers then fit, and whose experts go there."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from layerswarm.common.units import Range
from layerswarm.engine.devices.selection import Device
from layerswarm.model.formats import PAGE_TOKENS, routed_bytes, unit_bytes
from layerswarm.model.layout import layer_unit
from layerswarm.model.spec import ModelSpec
from layerswarm.node.archive import archive
from layerswarm.node.placement.budget import LAN_BYTES, TORCH_BYTES, Budget, footprint, session_bytes, working_bytes
from layerswarm.protocol.messages import Footprint, Memories, Precision
from layerswarm.routing.holding import Room, memory_needed

DRIVER_BYTES = 700_000_000  # of main memory, for a card's driver and libraries


def can_offload(spec: ModelSpec, precision: Precision) -> bool:
    return precision != "float32" and any(layer.experts for layer in spec.layers)


@dataclass(frozen=True)
class Offload:
    """A card and main memory, for one model at one precision. A layer's experts lie wholly in one of the two."""

    spec: ModelSpec
    precision: Precision
    context: int
    device: Device
    memories: Memories

    def card_footprint(self, *, with_experts: bool = True) -> Footprint:
        terms = (self.spec, self.precision, self._uses_torch, self.context)
        return footprint(*terms, device=self.device, with_experts=with_experts)

    @property
    def _uses_torch(self) -> bool:
        return self.device.backend != "wgpu"

    @cached_property
    def _expert_bytes(self) -> list[int]:
        return [routed_bytes(self.spec, layer_unit(index), self.precision) for index in range(self.spec.layer_count)]

    @cached_property
    def _working_bytes(self) -> int:
        """What main memory holds in any case. The embedding is counted since its rows stay once they are read.

        The outputs kept for audits count against the cache, which here is the card's, but they lie in main memory.
        """
        process_bytes = working_bytes(self.spec, uses_torch=False) + LAN_BYTES + DRIVER_BYTES
        process_bytes += archive.MAX_BYTES - archive.RESERVED_BYTES
        return process_bytes + TORCH_BYTES * self._uses_torch + unit_bytes(self.spec, "embedding", self.precision)

    def _rows_bytes(self, tokens: int) -> int:
        """A stream's inputs or outputs lie in main memory."""
        return session_bytes(self.spec, (0, 0), self.precision, tokens)

    @property
    def _room_bytes(self) -> int:
        return max(0, self.memories.host_bytes - self._working_bytes - self._rows_bytes(self.context))

    @cached_property
    def gain_bytes(self) -> int:
        """What placement can add to the card's memory: any layers that fit the sum can be divided between the two."""
        sizes = [size for size in self._expert_bytes if size]
        gain_bytes = max(self._room_bytes // max(sizes) * min(sizes), self._room_bytes - max(sizes))
        count = self.spec.layer_count
        whole = self.card_footprint()
        on_card = Room.of(self.card_footprint(with_experts=False), self.memories.card_bytes, count)
        for start in range(count):
            stop = on_card.farthest(start) + 1  # the card cannot hold these layers even without their experts
            if stop <= count and start not in on_card.forbidden_cuts:
                needed_bytes = memory_needed(whole, self.spec.widened((start, stop)), count)
                gain_bytes = min(gain_bytes, needed_bytes - 1 - self.memories.card_bytes)
        return max(0, gain_bytes)

    def cpu_experts(self, layers: Range, *, only_if_needed: bool) -> frozenset[int]:
        """Return the layers whose experts go to main memory: as many as the card needs, or else all that fit."""
        wanted_bytes = math.inf
        if only_if_needed:
            needed_bytes = memory_needed(self.card_footprint(), layers, self.spec.layer_count)
            wanted_bytes = needed_bytes - self.memories.card_bytes
        chosen = set()
        moved_bytes = 0
        for index in range(*layers):
            size = self._expert_bytes[index]
            if size and moved_bytes < wanted_bytes and moved_bytes + size <= self._room_bytes:
                chosen.add(index)
                moved_bytes += size
        return frozenset(chosen)

    def with_host_share(self, budget: Budget, layers: Range) -> Budget:
        """Add what main memory holds, and keep to as many streams as it has room for."""
        fixed_bytes = self._working_bytes + sum(self._expert_bytes[index] for index in budget.cpu_experts)
        left_bytes = self.memories.host_bytes - fixed_bytes
        context = min(budget.context, left_bytes // self._rows_bytes(PAGE_TOKENS) * PAGE_TOKENS)
        stream_bytes = session_bytes(self.spec, layers, self.precision, context)
        rows_share = self._rows_bytes(context) / stream_bytes
        rows_bytes = min(math.ceil(budget.cache_bytes * rows_share), left_bytes)
        cache_bytes = min(budget.cache_bytes, max(stream_bytes, int(rows_bytes / rows_share)))
        return replace(budget, cache_bytes=cache_bytes, context=context, host_bytes=fixed_bytes + rows_bytes)
