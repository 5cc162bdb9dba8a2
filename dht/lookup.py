"""The bookkeeping of one iterative lookup, without I/O."""

from collections.abc import Iterable

from layerswarm.dht.table import K, distance
from layerswarm.protocol.messages import Contact

ALPHA = 4
MAX_QUERIES = 20 * K  # a liar can name new peers for ever


class Lookup:
    """Done when the K closest peers known, leaving out those that failed or dawdle, have all answered."""

    def __init__(self, target: str, own_id: str, contacts: Iterable[Contact]) -> None:
        self._target = target
        self._own_id = own_id
        self._known: dict[Contact, int] = {}  # one peer can be known at old and new addresses
        self._asked: set[Contact] = set()
        self._waiting: set[Contact] = set()
        self._answered: dict[str, Contact] = {}
        self._learn(contacts)

    def _learn(self, contacts: Iterable[Contact]) -> None:
        for contact in contacts:
            if contact.peer_id != self._own_id and contact not in self._known:
                self._known[contact] = distance(contact.peer_id, self._target)

    def _front(self) -> list[Contact]:
        def counts(contact: Contact) -> bool:
            if contact.peer_id in self._answered:
                return self._answered[contact.peer_id] == contact
            return contact in self._waiting or contact not in self._asked

        return sorted(filter(counts, self._known), key=self._known.__getitem__)[:K]

    def next_queries(self) -> list[Contact]:
        """Return whom to ask now: ALPHA at a time while closing in, then the whole neighbourhood at once."""
        front = self._front()
        arrived = bool(front) and front[0].peer_id in self._answered
        room = (K if arrived else ALPHA) - len(self._waiting)
        if self._waiting.isdisjoint(front):  # an answer has outdone all that are under way, and they hold up nothing
            room = max(room, 1)
        room = min(room, MAX_QUERIES - len(self._asked))
        chosen = [contact for contact in front if contact not in self._asked][: max(room, 0)]
        self._asked.update(chosen)
        self._waiting.update(chosen)
        return chosen

    def record_answer(self, contact: Contact, contacts: Iterable[Contact]) -> None:
        self._waiting.discard(contact)
        self._answered.setdefault(contact.peer_id, contact)
        self._learn(contacts)

    def give_up_on(self, contact: Contact) -> None:
        """Stop waiting for a peer. Its answer still counts if it comes."""
        self._waiting.discard(contact)

    @property
    def is_waiting(self) -> bool:
        return any(contact in self._waiting for contact in self._front())

    def closest(self) -> list[Contact]:
        return sorted(self._answered.values(), key=self._known.__getitem__)[:K]
