"""Peers that stopped answering. In a small or cut-off swarm, one that comes back may be the only way to the rest."""

from dataclasses import dataclass

from layerswarm.dht.table import K
from layerswarm.protocol.messages import Contact

GIVE_UP_S = 600.0
_LEAST_PAUSE_S = 1.0
_PAUSE_SHARE = 0.25  # of the time for which a peer has been lost


@dataclass
class _Absence:
    since: float
    tried_at: float
    has_answered: bool  # if not, we have only another peer's word that it exists

    def is_due(self, now: float) -> bool:
        lasted_s = now - self.since
        return lasted_s < GIVE_UP_S and now - self.tried_at >= max(_LEAST_PAUSE_S, _PAUSE_SHARE * lasted_s)


class LostPeers:
    """Holds the `K` contacts that were lost last. One that never answered takes no place from one that did."""

    def __init__(self) -> None:
        self._absences: dict[Contact, _Absence] = {}

    def add(self, contact: Contact, now: float, *, has_answered: bool) -> None:
        absence = self._absences.setdefault(contact, _Absence(now, now, has_answered))
        absence.has_answered |= has_answered
        if len(self._absences) > K:
            evicted = min(self._absences, key=lambda each: self._absences[each].has_answered)
            del self._absences[evicted]

    def discard(self, peer_id: str) -> None:
        self._absences = {each: absence for each, absence in self._absences.items() if each.peer_id != peer_id}

    def take_due(self, now: float, *, is_alone: bool) -> list[Contact]:
        """Return whom to try again now: each ever more rarely, but all that once answered if nobody else is known."""
        due = []
        for contact, absence in self._absences.items():
            if (is_alone and absence.has_answered) or absence.is_due(now):
                absence.tried_at = now
                due.append(contact)
        return due
