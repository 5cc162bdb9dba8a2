"""One grammar worker as its client sees it: a child process that is stopped when it passes a limit."""

import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

from layerswarm.common.errors import explain_os_error, printable
from layerswarm.grammar.ipc import GREETING, MaskReply, MaskRequest, Ready, Vocabulary, read_message, write_message
from layerswarm.grammar.rules import GrammarError, WorkerLostError

MAX_PROCESSOR_S = 3.0  # for one request; a busy or sleeping machine does not use it up
MAX_MEMORY_BYTES = 512 * 10**6  # beyond what a worker holds at its start
_RETIRE_BYTES = MAX_MEMORY_BYTES // 2  # so that every request finds the other half free
_POLL_S = 0.02
_SIMPLIFY = "Use fewer or simpler alternatives, patterns and counted repeats."


class WorkerProcess:
    """It starts in the background, and calls `on_change` when it is ready and when it has ended."""

    def __init__(self, vocabulary: Vocabulary, on_change: Callable[[], None]) -> None:
        self.is_alive = True
        self.start_error: str | None = None
        self._process: psutil.Process | None = None
        self._start_bytes = 0
        self._replies = queue.SimpleQueue[MaskReply | None]()
        self._on_change = on_change
        # The path lets it find this very copy of layerswarm. A backtrace would slow a crash down.
        settings = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, sys.path))), "RUST_BACKTRACE": "0"}
        try:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", "layerswarm.grammar.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | settings,
            )
        except OSError as error:
            raise GrammarError(f"The process that follows grammars cannot start: {explain_os_error(error)}") from None
        assert self._child.stdin is not None
        assert self._child.stdout is not None
        self._input = self._child.stdin
        self._output = self._child.stdout
        threading.Thread(target=self._listen, args=(vocabulary,), name="layerswarm-grammar", daemon=True).start()

    @property
    def is_ready(self) -> bool:
        return self.is_alive and self._process is not None

    def _listen(self, vocabulary: Vocabulary) -> None:
        start_error: str | None = f"The process that follows grammars ({sys.executable}) ended at its start."
        # Leaving the block closes the pipes, and waits for the child.
        with suppress(EOFError, OSError, ValueError, psutil.Error), self._child:
            try:
                write_message(self._input, vocabulary)
                if not any(line.endswith(GREETING) for line in self._output):
                    return
                ready = read_message(self._output, Ready)
                if ready.error is not None:
                    start_error = f"Grammars cannot use this model's tokenizer: {printable(ready.error)}"
                    return
                process = psutil.Process(ready.pid)
                self._start_bytes = process.memory_info().rss
                self._process = process
                start_error = None
                self._on_change()
                while True:
                    self._replies.put(read_message(self._output, MaskReply))
            finally:
                self.start_error = start_error
                self.stop()
                self._replies.put(None)
                self._on_change()

    def ask(self, request: MaskRequest) -> MaskReply:
        """Raises GrammarError, and leaves the worker stopped, if the request passes a limit or ends the worker."""
        try:
            write_message(self._input, request)
            reply = self._await_reply()
        except (EOFError, OSError, ValueError, psutil.Error):
            self.stop()
            raise WorkerLostError(
                f"The schema or grammar is too deep or complex, and ended its process. {_SIMPLIFY}"
            ) from None
        except BaseException:
            self.stop()
            raise
        with suppress(psutil.Error):
            if self._grown_bytes() > _RETIRE_BYTES:
                self.stop()
        return reply

    def _await_reply(self) -> MaskReply:
        began_s = None  # most replies come before the first poll
        while True:
            with suppress(queue.Empty):
                reply = self._replies.get(timeout=_POLL_S)
                if reply is None:
                    raise EOFError
                return reply
            used_s = self._processor_s()
            began_s = used_s if began_s is None else began_s
            if used_s - began_s > MAX_PROCESSOR_S:
                raise GrammarError(
                    f"The schema or grammar takes longer than the limit of {MAX_PROCESSOR_S:g} s. {_SIMPLIFY}"
                )
            if self._grown_bytes() > MAX_MEMORY_BYTES:
                raise GrammarError(
                    f"The schema or grammar takes more memory than the limit of {MAX_MEMORY_BYTES // 10**6} MB. "
                    f"{_SIMPLIFY}"
                )

    def _processor_s(self) -> float:
        assert self._process is not None
        times = self._process.cpu_times()
        return times.user + times.system

    def _grown_bytes(self) -> int:
        assert self._process is not None
        return int(self._process.memory_info().rss) - self._start_bytes

    def stop(self) -> None:
        self.is_alive = False
        if self._process is not None:
            with suppress(psutil.Error):
                self._process.kill()
        self._child.kill()
