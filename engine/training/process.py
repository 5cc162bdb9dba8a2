"""Passes in a child process, which maps the node's files of weights. Ending it gives all of torch's memory back.

The two exchange pickles over its standard streams. The child sends `None` when it is ready and now and then during a
pass, and goes on with that pass when the answer is True. It then sends the output or an exception. It ends when its
input does.
"""

import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

import numpy as np

from layerswarm.common.stopping import StoppedError
from layerswarm.common.system.memory import trim_heap
from layerswarm.common.system.processes import OWN_GROUP
from layerswarm.engine.adapters import fit_layer
from layerswarm.engine.training.needs import Pass
from layerswarm.engine.weights.units import Unit, Weights
from layerswarm.model.layout import units_for
from layerswarm.protocol.attachments import LayerAdapter, TaskOutput

log = logging.getLogger(__name__)

PROCESS_BYTES = 300_000_000  # Python, torch and the other libraries
STOP_GRACE_S = 30.0  # for a child to notice that its pass was called off
_GREETING = b"layerswarm passes\n"  # whatever comes before it was printed while Python started
_PAUSE_EVERY_S = 0.05
_TRIM_AFTER_S = 1.0
_WATCH_EVERY_S = 1.0


class ProcessEndedError(Exception):
    """The child has crashed, could not start, or was ended."""


def _send(stream: IO[bytes], message: object) -> None:
    pickle.dump(message, stream, pickle.HIGHEST_PROTOCOL)
    stream.flush()


class PassProcess:
    """The node's end. Making and closing one never wait, and the other methods are for one thread at a time."""

    def __init__(self, weights: Weights, threads: int) -> None:
        command = [sys.executable, "-P", "-m", __name__]
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, **OWN_GROUP
        )
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        self._requests = self._child.stdin
        self._replies = self._child.stdout
        self._setup = replace(weights, units={}), threads
        self.is_ready = False
        self._using_pipes = threading.Lock()

    @contextmanager
    def watched(self, stop: threading.Event) -> Iterator[None]:
        """Kill the child if the block goes on for long after `stop`. One that hangs would hold up every later pass."""
        is_over = threading.Event()

        def watch() -> None:
            while not is_over.wait(_WATCH_EVERY_S):
                if stop.is_set() and not is_over.wait(STOP_GRACE_S):
                    log.warning("The process that computes gradients does not answer, and is ended.")
                    self._child.kill()
                    return

        threading.Thread(target=watch, name="layerswarm-watchdog", daemon=True).start()
        try:
            yield
        finally:
            is_over.set()

    def wait_until_ready(self) -> None:
        if self.is_ready:
            return
        with self._using_pipes, suppress(ValueError):  # which says that they are closed
            for line in self._replies:
                if line.endswith(_GREETING):
                    break
        failure = self._ask(self._setup)
        if failure is not None:
            raise ProcessEndedError(str(failure))
        self.is_ready = True

    def run(self, work: Pass, keeps_all: bool, pause: Callable[[], None]) -> TaskOutput:
        """As `run_pass` on the CPU. `pause` may wait, or raise `StoppedError`."""
        adapter = [LayerAdapter(layer.index, tuple(layer.patches)) for layer in work.adapter]
        reply = self._ask((replace(work, adapter=()), adapter, keeps_all))
        while reply is None:
            try:
                pause()
            except StoppedError:
                reply = self._ask(False)
            else:
                reply = self._ask(True)
        if isinstance(reply, Exception):
            raise reply
        assert isinstance(reply, TaskOutput)
        return reply

    def _ask(self, message: object) -> Any:
        with self._using_pipes:
            try:
                _send(self._requests, message)
                return pickle.load(self._replies)
            except (EOFError, OSError, ValueError, pickle.UnpicklingError):
                self._child.kill()
                raise ProcessEndedError(f"its status is {self._child.wait()}") from None

    def close(self) -> None:
        self._child.kill()
        threading.Thread(target=self._reap, name="layerswarm-reaper").start()

    def _reap(self) -> None:
        with self._using_pipes, suppress(OSError), self._child:
            pass  # leaving the block closes its pipes and waits for it


def _map_again(weights: Weights) -> Weights:
    """Give weights the units that their files hold. The node has checked those."""
    spec = weights.spec
    units = {}
    for name in units_for(spec, weights.layers):
        packed = np.asarray(np.memmap(weights.files[name], np.uint8, "r"))
        units[name] = Unit.over(packed, spec, name, weights.precision)
    return replace(weights, units=units).with_tables()


class _Child:
    """The child's end."""

    def __init__(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        self._requests = requests
        self._replies = replies
        self._pause_due_at = 0.0

    def serve(self) -> None:
        weights, threads = pickle.load(self._requests)
        try:
            weights = _map_again(weights)
            import torch  # noqa: F401
        except Exception as error:
            _send(self._replies, RuntimeError(f"it cannot start: {type(error).__name__}: {error}"))
            return
        _send(self._replies, None)
        while True:
            _send(self._replies, self._run(weights, threads, *self._next_request()))

    def _next_request(self) -> Any:
        """What the last pass freed goes back to the system, unless another follows that would fault it in again."""
        trimming = threading.Timer(_TRIM_AFTER_S, trim_heap)
        trimming.start()
        try:
            return pickle.load(self._requests)
        finally:
            trimming.cancel()

    def _run(
        self, weights: Weights, threads: int, work: Pass, adapter: list[LayerAdapter], keeps_all: bool
    ) -> TaskOutput | Exception:
        from layerswarm.engine.training.passes import run_pass

        self._pause_due_at = 0.0
        try:
            work = replace(work, adapter=[fit_layer(weights, layer) for layer in adapter])
            return run_pass(weights, work, "cpu", threads, keeps_all, self._pause)
        except StoppedError:
            return StoppedError()
        except MemoryError:
            return MemoryError()
        except Exception:
            return RuntimeError(traceback.format_exc())

    def _pause(self) -> None:
        if time.monotonic() < self._pause_due_at:
            return
        _send(self._replies, None)
        if not pickle.load(self._requests):
            raise StoppedError
        self._pause_due_at = time.monotonic() + _PAUSE_EVERY_S


def main() -> None:
    sys.stdout.flush()
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what libraries print must not get among the replies
    replies.write(_GREETING)
    replies.flush()
    with suppress(EOFError, OSError):
        _Child(sys.stdin.buffer, replies).serve()


if __name__ == "__main__":
    main()
