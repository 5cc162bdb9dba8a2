"""What a node holds or could hold, as placement sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from typing import NamedTuple

from msgspec import structs

from layerswarm.common.units import Range
from layerswarm.protocol.messages import PRECISIONS, Footprint, LayerSizes, Offer, Precision, Share

LADDER: tuple[Precision, ...] = ("bf16", "int8", "int4")  # what a node chooses among, best first
LARGE_LAYER_BYTES = 2_500_000_000  # at int4; such a layer takes minutes to fetch
NEVER_FITS_BYTES = 2**50  # the size of a layer that a node cannot take; none offers more memory
_BITS: dict[Precision, float] = {"int4": 4.5, "int8": 8.25, "bf16": 16, "float32": 32}


def rank(precision: Precision) -> int:
    return PRECISIONS.index(precision)


@lru_cache(maxsize=256)
def _bytes_before(sizes: LayerSizes) -> tuple[int, ...]:
    return (0, *accumulate(sizes.sizes_bytes[kind] for kind in sizes.kinds))


def layers_bytes(footprint: Footprint, layers: Range) -> int:
    """Return the weights and one stream's state of these layers alone."""
    start, stop = layers
    if footprint.by_layer is None:
        return (stop - start) * footprint.layer_bytes
    before = _bytes_before(footprint.by_layer)
    return before[stop] - before[start]


def memory_needed(footprint: Footprint, layers: Range, layer_count: int) -> int:
    first = layers[0] == 0
    last = layers[1] == layer_count
    needed = (footprint.by_layer or footprint).base_bytes + layers_bytes(footprint, layers)
    if first:
        needed += footprint.first_bytes
    if last:
        needed += footprint.last_bytes
    if first and last:
        needed -= footprint.shared_bytes
    return needed


class Room(NamedTuple):
    """How many layers fit a node, depending on where they lie."""

    layer_count: int
    middle: int
    first: int  # from layer 0 on; the whole model if that fits
    last: int
    stops: tuple[int, ...] = ()  # where layers differ: the `farthest` of each start; `middle` is then the most anywhere
    forbidden_cuts: frozenset[int] = frozenset()  # nothing fits from there

    @classmethod
    def of(cls, footprint: Footprint, memory_bytes: int, layer_count: int) -> "Room":
        fits_all = memory_needed(footprint, (0, layer_count), layer_count) <= memory_bytes
        if fits_all and not footprint.forbidden_cuts:
            return cls(layer_count, layer_count, layer_count, layer_count)
        if footprint.by_layer is not None or footprint.forbidden_cuts:
            return cls._of_unequal_layers(footprint, memory_bytes, layer_count)
        left = memory_bytes - footprint.base_bytes

        def layers_beside(extra_bytes: int) -> int:
            count = (left - extra_bytes) // footprint.layer_bytes
            return max(0, min(count, layer_count - 1))

        return cls(
            layer_count,
            middle=layers_beside(0),
            first=layers_beside(footprint.first_bytes),
            last=layers_beside(footprint.last_bytes),
        )

    @classmethod
    @lru_cache(maxsize=1024)  # every node asks it of every other in each round
    def _of_unequal_layers(cls, footprint: Footprint, memory_bytes: int, layer_count: int) -> "Room":
        forbidden = frozenset(footprint.forbidden_cuts) - {0, layer_count}
        stops = []
        stop = 0
        for start in range(layer_count):
            stop = max(start, stop)
            while stop < layer_count and memory_needed(footprint, (start, stop + 1), layer_count) <= memory_bytes:
                stop += 1
            allowed_stops = (each for each in range(stop, start, -1) if each not in forbidden)
            stops.append(start if start in forbidden else next(allowed_stops, start))
        middle = max(stop - start for start, stop in enumerate(stops))
        last = layer_count - stops.index(layer_count) if layer_count in stops else 0
        return cls(layer_count, middle, stops[0], last, (*stops, layer_count), forbidden)

    def fits(self, start: int, stop: int) -> bool:
        if self.stops:
            return stop <= self.stops[start] and stop not in self.forbidden_cuts
        if start == 0:
            return stop <= self.first
        if stop == self.layer_count:
            return stop - start <= self.last
        return stop - start <= self.middle

    def farthest(self, start: int) -> int:
        """Return the highest stop of a range from `start`, which is `start` itself if no layer fits there."""
        if self.stops:
            return self.stops[start]
        if self.fits(start, self.layer_count):
            return self.layer_count
        return max(start, min(start + (self.middle if start else self.first), self.layer_count - 1))

    def ranges(self) -> list[Range]:
        """Return every range that fits and cannot be made longer."""
        longest = {self.farthest(start): start for start in reversed(range(self.layer_count))}
        return sorted((start, stop) for stop, start in longest.items() if start < stop)


@dataclass(frozen=True)
class Holder:
    """A node as placement sees it: its layers, its speed, and what else would fit its memory."""

    peer_id: str
    layer_count: int
    share: Share | None  # what it holds, or is moving to; None before its first choice
    layers_per_s: float | None = None  # None until it has been measured
    memory_bytes: int = 0
    footprints: Mapping[Precision, Footprint] = field(default_factory=dict)  # of the precisions that it may take
    is_new: bool = False
    is_settled: bool = True  # it serves its share
    steps_up: bool = False

    @classmethod
    def of(cls, peer_id: str, offer: Offer) -> "Holder | None":
        """Return None for a node that is leaving."""
        held = Share(offer.start, offer.stop, offer.precision)
        speed = 1 / offer.layer_s if offer.layer_s > 1e-9 else None
        serves = offer.state == "serving"
        placing = offer.placing
        if placing is None:
            if offer.state == "draining":
                return None
            return cls(peer_id, offer.layer_count, held, speed, is_settled=serves)
        footprints = {each: offer.footprints[each] for each in placing.precisions if each in offer.footprints}
        is_new = placing.is_new and bool(footprints)
        is_settled = serves and placing.target == held
        holder = cls(peer_id, offer.layer_count, placing.target, speed, placing.memory_bytes, footprints)
        return replace(holder, is_new=is_new, is_settled=is_settled, steps_up=placing.steps_up)

    @property
    def layers(self) -> Range:
        return (self.share.start, self.share.stop) if self.share else (0, 0)

    @cached_property
    def rooms(self) -> dict[Precision, Room]:
        """Empty for a node that never moves."""
        return {p: Room.of(footprint, self.memory_bytes, self.layer_count) for p, footprint in self.footprints.items()}

    @property
    def has_large_layers(self) -> bool:
        """Whether a gap would take far longer to close than a stream waits. Every precision gives the same answer."""
        at_int4 = (each.layer_bytes * _BITS["int4"] / _BITS[precision] for precision, each in self.footprints.items())
        return min(at_int4, default=0) >= LARGE_LAYER_BYTES

    def precision_under(self, cap: Precision) -> Precision:
        """Return the best precision up to `cap` at which a layer fits. Only a new node steps up this way."""
        ceiling = rank(cap)
        if self.share and not self.is_new:
            ceiling = min(ceiling, rank(self.share.precision))
        allowed = (p for p, room in self.rooms.items() if rank(p) <= ceiling and room.middle)
        return max(allowed, key=rank, default=min(self.rooms, key=rank))

    def to_fetch(self, layers: Range, precision: Precision) -> int:
        """Return how many of these layers it does not hold."""
        count = layers[1] - layers[0]
        if self.share is None or self.share.precision != precision:
            return count
        overlap = max(0, min(layers[1], self.layers[1]) - max(layers[0], self.layers[0]))
        return count - overlap


def as_all_see_them(holders: Sequence[Holder]) -> list[Holder]:
    """Drop the sizes by layer if a node that moves has sent none: it cannot read them, and all must decide alike."""
    if all(footprint.by_layer for holder in holders for footprint in holder.footprints.values()):
        return list(holders)
    coarse = []
    for holder in holders:
        footprints = {each: structs.replace(sizes, by_layer=None) for each, sizes in holder.footprints.items()}
        coarse.append(replace(holder, footprints=footprints))
    return coarse
