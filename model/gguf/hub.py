"""A GGUF model in a hub repository. Its headers are kept, so that it opens again without the hub."""

import hashlib
import logging
import re
import zlib
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Literal

import msgspec

from layerswarm.common.errors import LocalError, printable
from layerswarm.common.home import replacing
from layerswarm.common.progress import Track
from layerswarm.model.gguf.header import Header, read_header, read_kept_header
from layerswarm.model.gguf.local import LocalGguf
from layerswarm.model.gguf.names import Variant, format_choices, holds_only_gguf, list_variants, matching
from layerswarm.model.gguf.source import GgufFiles
from layerswarm.model.sources.backoff import current_stop
from layerswarm.model.sources.download import fetch_bytes
from layerswarm.model.sources.folder import FileHash, read_range
from layerswarm.model.sources.hub_cache import HubCache
from layerswarm.model.sources.hub_names import HubName
from layerswarm.model.sources.hub_repository import (
    TIMEOUT_S,
    TIMEOUT_WHEN_CACHED_S,
    HubRepository,
    HubUnreachableError,
    Listing,
)
from layerswarm.model.sources.source import HubError, WeightFile

log = logging.getLogger(__name__)

_MAX_SIZE_LOOKUPS = 64
_SAFE_PATH = re.compile(r"(?:\w[\w .,+=()-]*/)*\w[\w .,+=()-]*")  # it is joined to the path of the hub's cache


class _Pin(msgspec.Struct):
    """What a name stood for when the hub was last asked."""

    format: Literal[1]
    commit: str
    label: str
    files: dict[str, FileHash]  # by their paths in the repository, in order


def _pin_path(name: HubName, cache: Path) -> Path:
    key = f"{name.repository}@{name.revision or 'main'}:{(name.quantization or '').lower()}"
    return cache / "gguf" / "names" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def _recall_pin(name: HubName, cache: Path) -> _Pin | None:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        pin = msgspec.json.decode(_pin_path(name, cache).read_bytes(), type=_Pin)
        return pin if pin.files else None
    return None


def is_cached_as_gguf(name: HubName, cache: Path) -> bool:
    """Say whether all that this machine has of a repository is GGUF."""
    return _pin_path(name, cache).exists() or holds_only_gguf(HubCache(name.repository).snapshot(name.revision)[1])


def open_on_hub(name: HubName, cache: Path) -> GgufFiles | None:
    """Return None if the name has no quantization, and its repository is not one of GGUF files."""
    repository = HubRepository(name)
    pin = _recall_pin(name, cache)
    folder, cached_files = HubCache(name.repository).snapshot(name.revision)
    downloaded = matching(list_variants(cached_files), name.quantization)
    is_usable = pin is not None or len(downloaded) == 1
    try:
        listing = repository.list_files(TIMEOUT_WHEN_CACHED_S if is_usable else TIMEOUT_S, patient=not is_usable)
        if name.quantization is None and not holds_only_gguf(list(listing.sizes)):
            return None
        if pin is None or pin.commit != listing.commit:
            pin = _pin_anew(repository, name, listing, cache)
    except LocalError as error:
        if pin is None and not (is_usable and isinstance(error, HubError)):
            raise
        if not isinstance(error, HubUnreachableError):
            log.warning("Only what is cached of %s can be used. %s", name, error)
    if pin is not None:
        return HubGguf(repository, name.with_quantization(pin.label), pin, cache)
    local = LocalGguf(folder / downloaded[0].first_file, cache)
    local.name = str(name.with_quantization(downloaded[0].label))
    return local


def _pin_anew(repository: HubRepository, name: HubName, listing: Listing, cache: Path) -> _Pin:
    variants = list_variants(filter(_SAFE_PATH.fullmatch, listing.sizes))
    found = matching(variants, name.quantization)
    if len(found) != 1:
        raise LocalError(_explain_choice(repository, name, listing, found, variants))
    chosen = found[0]
    for file in chosen.files:
        if file not in listing.sizes:
            raise LocalError(
                f"{repository.location} lacks {printable(file)}, one of the {len(chosen.files)} files of a split. "
                "Choose another quantization."
            )
    pin = _Pin(1, listing.commit, chosen.label, repository.published_hashes(listing.commit, chosen.files))
    for alias in {name, name.with_quantization(chosen.label)}:
        with suppress(LocalError), replacing(_pin_path(alias, cache)) as target:
            target.write(msgspec.json.encode(pin))
    return pin


def _explain_choice(
    repository: HubRepository, name: HubName, listing: Listing, found: Sequence[Variant], variants: Sequence[Variant]
) -> str:
    if not variants and holds_only_gguf(list(listing.sizes)):
        return f"{repository.location} has no GGUF model, only files that go with one, such as mmproj."
    if not variants:
        return (
            f"{repository.location} has no GGUF files, so there is no quantization to choose. Give {name.repository}."
        )
    shown = found or variants
    files = [file for each in shown for file in each.files if file in listing.sizes]
    sizes = {file: listing.sizes[file] or 0 for file in files}
    unknown = [file for file in files if not sizes[file]]
    if len(unknown) <= _MAX_SIZE_LOOKUPS:  # a mirror's list may have no sizes
        with suppress(LocalError):
            sizes |= {file: each.size for file, each in repository.published_hashes(listing.commit, unknown).items()}
    choices = format_choices({each.label: sum(sizes.get(file, 0) for file in each.files) for each in shown})
    example = next((each for each in shown if each.label == "Q4_K_M"), shown[0])
    problem = "several GGUF models" if found else f"no {name.quantization}. It has"
    return (
        f"{repository.location} has {problem}: {choices}. Name one, as in {name.repository}:{printable(example.label)}."
    )


class HubGguf:
    """`GgufFiles` of one commit. A whole file in the hub's own cache is read from there."""

    def __init__(self, repository: HubRepository, name: HubName, pin: _Pin, cache: Path) -> None:
        self.name = str(name)
        self.location = f"The model {self.name}"
        self._kept = cache / "gguf" / "headers-v1"
        self._files = {}
        downloads = HubCache(name.repository)
        for path, published in pin.files.items():
            local = downloads.file(pin.commit, path) or downloads.blob(published.sha256)
            url = repository.url(path, pin.commit)
            file = WeightFile(PurePosixPath(path).name, published.size, published.sha256, local, url)
            self._files[file.name] = file
        self.names = list(self._files)

    def header(self, name: str) -> Header:
        file = self._files[name]
        if file.path is not None:
            with suppress(LocalError):
                if file.path.stat().st_size == file.size:
                    return read_header(name, file.size, partial(read_range, file.path))
            log.warning("%s cannot be used. Fetching what is needed of it again.", file.path)
            file = WeightFile(name, file.size, file.sha256, None, file.url)
            self._files[name] = file
        path = self._kept / f"{file.sha256}.header"
        kept = _recall(path)
        if kept is not None:
            return read_kept_header(name, file.size, kept)
        fetched = bytearray()

        def fetch(begin: int, end: int) -> bytes:
            content = fetch_bytes(file, current_stop(), begin, end)
            fetched.extend(content)
            return content

        header = read_header(name, file.size, fetch)
        _keep(path, bytes(fetched[: header.length]))
        return header

    def read(self, name: str, begin: int, end: int) -> bytes:
        file = self._files[name]
        if file.path is not None:
            return read_range(file.path, begin, end)
        header = _recall(self._kept / f"{file.sha256}.header") if begin == 0 else None
        if header is not None and end <= len(header):
            return header[:end]
        path = self._kept / f"{file.sha256}.{begin}-{end}"
        content = _recall(path)
        if content is None:
            content = fetch_bytes(file, current_stop(), begin, end)
            _keep(path, content)
        return content

    def weight_files(self, track: Track) -> list[WeightFile]:
        return list(self._files.values())


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4, "little")


def _keep(path: Path, content: bytes) -> None:
    with suppress(LocalError), replacing(path) as file:  # or else it is fetched again next time
        file.write(content + _checksum(content))


def _recall(path: Path) -> bytes | None:
    with suppress(OSError):
        stored = path.read_bytes()
        content = stored[:-4]
        if content and _checksum(content) == stored[-4:]:
            return content
    return None
