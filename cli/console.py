"""Logs and progress, on standard error."""

import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import TYPE_CHECKING

from layerswarm.common.progress import Advance
from layerswarm.common.system.console import stream_encoding
from layerswarm.common.units import format_size

if TYPE_CHECKING:
    from rich.console import Console

PLAIN_PROGRESS_S = 2.0
line_is_open = threading.Event()  # an answer has stopped in the middle of a line


def prepare_streams() -> None:
    """Make the standard streams safe to use, however the process was started."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        stream = getattr(sys, name)
        if stream is None:  # opened in this order, each takes its own descriptor, which a socket would otherwise get
            stream = open(os.devnull, mode, encoding="utf-8")  # noqa: SIM115
            setattr(sys, name, stream)
        if isinstance(stream, io.TextIOWrapper):
            # Input that is not text is refused as a prompt. A model may write what the terminal's encoding lacks.
            stream.reconfigure(encoding=stream_encoding(), errors="surrogateescape" if name == "stdin" else "replace")


def _print_aside(text: str) -> None:
    """Work goes on although the log's reader has left or its disk is full."""
    with suppress(OSError):
        print(text, file=sys.stderr, flush=True)  # looked up now, since a progress bar redirects it


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        opening = "\n" if line_is_open.is_set() else ""  # also in a pipe, where both streams may come together again
        text = opening + self.format(record)
        line_is_open.clear()
        _print_aside(text)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """A thread that ends just as a command closes its loop finds nobody to report to, which is no fault."""
    error = record.exc_info[1] if record.exc_info else None
    return not (isinstance(error, RuntimeError) and str(error) == "Event loop is closed")


def show_logs(verbose: bool) -> None:
    logger = logging.getLogger("layerswarm")
    logger.handlers = [_StandardError()]
    logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    logging.getLogger("huggingface_hub").setLevel(logging.INFO if verbose else logging.ERROR)
    logging.getLogger("concurrent.futures").addFilter(_is_worth_showing)


@cache
def rich_console() -> "Console":
    """Live displays that share a console share the screen."""
    from rich.console import Console

    return Console(stderr=True)


@contextmanager
def track(title: str, total_bytes: int) -> Iterator[Advance]:
    """Show a progress bar, or plain lines when standard error is not a terminal."""
    display = _bar if sys.stderr.isatty() else _lines
    with display(title, total_bytes) as advance:
        yield advance


@contextmanager
def _bar(title: str, total_bytes: int) -> Iterator[Advance]:
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=rich_console(), redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total_bytes)
        yield lambda size_bytes: bar.advance(task, size_bytes)


@contextmanager
def _lines(title: str, total_bytes: int) -> Iterator[Advance]:
    done_bytes = 0
    lock = threading.Lock()
    over = threading.Event()

    def advance(size_bytes: int) -> None:
        nonlocal done_bytes
        with lock:
            done_bytes = min(total_bytes, done_bytes + size_bytes)

    def show() -> None:
        _print_aside(f"{title}: {format_size(done_bytes)} of {format_size(total_bytes)}")

    def keep_showing() -> None:
        while not over.wait(PLAIN_PROGRESS_S):
            show()

    show()
    threading.Thread(target=keep_showing, daemon=True).start()
    try:
        yield advance
    finally:
        over.set()
    show()
