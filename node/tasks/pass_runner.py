"""Where a shard's passes run, and for how long the memory of torch is held for them."""

import asyncio
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from layerswarm.common.stopping import check_stop
from layerswarm.engine.runner import Engine
from layerswarm.engine.training.needs import Pass
from layerswarm.engine.training.process import PROCESS_BYTES, PassProcess, ProcessEndedError
from layerswarm.node.attachments.headroom import NODE, Claim
from layerswarm.node.attachments.store import AttachmentStore
from layerswarm.node.tasks.host import TaskHost
from layerswarm.node.tasks.pacer import Pacer
from layerswarm.protocol.attachments import FaultError, TaskOutput

log = logging.getLogger(__name__)

LINGER_S = 120.0  # after the last pass
BACKOFF_S = 30.0  # after a process that could not start


class PassRunner:
    """A process cannot unload torch. So a node on the CPU kernels starts another for its passes, and ends that one
    when none has come for a while, or when a stream needs its room.
    """

    def __init__(self, engine: Engine, store: AttachmentStore, host: TaskHost, has_streams: Callable[[], bool]) -> None:
        self.process_bytes = PROCESS_BYTES if engine.backend_name.startswith("cpu-kernels") else 0
        self._engine = engine
        self._store = store
        self._host = host
        self._has_streams = has_streams
        self._claim = Claim(NODE, self.close)
        self._process: PassProcess | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._next_start_at = -math.inf

    @contextmanager
    def reserved(self) -> Iterator[None]:
        """Call `run` within this. It raises `FaultError` if the process has no room."""
        self._cancel_timer()
        if self.process_bytes:
            self._store.reserve(self._claim, self.process_bytes)
        try:
            yield
        finally:
            if self._claim.size_bytes:
                self._timer = asyncio.get_running_loop().call_later(LINGER_S, self.close)

    async def run(self, work: Pass, keeps_all: bool, stop: threading.Event) -> TaskOutput:
        now = asyncio.get_running_loop().time
        if self._process is None and self.process_bytes and "torch" not in sys.modules:
            if now() < self._next_start_at:
                self.close()
                raise FaultError("refused", "could not start its process for gradients")
            self._process = PassProcess(self._engine.weights, self._host.serving.threads)
        try:
            return await self._host.background(partial(self._compute, self._process, work, keeps_all, stop))
        except ProcessEndedError as error:
            if self._process is not None and not self._process.is_ready:
                self._next_start_at = now() + BACKOFF_S
            self.close()
            check_stop(stop)
            log.warning("The process that computes gradients has ended: %s", error)
            raise FaultError("refused", "lost its process for gradients") from None

    def _compute(self, process: PassProcess | None, work: Pass, keeps_all: bool, stop: threading.Event) -> TaskOutput:
        """Importing torch takes seconds, which the pacer must not take for work."""
        new_pacer = partial(Pacer, self._has_streams, stop, self._host.note_progress)
        if process is not None:
            with process.watched(stop):
                process.wait_until_ready()
                return process.run(work, keeps_all, new_pacer())
        from layerswarm.engine.training.passes import run_pass

        engine = self._engine
        return run_pass(engine.weights, work, engine.device, self._host.serving.threads, keeps_all, new_pacer())

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def close(self) -> None:
        """The next pass begins anew."""
        self._cancel_timer()
        self._store.release(self._claim)
        if self._process is not None:
            self._process.close()
            self._process = None
