"""A model on the Hugging Face hub, pinned to one commit. What is cached works without the hub."""

import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import huggingface_hub as hf
import msgspec

from layerswarm.common.errors import LocalError
from layerswarm.common.progress import Track
from layerswarm.common.stopping import check_stop
from layerswarm.model.sources import hub_requests
from layerswarm.model.sources.backoff import MAX_WAIT_S, Backoff, TransientError, current_stop
from layerswarm.model.sources.folder import FileHash, Folder, Manifest, recall_manifest
from layerswarm.model.sources.hub_cache import COMMIT, CacheWriteError, HubCache, Notes
from layerswarm.model.sources.hub_requests import RefusedError
from layerswarm.model.sources.hub_settings import SettingError, advise_on_route, download_timeout_s
from layerswarm.model.sources.source import (
    INDEX_FILE,
    HubError,
    MissingWeightsError,
    WeightFile,
    explain_missing,
    weight_file_names,
)

log = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 20.0
TIMEOUT_WHEN_CACHED_S = 2.0
CONNECT_S = 3.0  # more, for looking up its name and reaching it
TRIES = 5

_REQUIRED_FILES = ("config.json", "tokenizer.json")
# Whoever opens a model fetches these, so that any other command on the machine works offline.
_OFFLINE_FILES = (
    INDEX_FILE,
    "generation_config.json",
    "adapter_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "additional_chat_templates/tool_use.jinja",
)
_NAMED_TEMPLATE = re.compile(r"additional_chat_templates/\w[\w.-]{0,99}\.jinja")


class HubUnreachableError(HubError, MissingWeightsError):
    """The hub gave no answer that says anything about the model."""


class _RateLimitedError(HubUnreachableError):
    pass


class _NoSuchFileError(Exception):
    def __init__(self, *, is_certain: bool) -> None:
        self.is_certain = is_certain  # a bare 404 may come from a mirror or a proxy in trouble


class _Sibling(msgspec.Struct):
    rfilename: str


class _ModelInfo(msgspec.Struct):
    siblings: list[_Sibling]


class HubModel:
    """A `Source` that asks the hub for its commit, and otherwise only for what is not cached."""

    def __init__(self, model: str, cache: Path) -> None:
        self._repo, _, revision = model.partition("@")
        self.name = model
        self.location = f"The hub repository {self._repo}"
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
        try:
            commit = self._ask(partial(self._ask_commit, revision, timeout_s), patient=patient)
        except _NoSuchFileError:
            self._pin(revision)
            self._notes.files = self._list_files(revision, timeout_s)
            if self._notes.files:
                raise LocalError(explain_missing(self, "config.json")) from None
            raise self._unknown() from None
        if commit is None or not COMMIT.fullmatch(commit):
            raise self._unreachable("its answer names no commit")
        return commit

    def _ask_commit(self, revision: str, timeout_s: float) -> str | None:
        """The library's timeout leaves out the lookup of the hub's name, which is slow on a network with no way out."""
        answer = Future[str | None]()

        def ask() -> None:
            try:
                answer.set_result(hub_requests.head(self._url("config.json", revision), timeout_s).commit_hash)
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        limit_s = timeout_s + CONNECT_S
        deadline = time.monotonic() + limit_s
        while not wait([answer], 0.1).done:
            check_stop(current_stop())
            if time.monotonic() > deadline:
                raise self._unreachable(f"it did not answer within {limit_s:g} s")
        failure = answer.exception()
        if isinstance(failure, TransientError) and failure.status is None:  # the machine is offline, so waste no time
            raise self._unreachable(str(failure))
        return answer.result()

    def _ask(self, request: Callable[[], T], *, patient: bool = True) -> T:
        """Make a request, and turn its failure into a `LocalError` or a `_NoSuchFileError`."""
        backoff = Backoff(current_stop(), TRIES if patient else 1, MAX_WAIT_S if patient else 0)
        try:
            return backoff.call(request)
        except TransientError as error:
            if error.status != 429 and error.retry_after_s is None:
                raise self._unreachable(str(error)) from None
            raise _RateLimitedError(
                f"{self.name} is not wholly cached, and the hub is busy: {error}. "
                "Try again later. With HF_TOKEN set, it allows more requests."
            ) from None
        except SettingError as error:
            log.debug("The hub cannot be asked. %s", error)
            raise HubUnreachableError(
                f"{self.name} is not wholly cached, and the hub cannot be asked. {error}"
            ) from None
        except RefusedError as error:
            raise self._explain(error) from None

    def _explain(self, refusal: RefusedError) -> Exception:
        access = refusal.explain_access(self._repo)
        if access is not None:
            return HubError(access)
        if refusal.code == "RevisionNotFound":
            return LocalError(f"{self.name} names a revision that {self._repo} does not have.")
        if refusal.is_missing_file:
            return _NoSuchFileError(is_certain=bool(refusal.code))
        if refusal.code == "RepoNotFound" or refusal.status == 401:
            return self._unknown()
        if refusal.status == 403:
            return HubError(
                f"The hub, or a filter on the way, refuses {self.name} ({refusal}). "
                f"{advise_on_route()}, and the name; for a private model, set HF_TOKEN."
            )
        return self._unreachable(f"it answered {refusal}")

    def _unknown(self) -> LocalError:
        owner = "" if "/" in self._repo else ", and put its owner in front, as in OWNER/NAME"
        return LocalError(
            f"{self.name} is neither a folder nor a model that the hub will give us. "
            f"Check the spelling{owner}; for a private model, set HF_TOKEN."
        )

    def _unreachable(self, reason: str) -> HubUnreachableError:
        hub = re.sub("//[^/]*@", "//", hf.constants.ENDPOINT)  # without any password
        return HubUnreachableError(
            f"{self.name} is not wholly cached, and the hub at {hub} is out of reach ({reason}). "
            f"{advise_on_route()}, or give a folder that holds the model."
        )

    def _url(self, name: str, revision: str | None = None) -> str:
        return f"{hf.constants.ENDPOINT}/{self._repo}/resolve/{quote(revision or self._commit, safe='')}/{quote(name)}"

    def _list_files(self, revision: str, timeout_s: float) -> list[str] | None:
        """One request that saves one for each absent file. Mirrors may lack it, and its rate limit is lower."""
        url = f"{hf.constants.ENDPOINT}/api/models/{self._repo}/revision/{quote(revision, safe='')}"
        with suppress(TransientError, RefusedError), hub_requests.get(url, timeout_s) as reply:
            return [each.rfilename for each in msgspec.json.decode(reply.read(), type=_ModelInfo).siblings]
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
        except _NoSuchFileError as error:
            if self._notes.has(name):
                raise self._unreachable(f"it lists {name}, but answered HTTP 404 for it") from None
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

        return self._files.save_file(self._commit, name, self._ask(read, patient=patient))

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
        with suppress(_NoSuchFileError, HubUnreachableError):
            return self._may_ask and self._download(name).exists()
        return False

    @property
    def _may_ask(self) -> bool:
        return self._trouble is None or isinstance(self._trouble, _RateLimitedError)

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
        names = weight_file_names(self)
        hashes: dict[str, FileHash] = {}

        def look_up(name: str) -> None:
            hashes[name] = self._published_hash(name)

        def look_up_the_rest() -> None:
            """The first failure calls off the lookups that have not begun, so that all wait together."""
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(look_up, [name for name in names if name not in hashes]))

        self._ask(look_up_the_rest)
        return Manifest(format=1, files={name: hashes[name] for name in names})

    def _published_hash(self, name: str) -> FileHash:
        try:
            published = hub_requests.head(self._url(name), TIMEOUT_S)
        except RefusedError as error:
            if not error.is_missing_file:
                raise
            if self._notes.has(name):
                raise TransientError(f"it lists {name}, but answered HTTP 404 for it") from None
            raise MissingWeightsError(explain_missing(self, name)) from None
        if published.size is None or not re.fullmatch(r"[0-9a-f]{64}", published.etag or ""):
            raise MissingWeightsError(f"The hub gives no SHA-256 for {name}. Download {self._repo} into a folder.")
        hub_requests.link_to(self._url(name)).remember(published.location)
        return FileHash(published.size, str(published.etag))
