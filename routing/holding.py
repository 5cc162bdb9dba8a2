"""What a node holds or could hold, as placement sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from layerswarm.common.units import Range
from layerswarm.protocol.messages import PRECISIONS, Footprint, Offer, Precision, Share

LADDER: tuple[Precision, ...] = ("bf16", "int8", "int4")  # what a node chooses among, best first


def rank(precision: Precision) -> int:
    return PRECISIONS.index(precision)


def memory_needed(footprint: Footprint, layers: Range, layer_count: int) -> int:
    first, last = layers[0] == 0, layers[1] == layer_count
    ends = first * footprint.first_bytes + last * footprint.last_bytes - first * last * footprint.shared_bytes
    return footprint.base_bytes + (layers[1] - layers[0]) * footprint.layer_bytes + ends


class Room(NamedTuple):
    """How many layers fit a node, depending on where they lie."""

    layer_count: int
    middle: int
    first: int  # from layer 0 on; the whole model if that fits
    last: int

    @classmethod
    def of(cls, footprint: Footprint, memory_bytes: int, layer_count: int) -> "Room":
        if memory_needed(footprint, (0, layer_count), layer_count) <= memory_bytes:
            return cls(layer_count, layer_count, layer_count, layer_count)
        left = memory_bytes - footprint.base_bytes
        counts = ((left - extra) // footprint.layer_bytes for extra in (0, footprint.first_bytes, footprint.last_bytes))
        return cls(layer_count, *(max(0, min(count, layer_count - 1)) for count in counts))

    def fits(self, start: int, stop: int) -> bool:
        return stop - start <= (self.first if start == 0 else self.last if stop == self.layer_count else self.middle)

    def farthest(self, start: int) -> int:
        """Return the highest stop of a range from `start`, which is `start` itself if no layer fits there."""
        if self.fits(start, self.layer_count):
            return self.layer_count
        return max(start, min(start + (self.middle if start else self.first), self.layer_count - 1))

    def ranges(self) -> list[Range]:
        """Return every range that fits and cannot be made longer."""
        longest = {self.farthest(start): start for start in reversed(range(self.layer_count))}
        return sorted((start, stop) for stop, start in longest.items() if start < stop)


@dataclass(frozen=True)
class Holder:
    peer_id: str
    layer_count: int
    share: Share | None  # what it holds, or is moving to; None before its first choice
    layers_per_s: float | None = None  # None until it has been measured
    memory_bytes: int = 0
    footprints: Mapping[Precision, Footprint] = field(default_factory=dict)  # of the precisions that it may take
    is_new: bool = False
    is_settled: bool = True  # it serves its share

    @classmethod
    def of(cls, peer_id: str, offer: Offer) -> "Holder | None":
        """Return None for a node that is leaving."""
        held, speed = (
            Share(offer.start, offer.stop, offer.precision),
            1 / offer.layer_s if offer.layer_s > 1e-9 else None,
        )
        serves = offer.state == "serving"
        if (placing := offer.placing) is None:
            return (
                None if offer.state == "draining" else cls(peer_id, offer.layer_count, held, speed, is_settled=serves)
            )
        footprints = {each: offer.footprints[each] for each in placing.precisions if each in offer.footprints}
        is_new, is_settled = placing.is_new and bool(footprints), serves and placing.target == held
        return cls(
            peer_id, offer.layer_count, placing.target, speed, placing.memory_bytes, footprints, is_new, is_settled
        )

    @property
    def layers(self) -> Range:
        return (self.share.start, self.share.stop) if self.share else (0, 0)

    @cached_property
    def rooms(self) -> dict[Precision, Room]:
        """Empty for a node that never moves."""
        return {p: Room.of(footprint, self.memory_bytes, self.layer_count) for p, footprint in self.footprints.items()}

    def precision_under(self, cap: Precision) -> Precision:
        """Return the best precision up to `cap` at which a layer fits. A node that has loaded never steps up."""
        ceiling = min(rank(cap), rank(self.share.precision)) if self.share and not self.is_new else rank(cap)
        allowed = (p for p, room in self.rooms.items() if rank(p) <= ceiling and room.middle)
        return max(allowed, key=rank, default=min(self.rooms, key=rank))

    def to_fetch(self, layers: Range, precision: Precision) -> int:
        """Return how many of these layers it does not hold."""
        overlap = max(0, min(layers[1], self.layers[1]) - max(layers[0], self.layers[0]))
        return layers[1] - layers[0] - (overlap if self.share and self.share.precision == precision else 0)
