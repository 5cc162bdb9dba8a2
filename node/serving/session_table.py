"""The sessions that a node holds, and the memory that they take."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from layerswarm.common.sequences import agreement
from layerswarm.engine.adapters import Adapter
from layerswarm.engine.kv_cache import KvCache
from layerswarm.engine.runner import Engine
from layerswarm.model.formats import PAGE_TOKENS, round_up, state_bytes
from layerswarm.node.attachments.context import NO_CONTEXT, HopContext
from layerswarm.node.drafting.loans import Loans
from layerswarm.node.placement.budget import session_bytes
from layerswarm.node.serving.batch_cost import SessionTiming
from layerswarm.node.serving.hop import Hop
from layerswarm.node.serving.preemption import Tenancy, Tenant, choose_who_yields
from layerswarm.node.serving.prefix_cache import BranchPoint, Prefix, PrefixCache
from layerswarm.node.serving.sealer import Sealer
from layerswarm.protocol.limits import Limits
from layerswarm.protocol.messages import Failed, Fault, HopKey, Open
from layerswarm.protocol.transport.link import Link

MAX_SESSIONS = Limits.sessions
USUAL_TENANCY = Tenancy(MAX_SESSIONS, Limits.sessions_per_client, among_strangers=True)
IDLE_S = 30.0


@dataclass
class ClientLink:
    """The link over which a session's client opened the present epoch, and when it was last heard."""

    link: Link
    heard_at: float


@dataclass(frozen=True, eq=False)
class HopSession:
    """One hop of a stream on this node. Its fields are fixed, and each part that changes has one writer.

    The table, the forwarder and the ring keep the rest of what they know of a session to themselves.
    """

    key: HopKey
    born_at: float  # when its stream began; the youngest is preempted when memory runs out
    admitted_at: float
    hop: Hop  # changed by its own methods
    sealer: Sealer  # likewise
    cache: KvCache  # written by the engine
    client: ClientLink  # written by `Sessions`
    timing: SessionTiming  # written by the worker
    context: HopContext = NO_CONTEXT

    def report(self, fault: Fault, reason: str, *, is_doubled: bool = False) -> None:
        self.client.link.send(Failed(self.key, self.hop.plan.epoch, fault, reason[:512], is_doubled))


@dataclass
class _Entry:
    """A session in the table."""

    session: HopSession
    size_bytes: int
    reserved_tokens: int  # for which that is enough
    prompt_tokens: int  # where its cache has its checkpoint
    is_paused: bool = False  # its client says that nobody is reading
    prefix: Prefix[KvCache] | None = None  # from which it has borrowed, until it has to compute
    branch_point: BranchPoint | None = None  # at which to leave a prefix, until it has computed that far

    def as_tenant(self, now: float) -> Tenant:
        session = self.session
        active_at = max(session.admitted_at, session.timing.served_at)
        is_idle = not session.hop.waiting and active_at + IDLE_S < now
        return Tenant(
            session.key.client, self.size_bytes, session.born_at, session.admitted_at, self.is_paused, is_idle
        )


class SessionTable:
    """Admits, grows, preempts and frees sessions within the cache's memory. What they leave is the prefix cache's."""

    def __init__(self, engine: Engine, capacity_bytes: int, tenancy: Tenancy = USUAL_TENANCY) -> None:
        self.capacity_bytes = capacity_bytes
        self.tenancy = tenancy
        self.used_bytes = 0
        self.prefixes = PrefixCache[KvCache]()
        self.loans = Loans(self._spare_bytes, self.trim)
        self.on_free: Callable[[HopSession], None] = lambda _session: None
        self.on_shortage: Callable[[int], None] = lambda _size_bytes: None  # may raise `capacity_bytes`
        self.trim_archive: Callable[[int], int] = lambda _room_bytes: 0  # returns how much of that room it takes
        self._archive_bytes = 0
        self._engine = engine
        self._entries: dict[HopKey, _Entry] = {}
        self._now = asyncio.get_running_loop().time

    def __iter__(self) -> Iterator[HopSession]:
        return iter([entry.session for entry in self._entries.values()])

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, session: HopSession) -> bool:
        entry = self._entries.get(session.key)
        return entry is not None and entry.session is session

    def get(self, key: HopKey) -> HopSession | None:
        entry = self._entries.get(key)
        return entry.session if entry else None

    def adapter_of(self, hop: Hop) -> Adapter | None:
        session = self.get(hop.plan.key) if hop.plan.attachments else None
        return session.context.adapter if session else None

    def busy_streams(self) -> int:
        """Any thread may ask."""
        return len({key.session for key, entry in self._entries.copy().items() if not entry.is_paused})

    def set_paused(self, session: HopSession, is_paused: bool) -> None:
        self._entries[session.key].is_paused = is_paused

    def _size(self, key: HopKey, tokens: int) -> int:
        return session_bytes(self._engine.spec, (key.start, key.stop), self._engine.precision, tokens)

    def admit(self, plan: Open, link: Link, sealer: Sealer, context: HopContext = NO_CONTEXT) -> HopSession | None:
        """Start a session if there is room for its ids."""
        now = self._now()
        born_at = now - plan.age_s
        size_bytes = self._size(plan.key, len(plan.ids))
        claimant = Tenant(plan.key.client, size_bytes, born_at, now)
        if not self._make_slot(plan.key.client) or not self._make_room(claimant, plan, is_running=plan.age_s > 0):
            return None
        session = HopSession(
            key=plan.key,
            born_at=born_at,
            admitted_at=now,
            hop=Hop(plan, on_drop=sealer.drop_from),
            sealer=sealer,
            cache=self._engine.new_cache((plan.key.start, plan.key.stop)),
            client=ClientLink(link, now),
            timing=SessionTiming(),
            context=context,
        )
        # After a failover `delivered` lies in the answer, and only penalties make a client say where that began.
        prompt_tokens = plan.sampling.prompt_tokens or plan.delivered + 1
        entry = _Entry(session, size_bytes, round_up(len(plan.ids), PAGE_TOKENS), prompt_tokens)
        self._entries[plan.key] = entry
        self.used_bytes += size_bytes
        self._borrow_prefix(entry)
        session.cache.checkpoint(entry.prompt_tokens)
        self.trim()
        return session

    def _borrow_prefix(self, entry: _Entry) -> None:
        """The borrowed pages count as the session's, and it keeps them if `trim` evicts their entry."""
        session = entry.session
        hop = session.hop
        ids = hop.plan.ids[: hop.skippable]
        context = session.context.digest
        prefix = self.prefixes.find(session.key, ids, self._now(), context)
        found_tokens = len(prefix.ids) if prefix else 0
        entry.branch_point = self.prefixes.find_branch_point(session.key, ids, found_tokens, context)
        if prefix is None:
            return
        try:
            session.cache.borrow(prefix.cache, len(prefix.ids))
        except ValueError:  # its last batch began only just now, and moved a recurrent layer's snapshot on
            return
        entry.prefix = prefix
        if prefix.key == session.key:  # its client's link broke, or it was preempted
            entry.prompt_tokens = prefix.prompt_tokens
            if not hop.embeds:
                hop.restore(prefix.ids, prefix.digests, prefix.outputs)
        self.skip_cached(session)

    def skip_cached(self, session: HopSession) -> None:
        """Take a prefix's stored outputs for as long as the inputs are the ones that they came from."""
        entry = self._entries[session.key]
        prefix = entry.prefix
        if prefix is None:
            return
        hop = session.hop
        first = hop.computed
        end = min(hop.received, hop.skippable)
        count = agreement(hop.digests[first:end], prefix.digests[first:end])
        hop.skip(prefix.outputs[first : first + count])
        session.sealer.inherit(hop, prefix.sealed)
        if hop.received > hop.computed:  # computing will overwrite the borrowed pages
            entry.prefix = None

    def keep_branch_point(self, session: HopSession) -> None:
        """Call after each batch. Once a hop has passed its branch point, a fork from there goes to the prefix cache."""
        entry = self._entries[session.key]
        if entry.branch_point is None or session.hop.computed < entry.branch_point.length:
            return
        length, digest = entry.branch_point
        entry.branch_point = None
        if session.hop.digests[length - 1] != digest or session.cache.resume_point(length) != length:
            return
        fork = self._engine.new_cache(session.cache.layers)
        fork.borrow(session.cache, length)
        self.prefixes.add(replace(self._prefix_of(entry, fork, length), is_branch_point=True), self._now())
        self.trim()

    def rewind_to_cache(self, session: HopSession) -> bool:
        """Take a hop back to where its cache can go on, if it has dropped more than its layers can undo.

        Return whether it went back. A hop that is still following a prefix stays, since that leads to such a place.
        """
        if self._entries[session.key].prefix is not None:
            return False
        position = session.cache.resume_point(session.hop.computed)
        if position == session.hop.computed:
            return False
        session.hop.rewind(position)
        return True

    def has_room(self, session: HopSession, tokens: int) -> bool:
        entry = self._entries[session.key]
        if tokens <= entry.reserved_tokens:
            return True
        return self.used_bytes - entry.size_bytes + self._size(session.key, tokens) <= self.capacity_bytes

    def grow(self, session: HopSession, tokens: int) -> bool:
        """Take room for a longer stream. If there is none, the session is freed and its client told."""
        entry = self._entries[session.key]
        entry.is_paused = False
        if tokens <= entry.reserved_tokens:
            return True
        size_bytes = self._size(session.key, tokens)
        plan = session.hop.plan
        claimant = entry.as_tenant(self._now())._replace(size_bytes=size_bytes)
        if not self._make_room(claimant, plan, is_running=True):
            session.report("full", "has no room for a longer stream", is_doubled=self.is_doubled(plan, tokens))
            self.free(session)
            return False
        self.used_bytes += size_bytes - entry.size_bytes
        entry.size_bytes = size_bytes
        entry.reserved_tokens = round_up(tokens, PAGE_TOKENS)
        self.trim()
        return True

    def _siblings(self, plan: Open) -> list[HopKey]:
        """Return the other hops of the same route."""
        if plan.hop_count == 1:
            return []
        siblings = []
        for key, entry in self._entries.items():
            is_same_stream = key.client == plan.key.client and key.session == plan.key.session
            if is_same_stream and key != plan.key and entry.session.hop.plan.epoch == plan.epoch:
                siblings.append(key)
        return siblings

    def is_doubled(self, plan: Open, tokens: int) -> bool:
        """Each hop keeps its own outputs, so a node that stands twice in a route holds less than its context."""
        siblings = self._siblings(plan)
        if not siblings:
            return False
        return sum(self._size(key, tokens) for key in (plan.key, *siblings)) > self.capacity_bytes

    def _make_room(self, claimant: Tenant, plan: Open, *, is_running: bool) -> bool:
        own = self._entries.get(plan.key)
        held_bytes = own.size_bytes if own else 0
        needed_bytes = self.used_bytes - held_bytes + claimant.size_bytes
        if needed_bytes > self.capacity_bytes:
            self.on_shortage(needed_bytes - self.capacity_bytes)
        if needed_bytes <= self.capacity_bytes:
            return True
        siblings = self._siblings(plan)
        siblings_bytes = sum(self._entries[key].size_bytes for key in siblings)
        others = [entry for key, entry in self._entries.items() if key != plan.key and key not in siblings]
        now = self._now()
        chosen = choose_who_yields(
            [entry.as_tenant(now) for entry in others],
            claimant._replace(size_bytes=claimant.size_bytes + siblings_bytes),
            self.capacity_bytes,
            is_running=is_running,
            among_strangers=self.tenancy.among_strangers,
        )
        if chosen is None:
            return False
        for index in chosen:
            self.evict(others[index].session, "full", "needs its room for another stream")
        return True

    def _make_slot(self, client: str) -> bool:
        """At the limit on sessions, the client with the most gives one up."""
        counts = Counter(key.client for key in self._entries)
        if counts[client] >= self.tenancy.sessions_per_client:
            return False
        if len(self) < self.tenancy.sessions:
            return True
        greediest, count = counts.most_common(1)[0]
        if not self.tenancy.among_strangers or count <= counts[client] + 1:
            return False
        youngest = next(entry for key, entry in reversed(self._entries.items()) if key.client == greediest)
        self.evict(youngest.session, "full", "needs its place for another client's stream")
        return True

    def evict(self, session: HopSession, fault: Fault, reason: str) -> None:
        session.report(fault, reason)
        self.free(session, keep=fault not in ("compute", "input"))

    def free(self, session: HopSession, *, keep: bool = True) -> None:
        """With `keep`, what the session has computed goes to the prefix cache."""
        entry = self._entries.pop(session.key)
        self.used_bytes -= entry.size_bytes
        self.on_free(session)
        if keep and session.hop.computed:
            self.prefixes.add(self._prefix_of(entry, session.cache, session.hop.computed), self._now())
            self.trim()

    def _prefix_of(self, entry: _Entry, cache: KvCache, length: int) -> Prefix[KvCache]:
        session = entry.session
        hop = session.hop
        # A hop that has gone back still has the pages of what it dropped.
        needed_bytes = state_bytes(self._engine.spec, cache.layers, self._engine.precision, length)
        surplus_bytes = max(0, cache.size_bytes - needed_bytes)
        return Prefix(
            key=session.key,
            ids=tuple(hop.ids[:length]),
            digests=tuple(hop.digests[:length]),
            outputs=tuple(hop.outputs[:length]),
            cache=cache,
            size_bytes=self._size(session.key, length) + surplus_bytes,
            sealed=session.sealer.export(hop),
            prompt_tokens=entry.prompt_tokens,
            context=session.context.digest,
        )

    @contextmanager
    def lending(self, size_bytes: int) -> Iterator[None]:
        """Keep some room free for other work, but no more than half of what live streams leave."""
        lent_bytes = min(size_bytes, (self.capacity_bytes - self.used_bytes) // 2)
        self.capacity_bytes -= lent_bytes
        self.trim()
        try:
            yield
        finally:
            self.capacity_bytes += lent_bytes

    def _spare_bytes(self) -> int:
        return self.capacity_bytes - self.used_bytes - self._archive_bytes

    def trim(self) -> None:
        """What live streams leave goes to the archive, then to loans, and then to the prefix cache."""
        self._archive_bytes = self.trim_archive(self.capacity_bytes - self.used_bytes)
        self.loans.recall_excess()
        self.prefixes.shrink(self._spare_bytes() - self.loans.size_bytes, self._now())
