"""One task on one node: upload its input, wait while the node reports, and check what comes back."""

import asyncio
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from layerswarm.client.attachments.upload import Blob, Uploader
from layerswarm.client.session.failure_detector import Timing
from layerswarm.common.errors import PeerError
from layerswarm.common.stopwatch import Stopwatch, awake_timeout
from layerswarm.common.units import Range
from layerswarm.model.adapters.lora import Lora
from layerswarm.protocol import codec
from layerswarm.protocol import messages as m
from layerswarm.protocol.attachments import FaultError, TaskInput, TaskOutput
from layerswarm.protocol.host import Compute
from layerswarm.protocol.transport.link import Link
from layerswarm.protocol.transport.peers import Peers
from layerswarm.routing.route import Hop

_OVERHEAD_BYTES = 4096  # of an output, beside its rows and gradients
# A pass takes a few times as long for each token as decoding does, and ten times that beside streams.
_SLOWNESS = 50
_LEAST_BYTES_PER_S = 20_000


@dataclass(frozen=True)
class _Pending:
    allowed_s: float
    inbox: asyncio.Queue[m.TaskReport | None] = field(default_factory=asyncio.Queue)  # None once the link has closed


def allowed_s(hop: Hop, tokens: int, output_bytes: int) -> float:
    """Return how long a task may take once it has its turn, by the speed that its node offers."""
    offer = hop.server.offer
    start, stop = hop.layers
    token_s = (stop - start) * offer.layer_s + (offer.head_s if stop == offer.layer_count else 0.0)
    return _SLOWNESS * tokens * token_s + output_bytes / _LEAST_BYTES_PER_S


def check_output(output: TaskOutput, shape: tuple[int, int] | None, lora: Lora | None, layers: Range) -> None:
    """Raise unless it has rows of this shape, and with `lora` the gradients of those layers, all of them finite."""
    adapted = [index for index in lora.layers if layers[0] <= index < layers[1]] if lora else []
    has_right_rows = shape == (output.rows.shape if output.rows else None)
    has_right_layers = [part.layer for part in output.adapter] == adapted
    if not has_right_rows or not has_right_layers or (lora and not all(map(lora.has_shapes_of, output.adapter))):
        raise FaultError("compute", "sent an output of the wrong shape")
    arrays = [each for part in output.adapter for patch in part.patches for each in (patch.down, patch.up)]
    arrays += [output.rows] if output.rows else []
    if not math.isfinite(output.loss) or not all(np.isfinite(each.floats()).all() for each in arrays):
        raise FaultError("compute", "computed NaN or infinity")


class TaskExchange:
    """Exchanges the messages of all a client's tasks."""

    def __init__(self, peers: Peers, uploader: Uploader, timing: Timing, background: Compute) -> None:
        self._peers = peers
        self._uploader = uploader
        self._timing = timing
        self._background = background
        self._numbers = itertools.count()
        self._pending: dict[tuple[Link, int], _Pending] = {}
        peers.handle(m.TaskReport, self._deliver)
        peers.on_link_closed(self._link_closed)

    def _deliver(self, link: Link, report: m.TaskReport) -> None:
        pending = self._pending.get((link, report.number))
        if pending is not None:
            pending.inbox.put_nowait(report)

    def _link_closed(self, link: Link) -> None:
        for (own, _), pending in self._pending.items():
            if own is link:
                pending.inbox.put_nowait(None)

    def detach(self, peer_id: str, keys: Sequence[bytes]) -> None:
        link = self._peers.open_link(peer_id)
        if link is not None:
            for first in range(0, len(keys), m.MAX_LAYERS):
                link.send(m.Detach(tuple(keys[first : first + m.MAX_LAYERS])))

    async def run(
        self, hop: Hop, goal: m.TaskGoal, inputs: TaskInput, adapter: Sequence[Blob], most_values: int
    ) -> TaskOutput:
        """Raise `PeerError` if the node fails, or sends more than so many values beside the adapter's gradients."""
        blob = await self._background(partial(Blob.of, inputs, "The input"))
        link = await self._peers.connect(hop.server.contact)
        await self._uploader.ensure(link, adapter)
        await self._uploader.send(link, blob)
        number = next(self._numbers)
        keys = tuple(each.key for each in adapter)
        most_bytes = 4 * most_values + sum(len(each.content) for each in adapter) + _OVERHEAD_BYTES
        pending = _Pending(allowed_s(hop, sum(inputs.lengths), most_bytes))
        self._pending[link, number] = pending
        try:
            link.send(m.Task(number, hop.server.offer.fingerprint, goal, *hop.layers, blob.key, keys))
            content = await self._collect(link, pending, most_bytes)
        except BaseException:
            link.send(m.CancelTask(number))
            raise
        finally:
            del self._pending[link, number]
        return codec.decode_as(TaskOutput, content)

    async def _collect(self, link: Link, pending: _Pending, most_bytes: int) -> bytes:
        """Nobody can check `progress`, so there is a deadline too. It allows for this client's earlier tasks."""
        queued_s = sum(each.allowed_s for (own, _), each in self._pending.items() if own is link)
        deadline_s = self._timing.queue_timeout_s + queued_s
        content = bytearray()
        progress = -1
        advanced_at = 0.0
        with Stopwatch() as stopwatch:
            while True:
                report = await self._next_report(link, pending)
                if report.fault is not None:
                    raise FaultError(report.fault, report.reason)
                content += report.content
                if max(len(content), report.size_bytes) > most_bytes:
                    raise FaultError("compute", "sent too large an output")
                if report.content and len(content) >= report.size_bytes:
                    return bytes(content)
                if stopwatch.elapsed_s() > deadline_s:
                    raise PeerError(f"has not finished a task in {deadline_s:.0f} s, which its speed should allow")
                if report.content or report.progress > progress:
                    progress = report.progress
                    advanced_at = stopwatch.elapsed_s()
                elif stopwatch.elapsed_s() > advanced_at + self._timing.queue_timeout_s:
                    raise PeerError("makes no progress on its tasks")

    async def _next_report(self, link: Link, pending: _Pending) -> m.TaskReport:
        """On a thin link a report may wait behind other tasks' outputs, so whatever arrives is a sign of life."""
        inbox = pending.inbox
        patience_s = self._timing.stall_timeout_s
        for _ in range(math.ceil(self._timing.queue_timeout_s / patience_s)):
            signs = link.signs_of_life
            try:
                async with awake_timeout(patience_s):
                    report = None if link.failure and inbox.empty() else await inbox.get()
            except TimeoutError:
                if link.signs_of_life != signs:
                    continue
                link.close("stopped answering")
                report = None
            if report is None:
                raise PeerError(link.failure or "closed the connection")
            return report
        raise PeerError("says nothing of a task")
