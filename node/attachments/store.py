"""The attachments that a shard holds, by client and key. It does no I/O.

An attachment serves only the client that uploaded it, so nobody can find out what another has.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import msgspec

from layerswarm.common.errors import printable
from layerswarm.common.units import format_size
from layerswarm.engine.adapters import AdaptedLayer, fit_layer
from layerswarm.engine.weights.units import Weights
from layerswarm.node.attachments.headroom import NODE, Claim, Headroom
from layerswarm.node.serving.prefix_cache import KEEP_S
from layerswarm.node.serving.session_table import SessionTable
from layerswarm.protocol.attachments import Attachment, Embeddings, FaultError, LayerAdapter, TaskInput
from layerswarm.protocol.messages import Attach
from layerswarm.protocol.tensors import Floats

HELD_PER_BYTE = 3  # as it came, and as float32
MAX_ENTRIES = 8192
_NUMBER_BYTES = 40  # of a Python int in a tuple, which may have come as three bytes

Held = AdaptedLayer | Floats | TaskInput  # the rows are a prompt's embeddings
_Name = tuple[str, bytes]  # the client and the key

_DECODER: msgspec.msgpack.Decoder[Attachment] = msgspec.msgpack.Decoder(Attachment)


@dataclass
class _Entry:
    held_bytes: int
    used_at: float
    content: Held | bytearray  # the latter while it is being uploaded


def _working_bytes(content: Held) -> int:
    if isinstance(content, TaskInput):
        return _NUMBER_BYTES * (len(content.lengths) + len(content.ids) + len(content.targets))
    return content.working_bytes if isinstance(content, AdaptedLayer) else 0


class AttachmentStore:
    """Keeps what no session or task uses for as long as there is room, and shares that room out.

    A stranger's attachments and tasks together get at most half of it.
    """

    def __init__(self, weights: Weights, table: SessionTable, headroom: Headroom, now: Callable[[], float]) -> None:
        self.share_bytes = headroom.limit_bytes // (2 if table.tenancy.among_strangers else 1)
        self._weights = weights
        self._table = table
        self._headroom = headroom
        self._now = now
        self._entries: dict[_Name, _Entry] = {}  # least recently used first
        self._pins = Counter[_Name]()

    def lacking(self, client: str, keys: Sequence[bytes], size_bytes: int) -> list[bytes]:
        """Return the keys that are not whole here. Raise `FaultError` if there is no room for all of them."""
        needed_bytes = HELD_PER_BYTE * size_bytes
        if needed_bytes > self.share_bytes:
            share = format_size(self.share_bytes // HELD_PER_BYTE)
            raise FaultError("refused", f"takes {share} of attachments from a client, not {format_size(size_bytes)}")
        lacking = [key for key in keys if self._find((client, key)) is None]
        if lacking and needed_bytes > self._most_room(client, keys, needed_bytes):
            raise FaultError("full", "has no room for another adapter")
        return lacking

    def receive(self, client: str, chunk: Attach) -> None:
        """A chunk that is held already is skipped, since two streams may upload the same."""
        name = client, chunk.key
        if name not in self._entries and chunk.offset == 0:
            self._add(name, HELD_PER_BYTE * chunk.size_bytes, bytearray())
        if self._find(name) is not None:
            return
        entry = self._entries.get(name)
        if entry is None or not isinstance(entry.content, bytearray) or chunk.offset > len(entry.content):
            raise FaultError("gone", "has dropped the beginning of an attachment")
        upload = entry.content
        upload += chunk.content[len(upload) - chunk.offset :]
        if len(upload) >= min(chunk.size_bytes, entry.held_bytes // HELD_PER_BYTE):
            self._remove(name)
            content = self._parse(chunk.key, upload)
            self._add(name, max(HELD_PER_BYTE * len(upload), len(upload) + _working_bytes(content)), content)

    def _parse(self, key: bytes, upload: bytearray) -> Held:
        try:
            if hashlib.sha256(upload).digest() != key:
                raise ValueError("its hash is not its key")
            value = _DECODER.decode(upload)
            if isinstance(value, Embeddings):
                if value.rows.shape[1:] != (self._weights.spec.hidden_size,):
                    raise ValueError("the embeddings have the wrong width")
                return value.rows.floats()
            return fit_layer(self._weights, value) if isinstance(value, LayerAdapter) else value
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise FaultError("refused", f"cannot use an attachment: {printable(str(error), 200)}") from None

    @contextmanager
    def using(self, client: str, keys: Sequence[bytes]) -> Iterator[list[Held]]:
        """Give the attachments, and keep them meanwhile. Those of a session in the table are kept anyway."""
        names = [(client, key) for key in keys]
        found = [each for each in map(self._find, names) if each is not None]
        if len(found) < len(names):
            raise FaultError("gone", "no longer holds an attachment")
        self._pins.update(names)
        try:
            yield found
        finally:
            self._pins -= Counter(names)

    def drop(self, client: str, keys: Iterable[bytes]) -> None:
        """Drop those that are not in use."""
        names = {(client, key) for key in keys if (client, key) in self._entries}
        for name in names - self._in_use() if names else ():
            self._remove(name)

    def expire(self) -> None:
        for name in self._in_use() if self._entries else ():
            self._find(name)
        for name in [name for name, entry in self._entries.items() if entry.used_at + KEEP_S < self._now()]:
            self._remove(name)

    def held_bytes(self, client: str, keys: Iterable[bytes]) -> int:
        """Return what these count for. They must be in use."""
        return sum(self._entries[client, key].held_bytes for key in keys)

    def room_for(self, client: str) -> int:
        """Return what a client can take without anything giving way."""
        return min(self._headroom.free_bytes, self.share_bytes - self._headroom.held_bytes[client])

    def reserve(self, claim: Claim, size_bytes: int) -> None:
        """Give a claim this size, or raise `FaultError`."""
        if size_bytes > claim.size_bytes and not self._make_room(claim.client, size_bytes - claim.size_bytes):
            raise FaultError("full", "has no room for a task")
        self._headroom.resize(claim, size_bytes)

    def release(self, claim: Claim) -> None:
        self._headroom.release(claim)

    def return_to_cache(self, size_bytes: int) -> None:
        """Let a stream have what unused attachments have borrowed, and then what tasks have."""
        goal_bytes = max(0, self._headroom.borrowed_bytes - size_bytes)
        while not self._evict_until(lambda: self._headroom.borrowed_bytes <= goal_bytes):
            if not self._headroom.recall_any():
                return

    def _make_room(self, client: str, size_bytes: int) -> bool:
        """Unused attachments give way, and then the tasks of clients that hold more than this one would."""
        held_bytes = self._headroom.held_bytes
        if client != NODE and not self._evict_until(
            lambda: held_bytes[client] + size_bytes <= self.share_bytes, client
        ):
            return False
        while not self._evict_until(lambda: self._headroom.free_bytes >= size_bytes):
            if not self._headroom.recall_above(held_bytes[client] + size_bytes):
                return False
        return True

    def _find(self, name: _Name) -> Held | None:
        entry = self._entries.pop(name, None)
        if entry is None:
            return None
        entry.used_at = self._now()
        self._entries[name] = entry
        return None if isinstance(entry.content, bytearray) else entry.content

    def _in_use(self) -> set[_Name]:
        of_sessions = {(session.key.client, key) for session in self._table for key in session.hop.plan.attachments}
        return of_sessions | self._pins.keys()

    def _most_room(self, client: str, keys: Collection[bytes], needed_bytes: int) -> int:
        """Return the room that these would have if everything gave way that must."""
        others = self._in_use() - {(client, key) for key in keys}
        droppable = [(name[0], entry.held_bytes) for name, entry in self._entries.items() if name not in others]
        own_bytes = self._headroom.held_bytes[client] - sum(size for owner, size in droppable if owner == client)
        yielding_bytes = sum(size_bytes for _, size_bytes in droppable)
        yielding_bytes += sum(claim.size_bytes for claim in self._headroom.claims_above(own_bytes + needed_bytes))
        return min(self.share_bytes - own_bytes, self._headroom.free_bytes + yielding_bytes)

    def _add(self, name: _Name, size_bytes: int, content: Held | bytearray) -> None:
        client, _ = name
        size_bytes = max(size_bytes, self._headroom.limit_bytes // MAX_ENTRIES)
        if size_bytes > self.share_bytes:
            raise FaultError("refused", f"gives a client {format_size(self.share_bytes)} for attachments, and no more")
        if not self._make_room(client, size_bytes):
            raise FaultError("full", "has no room for another attachment")
        self._headroom.take(client, size_bytes)
        self._entries[name] = _Entry(size_bytes, self._now(), content)

    def _evict_until(self, is_enough: Callable[[], bool], client: str | None = None) -> bool:
        """Those of the client that holds most go first, and of them the least recently used."""
        if is_enough():
            return True
        in_use = self._in_use()
        unused = [name for name in self._entries if name not in in_use and client in (None, name[0])]
        for name in sorted(unused, key=lambda each: -self._headroom.held_bytes[each[0]]):
            self._remove(name)
            if is_enough():
                return True
        return False

    def _remove(self, name: _Name) -> None:
        client, _ = name
        self._headroom.give_back(client, self._entries.pop(name).held_bytes)
