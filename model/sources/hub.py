"""A model on the Hugging Face hub, pinned to one commit. What is cached works without the hub."""

import logging
import re
from contextlib import suppress
from pathlib import Path

from layerswarm.common.errors import LocalError
from layerswarm.common.progress import Track
from layerswarm.common.stopping import check_stop
from layerswarm.model.sources import hub_requests
from layerswarm.model.sources.backoff import TransientError, current_stop
from layerswarm.model.sources.folder import FileHash, Folder, Manifest, recall_manifest
from layerswarm.model.sources.hub_cache import COMMIT, CacheWriteError, HubCache, Notes
from layerswarm.model.sources.hub_names import HubName
from layerswarm.model.sources.hub_repository import CONNECT_S as CONNECT_S
from layerswarm.model.sources.hub_repository import (
    TIMEOUT_S,
    TIMEOUT_WHEN_CACHED_S,
    HubRepository,
    HubUnreachableError,
    NoSuchFileError,
    RateLimitedError,
)
from layerswarm.model.sources.hub_requests import RefusedError
from layerswarm.model.sources.hub_settings import download_timeout_s
from layerswarm.model.sources.source import (
    ADAPTER_FILE,
    INDEX_FILE,
    SMALL_FILES,
    MissingWeightsError,
    WeightFile,
    explain_missing,
    weight_file_names,
)

log = logging.getLogger(__name__)

_REQUIRED_FILES = ("config.json", "tokenizer.json")
# Whoever opens a model fetches these, so that any other command on the machine works offline.
_OFFLINE_FILES = (INDEX_FILE, ADAPTER_FILE, *(name for name in SMALL_FILES if name not in _REQUIRED_FILES))
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/\w[\w.-]{0,99}\.jinja")


class NoConfigError(LocalError):
    """A repository has files, but no `config.json`."""

    def __init__(self, message: str, files: list[str]) -> None:
        super().__init__(message)
        self.files = files


class HubModel:
    """A `Source` that asks the hub for its commit, and otherwise only for what is not cached."""

    def __init__(self, model: str, cache: Path) -> None:
        self._repo, _, revision = model.partition("@")
        self.name = model
        self._hub = HubRepository(HubName(self._repo, revision or None))
        self.location = self._hub.location
        self._cache = cache
        self._files = HubCache(self._repo)
        self._trouble: LocalError | None = None  # why the cache is used without the hub
        self._open(revision or "main")

    def _open(self, revision: str) -> None:
        cached = self._files.commit_of(revision)
        if cached and not self._files.file(cached, "config.json"):
            cached = None
        is_usable = cached is not None and self._files.file(cached, "tokenizer.json") is not None
        timeout_s = TIMEOUT_WHEN_CACHED_S if cached else TIMEOUT_S
        try:
            self._pin(self._resolve(revision, timeout_s, patient=not is_usable))
            self._fetch_offline_files(patient=not is_usable)
            if is_usable:
                self._fetch_if_there("tokenizer.json", patient=False)
            self._files.save_ref(revision, self._commit)  # last, so that an older commit serves until this one can
        except LocalError as error:
            if cached is None:
                raise
            if not isinstance(error, HubUnreachableError):
                log.warning("Only what is cached of %s can be used. %s", self.name, error)
            self._trouble = error
            self._pin(cached)

    def _pin(self, commit: str) -> None:
        self._commit = commit
        self._notes = Notes(self._cache, self._repo, commit)

    def _resolve(self, revision: str, timeout_s: float, *, patient: bool) -> str:
        def ask_commit() -> str | None:
            return hub_requests.head(self._hub.url("config.json", revision), timeout_s).commit_hash

        try:
            commit = self._hub.ask_first(ask_commit, timeout_s, patient=patient)
        except NoSuchFileError:
            self._pin(revision)
            self._notes.files = self._list_files(revision, timeout_s)
            if self._notes.files:
                raise NoConfigError(explain_missing(self, "config.json"), self._notes.files) from None
            raise self._hub.unknown() from None
        if commit is None or not COMMIT.fullmatch(commit):
            raise self._hub.unreachable("its answer names no commit")
        return commit

    def _url(self, name: str) -> str:
        return self._hub.url(name, self._commit)

    def _list_files(self, revision: str, timeout_s: float) -> list[str] | None:
        """One request that saves one for each absent file, if the hub answers it."""
        with suppress(TransientError, RefusedError):
            return list(self._hub.request_listing(revision, timeout_s).sizes)
        return None

    def _fetch_offline_files(self, *, patient: bool) -> None:
        if self._notes.files is None:
            listed = self._list_files(self._commit, TIMEOUT_S if patient else TIMEOUT_WHEN_CACHED_S)
            if listed is not None and "config.json" in listed:
                self._notes.note_files(listed)
        self._fetch_if_there("config.json", patient=patient)
        with suppress(CacheWriteError):  # a read-only cache may hold all that is going to be read
            for name in (*_OFFLINE_FILES, *filter(_NAMED_TEMPLATE.fullmatch, self.file_names())):
                self._fetch_if_there(name, patient=patient)

    def _reconnect(self) -> None:
        """Ask the hub after all, since the cache turns out not to be enough."""
        if self._trouble is not None:
            self._resolve(self._commit, TIMEOUT_S, patient=True)
            self._fetch_offline_files(patient=True)
            self._trouble = None

    def _fetch_if_there(self, name: str, *, patient: bool = True) -> Path | None:
        found = self._files.file(self._commit, name)
        if found is not None or self._notes.has(name) is False:
            return found
        try:
            return self._download(name, patient=patient)
        except NoSuchFileError as error:
            if self._notes.has(name):
                raise self._hub.unreachable(f"it lists {name}, but answered HTTP 404 for it") from None
            self._notes.note_absent(name, for_good=error.is_certain)
            return None

    def _download(self, name: str, *, patient: bool = True) -> Path:
        timeout_s = max(TIMEOUT_S, download_timeout_s())

        def read() -> bytes:
            with hub_requests.get(self._url(name), timeout_s) as reply:
                if "text/html" in reply.headers.get("Content-Type", "") and "X-Repo-Commit" not in reply.headers:
                    raise TransientError(f"a web page came in place of {name}")
                chunks = []
                for chunk in reply.iter_bytes():
                    if current_stop().is_set():
                        break
                    chunks.append(chunk)
            check_stop(current_stop())
            return b"".join(chunks)

        return self._files.save_file(self._commit, name, self._hub.ask(read, patient=patient))

    def small_file(self, name: str) -> Path | None:
        found = self._files.file(self._commit, name)
        if found is not None:
            return found
        if self._trouble is not None:
            is_there = self._notes.has(name)
            if is_there is None:  # in a cache that another program filled
                is_there = name in _REQUIRED_FILES and not self._files.is_marked_absent(self._commit, name)
            if not is_there:
                return None
            self._reconnect()
        return self._fetch_if_there(name)

    def refetch(self, name: str) -> bool:
        with suppress(NoSuchFileError, HubUnreachableError):
            return self._may_ask and self._download(name).exists()
        return False

    @property
    def _may_ask(self) -> bool:
        return self._trouble is None or isinstance(self._trouble, RateLimitedError)

    def file_names(self) -> list[str]:
        return self._notes.files or []

    def weight_files(self, track: Track) -> list[WeightFile]:
        memo = self._notes.folder / "manifest.json"
        manifest = recall_manifest(memo)
        if manifest is None:
            if self._trouble is not None:
                cached = self._cached_weights(track)
                if cached is not None:
                    return cached
            if not self._may_ask:
                raise HubUnreachableError(str(self._trouble))
            try:
                manifest = self._published_manifest()
            except HubUnreachableError:
                cached = self._cached_weights(track)
                if cached is not None:
                    return cached
                log.warning("The hub did not give the hashes that tell %s from its fine-tunes.", self.name)
                raise
            manifest.save(memo)
        return [self._weight_file(name, published) for name, published in manifest.files.items()]

    def _weight_file(self, name: str, published: FileHash) -> WeightFile:
        """A new commit seldom changes the weights, and the hub's cache keeps files by their hash."""
        path = self._files.file(self._commit, name) or self._files.blob(published.sha256)
        return WeightFile(name, published.size, published.sha256, path, self._url(name))

    def _cached_weights(self, track: Track) -> list[WeightFile] | None:
        config = self._files.file(self._commit, "config.json")
        if config is not None:
            with suppress(MissingWeightsError):
                return Folder(config.parent, self._cache).weight_files(track)
        return None

    def _published_manifest(self) -> Manifest:
        self._reconnect()
        return Manifest(format=1, files=self._hub.look_up_all(weight_file_names(self), self._published_hash))

    def _published_hash(self, name: str) -> FileHash:
        if self._notes.has(name):
            return self._hub.request_listed_hash(self._commit, name)
        published = self._hub.request_hash(self._commit, name)
        if published is None:
            raise MissingWeightsError(explain_missing(self, name))
        return published
