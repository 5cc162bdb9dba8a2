"""Byte ranges of a file on the hub, fetched so that a cut loses nothing."""

import logging
import struct
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers

from layerswarm.model.progress import Advance
from layerswarm.model.source import WeightFile
from layerswarm.model.stopping import check_stop
from layerswarm.protocol.errors import LocalError, explain_os_error, printable

log = logging.getLogger(__name__)

STALL_TIMEOUT_S = 8.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.25, 5.0
HEADER_TRIES = 5
BODY_TRIES = 60  # minutes, so that a long download outlasts a router's restart
_CHUNK = struct.Struct("<II")  # a journal's entry: size and CRC-32


class _CutError(Exception):
    """The transfer failed in a way that another try may mend."""


def _stream(file: WeightFile, begin: int, end: int, timeout_s: float) -> Iterator[bytes]:
    if file.url is None or constants.HF_HUB_OFFLINE:
        raise LocalError(f"{file.name} is not on this machine, and HF_HUB_OFFLINE forbids fetching it.")
    # On a redirect to another host, httpx leaves out the token.
    headers = build_hf_headers() | {"Range": f"bytes={begin}-{end - 1}", "Accept-Encoding": "identity"}
    try:
        with get_session().stream("GET", file.url, headers=headers, timeout=timeout_s, follow_redirects=True) as reply:
            if reply.status_code in (408, 429) or reply.status_code >= 500:
                raise _CutError(f"HTTP {reply.status_code}")
            if reply.status_code >= 400:
                raise LocalError(f"The hub refused {file.name} (HTTP {reply.status_code}). Check HF_TOKEN.")
            if reply.status_code != 206 or reply.headers.get("Content-Range") != f"bytes {begin}-{end - 1}/{file.size}":
                raise LocalError(
                    f"{constants.ENDPOINT} does not send the parts of {file.name} that are asked for. "
                    "Fetch the whole model with `hf download`, and it will be used from there."
                )
            for chunk in reply.iter_raw():
                yield chunk[: end - begin]
                begin = min(end, begin + len(chunk))
    except httpx2.HTTPError as error:
        raise _CutError(printable(str(error), 100) or type(error).__name__) from None
    if begin < end:
        raise _CutError("the answer ended early")


def _resuming(file: WeightFile, begin: int, end: int, stop: threading.Event, tries: int) -> Iterator[bytes]:
    """Give up after so many tries in a row that bring nothing."""
    failures = 0
    while begin < end:
        try:
            check_stop(stop)
            # A mirror may have to fetch the whole file before its first byte, so later tries are more patient.
            for chunk in _stream(file, begin, end, STALL_TIMEOUT_S * min(max(1, failures), 4)):
                yield chunk
                begin, failures = begin + len(chunk), 0
                check_stop(stop)
        except _CutError as cut:
            if (failures := failures + 1) >= tries:
                raise LocalError(
                    f"Cannot download {file.name}: {cut}. Check the network and start again; what arrived is kept."
                ) from None
            level = logging.WARNING if failures == 4 else logging.DEBUG
            log.log(level, "The download of %s was cut (%s). Trying again.", file.name, cut)
            stop.wait(min(FIRST_PAUSE_S * 2 ** (failures - 1), LONGEST_PAUSE_S))


def fetch_bytes(file: WeightFile, stop: threading.Event, begin: int, end: int) -> bytes:
    return b"".join(_resuming(file, begin, end, stop, HEADER_TRIES))


def fetch_into(path: Path, file: WeightFile, begin: int, end: int, advance: Advance, stop: threading.Event) -> None:
    """Append to `path` whatever it lacks of the range. A journal beside it says which bytes can be trusted."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as target, path.with_name(f"{path.name}.journal").open("a+b") as journal:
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
    held = chunks = 0
    target.seek(0)
    journal.seek(0)
    while len(entry := journal.read(_CHUNK.size)) == _CHUNK.size:
        size, checksum = _CHUNK.unpack(entry)
        if len(chunk := target.read(size)) != size or zlib.crc32(chunk) != checksum:
            log.warning("%s is damaged after byte %d. Fetching the rest again.", target.name, held)
            break
        held, chunks = held + size, chunks + 1
    for file, size in ((target, held), (journal, chunks * _CHUNK.size)):
        file.seek(size)
        file.truncate()
    return held
