"""The bookkeeping of one iterative lookup, without I/O."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable

from layerswarm.dht.table import K, distance
from layerswarm.protocol.messages import Contact

ALPHA = 4
PATHS = 3  # disjoint ones, as in S/Kademlia
PATH_WIDTH = 2
MAX_QUERIES = 20 * K  # a liar can name new peers for ever
MAX_PATH_QUERIES = 2 * K
_DISCREDITING = 4  # so many of the contacts that a peer named must fail before the rest are asked last


class _Candidates:
    """Contacts by their distance. One peer can be known at old and new addresses."""

    def __init__(self, target: str) -> None:
        self.queries = 0
        self.nearest_first: list[Contact] = []
        self._target = target
        self._distances: dict[Contact, int] = {}

    def add(self, contact: Contact) -> None:
        if contact not in self._distances:
            self._distances[contact] = distance(contact.peer_id, self._target)
            bisect.insort(self.nearest_first, contact, key=self._distances.__getitem__)


class Lookup:
    """Done when the K closest peers known, leaving out those that failed or straggle, have all answered.

    Beside that, a few paths close in on the target. Each learns only from its own peers and shares none with another,
    so a liar misleads at most one.
    """

    def __init__(self, target: str, own_id: str, contacts: Iterable[Contact]) -> None:
        self._own_id = own_id
        self._all = _Candidates(target)
        self._paths = [_Candidates(target) for _ in range(PATHS)]
        self._path_of: dict[str, _Candidates] = {}  # by peer id
        self._asked: set[Contact] = set()
        self._waiting: set[Contact] = set()
        self._answered: dict[str, Contact] = {}
        self._named: dict[str, list[Contact]] = {}  # by each peer that has answered
        self._namers = defaultdict[Contact, list[str]](list)
        self._credit = Counter[str]()  # falls as the contacts that a peer named fail, and rises as they answer
        for contact in contacts:
            self._learn(contact, own_id)
        for contact, path in zip(self._all.nearest_first, itertools.cycle(self._paths)):
            path.add(contact)

    def _learn(self, contact: Contact, namer: str) -> None:
        if contact.peer_id != self._own_id:
            self._all.add(contact)
            self._namers[contact].append(namer)

    def _counts(self, contact: Contact) -> bool:
        if contact.peer_id in self._answered:
            return self._answered[contact.peer_id] == contact
        return contact in self._waiting or contact not in self._asked

    def _is_credible(self, contact: Contact) -> bool:
        credits = (0 if namer == self._own_id else self._credit[namer] for namer in self._namers[contact])
        return contact.peer_id in self._answered or any(credit > -_DISCREDITING for credit in credits)

    def _first(self, contacts: Iterable[Contact], count: int) -> list[Contact]:
        credible = []
        others = []
        for contact in filter(self._counts, contacts):
            if self._is_credible(contact):
                credible.append(contact)
            else:
                others.append(contact)
            if len(credible) == count:
                break
        return (credible + others)[:count]

    def _front(self) -> list[Contact]:
        return self._first(self._all.nearest_first, K)

    def _path_front(self, path: _Candidates) -> list[Contact]:
        own = (each for each in path.nearest_first if self._path_of.get(each.peer_id, path) is path)
        return self._first(own, PATH_WIDTH)

    def next_queries(self) -> list[Contact]:
        """Return whom to ask now: a few at a time while closing in, then the whole neighbourhood at once."""
        chosen = [contact for path in self._paths for contact in self._advance(path)]
        front = self._front()
        arrived = bool(front) and front[0].peer_id in self._answered
        concurrency = K if arrived else ALPHA
        count = concurrency - len(self._waiting)
        if self._waiting.isdisjoint(front):  # an answer has outdone all that are under way, and they hold up nothing
            count = max(count, 1)
        count = max(0, min(count, MAX_QUERIES - self._all.queries))
        unasked = [contact for contact in front if contact not in self._asked]
        return chosen + self._ask(unasked[:count], self._all)

    def _advance(self, path: _Candidates) -> list[Contact]:
        """Take the nearest peers that no other path has. One that has answered already costs no further query."""
        while path.queries < MAX_PATH_QUERIES:
            front = self._path_front(path)
            fresh = next((each for each in front if each.peer_id not in self._path_of or each not in self._asked), None)
            is_path_waiting = any(each in self._waiting and each.peer_id in self._path_of for each in front)
            if fresh is None or is_path_waiting:
                break
            self._path_of[fresh.peer_id] = path
            if fresh not in self._asked:
                return self._ask([fresh], path)
            for contact in self._named.get(fresh.peer_id, ()):
                path.add(contact)
        return []

    def _ask(self, contacts: list[Contact], asker: _Candidates) -> list[Contact]:
        asker.queries += len(contacts)
        self._asked.update(contacts)
        self._waiting.update(contacts)
        return contacts

    def record_answer(self, contact: Contact, contacts: Iterable[Contact]) -> None:
        """The peer may be one that this lookup did not ask."""
        self._all.add(contact)
        self._asked.add(contact)
        self._waiting.discard(contact)
        self._answered.setdefault(contact.peer_id, contact)
        for namer in self._namers[contact]:
            self._credit[namer] += 2
        named = [each for each in contacts if each.peer_id != self._own_id][:K]
        self._named[contact.peer_id] = named
        path = self._path_of.get(contact.peer_id)
        for each in named:
            self._learn(each, contact.peer_id)
            if path is not None:
                path.add(each)

    def give_up_on(self, contact: Contact) -> None:
        """Stop waiting for a peer. Its answer still counts if it comes."""
        if contact in self._waiting:
            self._waiting.remove(contact)
            self._credit.subtract(self._namers[contact])

    @property
    def is_waiting(self) -> bool:
        fronts = itertools.chain(self._front(), *map(self._path_front, self._paths))
        return not self._waiting.isdisjoint(fronts)

    def closest(self) -> list[Contact]:
        answered = (each for each in self._all.nearest_first if self._answered.get(each.peer_id) == each)
        return list(itertools.islice(answered, K))
