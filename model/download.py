"""Byte ranges of a file on the hub, fetched so that a cut loses nothing."""

import logging
import threading
from collections.abc import Iterator
from pathlib import Path

import httpx2
from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers

from layerswarm.model.progress import Advance
from layerswarm.model.source import WeightFile
from layerswarm.protocol.errors import LocalError, printable

log = logging.getLogger(__name__)

STALL_TIMEOUT_S = 8.0
FIRST_PAUSE_S = 0.25
FRUITLESS_TRIES = 7  # in a row, each after twice the pause of the one before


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


def _resuming(file: WeightFile, begin: int, end: int, stop: threading.Event) -> Iterator[bytes]:
    failures = 0
    while begin < end and not stop.is_set():
        try:
            # A mirror may have to fetch the whole file before its first byte, so each try is more patient.
            for chunk in _stream(file, begin, end, STALL_TIMEOUT_S * max(1, failures)):
                yield chunk
                begin, failures = begin + len(chunk), 0
                if stop.is_set():
                    return
        except _CutError as cut:
            if (failures := failures + 1) >= FRUITLESS_TRIES:
                raise LocalError(
                    f"Cannot download {file.name}: {cut}. Check the network and start again; what arrived is kept."
                ) from None
            log.debug("The download of %s was cut (%s), and will resume.", file.name, cut)
            stop.wait(FIRST_PAUSE_S * 2 ** (failures - 1))


def fetch_bytes(file: WeightFile, begin: int, end: int) -> bytes:
    return b"".join(_resuming(file, begin, end, threading.Event()))


def fetch_into(path: Path, file: WeightFile, begin: int, end: int, advance: Advance, stop: threading.Event) -> None:
    """Append to `path` whatever it lacks of the range, unless `stop` is set first."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as target:
            if target.tell() > end - begin:
                log.warning("%s is damaged: it is too long. Fetching it again.", path)
                target.truncate(0)
            held = target.seek(0, 2)
            advance(held)
            for chunk in _resuming(file, begin + held, end, stop):
                rest = memoryview(chunk)
                while rest:
                    rest = rest[target.write(rest) :]
                advance(len(chunk))
    except OSError as error:
        raise LocalError(f"Cannot write {path}: {error.strerror}. What arrived is kept.") from None
