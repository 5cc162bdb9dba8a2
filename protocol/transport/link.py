"""Typed messages, requests and back-pressure over one pipe."""

import asyncio
import itertools
import logging
import math
from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from layerswarm.common.errors import PeerError, SecretError, printable
from layerswarm.common.stopwatch import awake_timeout
from layerswarm.protocol import codec
from layerswarm.protocol.identity.keys import short
from layerswarm.protocol.messages import (
    Attached,
    Block,
    DialledBack,
    ItemHash,
    KeepAlive,
    Message,
    Outputs,
    Part,
    Ping,
    Pong,
    Punchable,
    Refusal,
    UnitList,
)
from layerswarm.protocol.transport.address import Address
from layerswarm.protocol.transport.network import Pipe, SelfPipe
from layerswarm.protocol.transport.sending.bulk import BulkSender, Uplink
from layerswarm.protocol.transport.sending.parts import Reassembly
from layerswarm.protocol.transport.sending.queue import BULK_BYTES, SendQueue, Stream

log = logging.getLogger(__name__)
M = TypeVar("M", bound=Message)
Reply = Message | asyncio.Task[Message] | None  # a task's result is sent when it is there

# A rate limit. Given a message, whether it is a request, its size and its reply's: how long to pause reading.
Toll = Callable[["Link", Message | None, bool, int, int], float]
IDLE_TIMEOUT_S = 100.0
REQUEST_TIMEOUT_S = 5.0
ROOMY_BYTES = 512 << 10  # senders of activations wait while more than this is queued
MAX_QUEUED_BYTES = 32 << 20
_CROWDED_BYTES = 8 << 20  # up to here, a stream that has nothing queued need not wait for the others
_MESSAGES_PER_TURN = 256  # one write can hold thousands, and other links must be read too
_BACKLOG_S = 2.0
_BULK_LINGERS_S = 60.0  # in the buffers of a thin uplink or a capped relay
# These wait for a dial, the disk or a queue.
_SLOW_REPLIES = DialledBack, Punchable, UnitList, ItemHash, Block, Attached, Outputs
_FAILED = Refusal("this peer failed at that request, and its log says why")


class RelayedPath(Protocol):
    """What a link sees of the circuits that it runs through."""

    @property
    def link(self) -> "Link":
        """The one that carries it: to the relay or, once it has moved, straight to the peer."""

    @property
    def has_moved(self) -> bool: ...

    @property
    def pieces_received(self) -> int: ...

    @property
    def credits_received(self) -> int: ...

    @property
    def unread_bytes(self) -> int: ...


class Link:
    """An open connection to one peer. `handle` gets each message that is not a reply, and its result is sent back."""

    def __init__(
        self,
        pipe: Pipe,
        handle: Callable[["Link", Message], Reply],
        *,
        dialled: Address | None = None,
        circuit: RelayedPath | None = None,
        uplink: Uplink | None = None,
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.peer_id = pipe.peer_id
        # All who come through one relay count as one address, but not as the relay's own.
        self.origin: str = pipe.origin if circuit is None else f"behind {circuit.link.origin}"
        self.dialled = dialled  # if we made the link, and directly
        self.remote = pipe.remote
        self.circuit = circuit  # if it was made through a relay
        self.toll: Toll = lambda *_: 0.0
        self.failure: str | None = None  # why the link closed
        self.round_trip_s: float | None = None
        self.bytes_per_s = 0.0  # when it last had a long backlog
        self.opened_at = self._loop.time()
        self.heard_at = self.opened_at
        self.used_at = self.opened_at
        self.closed_at = math.inf
        self._pipe = pipe
        self._handle = handle
        self._queue = SendQueue()
        self._may_write = asyncio.Event()
        self._has_room = asyncio.Event()
        self._closed = asyncio.Event()
        self._request_numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Message | None]] = {}
        self._uplink = uplink or Uplink()
        is_paced = not isinstance(pipe, SelfPipe)
        self._bulk = BulkSender(self._queue, self._uplink, self._request_numbers, is_paced=is_paced)
        self._parts = Reassembly()
        self._bulk_at = -math.inf
        self._messages_received = 0

    @property
    def is_relayed(self) -> bool:
        return self.circuit is not None and not self.circuit.has_moved

    @property
    def buffered_bytes(self) -> int:
        unread_bytes = 0 if self.circuit is None else self.circuit.unread_bytes
        return self._queue.size_bytes + self._pipe.buffered_bytes + self._parts.size_bytes + unread_bytes

    def has_room_for(self, stream: Stream | None) -> bool:
        """Say whether it is open, and activations may be sent without `wait_for_room`.

        One session's token, or one circuit's piece, does not wait for another's prompt.
        """
        is_waiting = stream is None or self._queue.holds(stream)
        return self.failure is None and self._queue.size_bytes <= (ROOMY_BYTES if is_waiting else _CROWDED_BYTES)

    @property
    def may_have_backlog(self) -> bool:
        """Whether what we send now may wait behind activations."""
        return self._loop.time() <= self._bulk_at + _BULK_LINGERS_S

    @property
    def signs_of_life(self) -> int:
        """A count that grows while anything moves, even if our messages wait in a long queue."""
        if self.circuit is None:
            return self._messages_received
        return self._messages_received + self.circuit.pieces_received + self.circuit.credits_received

    def send(self, message: Message, *, request: int = 0, reply_to: int = 0) -> None:
        """Queue a message. On a closed link it is dropped: owners learn of the closing through `Peers`."""
        if self.failure is not None:
            return
        payload = codec.encode(message, request, reply_to)
        now = self._loop.time()
        self._queue.add(message, payload)
        self._uplink.note_message(message, len(payload), now)
        if len(payload) > BULK_BYTES:
            self._bulk_at = now
        self._may_write.set()
        if self._queue.size_bytes > MAX_QUEUED_BYTES:
            self.close("does not read what it is sent")

    def keep_alive(self) -> None:
        if self._loop.time() > self.used_at + IDLE_TIMEOUT_S / 3:
            self.used_at = self._loop.time()
            self.send(KeepAlive())

    async def wait_for_room(self, stream: Stream | None = None) -> None:
        while self.failure is None and not self.has_room_for(stream):
            self._has_room.clear()
            await self._has_room.wait()
        self._raise_if_closed()

    async def request(self, message: Message, expected: type[M], timeout_s: float = REQUEST_TIMEOUT_S) -> M:
        self._raise_if_closed()
        number = next(self._request_numbers)
        asked_at = self._loop.time()
        answer: asyncio.Future[Message | None] = self._loop.create_future()
        self._replies[number] = answer
        self.send(message, request=number)
        try:
            async with awake_timeout(timeout_s) as stopwatch:
                reply = await answer
        except TimeoutError:
            # Unless the request is merely behind steps, the path may be dead, so let the next one dial afresh.
            if self.heard_at <= asked_at and self._bulk_at + _BULK_LINGERS_S < asked_at:
                self.close("stopped answering")
            raise PeerError(f"did not answer within {timeout_s:g} s") from None
        finally:
            del self._replies[number]
        if isinstance(reply, expected):
            if not isinstance(reply, _SLOW_REPLIES) and not stopwatch.paused_s:
                self._note_round_trip(self._loop.time() - asked_at)
            return reply
        if isinstance(reply, Refusal) and reply.wants_secret:
            raise SecretError("is in a private swarm, which needs --secret-file")
        self._raise_if_closed()
        if isinstance(reply, Refusal):
            raise PeerError(f"refused: {printable(reply.reason)}")
        raise PeerError("gave a wrong reply")

    def _note_round_trip(self, seconds: float) -> None:
        # A busy moment only ever adds delay, so believe a faster sample at once and a slower one by degrees.
        known = seconds if self.round_trip_s is None else self.round_trip_s
        self.round_trip_s = min(seconds, 0.8 * known + 0.2 * seconds)

    def _raise_if_closed(self) -> None:
        if self.failure is not None:
            raise PeerError(self.failure)

    def close(self, reason: str) -> None:
        if self.failure is not None:
            return
        self.failure = reason
        self.closed_at = self._loop.time()
        self._closed.set()
        self._has_room.set()
        for answer in self._replies.values():
            if not answer.done():
                answer.set_result(None)

    async def wait_until_closed(self) -> None:
        await self._closed.wait()

    async def run(self, on_closed: Callable[["Link"], None]) -> None:
        """Move messages until the link closes."""
        loops = [asyncio.create_task(self._guard(loop)) for loop in (self._read, self._write, self._close_when_idle)]
        try:
            await self._closed.wait()
        finally:
            self.close("was disconnected")
            for loop in loops:
                loop.cancel()
            on_closed(self)
            try:
                await asyncio.wait(loops)
            finally:
                await self._pipe.close()

    async def _guard(self, loop: Callable[[], Awaitable[None]]) -> None:
        try:
            await loop()
        except PeerError as error:
            log.debug("Peer %s %s.", short(self.peer_id), error)
            self.close(str(error))
        except Exception:
            log.exception("A message of peer %s could not be handled.", short(self.peer_id))
            self.close("sent a message that could not be handled")

    async def _read(self) -> None:
        while True:
            payload = await self._pipe.receive()
            frame = codec.decode(payload)
            whole = self._parts.take(frame.message) if isinstance(frame.message, Part) else None
            if whole is not None:
                payload = whole
                frame = codec.decode(payload)
            self._raise_if_closed()
            self.heard_at = self._loop.time()
            self.used_at = self.heard_at
            self._messages_received += 1
            queued_before = self._queue.size_bytes
            self._deliver(frame)
            reply_bytes = self._queue.size_bytes - queued_before
            wait_s = self.toll(self, frame.message, bool(frame.request), len(payload), reply_bytes)
            if wait_s or self._messages_received % _MESSAGES_PER_TURN == 0:
                await asyncio.sleep(wait_s)

    def _deliver(self, frame: codec.Frame) -> None:
        """Give a reply to whoever waits for it, and any other message to the handler."""
        if frame.reply_to:
            answer = self._replies.get(frame.reply_to)
            if answer is not None and not answer.done():
                answer.set_result(frame.message)
            elif self._bulk.take_reply(frame.reply_to, frame.message, self.heard_at):
                self._may_write.set()
            return
        if isinstance(frame.message, Ping):
            self.send(Pong(), reply_to=frame.request)
            return
        reply = None if frame.message is None else self._handle(self, frame.message)
        if reply is not None:
            self._reply(reply, frame.request)
        elif frame.request:
            self.send(Refusal("this peer does not serve that request"), reply_to=frame.request)

    def _reply(self, reply: Message | asyncio.Task[Message], request: int) -> None:
        def send_result(task: asyncio.Task[Message]) -> None:
            if not task.cancelled():
                self.send(_FAILED if task.exception() else task.result(), reply_to=request)

        if isinstance(reply, Message):
            self.send(reply, reply_to=request)
        else:
            reply.add_done_callback(send_result)

    async def _write(self) -> None:
        while True:
            await self._may_write.wait()
            began = self._loop.time()
            backlog_bytes = 0
            while self._queue.size_bytes:
                self._may_write.clear()
                size_bytes = await self._write_payloads(self._queue.take_bundle())
                size_bytes += await self._write_payloads(self._bulk.next_write(self._loop.time()))
                if not size_bytes:  # only bulk is left, and its window is full
                    await self._may_write.wait()
                backlog_bytes += size_bytes
                if backlog_bytes > ROOMY_BYTES and self.used_at > began + _BACKLOG_S:
                    self.bytes_per_s = backlog_bytes / (self.used_at - began)
            self._may_write.clear()

    async def _write_payloads(self, payloads: list[bytes]) -> int:
        if payloads:
            await self._pipe.send(*payloads)
            self.used_at = self._loop.time()
            self._has_room.set()
        return sum(map(len, payloads))

    async def _close_when_idle(self) -> None:
        while True:
            left_s = self.used_at + IDLE_TIMEOUT_S - self._loop.time()
            if left_s <= 0:
                raise PeerError("left the link idle")
            await asyncio.sleep(left_s + 1)
