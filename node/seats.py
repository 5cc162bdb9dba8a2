"""The sessions that a node holds, and the room that they take."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from layerswarm.engine.kv import KvCache
from layerswarm.engine.runner import Engine
from layerswarm.node.budget import session_bytes
from layerswarm.node.hop import Hop
from layerswarm.node.prefixes import Prefix, Prefixes
from layerswarm.protocol.link import Link
from layerswarm.protocol.messages import Failed, Fault, HopKey, Open
from layerswarm.protocol.prefix import agreement

MAX_SESSIONS = 512


@dataclass(eq=False)
class Seat:
    """A hop, with its cache and its links."""

    hop: Hop
    cache: KvCache
    client: Link
    born_at: float  # when its stream began; the youngest gives way when room runs out
    heard_at: float
    served_at: float = 0.0
    size_bytes: int = 0
    is_paused: bool = False  # its client says that nobody is reading
    cached: tuple[Sequence[bytes], Sequence[bytes]] | None = None  # digests and outputs from the prefix cache
    onward: Link | None = None
    sender: asyncio.Task[None] | None = None
    has_output: asyncio.Event = field(default_factory=asyncio.Event)
    due_since: float = 0.0  # when the work that waits now arrived
    token_s: float = 0.0  # from a decoding step's arrival to its result, smoothed
    ring_link: Link | None = None  # of a last hop
    ringed: int = 0  # of a first hop: how far the ring has brought the stream
    on_sampled: Callable[["Seat"], None] = lambda _: None

    def skip_cached(self) -> None:
        """Take stored outputs for as long as the inputs are the ones that they came from."""
        if self.cached is None:
            return
        hop, (digests, outputs) = self.hop, self.cached
        first = hop.computed
        hop.skip(outputs[first : first + agreement(hop.digests[first : hop.skippable], digests[first : hop.skippable])])
        if hop.received > hop.computed:  # computing will overwrite the borrowed pages
            self.cached = None

    def report(self, fault: Fault, reason: str) -> None:
        self.client.send(Failed(self.hop.plan.key, self.hop.plan.epoch, fault, reason[:512]))


class Seats:
    def __init__(self, engine: Engine, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.used_bytes = 0
        self.prefixes = Prefixes[KvCache]()
        self._engine = engine
        self._seats: dict[HopKey, Seat] = {}
        self._now = asyncio.get_running_loop().time

    def __iter__(self) -> Iterator[Seat]:
        return iter(list(self._seats.values()))

    def __len__(self) -> int:
        return len(self._seats)

    def __contains__(self, seat: Seat) -> bool:
        return self._seats.get(seat.hop.plan.key) is seat

    def get(self, key: HopKey) -> Seat | None:
        return self._seats.get(key)

    def busy_streams(self) -> int:
        return len({seat.hop.plan.key.session for seat in self._seats.values() if not seat.is_paused})

    def _size(self, key: HopKey, tokens: int) -> int:
        return session_bytes(self._engine.spec, (key.start, key.stop), self._engine.precision, tokens)

    def admit(self, plan: Open, client: Link) -> Seat | None:
        """Seat a hop if there is room for its ids. Only a stream that is already running may displace younger ones."""
        now, size = self._now(), self._size(plan.key, len(plan.ids))
        if len(self) >= MAX_SESSIONS or not self._make_room(size, now - plan.age_s if plan.age_s else None):
            return None
        cache = self._engine.new_cache((plan.key.start, plan.key.stop))
        seat = self._seats[plan.key] = Seat(Hop(plan), cache, client, now - plan.age_s, now, size_bytes=size)
        self.used_bytes += size
        if (found := self.prefixes.find(plan.key, plan.ids, now)) is not None:
            # From here on these pages count as the seat's, and it keeps them if `trim` evicts their entry.
            prefix, length = found
            cache.borrow(prefix.cache, length)
            seat.cached = prefix.digests[:length], prefix.outputs[:length]
            seat.skip_cached()
        self.trim()
        return seat

    def has_room(self, seat: Seat, tokens: int) -> bool:
        return self.used_bytes - seat.size_bytes + self._size(seat.hop.plan.key, tokens) <= self.capacity_bytes

    def grow(self, seat: Seat, tokens: int) -> bool:
        """Take room for a longer stream. If there is none, the seat is given up and its client told."""
        seat.is_paused = False
        if (more := self._size(seat.hop.plan.key, tokens) - seat.size_bytes) <= 0:
            return True
        if not self._make_room(more, seat.born_at):
            self.evict(seat, "full", "has no room for a longer stream")
            return False
        seat.size_bytes += more
        self.used_bytes += more
        self.trim()
        return True

    def _make_room(self, size_bytes: int, born_at: float | None) -> bool:
        """A stream born then may displace those whose readers have paused, and after them younger ones."""
        if (lacking := self.used_bytes + size_bytes - self.capacity_bytes) <= 0:
            return True
        yielding = [seat for seat in self if born_at is not None and (seat.is_paused or seat.born_at > born_at)]
        if sum(seat.size_bytes for seat in yielding) < lacking:
            return False
        for seat in sorted(yielding, key=lambda each: (not each.is_paused, -each.born_at)):
            if self.used_bytes + size_bytes > self.capacity_bytes:
                self.evict(seat, "full", "needs its room for another stream")
        return True

    def evict(self, seat: Seat, fault: Fault, reason: str) -> None:
        seat.report(fault, reason)
        self.free(seat, keep=fault not in ("compute", "input"))

    def free(self, seat: Seat, *, keep: bool = True) -> None:
        hop = seat.hop
        del self._seats[hop.plan.key]
        self.used_bytes -= seat.size_bytes
        if seat.sender is not None:
            seat.sender.cancel()
        if keep and hop.computed:
            size = self._size(hop.plan.key, hop.computed)
            ids, digests = tuple(hop.ids[: hop.computed]), tuple(hop.digests[: hop.computed])
            self.prefixes.add(Prefix(hop.plan.key, ids, digests, tuple(hop.outputs), seat.cache, size), self._now())
            self.trim()

    @contextmanager
    def lending(self, size_bytes: int) -> Iterator[None]:
        """Keep some room free for other work, but no more than half of what live streams leave."""
        self.capacity_bytes -= (lent := min(size_bytes, (self.capacity_bytes - self.used_bytes) // 2))
        self.trim()
        try:
            yield
        finally:
            self.capacity_bytes += lent

    def trim(self) -> None:
        self.prefixes.shrink(self.capacity_bytes - self.used_bytes, self._now())
