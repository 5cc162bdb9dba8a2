"""An event loop on a thread of its own, for callers that have none."""

import asyncio
import concurrent.futures
import os
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from layerswarm.common.errors import LocalError
from layerswarm.common.system.loop import new_event_loop

T = TypeVar("T")

_CLOSED = "This swarm is closed."


def _run(loop: asyncio.AbstractEventLoop, stopping: asyncio.Event, clean_up: Callable[[], Awaitable[None]]) -> None:
    async def main() -> None:
        await stopping.wait()
        await clean_up()

    with asyncio.Runner(loop_factory=lambda: loop) as runner:
        runner.run(main())


class LoopThread:
    """Runs until `stop`, or until nothing refers to it any more. Either way, `clean_up` is the loop's last work."""

    def __init__(self, clean_up: Callable[[], Awaitable[None]]) -> None:
        stopping = asyncio.Event()
        self._loop = new_event_loop()
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._ask_to_stop = weakref.finalize(self, self._loop.call_soon_threadsafe, stopping.set)
        self._ask_to_stop.atexit = False
        arguments = self._loop, stopping, clean_up  # not `self`, which the thread would keep alive
        self._thread = threading.Thread(target=_run, args=arguments, name="layerswarm-client", daemon=True)
        self._thread.start()

    @property
    def is_running(self) -> bool:
        """A forked process inherits this object, but not the thread."""
        return self._ask_to_stop.alive and os.getpid() == self._pid

    def check_running(self) -> None:
        if not self._ask_to_stop.alive:
            raise LocalError(_CLOSED)
        if not self.is_running:
            raise LocalError("This swarm was opened before the process forked. Open a Swarm in each process.")

    def call(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        with self._lock:
            self.check_running()
            future = asyncio.run_coroutine_threadsafe(start(), self._loop)
        try:
            while not future.done():
                with suppress(TimeoutError):
                    future.exception(timeout=0.5)  # on Windows, Ctrl-C cannot interrupt an endless wait
            return future.result()
        except concurrent.futures.CancelledError:
            raise LocalError(_CLOSED) from None
        finally:
            future.cancel()

    def stop(self) -> None:
        with self._lock:
            self._ask_to_stop()
        self._thread.join()
