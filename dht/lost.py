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

    def is_due(self, now: float) -> bool:
        lasted_s = now - self.since
        return lasted_s < GIVE_UP_S and now - self.tried_at >= max(_LEAST_PAUSE_S, _PAUSE_SHARE * lasted_s)


class LostPeers:
    """Holds the last `K` contacts that failed."""

    def __init__(self) -> None:
        self._absences: dict[Contact, _Absence] = {}

    def add(self, contact: Contact, now: float) -> None:
        self._absences.setdefault(contact, _Absence(now, now))
        if len(self._absences) > K:
            del self._absences[next(iter(self._absences))]

    def discard(self, peer_id: str) -> None:
        self._absences = {each: absence for each, absence in self._absences.items() if each.peer_id != peer_id}

    def take_due(self, now: float, *, is_alone: bool) -> list[Contact]:
        """Return whom to try again now: each ever more rarely, but all of them for a peer that knows nobody else."""
        due = [contact for contact, absence in self._absences.items() if is_alone or absence.is_due(now)]
        for contact in due:
            self._absences[contact].tried_at = now
        return due
