"""A node's ledgers, within a limit on memory, and the requests for their rows."""

import asyncio
from collections import Counter
from functools import partial

from layerswarm.node.archive.ledger import Ledger
from layerswarm.protocol.messages import KEEP_OUTPUTS_S, Dtype, HopKey, Outputs, ReadOutputs, Refusal
from layerswarm.protocol.tensors import join_rows, tokens_per_step
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

MAX_BYTES = 256 << 20
RESERVED_BYTES = 16 << 20  # of the process's own memory, so that a node with a full cache still passes its audits

_NOT_HERE = Refusal("this node does not have those outputs")


class Archive:
    """It outlives the node's shards, since a node may move as soon as its last stream has ended.

    Only dropped rows count towards its size. The others are a running session's own.
    """

    def __init__(self, peers: Peers) -> None:
        self.size_bytes = 0
        self._bytes_by_client = Counter[str]()
        self._capacity_bytes = MAX_BYTES
        self._ledgers: dict[HopKey, Ledger] = {}  # the least recently used first
        self._expiries: dict[HopKey, asyncio.TimerHandle] = {}  # of those whose sessions have ended
        self._loop = asyncio.get_running_loop()
        peers.handle(ReadOutputs, self._read)

    def fit_to(self, cache_bytes: int) -> None:
        """Keep no more than the node's cache could have held."""
        self._capacity_bytes = min(MAX_BYTES, cache_bytes)

    def open(self, key: HopKey, dtype: Dtype) -> Ledger:
        """Return the ledger for a hop that starts, or enters a new epoch."""
        ledger = self.forget(key)
        if ledger is None or ledger.dtype != dtype:
            ledger = Ledger(dtype)
        self._keep(key, ledger)
        return ledger

    def _keep(self, key: HopKey, ledger: Ledger) -> None:
        self._ledgers[key] = ledger
        self._count(key.client, ledger.dropped_bytes)
        ledger.on_resize = partial(self._count, key.client)

    def _count(self, client: str, change_bytes: int) -> None:
        self.size_bytes += change_bytes
        self._bytes_by_client[client] += change_bytes
        if not self._bytes_by_client[client]:
            del self._bytes_by_client[client]

    def get(self, key: HopKey) -> Ledger | None:
        return self._ledgers.get(key)

    def close(self, key: HopKey) -> None:
        """Keep the outputs of a hop that has ended for a while longer."""
        ledger = self.forget(key)
        if ledger is None:
            return
        ledger.drop_from(0)
        if ledger.dropped_bytes:
            self._keep(key, ledger)
            self._expiries[key] = self._loop.call_later(KEEP_OUTPUTS_S, self.forget, key)
            self.trim()

    def forget(self, key: HopKey) -> Ledger | None:
        if key in self._expiries:
            self._expiries.pop(key).cancel()
        ledger = self._ledgers.pop(key, None)
        if ledger is not None:
            ledger.on_resize = None  # its hop may still drop rows
            self._count(key.client, -ledger.dropped_bytes)
        return ledger

    def trim(self, room_bytes: int = MAX_BYTES) -> int:
        """Keep to the reserve and this much of the cache. Return how much of the cache it takes.

        The client that has most gives way, so that one client cannot push out another's outputs.
        """
        limit_bytes = min(self._capacity_bytes, RESERVED_BYTES + max(0, room_bytes))
        while self.size_bytes > limit_bytes:
            ((greediest, _),) = self._bytes_by_client.most_common(1)
            key = next(key for key, each in self._ledgers.items() if key.client == greediest and each.dropped_bytes)
            ledger = self._ledgers[key]
            ledger.forget_oldest()
            if not ledger.dropped_bytes and key in self._expiries:
                self.forget(key)
        return max(0, self.size_bytes - RESERVED_BYTES)

    def _read(self, link: Link, request: ReadOutputs) -> Outputs | Refusal:
        key = request.key
        ledger = self._ledgers.get(key)
        if ledger is None or link.peer_id != key.client:
            return _NOT_HERE
        rows = ledger.read(request.last, request.digest, range(request.position, request.position + request.count))
        if rows is None or len(rows) > tokens_per_step(len(rows[0])):
            return _NOT_HERE
        if key in self._expiries:
            self.close(key)  # its time starts anew
        return Outputs(join_rows(rows, ledger.dtype))
