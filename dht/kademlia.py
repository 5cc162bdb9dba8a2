"""One peer's part in the DHT. A peer without addresses is a client, and only asks."""

import asyncio
import itertools
import logging
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from layerswarm.common.errors import PeerError, SwarmError, VersionError
from layerswarm.common.patience import Patience
from layerswarm.common.tasks import Tasks
from layerswarm.dht.lookup import Lookup
from layerswarm.dht.lost import LostPeers
from layerswarm.dht.records import RecordStore, sign, verify
from layerswarm.dht.refusals import advise_on, list_problems
from layerswarm.dht.table import K, Table
from layerswarm.protocol.identity.keys import peer_id_of, short
from layerswarm.protocol.limits import Limits, subnet_of
from layerswarm.protocol.messages import RECORDS_PER_REPLY, Contact, Find, Found, Record, Refusal, Store, Stored
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

log = logging.getLogger(__name__)

MAX_PAGES = 32
SUSPECT_S = 30.0  # for this long, lookups do not wait for a peer that failed or straggled
_MAX_ADDRESSES = 8  # of one contact on the wire

_Collect = Callable[[Contact, Sequence[Record]], None]


class JoinError(SwarmError):
    """No bootstrap peer led to a swarm. `problems` says why, for each that was given."""

    def __init__(self, *args: object, problems: Mapping[Address, PeerError] | None = None) -> None:
        super().__init__(*args)
        self.problems = dict(problems or {})


class OwnAddressError(PeerError):
    """A bootstrap address leads to this very node."""


class Dht:
    """Answers `Find` and `Store` from its routing table and its records, and runs lookups for `get` and `put`."""

    def __init__(self, peers: Peers, rng: random.Random, limits: Limits = Limits()) -> None:
        self.table = Table(peers.peer_id)
        self.is_unannounced = False  # only ask, like a client, and leave what peers know of our id as it is
        self.has_left = False  # only ask, and have peers forget us: they cannot dial us
        self.own_id_seen_at: dict[str, None] = {}  # addresses at which our id has been met or named
        self._peers = peers
        self._rng = rng
        self._store = RecordStore(limits.records_per_address)
        self._sequences = itertools.count(peers.identity.starts << 32)
        self._suspects: dict[str, float] = {}
        self._lost = LostPeers()
        self._tasks = Tasks()
        self._now = asyncio.get_running_loop().time
        peers.handle(Find, self._answer_find)
        peers.handle(Store, self._answer_store)

    @property
    def _addresses(self) -> tuple[str, ...]:
        return () if self.is_unannounced or self.has_left else self._peers.addresses

    def _find(self, target: str, with_records: bool = False, after: str | None = None) -> Find:
        return Find(target, self._addresses, with_records, after, self.has_left)

    def note_own_id(self, addresses: Sequence[str]) -> None:
        newest_first = [*addresses, *self.own_id_seen_at]
        self.own_id_seen_at = dict.fromkeys(newest_first[:_MAX_ADDRESSES])

    def take_own_id_sightings(self) -> list[str]:
        """Return the addresses at which our id has been seen since the last call."""
        addresses = list(self.own_id_seen_at)
        self.own_id_seen_at = {}
        return addresses

    def _answer_find(self, link: Link, find: Find) -> Found:
        records = self._store.page(find.target, find.after, self._now()) if find.with_records else ()
        found = Found(tuple(self.table.closest(find.target)), self._addresses, records)
        if find.has_left:
            self.table.forget(link.peer_id)
        self._see(link, find.addresses)
        return found

    def _answer_store(self, link: Link, store: Store) -> Stored | Refusal:
        entry = verify(store.record)
        if entry.signer != link.peer_id:
            return Refusal("only its signer may store a record")
        is_kept = self._store.put(entry, self._now(), link.origin)
        return Stored() if is_kept else Refusal("the record is stale, or there is no room")

    def _see(self, link: Link, addresses: Iterable[str]) -> None:
        self._suspects.pop(link.peer_id, None)
        self._lost.discard(link.peer_id)
        distinct = tuple(dict.fromkeys(addresses))
        contact = Contact(link.peer_id, distinct[:_MAX_ADDRESSES])
        self.table.see(contact, subnet_of(link.origin))

    def suspect(self, peer_id: str) -> None:
        now = self._now()
        self._suspects = {peer: until for peer, until in self._suspects.items() if until > now}
        self._suspects[peer_id] = now + SUSPECT_S

    def note_lost(self, contact: Contact, error: PeerError) -> None:
        """Have later lookups try a peer again, unless what failed will not mend."""
        if not isinstance(error, VersionError):
            self._lost.add(contact, self._now(), has_answered=contact in self.table)

    async def join(self, addresses: Sequence[Address]) -> None:
        """Return as soon as one of the addresses has answered. A node that is among them may be the first to start."""

        async def attempt(address: Address) -> tuple[Address, PeerError | None]:
            try:
                await self.greet(address)
            except PeerError as error:
                return address, error
            return address, None

        attempts = [self._tasks.spawn(attempt(address)) for address in addresses]
        problems = {}
        for outcome in asyncio.as_completed(attempts):
            address, problem = await outcome
            if problem is None:
                return
            problems[address] = problem
        if not any(isinstance(problem, OwnAddressError) for problem in problems.values()):
            advice = advise_on(problems) or "Check the address and its port, and that a node runs there."
            raise JoinError(f"Cannot join the swarm: {list_problems(problems)}. {advice}", problems=problems)

    async def greet(self, address: Address) -> Link:
        """Become known to a bootstrap peer."""
        link = await self._peers.dial(address)
        if link.peer_id == self._peers.peer_id:
            link.close("is this node")
            self.note_own_id([address.endpoint])
            raise OwnAddressError
        found = await link.request(self._find(self._peers.peer_id), Found)
        self._see(link, (*found.addresses[: _MAX_ADDRESSES - 1], address.endpoint))
        return link

    async def meet(self, contact: Contact) -> bool:
        """Become known to a peer that we remember, and say whether it answered."""
        if contact.peer_id == self._peers.peer_id:
            return False
        found = await self._query(contact, contact.peer_id, None)
        return found is not None

    async def refresh(self) -> None:
        """Fill the buckets, and make us known to the peers in them."""
        await self._look_up(self._peers.peer_id)
        _, *far_targets = self.table.refresh_targets(self._rng)
        await asyncio.gather(*map(self._look_up, far_targets))

    async def put(self, key: str, value: bytes) -> int:
        """Store our value under a key, for `TTL_S`, and return how many other peers took it."""
        entry = sign(self._peers.identity, key, next(self._sequences), value)
        self._store.put(entry, self._now())

        async def store_at(contact: Contact) -> bool:
            with suppress(PeerError):
                link = await self._peers.connect(contact)
                await link.request(Store(entry.record), Stored)
                return True
            return False

        holders = await self._look_up(key)
        are_stored = await asyncio.gather(*map(store_at, holders))
        return sum(are_stored)

    async def get(self, key: str) -> dict[str, bytes]:
        """Return each signer's newest value under a key."""
        entries = {entry.record: entry for entry in self._store.get(key, self._now())}
        last_signers: dict[Contact, str] = {}  # of the holders that have further pages

        def collect(holder: Contact, records: Sequence[Record]) -> None:
            entries.update({record: verify(record) for record in records if record not in entries})
            last_signers.pop(holder, None)
            if len(records) == RECORDS_PER_REPLY:
                last_signers[holder] = peer_id_of(records[-1].public_key)

        async def read_on(holder: Contact) -> bool:
            for _ in range(MAX_PAGES - 1):
                if holder not in last_signers:
                    break
                found = await self._query(holder, key, collect, after=last_signers[holder])
                if found is None:
                    return False
            return True

        # Further pages come after the lookup, in which a holder with many would pass for a slow peer.
        await self._look_up(key, collect)
        patience: Patience[Contact, bool] = Patience()
        for holder in list(last_signers):
            patience.add(holder, self._tasks.spawn(read_on(holder)))
        while patience.is_waiting:
            await patience.wait()
        under_key = (entry for entry in entries.values() if entry.key == key)
        oldest_first = sorted(under_key, key=lambda entry: entry.sequence)
        newest = {entry.signer: entry.value for entry in oldest_first}
        return {signer: value for signer, value in sorted(newest.items()) if value}

    async def _look_up(self, target: str, collect: _Collect | None = None) -> list[Contact]:
        lookup = Lookup(target, self._peers.peer_id, self.table.closest(target, len(self.table)))
        patience: Patience[Contact, Found | None] = Patience()
        if len(self.table) < K:
            for contact in self._lost.take_due(self._now(), is_alone=not len(self.table)):
                query = self._tasks.spawn(self._query(contact, target, collect))
                patience.add(contact, query, suspect=True)
        while True:
            for contact in lookup.next_queries():
                query = self._tasks.spawn(self._query(contact, target, collect))
                is_suspect = self._suspects.get(contact.peer_id, 0) > self._now()
                patience.add(contact, query, suspect=is_suspect)
            # A client has nothing to do without the swarm, so it waits for lost peers. A node goes on alone.
            is_stranded = not self._peers.addresses and patience.is_waiting and not lookup.closest()
            if not lookup.is_waiting and not is_stranded:
                return lookup.closest()
            answers, stragglers = await patience.wait()
            for contact in stragglers:
                self.suspect(contact.peer_id)
                lookup.give_up_on(contact)
            for contact, found in answers:
                if found is None:
                    lookup.give_up_on(contact)
                else:
                    lookup.record_answer(contact, found.contacts)

    async def _query(
        self, contact: Contact, target: str, collect: _Collect | None, after: str | None = None
    ) -> Found | None:
        found = None
        try:
            link = await self._peers.connect(contact)
            found = await link.request(self._find(target, collect is not None, after), Found)
            if collect is not None:
                collect(contact, found.records)
        except PeerError as error:
            level = logging.INFO if isinstance(error, VersionError) else logging.DEBUG
            log.log(level, "Peer %s %s.", short(contact.peer_id), error)
            if found is None:  # and not a forger
                self.note_lost(contact, error)
            self.table.drop(contact)
            self.suspect(contact.peer_id)
            return None
        with_our_id = [each for each in found.contacts if each.peer_id == self._peers.peer_id]
        self.note_own_id([address for each in with_our_id for address in each.addresses])
        self._see(link, (*found.addresses, *contact.addresses))
        return found

    async def close(self) -> None:
        await self._tasks.close()
