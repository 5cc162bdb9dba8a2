"""Memory that drafting borrows from a node's cache, for as long as no stream needs it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

_LENT_SHARE = 0.75  # of what live streams leave; the rest stays with the prefix cache


@dataclass(frozen=True, eq=False)
class Loan:
    """Its holder must let go of the memory when `on_recall` is called."""

    size_bytes: int
    on_recall: Callable[[], None]
    client: str | None  # None is the node itself


class Loans:
    """Admission and preemption never count these, so a loan costs no stream its room.

    `free_bytes` says what live streams leave, and `make_room` has the prefix cache shrink.
    """

    def __init__(self, free_bytes: Callable[[], int], make_room: Callable[[], None]) -> None:
        self.size_bytes = 0
        self._free_bytes = free_bytes
        self._make_room = make_room
        self._open: dict[Loan, None] = {}  # the oldest first

    @property
    def borrowers(self) -> Counter[str]:
        """How many bytes each client holds."""
        held = Counter[str]()
        for loan in self._open:
            if loan.client is not None:
                held[loan.client] += loan.size_bytes
        return held

    def take(
        self, size_bytes: int, on_recall: Callable[[], None] = lambda: None, client: str | None = None
    ) -> Loan | None:
        """If there is no room, a client takes it from one that would still have more."""
        while self.size_bytes + size_bytes > _LENT_SHARE * self._free_bytes():
            excess = None if client is None else self._beyond_share(client, size_bytes)
            if excess is None:
                return None
            self._recall(excess)
        loan = Loan(size_bytes, on_recall, client)
        self._open[loan] = None
        self.size_bytes += size_bytes
        self._make_room()
        return loan

    def _beyond_share(self, client: str, size_bytes: int) -> Loan | None:
        held = self.borrowers
        for loan in reversed(self._open):
            if loan.client is not None and held[loan.client] - loan.size_bytes >= held[client] + size_bytes:
                return loan
        return None

    def give_back(self, loan: Loan | None) -> None:
        """A loan that has been recalled or given back may be given back again."""
        if loan is not None and loan in self._open:
            del self._open[loan]
            self.size_bytes -= loan.size_bytes

    def recall_excess(self) -> None:
        """The youngest go first, so a draft model outlasts the caches of its streams."""
        while self._open and self.size_bytes > self._free_bytes():
            self._recall(next(reversed(self._open)))

    def _recall(self, loan: Loan) -> None:
        self.give_back(loan)
        loan.on_recall()
