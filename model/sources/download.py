"""Byte ranges of a file on the hub, fetched so that a cut loses nothing."""

import logging
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import huggingface_hub as hf

from layerswarm.common.errors import LocalError, explain_os_error
from layerswarm.common.progress import Advance
from layerswarm.common.stopping import check_stop
from layerswarm.model.sources import backoff, hub_requests
from layerswarm.model.sources.backoff import Backoff, TransientError
from layerswarm.model.sources.hub_requests import LinkRefusedError, RefusedError
from layerswarm.model.sources.hub_settings import SettingError, advise_on_route
from layerswarm.model.sources.source import WeightFile

log = logging.getLogger(__name__)

STALL_TIMEOUT_S = 8.0
FIRST_PAUSE_S = backoff.FIRST_PAUSE_S
LONGEST_PAUSE_S = backoff.LONGEST_PAUSE_S
HEADER_TRIES = 5
BODY_TRIES = 60  # minutes, so that a long download outlasts a router's restart
_LINK_TRIES = 4  # a CDN that refuses so many new links in a row will not change its mind
_CHUNK = struct.Struct("<II")  # a journal's entry: size and CRC-32


def _stream(file: WeightFile, begin: int, end: int, failures: int) -> Iterator[bytes]:
    if file.url is None:
        raise LocalError(f"{file.name} is not on this machine, and there is nowhere to fetch it from.")
    # A mirror may have to fetch the whole file before its first byte, so later tries are more patient.
    timeout_s = STALL_TIMEOUT_S * min(max(1, failures), 4)
    link = hub_requests.link_to(file.url)
    # Some mirrors sign a link for one method or range, so after two failures the hub redirects this very request.
    target = link.resolve(timeout_s) if failures < 2 else file.url
    headers = {"Range": f"bytes={begin}-{end - 1}", "Accept-Encoding": "identity"}
    try:
        with hub_requests.get(target, timeout_s, headers) as reply:
            if reply.status_code != 206 or reply.headers.get("Content-Range") != f"bytes {begin}-{end - 1}/{file.size}":
                raise LocalError(
                    f"{hf.constants.ENDPOINT} does not send the parts of {file.name} that are asked for. "
                    "Fetch the whole model with `hf download`, and it will be used from there."
                )
            if reply.history:
                link.remember(str(reply.url))
            for chunk in reply.iter_raw():
                yield chunk[: end - begin]
                begin = min(end, begin + len(chunk))
    except LinkRefusedError:
        link.forget(target)
        raise
    if begin < end:
        raise TransientError("the answer ended early")


def _resuming(file: WeightFile, begin: int, end: int, stop: threading.Event, tries: int) -> Iterator[bytes]:
    """Give up after so many tries in a row that bring nothing."""
    pauses = Backoff(stop, tries)
    refusals = 0
    while begin < end:
        try:
            check_stop(stop)
            for chunk in _stream(file, begin, end, pauses.failures):
                yield chunk
                begin += len(chunk)
                refusals = 0
                pauses.reset()
                check_stop(stop)
        except TransientError as cut:
            refusals = refusals + 1 if isinstance(cut, LinkRefusedError) else 0
            if refusals >= _LINK_TRIES:
                raise
            level = logging.WARNING if pauses.failures == 3 and cut.retry_after_s is None else logging.DEBUG
            log.log(level, "The download of %s was cut (%s).", file.name, cut)
            pauses.pause(cut)


@contextmanager
def _explaining(file: WeightFile) -> Iterator[None]:
    try:
        yield
    except TransientError as error:
        advice = "Start again later" if error.status == 429 else f"{advise_on_route()}, and start again"
        raise LocalError(
            f"Cannot download {file.name} from the hub: {error}. {advice}; what arrived is kept."
        ) from None
    except SettingError as error:
        raise LocalError(f"{file.name} is not on this machine, and the hub cannot be asked. {error}") from None
    except RefusedError as error:
        repository = (file.url or "").removeprefix(f"{hf.constants.ENDPOINT}/").rpartition("/resolve/")[0]
        advice = error.explain_access(repository) or f"It answered {error}. For a private model, set HF_TOKEN."
        raise LocalError(f"The hub refused {file.name}. {advice}") from None


def fetch_bytes(file: WeightFile, stop: threading.Event, begin: int, end: int) -> bytes:
    with _explaining(file):
        return b"".join(_resuming(file, begin, end, stop, HEADER_TRIES))


def fetch_into(path: Path, file: WeightFile, begin: int, end: int, advance: Advance, stop: threading.Event) -> None:
    """Append to `path` whatever it lacks of the range. A journal beside it says which bytes can be trusted."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with _explaining(file), path.open("a+b") as target, Path(f"{path}.journal").open("a+b") as journal:
            held = _keep_verified(target, journal)
            advance(held)
            for chunk in _resuming(file, begin + held, end, stop, BODY_TRIES):
                target.write(chunk)
                target.flush()
                journal.write(_CHUNK.pack(len(chunk), zlib.crc32(chunk)))
                journal.flush()
                advance(len(chunk))
    except OSError as error:
        raise LocalError(f"Cannot write {path}: {explain_os_error(error)} What arrived is kept.") from None


def _keep_verified(target: IO[bytes], journal: IO[bytes]) -> int:
    """Cut both files back to the chunks that match their checksums, and return how many bytes those hold."""
    held = 0
    chunks = 0
    target.seek(0)
    journal.seek(0)
    while True:
        entry = journal.read(_CHUNK.size)
        if len(entry) != _CHUNK.size:
            break
        size, checksum = _CHUNK.unpack(entry)
        chunk = target.read(size)
        if len(chunk) != size or zlib.crc32(chunk) != checksum:
            log.warning("%s is damaged after byte %d. Fetching the rest again.", target.name, held)
            break
        held += size
        chunks += 1
    for file, size in ((target, held), (journal, chunks * _CHUNK.size)):
        file.seek(size)
        file.truncate()
    return held
