"""A model on the Hugging Face hub, pinned to one commit. What is cached works without the hub."""

import logging
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx2
import huggingface_hub as hf
from huggingface_hub import errors
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from layerswarm.model.folder import FileHash, Folder, Manifest, recall_manifest
from layerswarm.model.progress import Track
from layerswarm.model.source import MissingWeightsError, WeightFile, explain_missing, weight_file_names
from layerswarm.protocol.errors import LocalError, explain_os_error, printable
from layerswarm.protocol.home import replacing

log = logging.getLogger(__name__)

TIMEOUT_S = 20.0
TIMEOUT_WHEN_CACHED_S = 2.0
CONNECT_S = 3.0  # more, for looking up its name and reaching it


class HubUnreachableError(MissingWeightsError):
    pass


class _NoSuchFileError(Exception):
    pass


class HubModel:
    def __init__(self, model: str, cache: Path) -> None:
        self._repo, _, revision = model.partition("@")
        self.name, self.location = model, f"The hub repository {self._repo}"
        self._cache = cache
        self._online = True
        self._commit = self._resolve(revision or "main")
        for name in ("tokenizer_config.json", "chat_template.jinja"):  # so that a node's machine can chat offline too
            self.small_file(name)

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except errors.LocalEntryNotFoundError as error:
            raise self._explain(error.__cause__ or error) from None
        except (OSError, httpx2.HTTPError) as error:
            raise self._explain(error) from None

    def _explain(self, error: BaseException) -> Exception:
        match error:
            case errors.GatedRepoError():
                return LocalError(
                    f"{self._repo} is gated. Accept its licence at https://huggingface.co/{self._repo}, "
                    "then set HF_TOKEN or run `hf auth login`."
                )
            case errors.RevisionNotFoundError():
                return LocalError(f"{self.name} names a revision that {self._repo} does not have.")
            case errors.RepositoryNotFoundError():
                return self._unknown()
            case errors.HfHubHTTPError() if error.response.status_code in (401, 403):
                return self._unknown()
            case errors.HfHubHTTPError() if error.response.status_code == 404:
                return _NoSuchFileError()
            case errors.HfHubHTTPError():
                return self._unreachable(f"it answered HTTP {error.response.status_code}")
            case errors.OfflineModeIsEnabled():
                return self._unreachable("HF_HUB_OFFLINE is set")
            case OSError() if error.strerror:
                return LocalError(
                    f"Cannot save a file of {self._repo} in {hf.constants.HF_HUB_CACHE}: {explain_os_error(error)}"
                )
        return self._unreachable(printable(str(error), 100) or type(error).__name__)

    def _unknown(self) -> LocalError:
        owner = ", and put its owner in front, as in OWNER/NAME" * ("/" not in self._repo)
        return LocalError(
            f"{self.name} is neither a folder nor a model that the hub will give us. "
            f"Check the spelling{owner}; for a private model, set HF_TOKEN."
        )

    def _unreachable(self, reason: str) -> HubUnreachableError:
        return HubUnreachableError(
            f"{self.name} is not wholly cached, and the hub at {hf.constants.ENDPOINT} is out of reach ({reason}). "
            "Check the network, or give a folder that holds the model."
        )

    def _cached(self, name: str, revision: str) -> Path | None:
        found = hf.try_to_load_from_cache(self._repo, name, revision=revision)
        return Path(found) if isinstance(found, str) else None

    def _resolve(self, revision: str) -> str:
        cached = self._cached("config.json", revision)
        self._commit = revision
        try:
            with self._explaining():
                url = hf.hf_hub_url(self._repo, "config.json", revision=revision)
                commit = self._ask_commit(url, TIMEOUT_WHEN_CACHED_S if cached else TIMEOUT_S)
                if not re.fullmatch(r"[0-9a-f]{40}", commit or ""):
                    raise self._unreachable("its answer names no commit")
                if cached is None or cached.parent.name != commit:
                    self._download("config.json", revision)  # by branch, so that the cache notes the branch's commit
                return str(commit)
        except (_NoSuchFileError, LocalError) as error:
            if cached is None and isinstance(error, LocalError):
                raise
            if cached is None:
                raise (
                    LocalError(explain_missing(self, "config.json")) if self.file_names() else self._unknown()
                ) from None
            if not isinstance(error, HubUnreachableError):
                log.warning("The hub refuses %s, so only what is cached of it can be used. Is HF_TOKEN set?", self.name)
            self._online = False
            return cached.parent.name

    def _ask_commit(self, url: str, timeout_s: float) -> str | None:
        """The library's timeout leaves out the lookup of the hub's name, which is slow on a network with no way out."""
        answer = Future[str | None]()

        def ask() -> None:
            try:
                answer.set_result(hf.get_hf_file_metadata(url, timeout=timeout_s).commit_hash)
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        if not wait([answer], limit_s := timeout_s + CONNECT_S).done:
            raise self._unreachable(f"it did not answer within {limit_s:g} s")
        return answer.result()

    def _download(self, name: str, revision: str, *, again: bool = False) -> Path:
        shown = not are_progress_bars_disabled()
        disable_progress_bars()
        try:
            return Path(hf.hf_hub_download(self._repo, name, revision=revision, force_download=again))
        finally:
            if shown:
                enable_progress_bars()

    def small_file(self, name: str) -> Path | None:
        absent = self._memo(f"{name.replace('/', '--')}.absent")
        if (found := self._cached(name, self._commit)) is not None or not self._online or absent.exists():
            return found
        try:
            with self._explaining():
                return self._download(name, self._commit)
        except _NoSuchFileError:
            with replacing(absent):
                return None

    def refetch(self, name: str) -> bool:
        with suppress(_NoSuchFileError, HubUnreachableError), self._explaining():
            return self._online and self._download(name, self._commit, again=True).exists()
        return False

    def _memo(self, name: str) -> Path:
        """Return where to note something about this commit, which cannot change."""
        return self._cache / "hub" / f"{self._repo.replace('/', '--')}@{self._commit}" / name

    def file_names(self) -> list[str]:
        if not self._online:
            return []
        try:
            info = hf.model_info(self._repo, revision=self._commit, timeout=TIMEOUT_S)
        except (OSError, httpx2.HTTPError):
            return []
        return [sibling.rfilename for sibling in info.siblings or ()]

    def weight_files(self, track: Track) -> list[WeightFile]:
        memo = self._memo("manifest.json")
        if (manifest := recall_manifest(memo)) is None:
            try:
                manifest = self._published_manifest()
            except HubUnreachableError:
                if (config := self._cached("config.json", self._commit)) is None:
                    raise
                return Folder(config.parent, self._cache).weight_files(track)
            manifest.save(memo)
        return [
            WeightFile(name, f.size, f.sha256, self._local_copy(name, f), self._url(name))
            for name, f in manifest.files.items()
        ]

    def _local_copy(self, name: str, published: FileHash) -> Path | None:
        """A new commit seldom changes the weights, and the hub's cache keeps files by their hash."""
        repository = Path(hf.constants.HF_HUB_CACHE) / f"models--{self._repo.replace('/', '--')}"
        blob = repository / "blobs" / published.sha256
        return self._cached(name, self._commit) or (blob if blob.is_file() else None)

    def _url(self, name: str) -> str:
        return hf.hf_hub_url(self._repo, name, revision=self._commit)

    def _published_manifest(self) -> Manifest:
        if not self._online:
            raise self._unreachable("it did not answer")
        names = weight_file_names(self)
        with ThreadPoolExecutor(8) as pool:
            return Manifest(format=1, files=dict(zip(names, pool.map(self._published_hash, names), strict=True)))

    def _published_hash(self, name: str) -> FileHash:
        try:
            with self._explaining():
                published = hf.get_hf_file_metadata(self._url(name), timeout=TIMEOUT_S)
        except _NoSuchFileError:
            raise MissingWeightsError(explain_missing(self, name)) from None
        if published.size is None or not re.fullmatch(r"[0-9a-f]{64}", published.etag or ""):
            raise MissingWeightsError(f"The hub gives no SHA-256 for {name}. Download {self._repo} into a folder.")
        return FileHash(published.size, str(published.etag))
