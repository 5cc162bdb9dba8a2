"""Every output that one hop has sealed and its client may have relied on. It does no I/O."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from layerswarm.protocol.messages import Dtype

MAX_DROPPED_BYTES = 32 << 20  # in one epoch, of what its client has not settled yet
_BRANCH_BYTES = 16 << 10  # what a branch counts as beside its rows, which also bounds their number
_ROW_BYTES = 128  # likewise for a row, with its digest


class _Branch(NamedTuple):
    """Consecutive outputs. `parent` is the running hash before the first."""

    start: int
    parent: bytes
    ids: Sequence[int]
    digests: Sequence[bytes]
    rows: Sequence[bytes]
    epoch: int

    @property
    def size_bytes(self) -> int:
        return _BRANCH_BYTES + len(self.rows) * (len(self.rows[0]) + _ROW_BYTES)

    def has(self, position: int, digest: bytes) -> bool:
        return 0 <= position - self.start < len(self.digests) and self.digests[position - self.start] == digest


class Ledger:
    """Shares the hop's own rows, and holds on to those that the hop drops.

    A neighbour can make a hop drop any position, by sending another input for it. If the hop could then not show what
    it had sealed, it would look like one that withholds its outputs.
    """

    def __init__(self, dtype: Dtype) -> None:
        self.dtype = dtype
        self.dropped_bytes = 0
        self.on_resize: Callable[[int], None] | None = None  # hears by how much `dropped_bytes` changes
        self._ids: list[int] = []
        self._digests: list[bytes] = []
        self._rows: list[bytes] = []
        self._epoch = 0  # of the latest seal
        self._dropped: list[_Branch] = []  # in the order of dropping, so each comes before its parent

    def follow(self, epoch: int, ids: Sequence[int], digests: Sequence[bytes], rows: Sequence[bytes]) -> None:
        """Catch up with a hop that has just sealed. The sequences begin at position 0."""
        new = slice(len(self._digests), len(digests))
        self._ids += ids[new]
        self._rows += rows[new]
        self._digests += digests[new]
        self._epoch = epoch

    def drop_from(self, position: int) -> None:
        if position >= len(self._digests):
            return
        parent = self._digests[position - 1] if position else b""
        ids = self._ids[position:]
        branch = _Branch(position, parent, ids, self._digests[position:], self._rows[position:], self._epoch)
        self._dropped.append(branch)
        self._resize(branch.size_bytes)
        del self._ids[position:]
        del self._digests[position:]
        del self._rows[position:]

    def settle(self, length: int, digest: bytes) -> None:
        """The client has taken the seal with this digest at this length. Forget the wrong draft tokens before it."""
        if not self._dropped or not self._live().has(length - 1, digest):
            return
        wrong: set[bytes] = set()
        kept = []
        for branch in reversed(self._dropped):
            if branch.parent in wrong or (branch.start < length and branch.ids[0] != self._ids[branch.start]):
                wrong.update(branch.digests)
                self._resize(-branch.size_bytes)
            else:
                kept.append(branch)
        self._dropped = kept[::-1]

    def is_overrun(self, epoch: int) -> bool:
        """Say whether so much has been dropped in this epoch that it should end."""
        if self.dropped_bytes <= MAX_DROPPED_BYTES:
            return False
        return sum(branch.size_bytes for branch in self._dropped if branch.epoch == epoch) > MAX_DROPPED_BYTES

    def forget_oldest(self) -> None:
        self._resize(-self._dropped.pop(0).size_bytes)

    def _resize(self, change_bytes: int) -> None:
        self.dropped_bytes += change_bytes
        if self.on_resize is not None:
            self.on_resize(change_bytes)

    def read(self, last: int, digest: bytes, wanted: range) -> list[bytes] | None:
        """Return some of the rows whose running hash at position `last` is this digest, if they are all here."""
        rows: list[bytes] = []
        for branch in (*self._dropped, self._live()):
            if not branch.has(last, digest):
                continue
            first = max(wanted.start, branch.start)
            end = max(first, min(wanted.stop, last + 1))
            rows[:0] = branch.rows[first - branch.start : end - branch.start]
            if branch.start <= wanted.start:
                break
            last = branch.start - 1
            digest = branch.parent
        return rows if len(rows) == len(wanted) else None

    def _live(self) -> _Branch:
        return _Branch(0, b"", self._ids, self._digests, self._rows, self._epoch)
