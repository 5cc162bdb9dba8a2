"""A node's side of the messages about tasks."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from weakref import WeakValueDictionary

import msgspec

from layerswarm.common.errors import PeerError
from layerswarm.common.stopping import StoppedError
from layerswarm.common.tasks import Tasks
from layerswarm.engine.adapters import AdaptedLayer
from layerswarm.model.spec import ModelSpec
from layerswarm.node.attachments.headroom import Claim
from layerswarm.node.attachments.store import AttachmentStore
from layerswarm.node.tasks.checks import find_objection
from layerswarm.node.tasks.work import Admitted, TaskWork
from layerswarm.protocol.attachments import FaultError, TaskInput
from layerswarm.protocol.features import Feature, feature_for
from layerswarm.protocol.messages import CHUNK_BYTES, CancelTask, Offer, Task, TaskReport
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers

log = logging.getLogger(__name__)

REPORT_EVERY_S = 1.0
MAX_TASKS = 256
MAX_TASKS_PER_CLIENT = 32
_UNREAD_S = 60.0  # after which an output is dropped

_Name = tuple[Link, int]  # and the task's number


class _Queue:
    """Gives one task at a time its turn, and clients theirs in rotation."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._by_client: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    @asynccontextmanager
    async def turn(self, client: str) -> AsyncIterator[None]:
        async with self._by_client.setdefault(client, asyncio.Lock()), self._turn:
            yield


@dataclass
class _Running:
    link: Link
    admitted: Admitted
    held: ExitStack  # its place, its attachments and its memory
    serving: asyncio.Task[None] | None = None
    is_computing: bool = False  # it keeps its turn until its thread has seen `stop`


def _report_failure(link: Link, number: int, error: FaultError) -> None:
    link.send(TaskReport(number, fault=error.fault, reason=error.reason))


class TaskServer:
    """Checks each task, queues it, reports while it lasts, and sends its output. It then forgets the task's input."""

    def __init__(self, peers: Peers, offer: Offer, spec: ModelSpec, store: AttachmentStore, work: TaskWork) -> None:
        self.is_draining = False
        self._peers = peers
        self._offer = offer
        self._spec = spec
        self._store = store
        self._work = work
        self._passes = _Queue()
        self._edges = _Queue()
        self._running: dict[_Name, _Running] = {}
        self._has_tasks = asyncio.Event()
        self._tasks = Tasks()
        peers.handle(Task, self._start)
        peers.handle(CancelTask, self._cancel)
        peers.on_link_closed(self._link_closed)

    def _start(self, link: Link, task: Task) -> None:
        name = link, task.number
        if name in self._running:
            return
        with ExitStack() as held:
            held.callback(self._store.drop, link.peer_id, [task.input])
            try:
                admitted = self._admit(link, task, held)
            except FaultError as error:
                _report_failure(link, task.number, error)
                return
            held.callback(self._running.pop, name)
            running = _Running(link, admitted, held.pop_all())
        self._running[name] = running
        self._has_tasks.set()
        running.serving = self._tasks.spawn(self._serve(running))
        running.serving.add_done_callback(lambda _: running.held.close())

    def _admit(self, link: Link, task: Task, held: ExitStack) -> Admitted:
        client = link.peer_id
        if self.is_draining:
            raise FaultError("refused", "is draining")
        own = sum(each.peer_id == client for each, _ in self._running)
        if own >= MAX_TASKS_PER_CLIENT or len(self._running) >= MAX_TASKS:
            raise FaultError("full", "has too many tasks waiting")
        inputs, *others = held.enter_context(self._store.using(client, [task.input, *task.adapter]))
        adapter = [each for each in others if isinstance(each, AdaptedLayer) and task.start <= each.index < task.stop]
        if not isinstance(inputs, TaskInput) or len({each.index for each in adapter}) < len(others):
            raise FaultError("refused", "cannot use these attachments for this task")
        objection = find_objection(task, inputs, self._offer, self._spec)
        if objection is not None:
            raise FaultError("refused", objection)
        displaced = FaultError("full", "needs the room of a task for other work")
        claim = Claim(client, partial(self._call_off, (link, task.number), displaced))
        self._store.reserve(claim, 0)
        held.callback(self._store.release, claim)
        return Admitted(task, inputs, adapter, claim)

    async def _serve(self, running: _Running) -> None:
        fail = partial(_report_failure, running.link, running.admitted.task.number)
        try:
            await self._send(running, await self._compute(running))
        except FaultError as error:
            fail(error)
        except MemoryError:
            fail(FaultError("refused", "ran out of memory"))
        except (StoppedError, PeerError, TimeoutError):
            pass  # nobody waits for it
        except Exception as error:
            log.exception("A task failed. Its client will try another node.")
            fail(FaultError("compute", f"failed to compute ({type(error).__name__})"))

    async def _compute(self, running: _Running) -> bytes:
        """Only the room for the output stays reserved, so that the next task can begin."""
        admitted = running.admitted
        is_pass = feature_for(admitted.task.goal) == Feature.GRADIENTS
        async with (self._passes if is_pass else self._edges).turn(running.link.peer_id):
            running.is_computing = True
            output = await (self._work.run_pass if is_pass else self._work.run_edge)(admitted)
            running.is_computing = False
            content = msgspec.msgpack.encode(output)
            self._work.reserve(admitted, len(content))
            return content

    async def _send(self, running: _Running, content: bytes) -> None:
        for first in range(0, len(content), CHUNK_BYTES):
            async with asyncio.timeout(_UNREAD_S):
                await running.link.wait_for_room()
            chunk = content[first : first + CHUNK_BYTES]
            running.link.send(TaskReport(running.admitted.task.number, self._work.progress, len(content), chunk))

    def _call_off(self, name: _Name, error: FaultError | None = None) -> None:
        """Free all that a task holds. With an error, its client is told."""
        running = self._running.get(name)
        if running is None:
            return
        running.admitted.stop.set()
        running.held.close()
        if running.serving is not None and not running.is_computing:
            running.serving.cancel()
        if error is not None:
            _report_failure(*name, error)

    def _cancel(self, link: Link, cancel: CancelTask) -> None:
        self._call_off((link, cancel.number))

    def _link_closed(self, link: Link) -> None:
        for name in [name for name in self._running if name[0] is link]:
            self._call_off(name)

    async def report_forever(self) -> None:
        try:
            while True:
                await self._has_tasks.wait()
                await asyncio.sleep(REPORT_EVERY_S)
                for link, number in list(self._running):
                    link.send(TaskReport(number, self._work.progress))
                if not self._running:
                    self._has_tasks.clear()
        finally:
            await self._tasks.close()

    def close(self) -> None:
        self._peers.forget_handlers(self)
        for name in list(self._running):
            self._call_off(name, FaultError("refused", "no longer serves these layers"))
        self._work.close()
