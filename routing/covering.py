"""Closing gaps: one assignment of layers that every node works out alike from the same offers."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from msgspec import structs

from layerswarm.common.units import Range
from layerswarm.protocol.messages import Footprint, Precision, Share
from layerswarm.routing.coverage import copies_of, missing_ranges
from layerswarm.routing.holding import LADDER, Holder, as_all_see_them, memory_needed

Moves = dict[str, Share]  # by peer id, of the nodes that move

_END_CANDIDATES = 3  # so many nodes are tried at each end of the model, where the embedding and the head take room


def gaps(holders: Sequence[Holder]) -> list[Range]:
    return missing_ranges((holder.layers for holder in holders), (0, holders[0].layer_count))


def close_gaps(holders: Sequence[Holder]) -> Moves | None:
    """Cover the model, giving up as little precision as possible. Return None if the memory does not suffice."""
    holders = sorted(holders, key=lambda holder: holder.peer_id)
    for cap in LADDER:
        moves = cover(holders, cap)
        if moves is not None:
            return moves
    return None


def cover(holders: Sequence[Holder], cap: Precision) -> Moves | None:
    """Return moves after which no layer is missing, with no node moving to a precision above `cap`."""
    few = _fill_greedily(holders, cap)
    if not gaps(after_moves(holders, few)):
        return few
    for order in line_ups(holders, cap):
        moves = sweep(holders, order, cap)
        if moves is not None:
            return moves
    return None


def _as_newcomers(holders: Sequence[Holder]) -> list[Holder]:
    """Forget what the nodes that can move hold now."""
    return [replace(holder, share=None, is_new=True) if holder.footprints else holder for holder in holders]


def can_cover_at(holders: Sequence[Holder], precision: Precision) -> bool:
    """Say whether the nodes' memory covers the model at this precision, whatever those that can move hold now."""
    afresh = _as_newcomers(holders)
    return any(
        _reaches(afresh, order, precision)[-1] == holders[0].layer_count for order in line_ups(afresh, precision)
    )


def farthest_cover(holders: Sequence[Holder]) -> int:
    """Return up to which layer the nodes' memory covers the model, at the lowest precision."""
    afresh = _as_newcomers(holders)
    return max(_reaches(afresh, order, LADDER[-1])[-1] for order in line_ups(afresh, LADDER[-1]))


def missing_memory(holders: Sequence[Holder], footprints: Mapping[Precision, Footprint]) -> dict[Precision, int]:
    """Return, by precision, the least `--memory` of one more node that completes the model, or 0 for no node."""
    count = holders[0].layer_count
    missing = {}
    for precision in (each for each in LADDER if each in footprints):

        def suffices(megabytes: int, precision: Precision = precision) -> bool:
            more = Holder("", count, None, None, megabytes * 10**6, {precision: footprints[precision]}, is_new=True)
            return can_cover_at(as_all_see_them([*holders, more]), precision)

        whole = memory_needed(structs.replace(footprints[precision], by_layer=None), (0, count), count) // 10**6 + 1
        missing[precision] = 10**6 * bisect.bisect_left(range(whole), True, key=suffices)
    return missing


def after_moves(holders: Sequence[Holder], moves: Moves) -> list[Holder]:
    return [replace(each, share=moves[each.peer_id]) if each.peer_id in moves else each for each in holders]


def _fill_greedily(holders: Sequence[Holder], cap: Precision) -> Moves:
    """Make, again and again, the one move that leaves the fewest layers missing and fetches the least."""
    moves: Moves = {}
    while True:
        moved = after_moves(holders, moves)
        copies = copies_of((holder.layers for holder in moved), holders[0].layer_count)
        options = []
        for holder, now in zip(holders, moved, strict=True):
            if not holder.footprints:
                continue
            precision = holder.precision_under(cap)
            for layers, gain in _gains(now, copies, holder.rooms[precision].ranges()):
                if gain > 0:
                    options.append((-gain, holder.to_fetch(layers, precision), holder.peer_id, layers, precision))
        if not options:
            return moves
        _, _, peer_id, layers, precision = min(options)
        moves[peer_id] = Share(*layers, precision)


def _gains(holder: Holder, copies: Sequence[int], ranges: Sequence[Range]) -> Iterator[tuple[Range, int]]:
    """Yield each range, with how many more layers would be served if the node moved there."""
    start, stop = holder.layers
    unserved_before = [0]  # by layer: how many of those in front of it no other node holds
    for layer, count in enumerate(copies):
        own_copies = 1 if start <= layer < stop else 0
        unserved_before.append(unserved_before[-1] + (count == own_copies))
    lost = unserved_before[stop] - unserved_before[start]
    for layers in ranges:
        won = unserved_before[layers[1]] - unserved_before[layers[0]]
        yield layers, won - lost


def line_ups(holders: Sequence[Holder], cap: Precision) -> Iterator[list[Holder]]:
    """Yield ways to line up the nodes that can move, beginning with the one in which they stand."""
    movable = sorted((holder for holder in holders if holder.footprints), key=lambda h: (sum(h.layers), h.peer_id))
    yield movable
    rooms = {holder.peer_id: holder.rooms[holder.precision_under(cap)] for holder in movable}

    def cost_as_first(holder: Holder) -> tuple[bool, int, str]:
        room = rooms[holder.peer_id]
        return not room.first, room.middle - room.first, holder.peer_id

    def cost_as_last(holder: Holder) -> tuple[bool, int, str]:
        room = rooms[holder.peer_id]
        return not room.last, room.middle - room.last, holder.peer_id

    firsts = sorted(movable, key=cost_as_first)
    lasts = sorted(movable, key=cost_as_last)
    for first, last in itertools.product(firsts[:_END_CANDIDATES], lasts[:_END_CANDIDATES]):
        if first is not last:
            yield [first, *(each for each in movable if each is not first and each is not last), last]
    by_size = sorted(movable, key=lambda holder: (rooms[holder.peer_id].middle, holder.peer_id))
    # Between nodes that never move lie gaps of different lengths, so there the order of sizes matters too.
    if len(by_size) <= 4:
        yield from map(list, itertools.permutations(by_size))
    else:
        yield by_size
        yield by_size[::-1]


def _open_ranges(holders: Sequence[Holder]) -> list[Range]:
    """Return what the nodes that never move leave to the others."""
    return missing_ranges((each.layers for each in holders if not each.footprints), (0, holders[0].layer_count))


def _reaches(holders: Sequence[Holder], order: Sequence[Holder], cap: Precision) -> list[int]:
    """Return how far the model can be covered from layer 0, before each node of the order and after the last."""
    open_ranges = _open_ranges(holders)
    count = holders[0].layer_count

    def next_open(layer: int) -> int:
        return next((max(start, layer) for start, stop in open_ranges if layer < stop), count)

    reaches = [next_open(0)]
    for holder in order:
        room = holder.rooms[holder.precision_under(cap)]
        reaches.append(next_open(room.farthest(reaches[-1])))
    return reaches


def sweep(holders: Sequence[Holder], order: Sequence[Holder], cap: Precision) -> Moves | None:
    """From the last layer back, move a node only if those before it could not otherwise cover the rest."""
    reaches = _reaches(holders, order, cap)
    open_ranges = _open_ranges(holders)
    moves = Moves()
    wanted = holders[0].layer_count
    if wanted > reaches[-1]:
        return None
    for holder, reach in reversed(list(zip(order, reaches, strict=False))):
        wanted = next((min(stop, wanted) for start, stop in reversed(open_ranges) if start < wanted), 0)
        start, stop = holder.layers
        if reach < wanted and not (start <= reach and wanted <= stop):
            precision = holder.precision_under(cap)
            ranges = (each for each in holder.rooms[precision].ranges() if each[0] <= reach and wanted <= each[1])
            start, stop = min(ranges, key=lambda layers: (holder.to_fetch(layers, precision), layers))
            moves[holder.peer_id] = Share(start, stop, precision)
        if start < wanted <= stop:
            wanted = start
    return moves
