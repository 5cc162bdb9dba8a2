"""The memory that a shard has for attachments and tasks, and who holds it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from layerswarm.node.serving.session_table import SessionTable

NODE = ""  # in place of a client, for what serves them all


@dataclass(eq=False)
class Claim:
    """Memory that can be taken back. Its holder must then let go of it, and of any attachments that it keeps."""

    client: str
    on_recall: Callable[[], None]
    size_bytes: int = 0


class Headroom:
    """First `spare_bytes` beyond the node's plan, and then up to half of its cache, as far as live streams leave it."""

    def __init__(self, table: SessionTable, spare_bytes: int) -> None:
        self.limit_bytes = spare_bytes + table.capacity_bytes // 2
        self.borrowed_bytes = 0  # of the cache
        self.held_bytes = Counter[str]()  # by client
        self._table = table
        self._spare_bytes = spare_bytes
        self._taken_bytes = 0
        self._claims: dict[Claim, None] = {}

    @property
    def free_bytes(self) -> int:
        unused_bytes = self._table.capacity_bytes - self._table.used_bytes
        most_bytes = min(self.limit_bytes, self._spare_bytes + self.borrowed_bytes + unused_bytes)
        return most_bytes - self._taken_bytes

    def take(self, client: str, size_bytes: int) -> None:
        """Check `free_bytes` first."""
        self.held_bytes[client] += size_bytes
        if not self.held_bytes[client]:
            del self.held_bytes[client]
        self._taken_bytes += size_bytes
        borrowed_bytes = max(0, self._taken_bytes - self._spare_bytes)
        self._table.capacity_bytes -= borrowed_bytes - self.borrowed_bytes
        self.borrowed_bytes = borrowed_bytes
        self._table.trim()

    def give_back(self, client: str, size_bytes: int) -> None:
        self.take(client, -size_bytes)

    def resize(self, claim: Claim, size_bytes: int) -> None:
        """From now on until `release`, it may be recalled, even with no bytes of its own."""
        self._claims[claim] = None
        self.take(claim.client, size_bytes - claim.size_bytes)
        claim.size_bytes = size_bytes

    def release(self, claim: Claim) -> None:
        if claim in self._claims:
            self.resize(claim, 0)
            del self._claims[claim]

    def claims_above(self, held_bytes: int) -> list[Claim]:
        """Return those of the clients that hold more than so much."""
        return [each for each in self._claims if each.client != NODE and self.held_bytes[each.client] > held_bytes]

    def recall_above(self, held_bytes: int) -> bool:
        """Recall the largest claim of the client that holds most, if that is more than so much."""
        claims = self.claims_above(held_bytes)
        if claims:
            self._recall(max(claims, key=lambda each: (self.held_bytes[each.client], each.size_bytes)))
        return bool(claims)

    def recall_any(self) -> bool:
        """The node's own go last, since clients' tasks depend on them."""
        if not self._claims:
            return False
        if not self.recall_above(-1):
            self._recall(next(iter(self._claims)))
        return True

    def _recall(self, claim: Claim) -> None:
        self.release(claim)
        claim.on_recall()
