"""Work on a GPU in a process of its own, which a driver may crash or spoil without harm."""

import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from typing import IO, NoReturn, TypeVar

import msgspec

from layerswarm.common.errors import printable
from layerswarm.common.stopping import check_stop

Q = TypeVar("Q")
A = TypeVar("A")

TIMEOUT_S = 300.0  # for each answer
_MARK = b"answer: "  # drivers and compilers print lines too


class CrashError(Exception):
    """The process gave no answer. The text says how it ended."""


def ask(module: str, question: object, kind: type[A], stop: threading.Event) -> A:
    with closing(ask_each(module, [question], kind, stop)) as answers:
        return next(answers)


def ask_each(
    module: str, questions: Sequence[object], kind: type[A], stop: threading.Event
) -> Generator[A, None, None]:
    """Run a module that calls `answer`, and yield its answers as they come. Closing this ends the process.

    The questions come as its input, since a spec is too long for an argument.
    """
    command = [sys.executable, "-P", "-m", module]
    with tempfile.TemporaryFile() as asked, tempfile.TemporaryFile() as errors:
        asked.write(msgspec.json.Encoder().encode_lines(questions))
        asked.seek(0)
        with (
            subprocess.Popen(command, stdin=asked, stdout=subprocess.PIPE, stderr=errors) as child,
            ThreadPoolExecutor(1) as reader,
        ):
            assert child.stdout is not None
            marked = (line.removeprefix(_MARK) for line in child.stdout if line.startswith(_MARK))
            try:
                for _ in questions:
                    line = _wait_for(reader.submit(next, marked, b""), stop)
                    if not line.endswith(b"\n"):
                        raise CrashError(f"its process ended with status {child.wait()}: {_last_words(errors)}")
                    yield msgspec.json.decode(line, type=kind)
            finally:
                child.kill()


def _wait_for(line: Future[bytes], stop: threading.Event) -> bytes:
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        check_stop(stop)
        with suppress(TimeoutError):
            return line.result(timeout=0.2)
    raise CrashError(f"its process did not answer within {TIMEOUT_S:g} s")


def _last_words(errors: IO[bytes]) -> str:
    errors.seek(0)
    return printable(errors.read().decode(errors="replace").strip().rpartition("\n")[2])


def answer(work: Callable[[Q], object], kind: type[Q]) -> NoReturn:
    for question in msgspec.json.Decoder(kind).decode_lines(sys.stdin.buffer.read()):
        result = work(question)
        sys.stdout.flush()
        sys.stdout.buffer.write(b"\n" + _MARK + msgspec.json.encode(result) + b"\n")
        sys.stdout.buffer.flush()
    os._exit(0)  # tearing a GPU's context down takes seconds
