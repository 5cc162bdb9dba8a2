"""The sessions that a node holds, and the room that they take."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from layerswarm.common.sequences import agreement
from layerswarm.engine.kv_cache import KvCache
from layerswarm.engine.runner import Engine
from layerswarm.node.placement.budget import session_bytes
from layerswarm.node.serving.hop import Hop
from layerswarm.node.serving.preemption import Tenancy, Tenant, choose_who_yields
from layerswarm.node.serving.prefix_cache import Prefix, PrefixCache
from layerswarm.protocol.limits import Limits
from layerswarm.protocol.messages import Failed, Fault, Holding, HopKey, Open
from layerswarm.protocol.transport.link import Link

MAX_SESSIONS = Limits.sessions
USUAL_TENANCY = Tenancy(MAX_SESSIONS, Limits.sessions_per_client, among_strangers=True)
IDLE_S = 30.0


@dataclass(eq=False)
class HopSession:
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
    on_sampled: Callable[["HopSession"], None] = lambda _: None
    seal: Callable[[Hop, int, int], tuple[bytes, ...]] = lambda _hop, _position, _count: ()
    holding: Holding | None = None  # what the successor said in this epoch
    seated_at: float = 0.0

    def as_tenant(self, now: float) -> Tenant:
        is_idle = not self.hop.waiting and max(self.seated_at, self.served_at) + IDLE_S < now
        return Tenant(self.hop.plan.key.client, self.size_bytes, self.born_at, self.seated_at, self.is_paused, is_idle)

    def skip_cached(self) -> None:
        """Take stored outputs for as long as the inputs are the ones that they came from."""
        if self.cached is None:
            return
        hop, (digests, outputs) = self.hop, self.cached
        first = hop.computed
        hop.skip(outputs[first : first + agreement(hop.digests[first : hop.skippable], digests[first : hop.skippable])])
        if hop.received > hop.computed:  # computing will overwrite the borrowed pages
            self.cached = None

    def report(self, fault: Fault, reason: str, *, is_doubled: bool = False) -> None:
        self.client.send(Failed(self.hop.plan.key, self.hop.plan.epoch, fault, reason[:512], is_doubled))


class SessionTable:
    def __init__(self, engine: Engine, capacity_bytes: int, tenancy: Tenancy = USUAL_TENANCY) -> None:
        self.capacity_bytes, self.tenancy = capacity_bytes, tenancy
        self.used_bytes = 0
        self.prefixes = PrefixCache[KvCache]()
        self._engine = engine
        self._seats: dict[HopKey, HopSession] = {}
        self._now = asyncio.get_running_loop().time

    def __iter__(self) -> Iterator[HopSession]:
        return iter(list(self._seats.values()))

    def __len__(self) -> int:
        return len(self._seats)

    def __contains__(self, seat: HopSession) -> bool:
        return self._seats.get(seat.hop.plan.key) is seat

    def get(self, key: HopKey) -> HopSession | None:
        return self._seats.get(key)

    def busy_streams(self) -> int:
        return len({seat.hop.plan.key.session for seat in self._seats.values() if not seat.is_paused})

    def _size(self, key: HopKey, tokens: int) -> int:
        return session_bytes(self._engine.spec, (key.start, key.stop), self._engine.precision, tokens)

    def admit(self, plan: Open, client: Link) -> HopSession | None:
        """Seat a hop if there is room for its ids."""
        now, size = self._now(), self._size(plan.key, len(plan.ids))
        claimant = Tenant(plan.key.client, size, now - plan.age_s, now)
        if not self._may_seat(plan.key.client) or not self._make_room(claimant, plan, is_running=plan.age_s > 0):
            return None
        cache = self._engine.new_cache((plan.key.start, plan.key.stop))
        seat = self._seats[plan.key] = HopSession(Hop(plan), cache, client, now - plan.age_s, now, size_bytes=size)
        seat.seated_at = now
        self.used_bytes += size
        if (found := self.prefixes.find(plan.key, plan.ids, now)) is not None:
            # From here on these pages count as the seat's, and it keeps them if `trim` evicts their entry.
            prefix, length = found
            cache.borrow(prefix.cache, length)
            seat.cached = prefix.digests[:length], prefix.outputs[:length]
            if prefix.key == plan.key and plan.key.start:  # its client's link broke, or it had to give way
                seat.hop.restore(prefix.ids[:length], *seat.cached)
            seat.skip_cached()
        self.trim()
        return seat

    def has_room(self, seat: HopSession, tokens: int) -> bool:
        return self.used_bytes - seat.size_bytes + self._size(seat.hop.plan.key, tokens) <= self.capacity_bytes

    def grow(self, seat: HopSession, tokens: int) -> bool:
        """Take room for a longer stream. If there is none, the seat is given up and its client told."""
        seat.is_paused = False
        if (more := self._size(seat.hop.plan.key, tokens) - seat.size_bytes) <= 0:
            return True
        claimant = seat.as_tenant(self._now())._replace(size_bytes=seat.size_bytes + more)
        if not self._make_room(claimant, seat.hop.plan, is_running=True):
            seat.report("full", "has no room for a longer stream", is_doubled=self.is_doubled(seat.hop.plan, tokens))
            self.free(seat)
            return False
        seat.size_bytes += more
        self.used_bytes += more
        self.trim()
        return True

    def _siblings(self, plan: Open) -> list[HopSession]:
        """Return the other hops of the same route."""
        if plan.hop_count == 1:
            return []
        own = plan.key.client, plan.key.session, plan.epoch
        return [
            s
            for key, s in self._seats.items()
            if key != plan.key and (key.client, key.session, s.hop.plan.epoch) == own
        ]

    def is_doubled(self, plan: Open, tokens: int) -> bool:
        """Each hop keeps its own outputs, so a node that stands twice in a route holds less than its context."""
        keys = [seat.hop.plan.key for seat in self._siblings(plan)]
        return bool(keys) and sum(self._size(key, tokens) for key in (plan.key, *keys)) > self.capacity_bytes

    def _make_room(self, claimant: Tenant, plan: Open, *, is_running: bool) -> bool:
        seat = self.get(plan.key)
        if self.used_bytes - (seat.size_bytes if seat else 0) + claimant.size_bytes <= self.capacity_bytes:
            return True
        siblings, now, strangers = self._siblings(plan), self._now(), self.tenancy.among_strangers
        claimant = claimant._replace(size_bytes=claimant.size_bytes + sum(each.size_bytes for each in siblings))
        others = [each for each in self if each is not seat and each not in siblings]
        tenants = [each.as_tenant(now) for each in others]
        chosen = choose_who_yields(
            tenants, claimant, self.capacity_bytes, is_running=is_running, among_strangers=strangers
        )
        for index in chosen or ():
            self.evict(others[index], "full", "needs its room for another stream")
        return chosen is not None

    def _may_seat(self, client: str) -> bool:
        """At the limit on sessions, the client with the most gives one up."""
        counts = Counter(key.client for key in self._seats)
        if counts[client] >= self.tenancy.sessions_per_client:
            return False
        if len(self) < self.tenancy.sessions:
            return True
        greediest, count = counts.most_common(1)[0]
        if gives_way := self.tenancy.among_strangers and count > counts[client] + 1:
            youngest = next(seat for key, seat in reversed(self._seats.items()) if key.client == greediest)
            self.evict(youngest, "full", "needs its place for another client's stream")
        return gives_way

    def evict(self, seat: HopSession, fault: Fault, reason: str) -> None:
        seat.report(fault, reason)
        self.free(seat, keep=fault not in ("compute", "input"))

    def free(self, seat: HopSession, *, keep: bool = True) -> None:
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
